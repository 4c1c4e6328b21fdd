//! Builds the modules that hold MMQ kernels: candidate rows, and one type's whole table.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;
use rayon::prelude::*;

use super::{Builder, Language, Rejected, Resources, overlay};
use crate::upstream::edit::Edited;
use crate::upstream::patch::moe_instance_name;
use crate::upstream::table::{RowEdit, file_name};
use crate::upstream::tree::{cuda_path, digest};
use crate::upstream::{QuantType, Row};

/// Parsing the headers takes as long as compiling five kernels, so a module holds as many as leave no core idle.
const ROWS_PER_MODULE: [usize; 2] = [5, 24];

/// A candidate's module and resources, or the compiler's complaint.
pub type BuiltRow = Result<(PathBuf, Resources), String>;

impl Builder<'_> {
    /// Builds the rows that the cache lacks, in parallel. `progress` hears how many more are done,
    /// and can end the build with an error.
    pub fn rows(
        &self,
        ty: QuantType,
        rows: &[Row],
        progress: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<BTreeMap<Row, BuiltRow>> {
        let mut built: BTreeMap<Row, BuiltRow> =
            rows.iter().filter_map(|row| Some((*row, Ok(self.cache.get(&row_key(ty, *row))?)))).collect();
        progress(built.len())?;
        let missing = rows.iter().copied().filter(|row| !built.contains_key(row)).collect_vec();
        let per_core = missing.len() * self.types_at_once / rayon::current_num_threads();
        let modules = pack(missing, per_core.clamp(ROWS_PER_MODULE[0], ROWS_PER_MODULE[1]));
        let results: Vec<_> = modules
            .par_iter()
            .with_max_len(1)
            .map(|rows| self.build_or_split(ty, rows).and_then(|built| progress(rows.len()).map(|()| built)))
            .collect::<Result<_>>()?;
        built.extend(results.into_iter().flatten());
        Ok(built)
    }

    /// A row that does not compile must not take the others of its module with it.
    fn build_or_split(&self, ty: QuantType, rows: &[Row]) -> Result<Vec<(Row, BuiltRow)>> {
        match (self.module(ty, rows).map_err(|error| error.downcast::<Rejected>()), rows) {
            (Ok(built), _) => Ok(built),
            (Err(Err(error)), _) => Err(error),
            (Err(Ok(Rejected(complaint))), [row]) => Ok(vec![(*row, Err(complaint))]),
            (Err(Ok(_)), _) => {
                let (first, second) = rows.split_at(rows.len() / 2);
                let (first, second) =
                    rayon::join(|| self.build_or_split(ty, first), || self.build_or_split(ty, second));
                Ok([first?, second?].concat())
            }
        }
    }

    fn module(&self, ty: QuantType, rows: &[Row]) -> Result<Vec<(Row, BuiltRow)>> {
        let of_type = self.target.types.get(&ty).with_context(|| format!("{ty} has no MMQ rows"))?;
        let enumerator = ty.enumerator();
        let mut source = Edited::new(self.tree);
        overlay::observe_launches(&mut source)?;
        // With no other rows in sight, the other fallback variant of each J compiles to a stub.
        // Native FP4 kernels also read the table behind their own, so that one keeps the type.
        for (depth, table) in self.target.tables.iter().enumerate() {
            let emptied = table.filtered(|entry| depth > 0 && of_type.native_fp4 && entry.enumerator == enumerator);
            let edits = rows.iter().filter(|_| depth == 0).map(|row| RowEdit::set(ty, *row, &of_type.layout));
            source.write(&file_name(&table.name), emptied.render(&edits.collect_vec()));
        }
        let has_precision = source.text("mmq.cuh")?.contains("prec_src1");
        let precision = if of_type.native_fp4 && has_precision { ", GGML_PREC_Q4" } else { "" };
        let lines = rows.iter().map(|row| format!("MT_ROW({enumerator}, {}, {}, {precision})\n", row.j, row.fallback));
        source.write("rows.inc", lines.collect());

        let folder = overlay::write(&source)?;
        let log = self.compile(folder.path(), &overlay::own_path("rows.cu"), Language::GpuRows, "rows.o")?;
        self.link(folder.path(), &["rows.o".into()], false, "rows.so")?;
        let module = folder.path().join("rows.so");
        let found = self.compiler.resources(&module, &log)?;
        let resources = |row: &Row| {
            found.get(&(row.fallback, row.j)).cloned().with_context(|| format!("{ty} {row} compiled to no kernel"))
        };
        let resources: Vec<Resources> = rows.iter().map(resources).try_collect()?;
        let path = self.cache.put(&module, rows.iter().map(|row| row_key(ty, *row)).zip(&resources))?;
        Ok(rows.iter().zip(resources).map(|(row, resources)| (*row, Ok((path.clone(), resources)))).collect())
    }

    /// One type's MMQ as `source` has it, tile selector and padding included.
    pub fn table(&self, ty: QuantType, mut source: Edited) -> Result<PathBuf> {
        let edits = source.changed.iter().flat_map(|(name, text)| [name.as_str(), text]);
        let key =
            format!("table-{ty}-{}", digest(edits.chain(overlay::own_texts("table.cu").map(|text| text as &str))));
        let build = || {
            overlay::observe_launches(&mut source)?;
            let instance = format!("template-instances/mmq-instance-{}.cu", ty.name().to_lowercase());
            let mut units = vec![cuda_path(&instance), overlay::own_path("table.cu")];
            units
                .extend(source.changed.contains_key(&moe_instance_name(ty)).then(|| cuda_path(&moe_instance_name(ty))));
            let folder = overlay::write(&source)?;
            let objects = (0..units.len()).map(|index| format!("{index}.o")).collect_vec();
            let compile =
                |(unit, object): (&String, &String)| self.compile(folder.path(), unit, Language::Gpu, object).map(drop);
            units.par_iter().zip(&objects).with_max_len(1).try_for_each(compile)?;
            self.link(folder.path(), &objects, false, "table.so")?;
            Ok((folder, "table.so"))
        };
        self.cache.get_or_build(&key, build).with_context(|| format!("cannot build the {ty} table"))
    }
}

fn row_key(ty: QuantType, row: Row) -> String {
    format!("{ty}-{row}-{}", &digest(overlay::own_texts("rows.cu"))[..8])
}

/// Deals the rows into modules, each with at most one row per key.
///
/// The two fallback variants of a J share a module only with equal threads and I, since the first
/// launch of either sets the shared-memory limit of both.
fn pack(mut rows: Vec<Row>, most: usize) -> Vec<Vec<Row>> {
    rows.sort_by_key(|row| (row.setting.nthreads, row.setting.i, row.setting, row.j));
    let clash = |a: &Row, b: &Row| {
        a.j == b.j
            && (a.fallback == b.fallback || (a.setting.nthreads, a.setting.i) != (b.setting.nthreads, b.setting.i))
    };
    let mut modules: Vec<Vec<Row>> = Vec::new();
    for row in rows {
        match modules.iter_mut().find(|module| module.len() < most && !module.iter().any(|other| clash(&row, other))) {
            Some(module) => module.push(row),
            None => modules.push(vec![row]),
        }
    }
    // The costliest go first, so that none starts when the other cores are already done.
    modules.sort_by_key(|module| {
        std::cmp::Reverse(module.iter().map(|row| (row.j + 32) << u32::from(row.setting.stream_k)).sum::<u32>())
    });
    modules
}
