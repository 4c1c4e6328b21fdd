//! Compiles the fitted rules as their patch has them, and holds that against fresh rounds, which can only veto.

use anyhow::Result;
use itertools::{Itertools, izip};

use super::fit::{LEAST_GAIN, Screening, fit};
use super::rounds::Trial;
use super::{Reach, Reaches, Refining, Variant, key_of};
use crate::digest::digest;
use crate::domain::stats::{Estimate, mean};
use crate::domain::{CallRule, ProvenStep, RefinedKnob, Speeds};
use crate::tune::proof::is_clear_gain;

/// What the rounds show has the rules fitted again. After so many fits, those that are proven stand.
const MOST_FITS: usize = 5;
/// Later fits can only narrow the rules, and so seldom compile or time anything.
const FREE_FITS: usize = 2;
const LEAST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 8;
/// The lowest gain that a step may have.
const LOSS_LIMIT: f64 = -0.01;

/// What the rounds have against one rule: the steps that may not have its value, by their place in the knob's list.
type Vetoes = Vec<usize>;

fn leaves_a_loss_open(rounds: &[Speeds]) -> bool {
    let is_open = |estimate: Estimate| estimate.low < LOSS_LIMIT && LOSS_LIMIT < estimate.high;
    rounds.len() < LEAST_ROUNDS || (rounds.len() < MOST_ROUNDS && is_open(Speeds::estimate(rounds)))
}

fn changes(rule: &CallRule, reach: &Reach) -> bool {
    reach.calls.iter().any(|(call, _)| rule.holds(call))
}

/// One knob's rules, on trial.
struct Case<'a> {
    variant: &'a Variant,
    screening: &'a Screening,
    /// For each of the knob's steps, if the rules change it.
    trials: Vec<Option<Trial<'a>>>,
}

impl Case<'_> {
    fn trials_of(&self, rule: &CallRule) -> impl Iterator<Item = (usize, &Trial<'_>)> {
        let all = self.trials.iter().enumerate().filter_map(|(index, trial)| Some((index, trial.as_ref()?)));
        all.filter(|(_, trial)| changes(rule, trial.reach))
    }

    /// Those on which screening expects a gain.
    fn gaining(&self, rule: &CallRule) -> impl Iterator<Item = (usize, &Trial<'_>)> {
        let expects_gain =
            |index: usize| self.screening.gains[rule.value][index].is_some_and(|gain| gain >= LEAST_GAIN);
        self.trials_of(rule).filter(move |(index, _)| expects_gain(*index))
    }
}

