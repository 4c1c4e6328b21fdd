//! One generation's tuning as edits to a tree.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Knob, lever_of};
use crate::domain::{
    Patch, QuantType, Row, RowSet, RowTable, SharedRule, TableScope, Tuning, TypeTuning, changed_widths, shared_rules,
};
use crate::upstream::dialect::Selector;
use crate::upstream::edit::Edited;
use crate::upstream::{Target, Tree};

/// What the patches are made from.
#[derive(Clone, Copy)]
pub struct Patcher<'a> {
    /// The bare one.
    pub tree: &'a Tree,
    pub target: &'a Target,
    /// With any standing rules and rows that are to stay.
    pub tuning: &'a Tuning,
    pub scope: TableScope,
}

impl<'a> Patcher<'a> {
    /// The tree with `patches` applied, for this generation alone.
    pub fn edited(&self, patches: &[Patch]) -> Result<Edited<'a>> {
        let mut source = Edited::new(self.tree);
        for patch in patches.iter().filter(|patch| self.patches().contains(patch)) {
            lever_of(*patch)
                .edit(&[*self], &mut source)
                .with_context(|| format!("cannot write {}", patch.file_name()))?;
        }
        Ok(source)
    }

    /// Where the selector has no width, `moe.patch` adds one to the arguments of every launch.
    fn changes_every_launch(&self) -> bool {
        self.target.dialect.selector == Selector::Tokens && self.patches().contains(&Patch::Moe)
    }

    /// The tree with only those patches that reach the kernels of the shared table.
    pub fn edited_for_shared_rows(&self) -> Result<Edited<'a>> {
        self.edited(if self.changes_every_launch() { &[Patch::Table, Patch::Moe] } else { &[Patch::Table] })
    }

    /// The shared table's rows of `ty` for each J whose kernels are not stock's.
    pub fn rows_to_rebuild(&self, ty: QuantType) -> Vec<Row> {
        let (mut rows, mut widths) = (Vec::new(), BTreeSet::new());
        for set @ RowSet { fallback, .. } in RowTable::Shared.sets() {
            let stock = self.target.stock(ty, fallback);
            let tuned = self.tuning.get(&ty).and_then(|tuned| tuned.rows.get(&set)).unwrap_or(stock);
            rows.extend(tuned.iter().map(|(&j, setting)| Row { fallback, j, setting: setting.in_table() }));
            widths.extend(changed_widths(stock, tuned));
        }
        rows.retain(|row| self.changes_every_launch() || widths.contains(&row.j));
        rows
    }

    pub fn patches(&self) -> Vec<Patch> {
        self.tuning.values().flat_map(|tuned| tuned.patches()).sorted().dedup().collect()
    }

    /// Those in which the tuning differs from the standing one.
    pub fn changed_patches(&self) -> Vec<Patch> {
        let none = TypeTuning::STOCK;
        let of_type = |ty: &QuantType| self.tuning.get(ty).unwrap_or(&none).patches_unlike(self.target.standing(*ty));
        self.tuning.keys().chain(self.target.standing.keys()).flat_map(of_type).sorted().dedup().collect()
    }

    /// The first that holds decides.
    pub fn rules(&self, knob: &Knob) -> Vec<SharedRule> {
        shared_rules(self.tuning, knob.name)
    }

    /// Every row that the tuning has in `table`.
    pub fn rows(&self, table: RowTable) -> Vec<(QuantType, Row)> {
        let mut all = Vec::new();
        for (ty, tuned) in self.tuning {
            for (set, rows) in tuned.rows.iter().filter(|(set, _)| set.table == table) {
                all.extend(rows.iter().map(|(&j, &setting)| (*ty, Row { fallback: set.fallback, j, setting })));
            }
        }
        all
    }
}
