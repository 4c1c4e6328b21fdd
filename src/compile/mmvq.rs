//! Builds a module of one type's MMVQ: with every block that is tried, or as the patches leave it.

use std::path::PathBuf;

use anyhow::Result;

use super::unit::Unit;
use super::{Builder, overlay};
use crate::domain::QuantType;
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::{MMVQ_BLOCKS_SOURCE, MMVQ_BY_TYPE};
use crate::upstream::tree::cuda_path;

/// The harness has a function of upstream's name too.
const RENAME: &str = "#define ggml_cuda_mul_mat_vec_q mt_mul_mat_vec_q_of_module";
const ENTRY: &str = "
extern \"C\" void * mt_mmvq_entry() {
    return (void *)ggml_cuda_mul_mat_vec_q;
}
";

impl Builder<'_> {
    /// The lever `mmvq` has written its source.
    pub fn mmvq_blocks(&self, ty: QuantType) -> Result<PathBuf> {
        self.mmvq_module(self.source.clone(), MMVQ_BLOCKS_SOURCE, ty)
    }

    /// `file` is `mmvq.cu`, or a copy of it.
    pub(super) fn mmvq_module(&self, mut source: Edited, file: &str, ty: QuantType) -> Result<PathBuf> {
        overlay::keep_types(&mut source, file, MMVQ_BY_TYPE, &[ty]);
        source.prepend(file, RENAME)?;
        source.write(file, source.text(file)?.to_owned() + ENTRY);
        let units = [Unit::new(cuda_path(file), source)];
        Ok(self.link_units(&format!("mmvq-{ty}"), &units, false, self.rank(ty))?.0)
    }
}
