//! Times one model's server in rounds. Each round starts every server anew.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::cpu_part::CpuPart;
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

/// What one setup has shown in one contest.
#[derive(Default, Serialize, Deserialize)]
struct Shown {
    jobs: Vec<Samples>,
    /// The least of its starts, since another program may take some memory for a while.
    cpu_part: Option<CpuPart>,
}

/// Tokens per second, by round.
#[derive(Serialize, Deserialize)]
struct Samples {
    job: Job,
    speeds: Vec<f32>,
}

#[derive(Clone)]
pub struct Timer<'a> {
    pub served: Served,
    pub devices: &'a [crate::gpu::Device],
    /// Of the model's files and its line.
    pub stamp: String,
    /// As stock has them, with the line as it is given.
    pub layout: Layout,
    pub cpu_part: CpuPart,
    pub cache: [QuantType; 2],
    pub jobs: Vec<Job>,
    pub least_rounds: usize,
    /// Where the samples are kept, so that a run resumes.
    pub folder: PathBuf,
    /// If the model does not fit: the same for a server with as much of it as fits the GPU.
    pub of_gpu_part: Option<Box<Timer<'a>>>,
}

/// Rounds in which servers take turns. A sample counts in no other, since the machine drifts.
pub struct Contest<'a> {
    pub timer: &'a Timer<'a>,
    /// It is held for the last, and the others lead to that.
    pub setups: Vec<Setup<'a>>,
    /// What the user is told that one of its rounds is.
    stage: &'static str,
}

/// One start of one setup, which no comparison uses.
pub struct Trial {
    /// One for each job.
    pub speeds: Vec<f32>,
    pub cpu_part: CpuPart,
}

impl Setup<'_> {
    fn key(&self) -> Result<String> {
        Ok(digest([&self.build.stamp, &serde_json::to_string(&self.settings)?]))
    }
}

impl Timer<'_> {
    pub fn depth(&self) -> u32 {
        self.layout.depth(self.served.line.depth)
    }

    pub fn contest<'a>(&'a self, setups: &[Setup<'a>]) -> Contest<'a> {
        Contest { timer: self, setups: setups.to_vec(), stage: "round" }
    }

    /// `number` counts the trials of a job from 1.
    pub fn trial(&self, setup: &Setup, jobs: &[Job], number: usize) -> Result<Trial> {
        let alone = Contest { timer: self, setups: vec![setup.clone()], stage: "trial" };
        alone.take_round(setup, jobs, number)?;
        let speeds = jobs.iter().map(|job| anyhow::Ok(alone.speeds(setup, *job)?[number - 1])).try_collect()?;
        Ok(Trial { speeds, cpu_part: alone.cpu_part(setup)? })
    }
}

