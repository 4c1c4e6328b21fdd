//! Has a contest go on until a loss is shown or ruled out.

use anyhow::Result;
use itertools::Itertools;

use super::jobs::Job;
use super::line::ServerLine;
use super::rounds::{Contest, Setup};
use crate::domain::stats::{Verdict, gain_of, t95};
use crate::emit::tokens::gain;
use crate::journal::verification::{NEARLY_PERCENT, Test};

/// So many times the least number of rounds are taken at most. To give up costs more: a build and rounds for each patch.
const PATIENCE: usize = 8;
/// A loss, or too much noise, counts from so many times the least rounds on. Of many tests with few, one would show it.
const FIRST_VERDICT: usize = 2;

/// What speaks against a setup.
#[derive(Clone)]
pub struct Objection {
    pub words: String,
    /// The times vary so much that a harmless change would stay in doubt too.
    pub is_noise: bool,
}

/// Of one job, after some rounds.
enum Ruling {
    Passes,
    InDoubt,
    Fails(Objection),
}

impl From<String> for Objection {
    fn from(words: String) -> Objection {
        Objection { words, is_noise: false }
    }
}

impl Setup<'_> {
    /// Whether `job` can run otherwise than with `before`.
    fn changes(&self, before: &Setup, job: Job, line: &ServerLine) -> bool {
        let mut new = self.settings.0.symmetric_difference(&before.settings.0);
        self.build.stamp != before.build.stamp || new.any(|setting| setting.reaches(job, self.settings.ubatch(line)))
    }
}

fn is_past_nearly(gain: f64) -> bool {
    gain < gain_of(-f64::from(NEARLY_PERCENT))
}

fn may_be_slower(test: &Test) -> bool {
    is_past_nearly(test.estimate().low)
}

/// Whether the interval of so many `rounds` would still be too wide for its gain, or for none.
fn is_too_noisy(test: &Test, rounds: usize) -> bool {
    let (estimate, taken, rounds) = (test.estimate(), test.stock.len() as f64, rounds as f64);
    let narrowed_by = t95(taken - 1.0) / t95(rounds - 1.0) * (rounds / taken).sqrt();
    is_past_nearly(estimate.gain.max(0.0) - (estimate.gain - estimate.low) / narrowed_by)
}

pub fn is_faster(test: &Test) -> bool {
    Verdict::of(test.estimate()) == Verdict::Faster
}

impl Contest<'_> {
    /// What speaks against the last of `setups`, which lead to it from the line as it is given.
    ///
    /// It must be shown not to lose against the first. Nor may any be shown to lose against the one before it.
    /// After the least rounds, only the jobs that are in doubt go on.
    pub fn objection(&self, setups: &[&Setup]) -> Result<Option<Objection>> {
        self.take_first_rounds(setups)?;
        let mut round = self.timer.least_rounds;
        loop {
            let mut in_doubt = Vec::new();
            for &job in &self.timer.jobs {
                match self.ruling(setups, job)? {
                    Ruling::Passes => {}
                    Ruling::InDoubt => in_doubt.push(job),
                    Ruling::Fails(objection) => return Ok(Some(objection)),
                }
            }
            if in_doubt.is_empty() {
                return Ok(None);
            }
            round += 1;
            self.take_turns(setups, &in_doubt, round)?;
        }
    }

    fn ruling(&self, setups: &[&Setup], job: Job) -> Result<Ruling> {
        let if_changed = |(before, after): (&&Setup, &&Setup)| {
            after.changes(before, job, &self.timer.served.line).then(|| self.test(before, after, job))
        };
        let Some(whole) = setups.first().zip(setups.last()).and_then(if_changed).transpose()? else {
            return Ok(Ruling::Passes);
        };
        let of_neighbours: Vec<Test> = setups.iter().tuple_windows().filter_map(if_changed).try_collect()?;
        let slower = of_neighbours.iter().chain([&whole]).find(|test| test.is_slower());
        if slower.is_none() && !may_be_slower(&whole) {
            return Ok(Ruling::Passes);
        }

        let (rounds, most) = (whole.stock.len(), PATIENCE * self.timer.least_rounds);
        let result = |test: &Test| format!("at {}: {}", test.name(), gain(test));
        Ok(match slower {
            _ if rounds < FIRST_VERDICT * self.timer.least_rounds => Ruling::InDoubt,
            Some(test) => Ruling::Fails(format!("it is slower {}", result(test)).into()),
            None if is_too_noisy(&whole, most) => Ruling::Fails(Objection {
                words: format!("the times vary too much to rule out a loss {}", result(&whole)),
                is_noise: true,
            }),
            None if rounds < most => Ruling::InDoubt,
            None => Ruling::Fails(format!("{rounds} rounds rule out no loss {}", result(&whole)).into()),
        })
    }
}
