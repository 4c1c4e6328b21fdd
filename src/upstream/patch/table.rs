//! `table.patch`: the rows that dense and MoE share.

use anyhow::Result;

use super::Patcher;
use crate::domain::{TableScope, changed_widths};
use crate::upstream::dialect::FALLBACK_LIMIT;
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::table::{RowEdit, Table, file_name};

const SELECTOR: &str = "ggml_cuda_mmq_get_config";

fn row_edits(patcher: &Patcher) -> Vec<RowEdit> {
    let mut edits = Vec::new();
    for (ty, fallback, class) in patcher.classes() {
        let Some(rows) = &class.table else { continue };
        let layout = &patcher.target.types[&ty].layout;
        let edit = |j: u32| RowEdit { ty, j, fallback, setting: rows.get(&j).copied(), layout: layout.clone() };
        edits.extend(changed_widths(patcher.target.stock(ty, fallback), rows).map(edit));
    }
    edits
}

/// The table that takes the edits: the serving one, or a new one in front of it.
fn destination(Patcher { target, scope, .. }: &Patcher) -> Table {
    let serving = &target.tables[0];
    if target.owns_table() || *scope == TableScope::Family {
        return serving.clone();
    }
    Table::empty(target.arch.generation(), &format!("{}(type, J, fallback)", serving.function), Some(&serving.function))
}

/// The file name and text of the tuned table.
pub fn tuned_table(patcher: &Patcher) -> (String, String) {
    let table = destination(patcher);
    (file_name(&table.name), table.render(&row_edits(patcher)))
}

pub(super) fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    if row_edits(patcher).is_empty() {
        return Ok(());
    }
    let (name, text) = tuned_table(patcher);
    source.write(&name, text);

    let (table, serving, arch) = (destination(patcher), &patcher.target.tables[0], patcher.target.arch);
    if table.name != serving.name {
        let (old, new) =
            (format!("return {}(…);", serving.function), format!("return {}(type, J, fallback);", table.function));
        let (host, device) = (arch.compiled_test(), arch.device_test());
        source.insert_after(
            "mmq.cuh",
            Scope::File,
            &format!("#include \"{}\"", file_name(&serving.name)),
            &format!("#include \"{name}\""),
        )?;
        source.insert_before("mmq.cuh", Scope::Function(SELECTOR), &old, &format!("if ({host}) {{\n    {new}\n}}"))?;
        source.insert_before(
            "mmq.cuh",
            Scope::DeviceFunction(SELECTOR),
            &old,
            &format!("#if {device}\n{new}\n#else"),
        )?;
        source.insert_after("mmq.cuh", Scope::DeviceFunction(SELECTOR), &old, &format!("#endif // {device}"))?;
    }
    if patcher.target.dialect.pairs_share_limit && splits_a_pair(patcher) {
        let launch = Scope::Function("launch_mul_mat_q");
        source.remove("mmq.cuh", launch, FALLBACK_LIMIT)?;
        source.replace("mmq.cuh", launch, "(mul_mat_q<type, J, false", "(mul_mat_q<type, J, fallback")?;
    }
    Ok(())
}

/// Whether the two fallback variants of some J come to need different amounts of shared memory.
fn splits_a_pair(Patcher { target, tuning, .. }: &Patcher) -> bool {
    tuning.iter().any(|(&ty, tuned)| {
        let [plain, fallback] =
            [false, true].map(|f| tuned.classes[usize::from(f)].table.as_ref().unwrap_or(target.stock(ty, f)));
        let differs = |j: u32, a, b| target.shared_bytes(ty, j, a) != target.shared_bytes(ty, j, b);
        plain.iter().any(|(j, setting)| fallback.get(j).is_some_and(|twin| differs(*j, *setting, *twin)))
    })
}
