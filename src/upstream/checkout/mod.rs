//! Puts patches into a checkout and takes them out again. Nothing else writes to a user's tree.
//!
//! The `record` in a checkout says which patches may be in it, and the `survey` finds out which really are. The
//! sources always have the last word, so it does not matter whether a kill, git or an editor changed them last.
//! A `plan` says what the files should become, and `write` makes them so.

mod diff;
pub(super) mod line_ends;
mod plan;
mod record;
mod stack;
mod survey;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Sources, Tree};
use crate::domain::Patch;
use line_ends::LineEnds;
use record::{Entry, Record};
use survey::Survey;

pub use plan::{Plan, RunPatches, names};
pub use record::Origin;
pub use stack::{Restack, Restacker};
pub use write::Locked;

/// A tree's files, by path below ggml's root.
type Files = BTreeMap<String, String>;

/// The files to write, or with `None` to remove, by path from the folder that the user named.
pub type Changes = BTreeMap<String, Option<String>>;

/// Reads a checkout as if it had neither a run's patches nor those that `apply` has recorded in it.
pub struct Checkout<'a> {
    tree: &'a Tree,
    patches: &'a BTreeMap<Patch, String>,
    recorded: Vec<Entry>,
    unrecorded: Vec<Entry>,
    unpatched: Files,
}

impl<'a> Checkout<'a> {
    /// A damaged record or patch is passed over, so that `emit` can still write the patch again.
    pub fn new(tree: &'a Tree, patches: &'a BTreeMap<Patch, String>) -> Checkout<'a> {
        let record = Record::read(tree).inspect_err(|error| crate::note(&format!("warning: {error:#}")));
        let recorded = record.unwrap_or_default().patches;
        let unrecorded = patches.iter().flat_map(|(patch, text)| Entry::unrecorded(*patch, text)).collect_vec();
        let unpatched = Survey::new(&tree.files, &recorded, &unrecorded).base;
        Checkout { tree, patches, recorded, unrecorded, unpatched }
    }

    /// Leaves in place the recorded patches that were already there when `sources` were measured.
    pub fn measured_as(self, sources: &Sources) -> Checkout<'a> {
        let survey = Survey::above(sources, &self.tree.files, &self.recorded, &self.unrecorded);
        Checkout { unpatched: survey.base, ..self }
    }

    /// The tree without the patches.
    pub fn unpatched(&self) -> Result<Tree> {
        let unpatched = Tree::new(self.tree.root.clone(), &self.tree.prefix, self.unpatched.clone())?;
        Ok(Tree { commit: self.tree.commit.clone(), ..unpatched })
    }

    /// What one patch changes in a tree that has none of it.
    pub fn changes_of(tree: &Tree, patch: Patch, text: &str) -> Result<Changes> {
        Ok(changes_to(tree, &patched(&tree.files, &[Entry::unrecorded(patch, text)?])?))
    }

    /// Whether `patches` apply in turn to a tree that has none of them.
    pub fn takes(tree: &Tree, patches: &BTreeMap<Patch, String>) -> bool {
        let entries: Result<Vec<Entry>> = patches.iter().map(|(patch, text)| Entry::unrecorded(*patch, text)).collect();
        entries.and_then(|entries| patched(&tree.files, &entries)).is_ok()
    }

    /// The tree with exactly `wanted` of the run's patches.
    pub fn with_patches(&self, wanted: &BTreeSet<Patch>) -> Result<Tree> {
        Tree::new(self.tree.root.clone(), &self.tree.prefix, self.files_with(wanted)?)
    }

    /// What to change so that exactly `wanted` of the run's patches are applied.
    pub fn changes(&self, wanted: &BTreeSet<Patch>) -> Result<Changes> {
        Ok(changes_to(self.tree, &self.files_with(wanted)?))
    }

    fn files_with(&self, wanted: &BTreeSet<Patch>) -> Result<Files> {
        let chosen = self.patches.iter().filter(|(patch, _)| wanted.contains(patch));
        let entries: Vec<Entry> = chosen.map(|(patch, text)| Entry::unrecorded(*patch, text)).try_collect()?;
        patched(&self.unpatched, &entries)
    }
}

/// `files` with each of `entries` applied in turn.
fn patched(files: &Files, entries: &[Entry]) -> Result<Files> {
    let mut files = files.clone();
    for Entry { patch, file, .. } in entries {
        file.apply(&mut files).with_context(|| format!("{} does not apply", patch.file_name()))?;
    }
    Ok(files)
}

/// What turns `tree` into `wanted`. A file that differs only in its line ends is left as it is.
fn changes_to(tree: &Tree, wanted: &Files) -> Changes {
    let mut changes = Changes::new();
    for path in wanted.keys().merge(tree.files.keys()).dedup() {
        let is_same = match (tree.files.get(path), wanted.get(path)) {
            (Some(old), Some(new)) => LineEnds::are_all_that_differs(old, new),
            _ => false,
        };
        if !is_same {
            changes.insert(format!("{}{path}", tree.prefix), wanted.get(path).cloned());
        }
    }
    changes
}
