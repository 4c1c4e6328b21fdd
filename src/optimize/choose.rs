//! Which of a run's patches to keep for one model.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::domain::Patch;
use crate::domain::stats::Verdict;
use crate::journal::verification::{Test, Verification};
use crate::verify::Programs;

/// A build with some of the patches, and how the model did in it.
pub struct Trial {
    pub verification: Verification,
    pub build: Programs,
}

pub struct Chosen {
    /// `None` if no patch is left, or if those that are gain nothing.
    pub kept: Option<Trial>,
    /// Each with what spoke against it.
    pub left_out: BTreeMap<Patch, String>,
    /// If nothing is kept: the largest gain that the rounds were too noisy to prove.
    pub unproven: Option<Test>,
}

/// Tries all patches together, which takes one build. Only if the model is then slower or wrong anywhere are they
/// added one by one, to find those that do it.
pub fn choose(patches: &BTreeSet<Patch>, try_with: impl Fn(&BTreeSet<Patch>) -> Result<Trial>) -> Result<Chosen> {
    let together = (!patches.is_empty()).then(|| try_with(patches)).transpose()?;
    let (mut kept, mut left_out) = (together.filter(|trial| trial.verification.faults().is_empty()), BTreeMap::new());
    if kept.is_none() {
        let mut sound = BTreeSet::new();
        for &patch in patches {
            let with_it = sound.iter().copied().chain([patch]).collect();
            let trial = try_with(&with_it)?;
            match trial.verification.faults().into_iter().next() {
                Some(fault) => _ = left_out.insert(patch, fault),
                None => (sound, kept) = (with_it, Some(trial)),
            }
        }
    }
    let without_gain = kept.take_if(|trial| !gains(&trial.verification));
    Ok(Chosen { kept, left_out, unproven: without_gain.and_then(|trial| largest_unproven_gain(trial.verification)) })
}

fn largest_unproven_gain(verification: Verification) -> Option<Test> {
    let may_gain = |test: &Test| test.estimate().gain > 0.0 && Verdict::of(test.estimate()) == Verdict::Unclear;
    verification.tests.into_iter().filter(may_gain).max_by(|a, b| a.estimate().gain.total_cmp(&b.estimate().gain))
}

fn gains(verification: &Verification) -> bool {
    verification.tests.iter().any(|test| Verdict::of(test.estimate()) == Verdict::Faster)
}
