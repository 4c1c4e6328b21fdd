//! Builds one type's whole MMQ into a module: its tables, its tile selector and its padding.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Builder, overlay};
use crate::digest::digest;
use crate::domain::{Candidate, QuantType, Resources, Row};
use crate::turns;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;

/// A table's module, and the kernels that it also hands out one by one.
pub type BuiltTable = (PathBuf, BTreeMap<Candidate, Resources>);

pub struct TableSources<'a> {
    pub whole: Edited<'a>,
    /// With only the edits that reach the kernels of the shared table. Those take minutes to compile, and are often
    /// stock's.
    pub shared: Edited<'a>,
}

impl Builder<'_> {
    /// The kernels that [`Builder::stock_table`] hands out, and that so need no module of their own.
    /// A native FP4 table has two kernels for each row, which the compiler's counts do not tell apart.
    pub fn stock_kernels(&self, ty: QuantType) -> Vec<Candidate> {
        let mut kernels = Vec::new();
        for fallback in [false, true].into_iter().filter(|_| !self.target.native_fp4(ty)) {
            for (&j, &setting) in self.target.stock(ty, fallback) {
                let row = Row { fallback, j, setting };
                kernels.push(Candidate::Row(row));
                kernels.extend((!fallback && self.target.fused.contains(&ty)).then_some(Candidate::fused(row)));
            }
        }
        kernels
    }

    pub fn stock_table(&self, ty: QuantType) -> Result<BuiltTable> {
        self.table(ty, TableSources { whole: Edited::new(self.tree), shared: Edited::new(self.tree) })
    }

    pub fn table(&self, ty: QuantType, sources: TableSources) -> Result<BuiltTable> {
        let exported = if sources.shared.changed.is_empty() { self.stock_kernels(ty) } else { Vec::new() };
        let exported = exported.into_iter().map(|kernel| (ty, kernel)).collect_vec();
        let units = self.units(ty, sources, &exported)?;
        let key = format!("table-{ty}-{}", digest(units.iter().map(|unit| &unit.key)));
        let build = || {
            let objects = turns::each(&units, |unit| {
                let read = |folder: &Path, log: &str| {
                    self.resources_in_object(folder, log, if unit.exports { &exported } else { &[] })
                };
                self.object(&unit.source, &unit.path, &unit.key, self.rank(ty), read)
            });
            let (objects, resources): (Vec<PathBuf>, Vec<Vec<Resources>>) =
                objects.into_iter().collect::<Result<_>>()?;
            let kernels = exported.iter().map(|(_, kernel)| *kernel).zip(resources.concat());
            Ok((self.link_objects(&objects, false, "table.so")?, "table.so", kernels.collect()))
        };
        self.cache.get_or_build(&key, build).with_context(|| format!("cannot build the {ty} table"))
    }

    /// The shared table's kernels, the host's code, and the file of each table that a patch adds.
    fn units<'s>(
        &self,
        ty: QuantType,
        sources: TableSources<'s>,
        exported: &[(QuantType, Candidate)],
    ) -> Result<Vec<Unit<'s>>> {
        let mut shared = overlay::for_modules(sources.shared, self.target)?;
        self.export_rows(&mut shared, exported);
        shared.write(
            "instance.inc",
            format!("#include \"template-instances/mmq-instance-{}.cu\"\n", ty.name().to_lowercase()),
        );
        let mut whole = overlay::for_modules(sources.whole, self.target)?;
        let fusion_test = if self.target.dialect.has_fusion { "ggml_cuda_mmq_fusion_is_efficient" } else { "nullptr" };
        whole.write("fusion.inc", format!("#define MT_FUSION_IS_EFFICIENT {fusion_test}\n"));

        let mut units =
            vec![Unit { exports: true, ..Unit::own("instance.cu", shared) }, Unit::own("table.cu", whole.clone())];
        for name in whole.changed.keys().filter(|name| name.ends_with(".cu") && self.tree.cuda_file(name).is_err()) {
            units.push(Unit::new(cuda_path(name), whole.clone(), overlay::own_texts("table.cu")));
        }
        Ok(units)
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

/// One source file of a module.
struct Unit<'a> {
    source: Edited<'a>,
    path: String,
    key: String,
    /// It has the kernels that the module hands out.
    exports: bool,
}

impl<'a> Unit<'a> {
    fn new(path: String, source: Edited<'a>, own_texts: impl Iterator<Item = &'static str>) -> Unit<'a> {
        let key = digest([path.clone(), digest(overlay::edits(&source)), digest(own_texts)]);
        Unit { source, path, key, exports: false }
    }

    fn own(name: &str, source: Edited<'a>) -> Unit<'a> {
        Unit::new(overlay::own_path(name), source, overlay::own_texts(name))
    }
}
