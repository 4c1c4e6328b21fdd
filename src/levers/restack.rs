//! A run's patches, written again for a tree that has those of other generations.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{Patcher, Stock, table};
use crate::domain::{Patch, RowTable, TableScope, Tuning};
use crate::upstream::checkout::Restack;
use crate::upstream::{Arch, Target};

/// What a run's patches do for one generation.
struct Tuned {
    /// In the tree that they are written for now.
    target: Target,
    tuning: Tuning,
    scope: TableScope,
}

/// It reads the run's tuning from the tree that has its patches, so it needs no run folder.
pub fn restack(Restack { before, after, archs, below, archs_below }: Restack) -> Result<BTreeMap<Patch, String>> {
    let [before, after, below] = [before, after, below].map(Stock::new);
    let mut tuned: Vec<Tuned> = Vec::new();
    for &arch in archs.iter().unique_by(|arch| arch.generation()) {
        let [old, new, target] = [&before, &after, &below].map(|stock| stock.target(arch, arch.nominal_limits()));
        let (old, new, target) = (old?, new?, target?);
        if let Some((_, reason)) = new.unreadable.iter().find(|(patch, _)| !old.unreadable.contains_key(patch)) {
            bail!("{reason}");
        }
        ensure!(
            changed_rows(&old, &target).is_empty(),
            "another run's table.patch edits the rows that the run for {arch} has measured; sweep {arch} on top of it"
        );
        let is_in_place = new.tables[0].name == old.tables[0].name;
        let is_written = is_in_place && tuned.iter().any(|other| other.target.tables[0].name == new.tables[0].name);
        let mut tuning = new.standing.clone();
        for (ty, changed) in changed_rows(&old, &new).into_iter().filter(|_| !is_written) {
            tuning.entry(ty).or_default().rows.extend(changed.rows);
        }
        let scope = if is_in_place { TableScope::Family } else { TableScope::Generation };
        tuned.extend((!is_written || !tuning.is_empty()).then_some(Tuned { target, tuning, scope }));
    }
    let tree = &below.bare;
    let runs = tuned
        .iter()
        .map(|Tuned { target, tuning, scope }| Patcher { tree, target, tuning, scope: *scope })
        .collect_vec();
    for target in archs_below.iter().map(|arch: &Arch| below.target(*arch, arch.nominal_limits())) {
        let other = Patcher { tree, target: &target?, tuning: &Tuning::new(), scope: TableScope::default() };
        runs.iter().try_for_each(|run| table::check_are_apart(&[*run, other]))?;
    }
    below.patches(&runs)
}

/// The sets of rows in the shared table that `new` has and `old` has not.
fn changed_rows(old: &Target, new: &Target) -> Tuning {
    let mut tuning = Tuning::new();
    for (&ty, set) in new.types.keys().cartesian_product(RowTable::Shared.sets()) {
        let rows = new.stock(ty, set.fallback);
        if rows != old.stock(ty, set.fallback) {
            tuning.entry(ty).or_default().rows.insert(set, rows.clone());
        }
    }
    tuning
}
