//! A tree as stock, whichever of our patches have been merged into it.
//!
//! The rows of `table.patch` are then stock's like any others. Each other patch is taken out, which leaves the *bare*
//! tree that the levers know. Its rules are read back, and written again together with any new ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;

use super::standing::Standing;
use super::{ALL, Patcher, lever_of};
use crate::domain::{Patch, TableScope, Tuning};
use crate::upstream::cpp::has_same_tokens;
use crate::upstream::edit::Edited;
use crate::upstream::{Arch, Limits, Target, Tree};

pub struct Stock {
    /// As it is. The patches are for this.
    pub found: Tree,
    /// The harness is built from this.
    pub bare: Tree,
    standing: BTreeMap<Patch, Standing>,
    /// One for each generation that has standing rules or rows.
    tuned: Vec<Target>,
    /// What is wrong with each patch that stays in the bare tree. Its levers are left out.
    unreadable: BTreeMap<Patch, String>,
}

/// A patch that is in the tree, and that cannot be read back.
struct Unreadable {
    patch: Patch,
    error: anyhow::Error,
}

impl Stock {
    pub fn new(found: Tree) -> Stock {
        let mut unreadable = BTreeMap::new();
        loop {
            match Stock::read(&found, &unreadable) {
                Ok(stock) => return stock,
                Err(Unreadable { patch, error }) => {
                    let reason = format!("the tree has a {} that cannot be read: {error:#}", patch.file_name());
                    unreadable.insert(patch, reason);
                }
            }
        }
    }

    fn read(found: &Tree, unreadable: &BTreeMap<Patch, String>) -> Result<Stock, Unreadable> {
        let blame = |patch: Patch| move |error: anyhow::Error| Unreadable { patch, error };
        let (mut source, mut standing) = (Edited::new(found), BTreeMap::new());
        for patch in ALL.iter().map(|lever| lever.patch()).filter(|patch| !unreadable.contains_key(patch)) {
            standing.extend(take_out(patch, &mut source).map_err(blame(patch))?.map(|taken| (patch, taken)));
        }
        let bare = match standing.keys().next() {
            Some(patch) => source.to_tree().map_err(blame(*patch))?,
            None => found.clone(),
        };
        let mut tuned: Vec<Target> = Vec::new();
        for (patch, of_patch) in &standing {
            for arch in of_patch.archs().unique_by(|arch| arch.generation()) {
                if tuned.iter().all(|target| target.arch != arch) {
                    tuned.push(Target::new(&bare, arch, arch.nominal_limits()).map_err(blame(*patch))?);
                }
            }
            for target in &mut tuned {
                let mut tuning = std::mem::take(&mut target.standing);
                of_patch.add_to(&mut tuning, target).map_err(blame(*patch))?;
                target.standing = tuning;
            }
        }
        let stock = Stock { found: found.clone(), bare, standing, tuned, unreadable: unreadable.clone() };
        for (patch, _) in stock.standing.iter().filter(|(_, standing)| !standing.is_of_earlier_form) {
            stock.check_is_read_whole(*patch).map_err(blame(*patch))?;
        }
        Ok(stock)
    }

    /// Fails if to write `patch` again would lose or change any code, such as a maintainer's edit.
    fn check_is_read_whole(&self, patch: Patch) -> Result<()> {
        let again = self.edited(&[], &[patch])?;
        let differs =
            |(name, text): &(&String, &String)| !self.found.cuda_file(name).is_ok_and(|own| has_same_tokens(own, text));
        match again.changed.iter().find(differs).map(|(name, _)| name).or(again.removed.first()) {
            Some(name) => bail!("its code in {name} is not as mmq-tune writes it"),
            None => Ok(()),
        }
    }

    pub fn target(&self, arch: Arch, limits: Limits) -> Result<Target> {
        let own = self.tuned.iter().find(|target| target.arch.generation() == arch.generation());
        let standing = own.map_or_else(Tuning::new, |target| target.standing.clone());
        Ok(Target { standing, unreadable: self.unreadable.clone(), ..Target::new(&self.bare, arch, limits)? })
    }

    /// The found tree with `patches` written for the generations of `runs`, and again for those that it has already.
    pub(super) fn edited(&self, runs: &[Patcher], patches: &[Patch]) -> Result<Edited<'_>> {
        let is_run = |target: &&Target| runs.iter().any(|run| run.target.arch.generation() == target.arch.generation());
        let others = self.tuned.iter().filter(|target| !is_run(target));
        let others = others.map(|target| Patcher {
            tree: &self.bare,
            target,
            tuning: &target.standing,
            scope: TableScope::default(),
        });
        let all = runs.iter().copied().chain(others).sorted_by_key(|patcher| patcher.target.arch.cc()).collect_vec();

        let mut source = Edited::new(&self.found);
        for &patch in patches {
            let generations = all.iter().copied().filter(|patcher| patcher.patches().contains(&patch)).collect_vec();
            let mut write = || -> Result<()> {
                if let Some(reason) = self.unreadable.get(&patch) {
                    return Err(anyhow!("{reason}"));
                }
                take_out(patch, &mut source)?;
                if generations.is_empty() { Ok(()) } else { lever_of(patch).edit(&generations, &mut source) }
            };
            write().with_context(|| format!("cannot write {}", patch.file_name()))?;
        }
        source.forget_the_unchanged();
        Ok(source)
    }
}

/// `None` if `source` does not have `patch`.
fn take_out(patch: Patch, source: &mut Edited) -> Result<Option<Standing>> {
    let lever = lever_of(patch);
    let Some(mark) = lever.mark().filter(|mark| mark.find(source).is_some()) else { return Ok(None) };
    let standing = lever.take_out(source)?;
    if let Some((file, word)) = mark.find(source) {
        bail!("{file} uses `{word}` in a way that mmq-tune does not write");
    }
    ensure!(standing.archs().next().is_some(), "it has no rule for any GPU");
    Ok(Some(standing))
}
