//! Has a contest go on until a loss is shown or ruled out.

use anyhow::Result;

use super::jobs::Job;
use super::rounds::Contest;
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
    /// The CPU's noise hides what has changed on the GPU.
    AskGpuPart,
    Fails(Objection),
}

impl From<String> for Objection {
    fn from(words: String) -> Objection {
        Objection { words, is_noise: false }
    }
}

impl Objection {
    pub fn after(self, opening: &str) -> Objection {
        Objection { words: format!("{opening}, {}", self.words), ..self }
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
    /// What speaks against the last setup.
    ///
    /// It must be shown not to lose against the first. Nor may any be shown to lose against the one before it.
    /// After the least rounds, only the jobs that are in doubt go on.
    pub fn objection(&self, jobs: &[Job]) -> Result<Option<Objection>> {
        let mut round = 0;
        loop {
            let (mut in_doubt, mut for_gpu_part) = (Vec::new(), Vec::new());
            for &job in jobs {
                match self.ruling(job)? {
                    Ruling::Passes => {}
                    Ruling::AskGpuPart => for_gpu_part.push(job),
                    Ruling::InDoubt => in_doubt.push(job),
                    Ruling::Fails(objection) => return Ok(Some(objection)),
                }
            }
            // Its rounds are quick, and an objection there spares the slow ones here.
            let objection = self.objection_of_gpu_part(&for_gpu_part)?;
            if objection.is_some() || in_doubt.is_empty() {
                return Ok(objection);
            }
            round += 1;
            self.take_turns(&in_doubt, round)?;
        }
    }

    fn objection_of_gpu_part(&self, jobs: &[Job]) -> Result<Option<Objection>> {
        let Some(part) = self.on_gpu_part() else { return Ok(None) };
        let objection = part.objection(jobs)?;
        Ok(objection.map(|objection| objection.after(&format!("timed as {}", part.timer.served.name))))
    }

    /// Those that the rounds so far leave to the model's GPU part.
    pub fn jobs_for_gpu_part(&self) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for &job in &self.timer.jobs {
            if matches!(self.ruling(job)?, Ruling::AskGpuPart) {
                jobs.push(job);
            }
        }
        Ok(jobs)
    }

    fn ruling(&self, job: Job) -> Result<Ruling> {
        let (of_neighbours, whole) = (self.of_neighbours(job)?, self.whole(job)?);
        let (least, most) = (self.timer.least_rounds, PATIENCE * self.timer.least_rounds);
        let Some(rounds) = of_neighbours.iter().map(|test| test.stock.len()).min() else { return Ok(Ruling::Passes) };
        if rounds < least {
            return Ok(Ruling::InDoubt);
        }
        let slower = of_neighbours.iter().chain([&whole]).find(|test| test.is_slower());
        if slower.is_none() && !may_be_slower(&whole) {
            return Ok(Ruling::Passes);
        }
        let can_ask_gpu_part = self.can_ask_gpu_part(job)?;
        if slower.is_none() && can_ask_gpu_part && !is_past_nearly(whole.estimate().gain) {
            return Ok(Ruling::AskGpuPart);
        }

        let result = |test: &Test| format!("at {}: {}", test.name(), gain(test));
        Ok(match slower {
            _ if rounds < FIRST_VERDICT * least => Ruling::InDoubt,
            Some(test) => Ruling::Fails(format!("it is slower {}", result(test)).into()),
            // Only its mean has to recover, however wide its interval stays.
            None if can_ask_gpu_part && rounds < most => Ruling::InDoubt,
            None if is_too_noisy(&whole, most) => Ruling::Fails(Objection {
                words: format!("the times vary too much to rule out a loss {}", result(&whole)),
                is_noise: true,
            }),
            None if rounds < most => Ruling::InDoubt,
            None => Ruling::Fails(format!("{rounds} rounds rule out no loss {}", result(&whole)).into()),
        })
    }

    /// If the CPU's work stays the same and the GPU's is not slower, the whole is not slower either.
    fn can_ask_gpu_part(&self, job: Job) -> Result<bool> {
        let (Some(_), [first, .., last]) = (&self.timer.of_gpu_part, &self.setups[..]) else { return Ok(false) };
        let moves_work = last.settings.moves_to_cpu(job, &self.timer.served.line);
        let has_more_weights = self.cpu_part(last)?.beyond(self.cpu_part(first)?).is_some();
        Ok(!moves_work && !has_more_weights)
    }
}
