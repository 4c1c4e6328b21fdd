//! A tuning as edits to a tree, and those edits as patch files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::lever_of;
use crate::domain::{Choice, Patch, QuantType, Row, RowSet, RowTable, Rule, TableScope, Tuning, changed_widths};
use crate::upstream::dialect::Selector;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Target, Tree, diff};

/// What the patches are made from.
#[derive(Clone, Copy)]
pub struct Patcher<'a> {
    pub tree: &'a Tree,
    pub target: &'a Target,
    pub tuning: &'a Tuning,
    pub scope: TableScope,
}

/// One rule, and all the types that have it.
pub struct Pooled<'a> {
    pub rule: &'a Rule,
    pub types: Vec<QuantType>,
}

/// The files that a patch changes or adds, by name.
type Changed = BTreeMap<String, String>;

impl<'a> Patcher<'a> {
    /// The tree with `patches` applied.
    pub fn edited(&self, patches: &[Patch]) -> Result<Edited<'a>> {
        let mut source = Edited::new(self.tree);
        for patch in patches.iter().filter(|patch| self.patches().contains(patch)) {
            lever_of(*patch).edit(self, &mut source).with_context(|| format!("cannot write {}", patch.file_name()))?;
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

    fn patches(&self) -> Vec<Patch> {
        self.tuning.values().flat_map(|tuned| tuned.patches()).sorted().dedup().collect()
    }

    /// The different rules for `choice`; the one that the most types have comes first.
    pub fn rules(&self, choice: Choice) -> Vec<Pooled<'a>> {
        let by_type = self.tuning.iter().filter_map(|(ty, tuned)| Some((tuned.rules.get(&choice)?, *ty)));
        let pooled = by_type.into_group_map().into_iter().map(|(rule, types)| Pooled { rule, types });
        pooled.sorted_by_key(|pooled| (std::cmp::Reverse(pooled.types.len()), pooled.rule)).collect()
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

    /// The text of each patch that changes something.
    pub fn files(&self) -> Result<BTreeMap<Patch, String>> {
        let mut alone: BTreeMap<Patch, Changed> = BTreeMap::new();
        for patch in self.patches() {
            alone.insert(patch, self.edited(&[patch])?.changed);
        }
        let contexts = self.contexts(&alone)?;
        let mut files: BTreeMap<Patch, String> = BTreeMap::new();
        for (patch, changed) in &alone {
            for (name, after) in changed {
                let path = format!("{}{}", self.tree.prefix, cuda_path(name));
                let context = contexts.get(&(*patch, name.as_str())).copied().unwrap_or(MOST_CONTEXT);
                let section = diff::git_diff(&path, self.tree.cuda_file(name).ok(), after, context);
                files.entry(*patch).or_default().push_str(&section);
            }
        }
        Ok(files)
    }

    /// The lines of context of each patch in each file that another patch edits too.
    /// Patches that edit neighbouring lines get less, so that each applies with or without the other.
    fn contexts<'b>(&self, alone: &'b BTreeMap<Patch, Changed>) -> Result<BTreeMap<(Patch, &'b str), usize>> {
        let mut contexts = BTreeMap::new();
        for [(first, of_first), (second, of_second)] in alone.iter().array_combinations() {
            let names = of_first.keys().filter(|name| of_second.contains_key(*name)).collect_vec();
            if names.is_empty() {
                continue;
            }
            let both = self.edited(&[*first, *second])?;
            for name in names {
                let (before, together) = (self.tree.cuda_file(name)?, both.text(name)?);
                let (one, other) = (of_first[name].as_str(), of_second[name].as_str());
                let fits = |context: &usize| {
                    [[one, other], [other, one]]
                        .iter()
                        .all(|order| diff::apply_in_turn(before, order, *context, together))
                };
                let context = (1..=MOST_CONTEXT).rev().find(fits).with_context(|| {
                    format!(
                        "{first}.patch and {second}.patch edit the same lines of {name}; choose fewer with --levers"
                    )
                })?;
                for patch in [*first, *second] {
                    let least = contexts.entry((patch, name.as_str())).or_insert(context);
                    *least = context.min(*least);
                }
            }
        }
        Ok(contexts)
    }
}

/// What git writes.
const MOST_CONTEXT: usize = 3;