impl Refining<'_> {
    pub(super) fn prove(&mut self, reaches: &Reaches, mut screenings: Vec<Screening>) -> Result<Vec<RefinedKnob>> {
        let (mut refined, mut earlier) = (Vec::new(), Vec::new());
        for fits in 1..=MOST_FITS {
            let fitted = izip!(0.., self.knobs, reaches, &screenings)
                .map(|(index, knob, reaches, screening)| Variant::new(index, fit(knob, reaches, screening), reaches));
            let variants = fitted.collect_vec();
            if variants == earlier {
                break;
            }
            let cases =
                izip!(&variants, reaches, &screenings).map(|(one, own, screening)| self.case(one, own, screening));
            let cases = cases.collect_vec();
            self.measure(&cases)?;
            refined = cases.iter().map(|case| self.what_stands(case)).collect();
            screenings = cases.iter().map(|case| self.corrected(case, fits >= FREE_FITS)).collect();
            earlier = variants;
        }
        Ok(refined)
    }

    /// The screening with each gain lowered to what the proof has shown, and without what is vetoed.
    fn corrected(&self, case: &Case, drops_the_unproven: bool) -> Screening {
        let mut screening = case.screening.clone();
        if drops_the_unproven {
            screening.gains.iter_mut().for_each(|of_value| of_value.fill(None));
        }
        for rule in &case.variant.rules {
            for (step, trial) in case.trials_of(rule) {
                let both = case.screening.gains[rule.value][step].zip(self.estimate(trial));
                screening.gains[rule.value][step] = both.map(|(screened, proven)| screened.min(proven.gain));
            }
        }
        for rule in &case.variant.rules {
            self.vetoes(case, rule).into_iter().for_each(|step| screening.gains[rule.value][step] = None);
        }
        screening
    }

    /// A trial is named by the values that its calls get, so that other rules with the same effect share its rounds.
    fn case<'c>(&self, variant: &'c Variant, reaches: &'c [Reach], screening: &'c Screening) -> Case<'c> {
        let knob = key_of(&self.knobs[variant.knob]);
        let trial = |reach: &'c Reach| {
            let value_of = |call| variant.rules.iter().find(|rule| rule.holds(call)).map(|rule| rule.value);
            let values = reach.calls.iter().map(|(call, _)| value_of(call)).collect_vec();
            let candidate = digest([knob.clone(), format!("prove {values:?}")]);
            values.iter().any(Option::is_some).then_some(Trial { variant, reach, candidate })
        };
        Case { variant, screening, trials: reaches.iter().map(trial).collect() }
    }

    fn measure(&mut self, cases: &[Case]) -> Result<()> {
        let all = cases.iter().flat_map(|case| &case.trials).flatten().collect_vec();
        self.take_rounds(&all, &leaves_a_loss_open, "proving")?;
        let mut unclear = Vec::new();
        for case in cases {
            for rule in &case.variant.rules {
                let is_unclear = |gain: Estimate| gain.gain >= LEAST_GAIN && !is_clear_gain(gain, LEAST_GAIN);
                if self.gain_of(case, rule).is_some_and(is_unclear) && self.losses(case, rule).is_empty() {
                    unclear.extend(case.gaining(rule).map(|(_, trial)| trial));
                }
            }
        }
        self.take_rounds(&unclear, &|rounds| rounds.len() < MOST_ROUNDS, "proving small gains")
    }

    fn estimate(&self, trial: &Trial) -> Option<Estimate> {
        self.rounds_of(trial).ok().filter(|rounds| rounds.len() >= LEAST_ROUNDS).map(|rounds| Speeds::estimate(&rounds))
    }

    /// The mean over the steps that are expected to gain.
    fn gain_of(&self, case: &Case, rule: &CallRule) -> Option<Estimate> {
        let each: Vec<Estimate> = case.gaining(rule).map(|(_, trial)| self.estimate(trial)).collect::<Option<_>>()?;
        let variance = mean(each.iter().map(|one| one.standard_error().powi(2))) / each.len() as f64;
        Some(Estimate::normal(mean(each.iter().map(|one| one.gain)), variance.sqrt(), each.len()))
    }

    fn losses(&self, case: &Case, rule: &CallRule) -> Vetoes {
        let loses = |trial: &Trial| self.estimate(trial).is_none_or(|estimate| estimate.gain < LOSS_LIMIT);
        case.trials_of(rule).filter(|(_, trial)| loses(trial)).map(|(index, _)| index).collect()
    }

    fn vetoes(&self, case: &Case, rule: &CallRule) -> Vetoes {
        let losses = self.losses(case, rule);
        let gains = self.gain_of(case, rule).is_some_and(|gain| is_clear_gain(gain, LEAST_GAIN));
        if losses.is_empty() && !gains { case.trials_of(rule).map(|(index, _)| index).collect() } else { losses }
    }

    /// A rule that shares a step with a vetoed one goes too, since that step was timed with both.
    fn what_stands(&self, case: &Case) -> RefinedKnob {
        let all = &case.variant.rules;
        let vetoed = all.iter().filter(|rule| !self.vetoes(case, rule).is_empty()).collect_vec();
        let is_in_doubt = |trial: &Trial| vetoed.iter().any(|rule| changes(rule, trial.reach));
        let stands = |rule: &&CallRule| !case.trials_of(rule).any(|(_, trial)| is_in_doubt(trial));
        let rules = all.iter().filter(stands).cloned().collect_vec();
        let changed = case.trials.iter().flatten().filter(|trial| rules.iter().any(|rule| changes(rule, trial.reach)));
        let proof = changed.map(|trial| ProvenStep {
            model: self.models[trial.reach.model].title.clone(),
            step: trial.reach.step,
            rounds: self.rounds_of(trial).unwrap_or_default(),
        });
        let (knob, refusals) = (self.knobs[case.variant.knob].clone(), case.screening.refusals.clone());
        RefinedKnob { knob, proof: proof.collect(), rules, refusals }
    }
}
