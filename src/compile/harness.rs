//! Builds the libraries that the worker loads once: the harness, and the kernels for float weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::unit::Unit;
use super::{Builder, overlay};
use crate::upstream::small_batches::{FEW_BY_TYPE, MMVQ_BY_TYPE};
use crate::upstream::tree::cuda_path;

/// Each has a template that it instantiates for every type, which for all of them takes over a minute.
const BY_TYPE: [(&str, &str); 2] = [("mmvq.cu", MMVQ_BY_TYPE), ("mmq-few.cu", FEW_BY_TYPE)];
const OTHER_KERNELS: [&str; 6] = ["getrows.cu", "unary.cu", "convert.cu", "quantize.cu", "mmid.cu", "fwht.cu"];
const GGML_BASE: [&str; 6] =
    ["ggml-quants.c", "ggml.c", "ggml-backend.cpp", "ggml-backend-meta.cpp", "ggml-alloc.c", "ggml-threading.cpp"];
const OWN: [&str; 4] = ["harness.cu", "route.cu", "operands.cu", "reference.cu"];

impl Builder<'_> {
    /// The harness: upstream's dispatch, its BLAS path, its kernels for small batches of the swept types, and our
    /// operands and reference.
    pub fn harness(&self) -> Result<PathBuf> {
        let mut units = Vec::new();
        // Older trees lack some of the files.
        for (file, template) in BY_TYPE.into_iter().filter(|(file, _)| self.tree.cuda_file(file).is_ok()) {
            let mut source = self.source.clone();
            overlay::keep_types(&mut source, file, template, &self.types);
            units.push(Unit::new(cuda_path(file), source));
        }
        units.extend(OWN.map(|name| Unit::own(name, self.source.clone())));
        let others = OTHER_KERNELS.map(cuda_path).into_iter().chain(GGML_BASE.map(|name| format!("src/{name}")));
        let present = others.filter(|path| self.tree.files.contains_key(path));
        units.extend(present.map(|path| Unit::new(path, self.source.clone())));
        Ok(self.link_units("harness", &units, true, 0).context("cannot build the harness")?.0)
    }

    /// MMVF and MMF. They get the cores that no other type wants.
    pub fn float_kernels(&self) -> Result<PathBuf> {
        let instances = self.tree.files.keys().filter(|path| path.starts_with(&cuda_path("template-instances/mmf")));
        let paths = ["mmvf.cu", "mmf.cu"].map(cuda_path).into_iter().chain(instances.cloned());
        let units = paths.map(|path| Unit::new(path, self.source.clone())).collect_vec();
        Ok(self.link_units("floats", &units, false, usize::MAX).context("cannot build the float kernels")?.0)
    }
}
