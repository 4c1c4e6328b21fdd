//! Times one model's server in rounds. Each round starts every server anew.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::jobs::{self, Job, Work};
use super::served::Served;
use super::server::{Failed, Layout, Server};
use super::settings::OurSettings;
use crate::digest::digest;
use crate::domain::QuantType;
use crate::journal::verification::{Deep, Test};
use crate::verify::Programs;
use crate::{files, note};

#[derive(Clone)]
pub struct Build {
    pub programs: Programs,
    /// Of its files, the GPUs and the environment.
    pub stamp: String,
}

#[derive(Clone)]
pub struct Setup<'a> {
    pub build: &'a Build,
    pub settings: OurSettings,
}

/// One setup's tokens per second in one job, by round.
#[derive(Serialize, Deserialize)]
struct Samples {
    job: Job,
    speeds: Vec<f32>,
}

pub struct Timer<'a> {
    pub served: &'a Served,
    pub devices: &'a [crate::gpu::Device],
    /// Of the model's files.
    pub model_stamp: String,
    /// As stock has it, with the line as it is given.
    pub layout: Layout,
    pub cache: [QuantType; 2],
    pub jobs: Vec<Job>,
    pub least_rounds: usize,
    /// Where the samples are kept, so that a run resumes.
    pub folder: PathBuf,
}

/// Rounds in which servers take turns. A sample counts in no other, since the machine drifts.
pub struct Contest<'a> {
    pub timer: &'a Timer<'a>,
    /// What the user is told that one of its rounds is.
    stage: &'static str,
    /// Of the setup that it is held for.
    key: String,
}

impl Timer<'_> {
    pub fn depth(&self) -> u32 {
        self.layout.depth(self.served.line.depth)
    }

    /// That which decides on `setup`.
    pub fn contest_for(&self, setup: &Setup) -> Result<Contest<'_>> {
        Ok(Contest { timer: self, stage: "round", key: self.key_of(setup)? })
    }

    /// One sample of each job, which no comparison uses.
    pub fn screen(&self, setup: &Setup, jobs: &[Job]) -> Result<Vec<f32>> {
        let alone = Contest { timer: self, stage: "trial", key: self.key_of(setup)? };
        alone.take_round(setup, jobs, 1)?;
        jobs.iter().map(|job| Ok(alone.speeds(setup, *job)?[0])).collect()
    }

    fn key_of(&self, Setup { build, settings }: &Setup) -> Result<String> {
        let line = (self.served.line.words_for_timing(), &self.served.line.environment, settings);
        Ok(digest([&build.stamp, &self.model_stamp, &serde_json::to_string(&line)?]))
    }
}

impl Contest<'_> {
    fn path(&self, setup: &Setup) -> Result<PathBuf> {
        let key = digest([self.stage, &self.key, &self.timer.key_of(setup)?]);
        Ok(self.timer.folder.join(format!("{key}.json")))
    }

    fn samples(&self, setup: &Setup) -> Result<Vec<Samples>> {
        let text = std::fs::read(self.path(setup)?).unwrap_or_default();
        Ok(serde_json::from_slice(&text).unwrap_or_default())
    }

    fn speeds(&self, setup: &Setup, job: Job) -> Result<Vec<f32>> {
        Ok(self.samples(setup)?.into_iter().find(|one| one.job == job).map_or(Vec::new(), |one| one.speeds))
    }

    /// Has each of `jobs` that has fewer than `rounds` samples take one more.
    fn take_round(&self, setup: &Setup, jobs: &[Job], rounds: usize) -> Result<()> {
        let mut all = self.samples(setup)?;
        let has_enough = |job: &Job| all.iter().any(|one| one.job == *job && one.speeds.len() >= rounds);
        let jobs = jobs.iter().copied().filter(|job| !has_enough(job)).collect_vec();
        if jobs.is_empty() {
            return Ok(());
        }
        let Setup { build: Build { programs, .. }, settings } = setup;
        note(format!("  {} {rounds}: {} {}", self.stage, programs.side, settings.0.iter().join(" ")).trim_end());
        let _gpus = crate::gpu::lock::reserve(self.timer.devices, note, || true);
        let mut server = Server::start(programs, self.timer.served, settings)?;
        let context = server.with_client(|client| client.layout())?.context;
        if context < self.timer.layout.context {
            bail!(Failed(format!("it leaves room for {context} tokens, and not for {}", self.timer.layout.context)));
        }
        let speeds = server.with_client(|client| jobs::time(client, self.timer.layout, &jobs, rounds))?;
        for (&job, speed) in jobs.iter().zip(speeds) {
            match all.iter_mut().find(|one| one.job == job) {
                Some(samples) => samples.speeds.push(speed),
                None => all.push(Samples { job, speeds: vec![speed] }),
            }
        }
        std::fs::create_dir_all(&self.timer.folder)
            .with_context(|| format!("cannot create {}", self.timer.folder.display()))?;
        files::write_atomically(&self.path(setup)?, serde_json::to_vec(&all)?.as_slice())
    }

    /// The order turns round each time, so that drift hits all alike.
    pub fn take_turns(&self, setups: &[&Setup], jobs: &[Job], round: usize) -> Result<()> {
        let mut order = setups.to_vec();
        if round.is_multiple_of(2) {
            order.reverse();
        }
        order.into_iter().try_for_each(|setup| self.take_round(setup, jobs, round))
    }

    pub fn take_first_rounds(&self, setups: &[&Setup]) -> Result<()> {
        (1..=self.timer.least_rounds).try_for_each(|round| self.take_turns(setups, &self.timer.jobs, round))
    }

    /// One for each job.
    pub fn tests(&self, before: &Setup, after: &Setup) -> Result<Vec<Test>> {
        self.timer.jobs.iter().map(|job| self.test(before, after, *job)).collect()
    }

    /// From the rounds that both have had.
    pub fn test(&self, before: &Setup, after: &Setup, job: Job) -> Result<Test> {
        let (stock, patched) = self.speeds(before, job)?.into_iter().zip(self.speeds(after, job)?).unzip();
        let (ubatch, tokens, slots) = match job.work {
            Work::Prompt { tokens } => (Some(tokens.min(after.settings.ubatch(&self.timer.served.line))), tokens, 1),
            Work::Generation { tokens, slots } => (None, tokens, slots),
        };
        let deep = (job.depth > 0).then_some(Deep { depth: job.depth, cache: self.timer.cache });
        Ok(Test { ubatch, tokens, deep, slots: (slots > 1).then_some(slots), stock, patched })
    }
}
