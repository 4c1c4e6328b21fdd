//! The patches of several runs in one checkout. Those of different generations edit the same lines, so each run's are
//! written again for the tree that has the runs below it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::record::{Entry, Origin};
use super::{Files, patched};
use crate::domain::Patch;
use crate::upstream::{Arch, Tree};

/// Asks for patches that do to `below` what a run's have done between `before` and `after`.
pub struct Restack<'a> {
    pub before: Tree,
    pub after: Tree,
    pub archs: &'a [Arch],
    pub below: Tree,
    pub archs_below: &'a [Arch],
}

/// Only the levers can answer that.
pub type Restacker = fn(Restack) -> Result<BTreeMap<Patch, String>>;

/// The patches of one run.
pub struct Layer {
    /// `None` for patches that are known only from the run folder.
    pub origin: Option<Origin>,
    pub entries: Vec<Entry>,
    /// What they apply to.
    pub before: Files,
}

impl Layer {
    /// The layers of a checkout that has `entries` on top of `base`, in this order.
    pub fn all(base: &Files, entries: &[Entry]) -> Vec<Layer> {
        let (mut layers, mut before) = (Vec::new(), base.clone());
        for of_run in entries.chunk_by(|a, b| a.origin == b.origin) {
            layers.push(Layer { origin: of_run[0].origin.clone(), entries: of_run.to_vec(), before: before.clone() });
            before = patched(&before, of_run).unwrap_or(before);
        }
        layers
    }

    pub fn archs(&self) -> Vec<Arch> {
        self.origin.as_ref().map_or_else(Vec::new, Origin::archs)
    }

    /// Its entries for `below`.
    fn restacked(&self, tree: &Tree, below: &Files, archs_below: &[Arch], restack: Restacker) -> Result<Vec<Entry>> {
        let as_tree = |files: Files| Tree::new(tree.root.clone(), &tree.prefix, files);
        let (before, after) = (as_tree(self.before.clone())?, as_tree(patched(&self.before, &self.entries)?)?);
        let texts =
            restack(Restack { before, after, archs: &self.archs(), below: as_tree(below.clone())?, archs_below })?;
        let rewritten = |entry: &Entry| {
            if !entry.patch.is_of_sweep() {
                let remedy =
                    || format!("{} edits the same lines; `mmq-tune merge` joins the runs", entry.patch.file_name());
                return patched(below, std::slice::from_ref(entry)).map(|_| entry.clone()).with_context(remedy);
            }
            let remedy = || format!("{} cannot be read back; `mmq-tune emit` writes it again", entry.patch.file_name());
            let text = texts.get(&entry.patch).with_context(remedy)?;
            entry.rewritten_as(text, below)
        };
        self.entries.iter().map(rewritten).collect()
    }
}

/// The entries that put `layers` on top of `base`. `others` are the architectures of all runs that the checkout
/// has or had.
pub fn stacked(tree: &Tree, base: &Files, layers: &[Layer], others: &[Arch], restack: Restacker) -> Result<Vec<Entry>> {
    let (mut entries, mut below, mut archs_below) = (Vec::new(), base.clone(), Vec::new());
    for layer in layers.iter().filter(|layer| !layer.entries.is_empty()) {
        let archs = layer.archs();
        // Two runs for one generation lie on each other only by force, and as they are.
        let is_among_others = !archs.is_empty() && others.iter().any(|other| !shares_generation(&archs, &[*other]));
        let own = if below != layer.before && is_among_others && !shares_generation(&archs, &archs_below) {
            let restacked = layer.restacked(tree, &below, &archs_below, restack);
            restacked
                .with_context(|| format!("the patches for {} cannot join the others", archs.iter().join(" and ")))?
        } else {
            layer.entries.clone()
        };
        below = patched(&below, &own)?;
        entries.extend(own);
        archs_below.extend(archs);
    }
    Ok(entries)
}

pub fn shares_generation(some: &[Arch], others: &[Arch]) -> bool {
    some.iter().any(|arch| others.iter().any(|other| other.generation() == arch.generation()))
}
