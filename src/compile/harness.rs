//! Builds the libraries that the worker loads once: the harness, and the kernels for float weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Builder, overlay};
use crate::digest::digest;
use crate::turns;
use crate::upstream::tree::cuda_path;

/// Slowest first. Older trees lack some.
const UPSTREAM_KERNELS: [&str; 8] =
    ["mmvq.cu", "mmq-few.cu", "getrows.cu", "convert.cu", "unary.cu", "quantize.cu", "mmid.cu", "fwht.cu"];
const GGML_BASE: [&str; 6] =
    ["ggml-quants.c", "ggml.c", "ggml-backend.cpp", "ggml-backend-meta.cpp", "ggml-alloc.c", "ggml-threading.cpp"];
const OWN: [&str; 4] = ["harness.cu", "route.cu", "operands.cu", "reference.cu"];

/// A source's path in the overlay, and a cache key for it.
type Unit = (String, String);

fn upstream_unit(path: String) -> Unit {
    let key = digest([&path]);
    (path, key)
}

impl Builder<'_> {
    /// The harness: upstream's dispatch, MMVQ and BLAS paths, and our operands and reference.
    pub fn harness(&self) -> Result<PathBuf> {
        let upstream = UPSTREAM_KERNELS.map(cuda_path).into_iter().chain(GGML_BASE.map(|name| format!("src/{name}")));
        let mut units: Vec<Unit> =
            upstream.filter(|path| self.tree.files.contains_key(path)).map(upstream_unit).collect();
        units.splice(1..1, OWN.map(|name| (overlay::own_path(name), digest(overlay::own_texts(name)))));
        self.library("harness", &units, true, 0).context("cannot build the harness")
    }

    /// MMVF and MMF. They get the cores that no other type wants.
    pub fn float_kernels(&self) -> Result<PathBuf> {
        let instances = self.tree.files.keys().filter(|path| path.starts_with(&cuda_path("template-instances/mmf")));
        let paths = ["mmvf.cu", "mmf.cu"].map(cuda_path).into_iter().chain(instances.cloned());
        self.library("floats", &paths.map(upstream_unit).collect::<Vec<_>>(), false, usize::MAX)
            .context("cannot build the float kernels")
    }

    fn library(&self, name: &str, units: &[Unit], blas: bool, rank: usize) -> Result<PathBuf> {
        let libraries =
            self.compiler.link_flags(self.target.arch, blas).into_iter().filter(|flag| flag.starts_with("-l"));
        let key = digest(units.iter().map(|(_, key)| key.clone()).chain(libraries));
        let built = self.cache.get_or_build(&format!("{name}-{key}"), || {
            let objects = turns::each(units, |(path, key)| self.object(&self.source, path, key, rank, |_, _| Ok(())));
            let objects: Vec<PathBuf> = objects.into_iter().map_ok(|(object, ())| object).try_collect()?;
            let folder = self.link_objects(&objects, blas, "library.so")?;
            Ok((folder, "library.so", ()))
        });
        Ok(built?.0)
    }
}
