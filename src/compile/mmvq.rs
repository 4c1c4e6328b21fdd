//! Builds the module of one type's MMVQ with every block that is tried. The lever `mmvq` has written its sources.

use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;

use super::unit::Unit;
use super::{Builder, overlay};
use crate::domain::QuantType;
use crate::upstream::small_batches::MMVQ_BY_TYPE;
use crate::upstream::tree::cuda_path;

const SOURCES: &str = "mmq-tune/mmvq-blocks-";
/// What each of them includes once per block.
const BODY: &str = "mmq-tune/mmvq-body.cuh";

/// A type needs the module last, so the tables and rows of the next two types go before it.
const LATER_RANK: usize = 6;

impl Builder<'_> {
    pub fn mmvq_blocks(&self, ty: QuantType) -> Result<PathBuf> {
        let mut source = self.source.clone();
        overlay::keep_types(&mut source, BODY, MMVQ_BY_TYPE, &[ty]);
        source.write("mmq-tune/type.inc", format!("#define MT_TYPE {}\n", ty.enumerator()));
        let names = source.changed.keys().filter(|name| name.starts_with(SOURCES));
        let units = names.map(|name| Unit::new(cuda_path(name), source.clone())).collect_vec();
        Ok(self.link_units(&format!("mmvq-{ty}"), &units, false, self.rank(ty) + LATER_RANK)?.0)
    }
}
