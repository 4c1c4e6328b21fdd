//! The tests that a model is timed on, and the rounds in which both sides run them.

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::builds::Sides;
use super::programs::{Failure, Job, OutOfMemory, Programs};
use crate::domain::MAX_SMALL_N;
use crate::journal::verification::{Deep, Test};
use crate::note;

const DEFAULT_PROMPT: u32 = 2048;
/// In small batches, the long one would take seconds.
const SHORT_PROMPT: u32 = 128;

#[derive(Clone)]
pub struct Timing {
    /// From the smallest on.
    pub ubatches: Vec<u32>,
    /// Its tokens, if they are the same at every ubatch.
    pub prompt: Option<u32>,
    pub generate: u32,
    pub rounds: u32,
    pub repetitions: u32,
    /// Generation is timed once more, at this depth.
    pub deep: Option<Deep>,
}

impl Timing {
    pub fn prompt_for(&self, ubatch: u32) -> u32 {
        self.prompt.unwrap_or(if ubatch <= MAX_SMALL_N { SHORT_PROMPT } else { DEFAULT_PROMPT.max(ubatch) })
    }

    pub fn longest_prompt(&self) -> u32 {
        self.ubatches.iter().map(|ubatch| self.prompt_for(*ubatch)).max().unwrap_or(0)
    }

    pub fn without_ubatches_past_the_prompt(self) -> Result<Timing> {
        let ubatches = self.ubatches.iter().copied().filter(|ubatch| *ubatch <= self.prompt_for(*ubatch)).collect_vec();
        ensure!(!ubatches.is_empty(), "every ubatch is longer than the prompt; raise --prompt");
        Ok(Timing { ubatches, ..self })
    }

    /// Leaves out the largest ubatches until `attempt` has enough GPU memory for the rest.
    pub fn shrink_to_fit<T>(&mut self, attempt: impl Fn(&Timing) -> Result<T>) -> Result<T> {
        loop {
            match (attempt(self), self.ubatches.as_slice()) {
                (Err(error), [_, .., largest]) if error.is::<OutOfMemory>() => {
                    note(&format!("  ubatch {largest} does not fit the GPU"));
                    self.ubatches.pop();
                }
                (result, _) => return result,
            }
        }
    }

    /// Generation goes first: after the prompts, it would feel how hard each side has just worked the GPU.
    pub fn jobs(&self) -> Vec<Job> {
        let prompts =
            self.ubatches.iter().map(|ubatch| Job { ubatch: Some(*ubatch), tokens: self.prompt_for(*ubatch) });
        [Job { ubatch: None, tokens: self.generate }].into_iter().chain(prompts).collect()
    }

    /// The test at a depth comes last. It is left out where stock cannot run it, as for lack of memory.
    pub fn compare(&self, sides: &Sides<Programs>, model: &Path) -> Result<Vec<Test>> {
        let mut tests = self.rounds(sides, model, self.jobs())?;
        tests.sort_by_key(|test| test.ubatch.is_none());
        if let Some(deep) = self.deep {
            note(&format!("  at depth {}", deep.depth));
            let sides = Sides { stock: sides.stock.at_depth(), patched: sides.patched.at_depth() };
            match self.rounds(&sides, model, vec![Job { ubatch: None, tokens: self.generate }]) {
                Ok(found) => tests.extend(found.into_iter().map(|test| Test { deep: Some(deep), ..test })),
                Err(error)
                    if error.downcast_ref::<Failure>().is_some_and(|failure| failure.side == sides.stock.side) =>
                {
                    note(&format!("  stock cannot run at that depth; a lower --depth may do: {error}"));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(tests)
    }

    /// Each round starts both sides anew, and the other side goes first in the next, so that drift hits both alike.
    fn rounds(&self, sides: &Sides<Programs>, model: &Path, jobs: Vec<Job>) -> Result<Vec<Test>> {
        let mut speeds: Sides<Vec<Vec<f32>>> = Sides::default();
        for round in 1..=self.rounds {
            note(&format!("  round {round} of {}", self.rounds));
            let mut order = [(&sides.stock, &mut speeds.stock), (&sides.patched, &mut speeds.patched)];
            if round.is_multiple_of(2) {
                order.reverse();
            }
            for (programs, rounds) in order {
                rounds.push(programs.time(model, &jobs, self.repetitions)?);
            }
        }
        let test = |(index, job): (usize, Job)| Test {
            ubatch: job.ubatch,
            tokens: job.tokens,
            deep: None,
            slots: None,
            stock: speeds.stock.iter().map(|round| round[index]).collect(),
            patched: speeds.patched.iter().map(|round| round[index]).collect(),
        };
        Ok(jobs.into_iter().enumerate().map(test).collect())
    }
}
