//! Takes rounds of many trials, in the order that costs least.
//!
//! To load a model or fill its cache takes seconds, and to change the variant a new context. So the trials of one
//! model, cache and depth go together, and a round has each variant run all its steps in turn.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;

use super::{Outcome, Reach, Refining, Variant};
use crate::domain::{MAX_SMALL_N, ModelObservation, Speeds, Step};

/// A variant this slow at the largest small batch would take seconds for a prompt, which it is spared.
const HOPELESS_SPEEDUP: f32 = 0.85;

/// A variant on one step of one model.
pub struct Trial<'a> {
    pub variant: &'a Variant,
    pub reach: &'a Reach,
    /// What the journal calls it.
    pub candidate: String,
}

/// Whether a trial with these rounds needs another.
pub type WantsMore<'a> = &'a dyn Fn(&[Speeds]) -> bool;

impl Refining<'_> {
    pub(super) fn rounds_of(&self, Trial { reach, candidate, .. }: &Trial) -> Outcome<Vec<Speeds>> {
        self.evidence.rounds(&self.models[reach.model].stamp, reach.step, candidate)
    }

    /// `doing` is what the user is told.
    pub(super) fn take_rounds(&mut self, trials: &[&Trial], wants_more: WantsMore, doing: &str) -> Result<()> {
        let place = |trial: &&Trial| (trial.reach.model, trial.reach.step.cache, trial.reach.step.depth);
        let groups = trials.iter().copied().into_group_map_by(place);
        let count = groups.len();
        let open =
            groups.values().flat_map(|group| group.iter().filter(|trial| self.is_open(trial, group, wants_more)));
        let variants = open.map(|trial| trial.variant).unique_by(|variant| std::ptr::from_ref(*variant)).collect_vec();
        self.bench.prepare(&variants)?;
        for (index, ((model, _, depth), group)) in groups.into_iter().sorted_by_key(|(place, _)| *place).enumerate() {
            for round in 0.. {
                let mut open = group.clone();
                open.retain(|trial| self.is_open(trial, &group, wants_more));
                if open.is_empty() {
                    break;
                }
                if round == 0 {
                    let (title, cache) = (&self.models[model].title, group[0].reach.step.describe_cache());
                    self.bench.say(&format!("{doing}, {} of {count}: {title} at depth {depth}, {cache}", index + 1));
                }
                self.take_round(&open, &group, round)?;
            }
        }
        Ok(())
    }

    fn is_open(&self, trial: &Trial, group: &[&Trial], wants_more: WantsMore) -> bool {
        let is_hopeless = |other: &&Trial| {
            let is_slow = |round: &Speeds| round.after < HOPELESS_SPEEDUP * round.before;
            std::ptr::eq(other.variant, trial.variant)
                && (MAX_SMALL_N..trial.reach.step.tokens).contains(&other.reach.step.tokens)
                && self.rounds_of(other).is_ok_and(|rounds| !rounds.is_empty() && rounds.iter().all(is_slow))
        };
        self.rounds_of(trial).is_ok_and(|rounds| wants_more(&rounds)) && !group.iter().any(is_hopeless)
    }

    /// The unchanged build goes first in one round and last in the next, so that drift hits both sides alike.
    fn take_round(&mut self, open: &[&Trial], group: &[&Trial], round: usize) -> Result<()> {
        if round.is_multiple_of(2) {
            let before = self.time_unchanged(open)?;
            for trial in open {
                // An earlier step of this round may have shown it to be hopeless.
                if self.is_open(trial, group, &|_| true) {
                    let after = self.bench.time(trial.reach, Some(trial.variant))?;
                    self.record_round(trial, &before, after)?;
                }
            }
            return Ok(());
        }
        let afters: Vec<_> =
            open.iter().map(|trial| self.bench.time(trial.reach, Some(trial.variant))).try_collect()?;
        let before = self.time_unchanged(open)?;
        open.iter().zip(afters).try_for_each(|(trial, after)| self.record_round(trial, &before, after))
    }

    fn time_unchanged(&mut self, trials: &[&Trial]) -> Result<BTreeMap<Step, Outcome<f32>>> {
        let by_step: BTreeMap<Step, &Reach> = trials.iter().map(|trial| (trial.reach.step, trial.reach)).collect();
        by_step.into_iter().map(|(step, reach)| Ok((step, self.bench.time(reach, None)?))).collect()
    }

    /// The unchanged build has run this step before, so its failure is the machine's.
    fn record_round(
        &mut self,
        trial: &Trial,
        before: &BTreeMap<Step, Outcome<f32>>,
        after: Outcome<f32>,
    ) -> Result<()> {
        let (model, step) = (&self.models[trial.reach.model], trial.reach.step);
        let before = before[&step].clone().map_err(|reason| {
            anyhow::anyhow!("at {step}, {} {reason}; free the GPU, and the same command resumes", model.title)
        })?;
        let outcome = after.map(|after| Speeds { before, after });
        let (model, candidate) = (model.stamp.clone(), trial.candidate.clone());
        self.record(ModelObservation::Trial { model, step, candidate, outcome })
    }
}
