//! A set of patch files, and what `verify` and `cost` have measured of it. That needs no decision.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Findings;
use crate::domain::Patch;
use crate::journal::Run;
use crate::journal::cost::PatchCost;
use crate::journal::refinement::{self, Latest};
use crate::journal::verification::Verification;

#[derive(Clone, Copy)]
pub struct PatchSet<'run, 'patches> {
    pub run: &'run Run,
    pub patches: &'patches BTreeMap<Patch, String>,
    /// Its name, if these are the patches of one generation among several.
    pub generation: Option<&'static str>,
}

impl<'run, 'patches> PatchSet<'run, 'patches> {
    pub fn new(run: &'run Run, patches: &'patches BTreeMap<Patch, String>) -> Self {
        PatchSet { run, patches, generation: None }
    }

    /// The latest verification of each model, card and subset of these patches.
    pub fn verified(self) -> Vec<&'run Verification> {
        let current = self.run.verifications.iter().filter(|verification| verification.is_of(self.patches));
        let mut latest =
            current.rev().unique_by(|one| (&one.model, &one.settings, &one.card, &one.patches)).collect_vec();
        latest.reverse();
        latest
    }

    /// The knobs that `refine` has tried, but for those whose patch was left out.
    pub fn refined(self) -> Vec<Latest<'run>> {
        let mut latest = refinement::latest(&self.run.refinements);
        latest.retain(|one| self.generation.is_none_or(|name| name == one.of.arch.generation()));
        latest.retain(|one| one.refined.rules.is_empty() || self.patches.contains_key(&one.refined.knob.patch));
        latest
    }

    /// The latest cost of each patch that has one.
    pub fn costs(self) -> Vec<&'run PatchCost> {
        let latest = |(patch, text): (&Patch, &String)| self.run.costs.iter().rfind(|cost| cost.is_of(*patch, text));
        self.patches.iter().filter_map(latest).collect()
    }
}

impl<'a> Findings<'a> {
    pub fn patch_set(&self) -> PatchSet<'a, '_> {
        PatchSet { run: self.whole, patches: &self.patches, generation: self.name }
    }
}
