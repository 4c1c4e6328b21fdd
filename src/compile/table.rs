//! Builds one type's whole table into a module, tile selector and padding included.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Builder, Language, overlay};
use crate::digest::digest;
use crate::domain::{QuantType, Resources, Row};
use crate::turns;
use crate::upstream::edit::Edited;
use crate::upstream::patch::moe_instance_name;
use crate::upstream::tree::cuda_path;

/// A table's module, and the rows that it also hands out one by one.
pub type BuiltTable = (PathBuf, BTreeMap<Row, Resources>);

impl Builder<'_> {
    /// The rows that [`Builder::stock_table`] hands out, and that so need no module of their own.
    /// A native FP4 table has two kernels for each, which the compiler's counts do not tell apart.
    pub fn stock_rows(&self, ty: QuantType) -> Vec<Row> {
        let of_class =
            |fallback| self.target.stock(ty, fallback).iter().map(move |(&j, &setting)| Row { fallback, j, setting });
        [false, true].into_iter().flat_map(of_class).filter(|_| !self.target.native_fp4(ty)).collect()
    }

    pub fn stock_table(&self, ty: QuantType) -> Result<BuiltTable> {
        self.table(ty, Edited::new(self.tree), &self.stock_rows(ty))
    }

    /// The table as `source` has it.
    pub fn table(&self, ty: QuantType, mut source: Edited, exported: &[Row]) -> Result<BuiltTable> {
        let rows = exported.iter().map(|row| (ty, *row)).collect_vec();
        self.export_rows(&mut source, &rows);
        let instance = format!("#include \"template-instances/mmq-instance-{}.cu\"\n", ty.name().to_lowercase());
        source.write("instance.inc", instance);
        let edits = source.changed.iter().flat_map(|(name, text)| [name.as_str(), text]);
        let own = overlay::own_texts("table.cu").chain(overlay::own_texts("rows.cu"));
        let key = format!("table-{ty}-{}", digest(edits.chain(own.map(|text| text as &str))));

        let build = || {
            overlay::observe_launches(&mut source)?;
            overlay::skip_dead_kernels(&mut source, self.target.arch)?;
            let moe = source.changed.contains_key(&moe_instance_name(ty)).then(|| cuda_path(&moe_instance_name(ty)));
            let units = [overlay::own_path("table.cu")].into_iter().chain(moe).collect_vec();
            let folder = overlay::write(&source)?;
            let objects = (0..units.len()).map(|index| format!("{index}.o")).collect_vec();
            let compile = |(unit, object): (&String, &String)| {
                let _turn = self.cores.take(self.rank(ty));
                self.compile(folder.path(), unit, Language::Gpu, object)
            };
            let logs: Vec<String> = turns::each(units.iter().zip(&objects), compile).into_iter().try_collect()?;
            self.link(folder.path(), &objects, false, "table.so")?;
            let module = folder.path().join("table.so");
            let resources = if rows.is_empty() { Vec::new() } else { self.resources(&module, &logs[0], &rows)? };
            Ok((folder, "table.so", exported.iter().copied().zip(resources).collect()))
        };
        self.cache.get_or_build(&key, build).with_context(|| format!("cannot build the {ty} table"))
    }
}
