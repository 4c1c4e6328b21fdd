//! What a server is timed on: prompts and generation, on an empty context and at a depth.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde::{Deserialize, Serialize};

use super::server::{Client, Completion, Layout, Request, Timings};
use crate::digest::random_for;
use crate::turns;

/// A chat's turn, and a page of text.
const SHORT_PROMPTS: [u32; 2] = [64, 512];
const GENERATED: u32 = 64;
const MOST_DEPTH: u32 = 32768;
const MOST_SLOTS: u32 = 16;
/// Generation follows so many new tokens.
const OPENING: u32 = 4;

/// A model answers random tokens with anything, and the server fails on an answer that is no UTF-8. So it gets these.
const WORDS: &str = "A quick brown fox jumps over the lazy dog, then naps for 10 to 25 minutes. Why does it wake up? \
    Every morning brings rain, wind or bright sun; people walk to work, children read books, and trains leave on time.";

/// A job is run again until it has had this time, or so many runs. The fastest counts, since the host can only delay it:
/// a first run loads kernels, for some models the server saves checkpoints to fresh memory, and a busy spell outlasts
/// several short runs.
const SECONDS_PER_JOB: f32 = 1.0;
const MOST_RUNS: u32 = 64;
/// A first run counts alone only if it is so long that those delays are little.
const LONG_RUN_SECONDS: f32 = 5.0;
/// At a depth, each run lengthens the context. A job may add this part of its depth, or so many runs if that is more.
const DEEPER_BY_ONE_IN: u32 = 8;
const RUNS_THAT_ALWAYS_FIT: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Job {
    pub depth: u32,
    pub work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Work {
    Prompt {
        tokens: u32,
    },
    /// In so many slots at once.
    Generation {
        tokens: u32,
        slots: u32,
    },
}

impl Job {
    /// Those that a run's speed counts.
    fn tokens(self) -> u32 {
        match self.work {
            Work::Prompt { tokens } => tokens,
            Work::Generation { tokens, slots } => tokens * slots,
        }
    }

    fn most_runs(self) -> u32 {
        if self.depth == 0 {
            return MOST_RUNS;
        }
        (self.depth / DEEPER_BY_ONE_IN / (OPENING + self.tokens())).clamp(RUNS_THAT_ALWAYS_FIT, MOST_RUNS)
    }
}

impl Layout {
    /// Half of a slot's context, unless the owner names one. It leaves room for the jobs at that depth.
    pub fn depth(self, named: Option<u32>) -> u32 {
        named.unwrap_or(MOST_DEPTH).min(if named.is_some() { self.context / 8 * 5 } else { self.context / 2 })
    }

    pub fn prompt(self, tokens: u32) -> Job {
        Job { depth: 0, work: Work::Prompt { tokens: tokens.min(self.context / 2) } }
    }

    pub fn generation(self) -> Job {
        Job { depth: 0, work: Work::Generation { tokens: GENERATED.min(self.context / 64).max(2), slots: 1 } }
    }

    pub fn jobs(self, longest_prompt: u32, depth: u32) -> Vec<Job> {
        let alone = self.generation();
        let tokens = GENERATED.min(self.context / 64).max(2);
        let together = Job { depth: 0, work: Work::Generation { tokens, slots: self.slots.clamp(1, MOST_SLOTS) } };
        let prompts = SHORT_PROMPTS.into_iter().chain([longest_prompt]).map(|tokens| self.prompt(tokens));
        let deep = [Work::Prompt { tokens: SHORT_PROMPTS[1].min(self.context / 16) }, alone.work]
            .map(|work| Job { depth, work });
        prompts.chain([alone, together]).chain(deep.into_iter().filter(|_| depth > 0)).sorted().dedup().collect()
    }
}

/// Sends random tokens.
struct Caller<'a> {
    client: &'a Client,
    vocabulary: u32,
    words: &'a [u32],
    round: usize,
    random: Pcg64Mcg,
    /// What the first slot holds, once a job has had a depth.
    context: Vec<u32>,
}

/// Fails if the server starts, but completes no prompt, as one for embeddings does.
pub fn try_out(client: &Client) -> Result<Layout> {
    let layout = client.layout()?;
    time(client, layout, &[Job { depth: 0, work: Work::Generation { tokens: OPENING, slots: 1 } }], 0).map(|_| layout)
}

