//! One source file of a module or a library, and its object in the cache.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::{Builder, Language, overlay};
use crate::digest::digest;
use crate::domain::{Candidate, QuantType, Resources};
use crate::turns;
use crate::upstream::edit::Edited;

pub(super) struct Unit<'a> {
    source: Edited<'a>,
    /// Within the overlay.
    path: String,
    pub language: Language,
    key: String,
    /// The kernels of MMQ whose resources are read from it.
    pub kernels: Vec<(QuantType, Candidate)>,
}

/// A module or a library, and the resources of its units' kernels, in their order.
pub(super) type Linked = (PathBuf, Vec<Resources>);

impl<'a> Unit<'a> {
    /// A file of upstream's, or one that a lever has added.
    pub fn new(path: String, source: Edited<'a>) -> Unit<'a> {
        Unit::seeing(path, source, [overlay::MODULE_H].into_iter())
    }

    /// A file of `kernels/`.
    pub fn own(name: &str, source: Edited<'a>) -> Unit<'a> {
        Unit::seeing(overlay::own_path(name), source, overlay::own_texts(name))
    }

    fn seeing(path: String, source: Edited<'a>, own_texts: impl Iterator<Item = &'static str>) -> Unit<'a> {
        let key = digest([path.clone(), digest(overlay::edits(&source)), digest(own_texts)]);
        Unit { source, language: Language::of(&path), path, key, kernels: Vec::new() }
    }
}

impl Builder<'_> {
    /// Compiles `units` side by side and links them, unless the cache has the result.
    pub(super) fn link_units(&self, name: &str, units: &[Unit], with_blas: bool, rank: usize) -> Result<Linked> {
        let flags = self.compiler.link_flags(self.target.arch, with_blas);
        let libraries = flags.iter().filter(|flag| flag.starts_with("-l"));
        let key = digest(units.iter().map(|unit| &unit.key).chain(libraries));
        self.cache.get_or_build(&format!("{name}-{key}"), || {
            let built: Vec<Linked> = turns::each(units, |unit| self.object(unit, rank)).into_iter().try_collect()?;
            // nvcc passes paths through a shell, so it gets plain names.
            let folder = crate::children::scratch()?;
            let names = (0..built.len()).map(|index| format!("{index}.o")).collect_vec();
            for ((object, _), name) in built.iter().zip(&names) {
                std::fs::copy(object, folder.path().join(name))?;
            }
            self.link(folder.path(), &names, with_blas, "library.so")?;
            Ok((folder, "library.so", built.into_iter().flat_map(|(_, resources)| resources).collect()))
        })
    }

    fn object(&self, unit: &Unit, rank: usize) -> Result<Linked> {
        self.cache.get_or_build(&format!("object-{}", unit.key), || {
            let _turn = self.cores.take(rank);
            let folder = overlay::write(&unit.source)?;
            let log = self.compile(folder.path(), &unit.path, unit.language, &unit.key, "unit.o")?;
            let resources = self.resources_in_object(folder.path(), &log, &unit.kernels)?;
            Ok((folder, "unit.o", resources))
        })
    }

    /// AMD's counts are read from a linked module.
    fn resources_in_object(
        &self,
        folder: &Path,
        log: &str,
        kernels: &[(QuantType, Candidate)],
    ) -> Result<Vec<Resources>> {
        if kernels.is_empty() {
            return Ok(Vec::new());
        }
        self.link(folder, &["unit.o".into()], false, "unit.so")?;
        self.resources(&folder.join("unit.so"), log, kernels)
    }
}
