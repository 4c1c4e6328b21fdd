//! `table.patch`

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::domain::{RowSet, RowTable, TableScope, changed_widths};
use crate::levers::{Patcher, cpp};
use crate::upstream::dialect::{FALLBACK_LIMIT, LAUNCH};
use crate::upstream::edit::Edited;
use crate::upstream::table::{RowEdit, Table, file_name};
use crate::upstream::{Anchor, Target};

const GET_CONFIG: &str = "ggml_cuda_mmq_get_config";
const INCLUDE: Anchor = Anchor::in_file("mmq.cuh", "#include \"mmq-config-@.cuh\"");
const HOST_LOOKUP: Anchor = Anchor::in_function("mmq.cuh", GET_CONFIG, "return @(…);");
const DEVICE_LOOKUP: Anchor = Anchor::in_second_function("mmq.cuh", GET_CONFIG, "return @(…);");
const PLAIN_LIMIT: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "(mul_mat_q<type, J, false");
/// Where the tree falls back to another table for some Blackwell rows, before its lookup of that table proper.
const BLACKWELL_FALLBACK: &str = "ggml_cuda_mmq_get_config_ampere";

/// The places where the host and the device look the serving table up.
fn lookups(target: &Target) -> [Anchor<'_>; 2] {
    let serving = &target.tables[0].function;
    // RDNA 4m borrows the table of RDNA 3.5, whose own lookup follows.
    if target.arch.generation() == "rdna4-m" && target.tables[0].name == "rdna3-5" {
        return [HOST_LOOKUP, DEVICE_LOOKUP].map(|anchor| anchor.nth(1, 2).about(serving));
    }
    let matches = if serving == BLACKWELL_FALLBACK && target.dialect.has_precision { 2 } else { 1 };
    [HOST_LOOKUP, DEVICE_LOOKUP].map(|anchor| anchor.nth(matches, matches).about(serving))
}

pub fn anchors(target: &Target) -> Vec<Anchor<'_>> {
    let mut anchors = Vec::new();
    if !target.owns_table() {
        anchors.push(INCLUDE.about(&target.tables[0].name));
        anchors.extend(lookups(target));
    }
    anchors.extend(target.dialect.pairs_share_limit.then_some(PLAIN_LIMIT));
    anchors
}

fn row_edits(Patcher { target, tuning, .. }: &Patcher) -> Vec<RowEdit> {
    let mut edits = Vec::new();
    for (&ty, tuned) in tuning.iter() {
        for (&RowSet { fallback, .. }, rows) in tuned.rows.iter().filter(|(set, _)| set.table == RowTable::Shared) {
            for j in changed_widths(target.stock(ty, fallback), rows) {
                let layout = target.types[&ty].layout.clone();
                edits.push(RowEdit { ty, j, fallback, setting: rows.get(&j).copied(), layout });
            }
        }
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

/// Fails if one generation's patch edits a table that another has measured as its stock.
pub fn check_are_apart(generations: &[Patcher]) -> Result<()> {
    for [one, other] in generations.iter().permutations(2).filter_map(|pair| <[&Patcher; 2]>::try_from(pair).ok()) {
        let name = destination(one).name;
        ensure!(
            row_edits(one).is_empty() || other.target.tables.iter().all(|table| table.name != name),
            "the table.patch for {} edits {}, whose rows the run for {} has measured; apply the first, and sweep the second on top of it",
            one.target.arch,
            file_name(&name),
            other.target.arch
        );
    }
    Ok(())
}

pub fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    if row_edits(patcher).is_empty() {
        return Ok(());
    }
    let (target, table) = (patcher.target, destination(patcher));
    let (name, text) = tuned_table(patcher);
    source.write(&name, text);
    if table.name != target.tables[0].name {
        put_in_front(target, &table, source)?;
    }
    if target.dialect.pairs_share_limit && splits_a_pair(patcher) && source.has(FALLBACK_LIMIT) {
        source.remove(FALLBACK_LIMIT)?;
        source.replace(PLAIN_LIMIT, "(mul_mat_q<type, J, fallback")?;
    }
    Ok(())
}

/// Has the measured generation look `table` up in place of the serving one.
fn put_in_front(target: &Target, table: &Table, source: &mut Edited) -> Result<()> {
    let [host, device] = lookups(target);
    let (lookup, device_test) = (format!("return {}(type, J, fallback);", table.function), target.arch.device_test());
    source.insert_after(INCLUDE.about(&target.tables[0].name), &format!("#include \"{}\"", file_name(&table.name)))?;
    let case = format!("if ({}) {{\n    {lookup}\n}}", target.arch.compiled_test());
    source.insert_before(host, &cpp::where_compiled_code_is_known(target.arch, &case))?;
    source.insert_before(device, &format!("#if {device_test}\n{lookup}\n#else"))?;
    source.insert_after(device, &format!("#endif // {device_test}"))
}

/// Whether the two fallback variants of some J come to need different amounts of shared memory.
fn splits_a_pair(Patcher { target, tuning, .. }: &Patcher) -> bool {
    tuning.iter().any(|(&ty, tuned)| {
        let [plain, fallback] =
            RowTable::Shared.sets().map(|set| tuned.rows.get(&set).unwrap_or(target.stock(ty, set.fallback)));
        plain.iter().any(|(&j, &setting)| {
            fallback
                .get(&j)
                .is_some_and(|other| target.shared_bytes(ty, j, setting) != target.shared_bytes(ty, j, *other))
        })
    })
}
