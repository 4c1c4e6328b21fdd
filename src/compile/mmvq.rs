//! Builds the module of one type's MMVQ with every block that is tried. The lever `mmvq` has written its source.

use std::path::PathBuf;

use anyhow::Result;

use super::unit::Unit;
use super::{Builder, overlay};
use crate::domain::QuantType;
use crate::upstream::small_batches::{MMVQ_BLOCKS_SOURCE, MMVQ_BY_TYPE};
use crate::upstream::tree::cuda_path;

/// A type needs the module last, so the tables and rows of the next two types go before it.
const LATER_RANK: usize = 6;

impl Builder<'_> {
    pub fn mmvq_blocks(&self, ty: QuantType) -> Result<PathBuf> {
        let mut source = self.source.clone();
        overlay::keep_types(&mut source, MMVQ_BLOCKS_SOURCE, MMVQ_BY_TYPE, &[ty]);
        let units = [Unit::new(cuda_path(MMVQ_BLOCKS_SOURCE), source)];
        Ok(self.link_units(&format!("mmvq-{ty}"), &units, false, self.rank(ty) + LATER_RANK)?.0)
    }
}
