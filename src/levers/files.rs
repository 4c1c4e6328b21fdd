//! The tunings of one or more generations as patch files, of which any subset applies.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Patcher, Stock, table};
use crate::domain::Patch;
use crate::upstream::diff::{self, MOST_CONTEXT};
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;

impl Stock {
    /// The text of each patch that changes something. There is one of `runs` for each generation.
    pub fn patches(&self, runs: &[Patcher]) -> Result<BTreeMap<Patch, String>> {
        table::check_are_apart(runs)?;
        let mut alone: BTreeMap<Patch, Edited> = BTreeMap::new();
        let changed = changed_patches(runs);
        for &patch in changed.iter().filter(|own| changed.iter().all(|other| other == *own || !other.holds(**own))) {
            alone.insert(patch, self.with_files(runs, &[patch])?);
        }
        let contexts = self.contexts(runs, &alone)?;
        let mut files: BTreeMap<Patch, String> = BTreeMap::new();
        for (patch, edited) in &alone {
            for name in edited.changed.keys().merge(&edited.removed) {
                let path = format!("{}{}", self.found.prefix, cuda_path(name));
                let context = contexts.get(&(*patch, name.as_str())).copied().unwrap_or(MOST_CONTEXT);
                let section = diff::git_diff(&path, self.found.cuda_file(name).ok(), edited.text(name).ok(), context);
                files.entry(*patch).or_default().push_str(&section);
            }
        }
        Ok(files)
    }

    /// The tree with the changes that the files of `patches` hold.
    fn with_files(&self, runs: &[Patcher], patches: &[Patch]) -> Result<Edited<'_>> {
        let mut held = changed_patches(runs);
        held.retain(|own| patches.iter().any(|patch| patch.holds(*own)));
        self.edited(runs, &held)
    }

    /// The lines of context of each patch in each file that another patch edits too.
    /// Patches that edit neighbouring lines get less, so that each applies with or without the other.
    fn contexts<'a>(
        &self,
        runs: &[Patcher],
        alone: &'a BTreeMap<Patch, Edited>,
    ) -> Result<BTreeMap<(Patch, &'a str), usize>> {
        let mut contexts = BTreeMap::new();
        for [(first, of_first), (second, of_second)] in alone.iter().array_combinations() {
            let names = of_first.changed.keys().filter(|name| of_second.changed.contains_key(*name)).collect_vec();
            if names.is_empty() {
                continue;
            }
            let both = self.with_files(runs, &[*first, *second])?;
            for name in names {
                let (before, together) = (self.found.cuda_file(name)?, both.text(name)?);
                let (one, other) = (of_first.text(name)?, of_second.text(name)?);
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

fn changed_patches(runs: &[Patcher]) -> Vec<Patch> {
    runs.iter().flat_map(Patcher::changed_patches).sorted().dedup().collect()
}
