//! Tunings that use every edit that a patch can make, and the size of a patch.

use mmq_tune::domain::{Policy, QuantType, RowSet, RowTable, Rows, Setting, StreamK, TableScope, Tuning};
use mmq_tune::levers::{self, Part, Patcher, Space};
use mmq_tune::upstream::{Target, Tree, legal};

/// Gives `types` every rule and table that the tree's levers offer: as many different rules as a part may have,
/// each with as many conditions as a rule may have.
pub fn everything(tree: &Tree, target: &Target, types: &[QuantType]) -> Tuning {
    let policy = levers::usable(tree, target, &Policy::default()).0;
    let space = Space { target, policy: &policy };
    let mut tuning = Tuning::new();
    for part in space.parts() {
        for (index, ty) in types.iter().filter(|ty| part.types.contains(ty)).enumerate() {
            let tuned = tuning.entry(*ty).or_default();
            for form in &part.rules {
                let variant = part.most_rules.map_or(index, |most| index % most);
                let mut rule = form.widest(form.values[variant % form.values.len()]);
                let optional = form.bounds.iter().filter(|bound| !bound.is_required).take(3);
                for bound in form.bounds.iter().filter(|bound| bound.is_required).chain(optional) {
                    let value = bound.values[variant % bound.values.len()];
                    rule = rule.with_bound(bound.quantity, bound.comparison, Some(value));
                }
                tuned.rules.insert(form.choice, rule);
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
            rows.insert(32, Setting { occupancy: 2, stream_k: StreamK::Filled, ..rows[&32] });
        }
    }
    Some((RowSet { table, fallback: false }, rows))
}

/// A maintainer reads every line but the rows of a table.
#[track_caller]
pub fn assert_is_small(name: &str, patch: &str) {
    let is_row = |line: &str| {
        line.contains("CASE(GGML_TYPE_")
            || line.contains(" return {{{")
            || line.contains("if (type == GGML_TYPE_") && line.contains("&& J == ")
    };
    let lines = patch.lines().filter(|line| line.starts_with('+') && !line.starts_with("+++") && !is_row(line)).count();
    let files = patch.matches("diff --git").count();
    assert!(lines <= 100 && files <= 6, "{name} adds {lines} lines to {files} files:\n{patch}");
}

/// The patches that a sweep of all types writes if every lever takes as many rules as it may.
pub fn assert_the_longest_are_small(tree: &Tree) {
    for arch in ["sm_90", "gfx1100"] {
        let target = super::model_gpu::target(tree, arch);
        let types: Vec<QuantType> = target.small_batches.types.iter().copied().chain(QuantType::floats()).collect();
        let tuning = everything(tree, &target, &types);
        let patcher = Patcher { tree, target: &target, tuning: &tuning, scope: TableScope::Generation };
        for (patch, text) in patcher.files().unwrap() {
            assert_is_small(&format!("{patch}.patch for {arch}"), &text);
        }
    }
}
