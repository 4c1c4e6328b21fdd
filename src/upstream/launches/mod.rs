//! The grids, blocks and shared memory that a tree launches its kernels with on one GPU, for `mmq_config.rs`.
//!
//! A sweep needs none of this, since it runs upstream's own launch code.

mod few;
mod mmq;
mod mmvq;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{Target, Tree};
use crate::domain::QuantType;

pub use few::FewShapes;
pub use mmq::{MmqGrid, MmqRange, TileOrder};
pub use mmvq::{BlockRange, MmvqBlocks};

pub struct Launches {
    pub mmq_grid: MmqGrid,
    /// Every quantized type that the GPU multiplies.
    pub types: BTreeMap<QuantType, TypeLaunches>,
}

pub struct TypeLaunches {
    pub mmvq: MmvqBlocks,
    pub few: Option<FewShapes>,
    /// Where MMQ runs, and not BLAS. It is empty for a type that MMQ does not have.
    pub mmq: Vec<MmqRange>,
    /// The weights of a row that MMQ takes in one step.
    pub mmq_k_step: u32,
}

impl Launches {
    pub fn read(tree: &Tree, target: &Target) -> Result<Launches> {
        target.small_batches.check()?;
        let (mmq, mmvq) = (mmq::Reader::new(tree, target)?, mmvq::Reader::new(tree, target)?);
        let few = few::Reader::new(tree);
        let mut types = BTreeMap::new();
        for (&ty, thresholds) in &target.small_batches.thresholds {
            let few = thresholds.few.map(|_| few.shapes(ty)).transpose();
            let launches = TypeLaunches {
                mmvq: mmvq.blocks(ty).context("cannot understand MMVQ's blocks in mmvq.cu")?,
                few: few.context("cannot understand the launch in mmq-few.cu")?,
                mmq: mmq.ranges(ty).context("cannot understand where mmq.cu takes BLAS")?,
                mmq_k_step: mmq.k_step(ty)?,
            };
            types.insert(ty, launches);
        }
        Ok(Launches { mmq_grid: MmqGrid::read(tree, target)?, types })
    }
}

/// Of each run of neighbours that are `alike`, only the last.
fn last_of_each_run<T: Copy>(items: &[T], alike: impl FnMut(&T, &T) -> bool) -> Vec<T> {
    items.chunk_by(alike).filter_map(|run| run.last().copied()).collect()
}