/// The tokens per second of each job, as the server tells them.
pub fn time(client: &Client, layout: Layout, jobs: &[Job], round: usize) -> Result<Vec<f32>> {
    let (random, words) = (Pcg64Mcg::seed_from_u64(round as u64), &client.whole_tokens(WORDS)?);
    let mut caller = Caller { client, vocabulary: layout.vocabulary, words, round, random, context: Vec::new() };
    caller.warm_up(jobs)?;
    // Generation goes first: after the prompts it would be the deeper, the more often a server has repeated them.
    let in_order = jobs.iter().sorted_by_key(|job| (job.depth, matches!(job.work, Work::Prompt { .. })));
    let speeds: BTreeMap<Job, f32> = in_order.map(|job| anyhow::Ok((*job, caller.fastest_run(*job)?))).try_collect()?;
    Ok(jobs.iter().map(|job| speeds[job]).collect())
}

impl Caller<'_> {
    /// Special tokens lie at either end of a vocabulary.
    fn tokens(&mut self, count: u32) -> Vec<u32> {
        (0..count).map(|_| self.random.random_range(self.vocabulary / 8..=self.vocabulary / 2)).collect()
    }

    fn start_anew(&self, slot: u32, prompt: &[u32], generated: u32) -> Result<Timings> {
        let request = Request { slot, prompt, generated, goes_on: false, answer_from: self.words };
        Ok(self.client.complete(request)?.timings)
    }

    /// A server's first prompt loads its kernels, and a patched one's loads cuBLAS too. A slow job is timed only once,
    /// and would count that.
    fn warm_up(&mut self, jobs: &[Job]) -> Result<()> {
        let length = |job: &Job| if let Work::Prompt { tokens } = job.work { tokens } else { OPENING };
        let prompt = self.tokens(jobs.iter().map(length).max().unwrap_or(OPENING).min(SHORT_PROMPTS[1]));
        self.start_anew(0, &prompt, OPENING).map(drop)
    }

    /// Only adds to the slot, since a sliding window or a recurrent state cannot go back.
    fn go_on(&mut self, new: u32, generated: u32) -> Result<Timings> {
        let new = self.tokens(new);
        self.context.extend(new);
        let request = Request { slot: 0, prompt: &self.context, generated, goes_on: true, answer_from: self.words };
        let Completion { tokens, timings } = self.client.complete(request)?;
        self.context.extend(tokens);
        Ok(timings)
    }

    /// A job's tokens are new in each round, and the same for every server, however often it has repeated other jobs.
    /// A draft model's luck with one prompt then cancels out.
    fn fastest_run(&mut self, job: Job) -> Result<f32> {
        self.random = random_for(&format!("{job:?} in round {}", self.round));
        if job.depth > 0 && self.context.is_empty() {
            self.go_on(job.depth, 1)?;
        }
        let (mut fastest, mut seconds) = (0.0, 0.0);
        for run in 1..=job.most_runs() {
            let speed = self.run(job)?;
            fastest = speed.max(fastest);
            seconds += job.tokens() as f32 / speed;
            let enough = if run == 1 { LONG_RUN_SECONDS } else { SECONDS_PER_JOB };
            if seconds >= enough {
                break;
            }
        }
        Ok(fastest)
    }

    fn run(&mut self, Job { depth, work }: Job) -> Result<f32> {
        let speed = match (work, depth) {
            (Work::Prompt { tokens }, 0) => {
                let prompt = self.tokens(tokens);
                Some(self.start_anew(0, &prompt, 1)?.prompt_per_second)
            }
            (Work::Prompt { tokens }, _) => Some(self.go_on(tokens, 1)?.prompt_per_second),
            (Work::Generation { tokens, slots }, 0) => {
                let prompts = (0..slots).map(|slot| (slot, self.tokens(OPENING))).collect_vec();
                let each = turns::each(prompts, |(slot, prompt)| self.start_anew(slot, &prompt, tokens));
                each.into_iter().map_ok(|one| one.predicted_per_second).sum::<Result<Option<f32>>>()?
            }
            (Work::Generation { tokens, .. }, _) => self.go_on(OPENING, tokens)?.predicted_per_second,
        };
        speed.filter(|speed| *speed > 0.0).context("it tells no speed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_runs_at_a_depth_fit_the_context() {
        for context in (256..=1 << 18).step_by(256) {
            let layout = Layout { slots: 4, context, vocabulary: 1000 };
            let depth = layout.depth(Some(u32::MAX));
            let deep = layout.jobs(4096, depth).into_iter().filter(|job| job.depth > 0);
            let added: u32 = deep.map(|job| job.most_runs() * (OPENING + job.tokens())).sum();
            assert!(depth + added < context, "{depth} and {added} in {context}");
        }
    }
}