impl<'a> Contest<'a> {
    /// The same contest for the GPU part of a model that does not fit.
    pub fn on_gpu_part(&self) -> Option<Contest<'a>> {
        self.timer.of_gpu_part.as_ref().map(|part| part.contest(&self.setups))
    }

    /// The first setup, and each that can run `job` otherwise than the one before it. Only these are timed on it.
    fn entrants(&self, job: Job) -> Vec<&Setup<'a>> {
        let changes = |(before, after): &(&Setup, &Setup)| {
            let ubatch = after.settings.ubatch(&self.timer.served.line);
            let mut new = after.settings.0.symmetric_difference(&before.settings.0);
            after.build.stamp != before.build.stamp || new.any(|setting| setting.reaches(job, ubatch))
        };
        let later = self.setups.iter().tuple_windows().filter(changes).map(|(_, after)| after);
        self.setups.first().into_iter().chain(later).collect()
    }

    fn path(&self, setup: &Setup) -> Result<PathBuf> {
        let held_for = self.setups.last().unwrap_or(setup);
        let key = digest([self.stage, &self.timer.stamp, &held_for.key()?, &setup.key()?]);
        Ok(self.timer.folder.join(format!("{key}.json")))
    }

    fn shown(&self, setup: &Setup) -> Result<Shown> {
        let text = std::fs::read(self.path(setup)?).unwrap_or_default();
        Ok(serde_json::from_slice(&text).unwrap_or_default())
    }

    fn speeds(&self, setup: &Setup, job: Job) -> Result<Vec<f32>> {
        Ok(self.shown(setup)?.jobs.into_iter().find(|one| one.job == job).map_or(Vec::new(), |one| one.speeds))
    }

    pub fn cpu_part(&self, setup: &Setup) -> Result<CpuPart> {
        Ok(self.shown(setup)?.cpu_part.unwrap_or(self.timer.cpu_part))
    }

    /// Has each of `jobs` that has fewer than `rounds` samples take one more.
    fn take_round(&self, setup: &Setup, jobs: &[Job], rounds: usize) -> Result<()> {
        let (mut shown, Timer { served, layout, .. }) = (self.shown(setup)?, self.timer);
        let has_enough = |job: &Job| shown.jobs.iter().any(|one| one.job == *job && one.speeds.len() >= rounds);
        let jobs = jobs.iter().copied().filter(|job| !has_enough(job)).collect_vec();
        if jobs.is_empty() {
            return Ok(());
        }
        let Setup { build: Build { programs, .. }, settings } = setup;
        let words = settings.0.iter().map(|setting| format!(" {setting}")).join("");
        note(&format!("  {}, {} {rounds}: {}{words}", served.name, self.stage, programs.side));
        let _gpus = crate::gpu::lock::reserve(self.timer.devices, note, || true);
        let mut server = Server::start(programs, served, settings)?;
        let context = server.with_client(|client| client.layout())?.context;
        if context < layout.context {
            bail!(Failed(format!("it leaves room for {context} tokens, and not for {}", layout.context)));
        }
        let speeds = server.with_client(|client| jobs::time(client, *layout, &jobs, rounds))?;
        for (&job, speed) in jobs.iter().zip(speeds) {
            match shown.jobs.iter_mut().find(|one| one.job == job) {
                Some(samples) => samples.speeds.push(speed),
                None => shown.jobs.push(Samples { job, speeds: vec![speed] }),
            }
        }
        let cpu_part = CpuPart::of(&served.file, &server.end_with_log())?;
        shown.cpu_part = Some(shown.cpu_part.map_or(cpu_part, |earlier| earlier.least(cpu_part)));
        std::fs::create_dir_all(&self.timer.folder)
            .with_context(|| format!("cannot create {}", self.timer.folder.display()))?;
        files::write_atomically(&self.path(setup)?, serde_json::to_vec(&shown)?.as_slice())
    }

    /// The order turns round each time, so that drift hits all alike.
    pub fn take_turns(&self, jobs: &[Job], round: usize) -> Result<()> {
        let mut order = self.setups.iter().collect_vec();
        if round.is_multiple_of(2) {
            order.reverse();
        }
        for setup in order {
            let is_its_own = |job: &Job| self.entrants(*job).into_iter().any(|one| std::ptr::eq(one, setup));
            self.take_round(setup, &jobs.iter().copied().filter(is_its_own).collect_vec(), round)?;
        }
        Ok(())
    }

    /// From each entrant to the next.
    pub fn of_neighbours(&self, job: Job) -> Result<Vec<Test>> {
        self.entrants(job).into_iter().tuple_windows().map(|(before, after)| self.test(before, after, job)).collect()
    }

    /// From the last entrant but one to the last, for each of `jobs` that has two.
    pub fn of_last_two(&self, jobs: &[Job]) -> Result<Vec<Test>> {
        jobs.iter().map(|job| self.of_neighbours(*job).map(|mut tests| tests.pop())).flatten_ok().collect()
    }

    /// From the first entrant to the last, which may be the same.
    pub fn whole(&self, job: Job) -> Result<Test> {
        let entrants = self.entrants(job);
        self.test(entrants[0], entrants[entrants.len() - 1], job)
    }

    /// From the rounds that both have had.
    fn test(&self, before: &Setup, after: &Setup, job: Job) -> Result<Test> {
        let (stock, patched) = self.speeds(before, job)?.into_iter().zip(self.speeds(after, job)?).unzip();
        let (ubatch, tokens, slots) = match job.work {
            Work::Prompt { tokens } => (Some(tokens.min(after.settings.ubatch(&self.timer.served.line))), tokens, 1),
            Work::Generation { tokens, slots } => (None, tokens, slots),
        };
        let deep = (job.depth > 0).then_some(Deep { depth: job.depth, cache: self.timer.cache });
        Ok(Test { ubatch, tokens, deep, slots: (slots > 1).then_some(slots), stock, patched })
    }
}
