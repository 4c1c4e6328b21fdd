//! Tunings that use every edit that a patch can make, and the size of a patch.

use std::collections::BTreeMap;

use mmq_tune::domain::{Patch, Policy, QuantType, RowSet, RowTable, Rows, Setting, StreamK, TableScope, Tuning};
use mmq_tune::levers::{self, MOST_NAMED_TYPES, Part, Patcher, Space, Stock};
use mmq_tune::upstream::{Target, Tree, legal};

pub fn patchers<'a>(tree: &'a Tree, runs: &'a [(Target, Tuning)]) -> Vec<Patcher<'a>> {
    runs.iter().map(|(target, tuning)| Patcher { tree, target, tuning, scope: TableScope::Generation }).collect()
}

/// The patches that give `tree` the tuning of each generation.
pub fn patches_of(tree: &Tree, runs: &[(Target, Tuning)]) -> BTreeMap<Patch, String> {
    let stock = Stock::new(tree.clone());
    stock.patches(&patchers(&stock.bare, runs)).unwrap()
}

/// Gives `types` every rule and table that the tree's levers offer: two different rules for each knob, each
/// with as many conditions as a rule may have.
pub fn everything(tree: &Tree, target: &Target, types: &[QuantType]) -> Tuning {
    with_optional_bounds(3, tree, target, types)
}

/// The same with only the conditions that a rule must have, so that it reaches as far as any can.
#[cfg(feature = "hip")]
pub fn widest(tree: &Tree, target: &Target, types: &[QuantType]) -> Tuning {
    with_optional_bounds(0, tree, target, types)
}

fn with_optional_bounds(count: usize, tree: &Tree, target: &Target, types: &[QuantType]) -> Tuning {
    let policy = levers::usable(tree, target, &Policy::default()).0;
    let space = Space { target, policy: &policy };
    let mut tuning = Tuning::new();
    for part in space.parts() {
        for (index, ty) in types.iter().filter(|ty| part.types.contains(ty)).enumerate() {
            let tuned = tuning.entry(*ty).or_default();
            for form in part.forms_of(*ty) {
                let variant = usize::from(index >= MOST_NAMED_TYPES || (index == 1 && types.len() <= MOST_NAMED_TYPES));
                let mut rule = form.widest(form.values[variant % form.values.len()]);
                let optional = form.bounds.iter().filter(|bound| !bound.is_required).take(count);
                for bound in form.bounds.iter().filter(|bound| bound.is_required).chain(optional) {
                    let value = bound.values[variant % bound.values.len()];
                    rule = rule.with_bound(bound.quantity, bound.comparison, Some(value));
                }
                tuned.rules.insert(form.knob.name, vec![rule]);
            }
            tuned.rows.extend(rows(&space, &part, *ty));
        }
    }
    tuning
}

fn rows(space: &Space, part: &Part, ty: QuantType) -> Option<(RowSet, Rows)> {
    let (target, table) = (space.target, part.rows.filter(|_| !space.target.native_fp4(ty))?);
    let small =
        |j: u32| Some((j, legal::geometries(target, ty, false, j).into_iter().find(|setting| setting.i == 64)?));
    let mut rows: Rows = [16, 32].into_iter().filter_map(small).collect();
    if table == RowTable::Shared {
        rows = target.stock(ty, false).range(..=32).map(|(j, setting)| (*j, *setting)).chain(small(16)).collect();
        if space.allows(mmq_tune::domain::LeverName::StreamK) && target.matrix_cores {
            rows.insert(32, Setting { occupancy: 2, stream_k: StreamK::On, ..rows[&32] });
        }
    }
    Some((RowSet { table, fallback: false }, rows))
}

/// A maintainer reads every line but the rows of a table.
fn lines_to_read(patch: &str) -> usize {
    let is_row =
        |line: &str| line.contains("    CASE(") || line.contains("if (type == GGML_TYPE_") && line.contains("&& J == ");
    patch.lines().filter(|line| line.starts_with('+') && !line.starts_with("+++") && !is_row(line)).count()
}

#[track_caller]
fn assert_is_within(most_lines: usize, name: &str, patch: &str) {
    let (lines, files) = (lines_to_read(patch), patch.matches("diff --git").count());
    // Each of the four predicates that it may change has a header and a source. The callers and the conversion have one.
    let most_files = if name.starts_with("dispatch.patch") { 10 } else { 6 };
    assert!(lines <= most_lines && files <= most_files, "{name} adds {lines} lines to {files} files:\n{patch}");
}

#[track_caller]
pub fn assert_is_small(name: &str, patch: &str) {
    assert_is_within(if name == "dispatch.patch" { 140 } else { 120 }, name, patch);
}

/// The patches that a sweep of all types writes if every knob takes two rules.
pub fn assert_the_longest_are_small(tree: &Tree) {
    for arch in ["sm_90", "gfx1100"] {
        let target = super::model_gpu::target(tree, arch);
        let types: Vec<QuantType> = target.small_batches.types.iter().copied().chain(QuantType::floats()).collect();
        let tuning = everything(tree, &target, &types);
        for (patch, text) in patches_of(tree, &[(target, tuning)]) {
            let most_lines = if patch == Patch::Dispatch { 300 } else { 120 };
            assert_is_within(most_lines, &format!("{patch}.patch for {arch}"), &text);
        }
    }
}
