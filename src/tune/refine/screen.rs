//! Gives each value of a knob to all of its calls, and times that on each step.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;

use super::fit::{LEAST_GAIN, MOST_LOSS, Screening};
use super::rounds::Trial;
use super::{Reach, Reaches, Refining, Variant, key_of};
use crate::digest::digest;
use crate::domain::stats::median;
use crate::domain::{Kind, Speeds};

/// A value gets one round, and so many while it seems to gain, or to lose so little that it may be noise.
const MOST_ROUNDS: usize = 3;
const CLEAR_LOSS: f64 = 0.1;

fn screened_gain(rounds: &[Speeds]) -> f64 {
    median(&rounds.iter().map(|round| round.gain()).collect_vec())
}

fn wants_more(rounds: &[Speeds]) -> bool {
    let matters = |gain: f64| gain > LEAST_GAIN || (MOST_LOSS..CLEAR_LOSS).contains(&-gain);
    rounds.is_empty() || (rounds.len() < MOST_ROUNDS && matters(screened_gain(rounds)))
}

fn kinds_of(reach: &Reach) -> impl Iterator<Item = Kind> {
    reach.calls.iter().map(|(call, _)| call.kind.clone())
}

impl Refining<'_> {
    /// One for each knob.
    pub(super) fn screen(&mut self, reaches: &Reaches) -> Result<Vec<Screening>> {
        let variants_of = |(index, reaches): (usize, &Vec<Reach>)| {
            let (knob, kinds) = (&self.knobs[index], reaches.iter().flat_map(kinds_of).collect::<BTreeSet<Kind>>());
            let values = (0..knob.values.len()).filter(|_| !reaches.is_empty());
            values.map(|value| Variant::new(index, knob.everywhere(value, kinds.clone()), reaches)).collect_vec()
        };
        let variants = reaches.iter().enumerate().map(variants_of).collect_vec();
        let trials: Vec<Vec<Vec<Trial>>> = variants
            .iter()
            .map(|of_knob| of_knob.iter().map(|variant| self.trials(variant, &reaches[variant.knob])).collect())
            .collect();

        let all = trials.iter().flatten().flatten().collect_vec();
        self.take_rounds(&all, &wants_more, "screening")?;
        Ok(trials.iter().map(|by_value| self.screening(by_value)).collect())
    }

    fn trials<'t>(&self, variant: &'t Variant, reaches: &'t [Reach]) -> Vec<Trial<'t>> {
        let candidate = digest([key_of(&self.knobs[variant.knob]), format!("screen {}", variant.rules[0].value)]);
        reaches.iter().map(|reach| Trial { variant, reach, candidate: candidate.clone() }).collect()
    }

    /// A value that fails on one step is refused for the kinds of that step everywhere.
    fn screening(&self, by_value: &[Vec<Trial>]) -> Screening {
        let mut screening = Screening::default();
        for (value, trials) in by_value.iter().enumerate() {
            let mut faults: BTreeMap<Kind, String> = BTreeMap::new();
            for trial @ Trial { reach, .. } in trials {
                if let Err(reason) = self.rounds_of(trial) {
                    let place = format!("{reason}, in {} at {}", self.models[reach.model].title, reach.step);
                    kinds_of(reach).for_each(|kind| _ = faults.entry(kind).or_insert(place.clone()));
                }
            }
            let gain = |trial: &Trial| {
                let is_sound = kinds_of(trial.reach).all(|kind| !faults.contains_key(&kind));
                let rounds = self.rounds_of(trial).ok().filter(|rounds| is_sound && !rounds.is_empty());
                rounds.map(|rounds| screened_gain(&rounds))
            };
            screening.gains.push(trials.iter().map(gain).collect());
            let words = self.knobs[trials[0].variant.knob].describe_value(value);
            screening.refusals.extend(faults.into_values().next().map(|fault| format!("`{words}` {fault}")));
        }
        screening
    }
}
