//! Builds the libraries that the worker loads once: the harness, and the kernels for float weights.
//! An audit has both from the patched tree.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::table::OWN_TABLES;
use super::unit::Unit;
use super::{Builder, overlay};
use crate::domain::QuantType;
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::{FEW_BY_TYPE, MMVQ_BY_TYPE};
use crate::upstream::tree::cuda_path;

const MMVQ: &str = "mmvq.cu";
/// Each has a template that it instantiates for every type, which for all of them takes over a minute.
const BY_TYPE: [(&str, &str); 2] = [(MMVQ, MMVQ_BY_TYPE), ("mmq-few.cu", FEW_BY_TYPE)];
const OTHER_KERNELS: [&str; 7] =
    ["add-id.cu", "getrows.cu", "unary.cu", "convert.cu", "quantize.cu", "mmid.cu", "fwht.cu"];
const GGML_BASE: [&str; 6] =
    ["ggml-quants.c", "ggml.c", "ggml-backend.cpp", "ggml-backend-meta.cpp", "ggml-alloc.c", "ggml-threading.cpp"];
/// Our files, each with the one of upstream's that it includes.
const OWN: [(&str, &str); 4] =
    [("harness.cu", "ggml-cuda.cu"), ("route.cu", "mmq.cu"), ("operands.cu", ""), ("reference.cu", "")];

/// A tree to build from, in place of stock for some source files.
pub struct Variant<'a> {
    source: Edited<'a>,
    rebuilt: BTreeSet<String>,
}

impl<'a> Builder<'a> {
    pub fn harness(&self) -> Result<PathBuf> {
        self.harness_of(&self.stock())
    }

    pub fn float_kernels(&self) -> Result<PathBuf> {
        self.float_kernels_of(&self.stock())
    }

    fn stock(&self) -> Variant<'a> {
        Variant { source: self.source.clone(), rebuilt: BTreeSet::new() }
    }

    /// `rebuilt` names the source files that come from `patched`. The others keep the objects of the stock harness.
    pub fn variant(&self, patched: Edited<'a>, rebuilt: BTreeSet<String>) -> Result<Variant<'a>> {
        Ok(Variant { source: overlay::for_harness(patched, self.target)?, rebuilt })
    }

    fn source_of(&self, file: &str, variant: &Variant<'a>) -> Edited<'a> {
        if variant.rebuilt.contains(file) { &variant.source } else { &self.source }.clone()
    }

    /// The harness: upstream's dispatch, its BLAS path, its kernels for small batches of the swept types, and our
    /// operands and reference.
    pub fn harness_of(&self, variant: &Variant<'a>) -> Result<PathBuf> {
        let mut units = Vec::new();
        // Older trees lack some of the files.
        for (file, template) in BY_TYPE.into_iter().filter(|(file, _)| self.tree.cuda_file(file).is_ok()) {
            let mut source = self.source_of(file, variant);
            let has_modules = file == MMVQ && variant.rebuilt.contains(file);
            overlay::keep_types(&mut source, file, template, if has_modules { &[] } else { &self.types });
            units.push(Unit::new(cuda_path(file), source));
        }
        units.extend(OWN.map(|(name, included)| Unit::own(name, self.source_of(included, variant))));
        let kernels =
            OTHER_KERNELS.into_iter().chain(OWN_TABLES).map(|file| (cuda_path(file), self.source_of(file, variant)));
        let base = GGML_BASE.map(|name| (format!("src/{name}"), self.source.clone()));
        let present = kernels.chain(base).filter(|(path, _)| self.tree.files.contains_key(path));
        units.extend(present.map(|(path, source)| Unit::new(path, source)));
        Ok(self.link_units("harness", &units, true, 0).context("cannot build the harness")?.0)
    }

    /// The module that runs a type's MMVQ in place of the harness, if `variant` changes that. The types compile side by side.
    pub fn changed_mmvq(&self, variant: &Variant<'a>, ty: QuantType) -> Result<Option<PathBuf>> {
        let is_changed = variant.rebuilt.contains(MMVQ) && self.target.small_batches.types.contains(&ty);
        is_changed.then(|| self.mmvq_module(variant.source.clone(), MMVQ, ty)).transpose()
    }

    /// MMVF and MMF. They get the cores that no other type wants.
    pub fn float_kernels_of(&self, variant: &Variant<'a>) -> Result<PathBuf> {
        let instances = self.tree.files.keys().filter(|path| path.starts_with(&cuda_path("template-instances/mmf")));
        let instances = instances.map(|path| Unit::new(path.clone(), self.source.clone()));
        let hosts = ["mmvf.cu", "mmf.cu"].map(|file| Unit::new(cuda_path(file), self.source_of(file, variant)));
        let units = hosts.into_iter().chain(instances).collect_vec();
        Ok(self.link_units("floats", &units, false, usize::MAX).context("cannot build the float kernels")?.0)
    }
}
