//! Builds the libraries that the worker loads once: the harness, and the kernels for float weights.

use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Builder, Language, overlay};
use crate::digest::digest;
use crate::turns;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;

/// Slowest first. Older trees lack some.
const UPSTREAM_KERNELS: [&str; 7] =
    ["mmvq.cu", "mmq-few.cu", "getrows.cu", "convert.cu", "quantize.cu", "mmid.cu", "fwht.cu"];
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
            let mut source = Edited::new(self.tree);
            overlay::observe_dispatch(&mut source)?;
            overlay::impose_width(&mut source, self.target.dialect)?;
            let object = |(path, key): &Unit| -> Result<String> {
                let (object, ()) = self.cache.get_or_build(&format!("object-{key}"), || {
                    let _turn = self.cores.take(rank);
                    let folder = overlay::write(&source)?;
                    self.compile(folder.path(), path, Language::of(path), "unit.o")?;
                    Ok((folder, "unit.o", ()))
                })?;
                Ok(object.display().to_string())
            };
            let objects: Vec<String> = turns::each(units, object).into_iter().try_collect()?;
            // nvcc passes paths through a shell, so it gets plain names.
            let folder = crate::children::scratch()?;
            let names: Vec<String> = (0..objects.len()).map(|index| format!("{index}.o")).collect();
            objects
                .iter()
                .zip(&names)
                .try_for_each(|(object, name)| std::fs::copy(object, folder.path().join(name)).map(drop))?;
            self.link(folder.path(), &names, blas, "library.so")?;
            Ok((folder, "library.so", ()))
        });
        Ok(built?.0)
    }
}
