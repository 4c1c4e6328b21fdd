//! The run-time settings that we choose where the owner has not, and the screening that proposes them.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use super::jobs::{Job, Work};
use super::line::ServerLine;
use super::rounds::{Build, Setup, Timer};
use super::server::Failed;
use crate::journal::verification::NEARLY_PERCENT;
use crate::note;

const UBATCH: [&str; 2] = ["-ub", "--ubatch-size"];
const BATCH: [&str; 2] = ["-b", "--batch-size"];
const OFFLOAD: &str = "GGML_OP_OFFLOAD_MIN_BATCH";
const GRAPH_OPT: &str = "GGML_CUDA_GRAPH_OPT";

/// llama-server's own.
pub const USUAL_UBATCH: u32 = 512;
const USUAL_BATCH: u32 = 2048;
/// From the first on, llama.cpp copies weights from the CPU to the GPU for each batch.
const OFFLOADED_PROMPTS: [u32; 5] = [32, 64, 128, 256, 512];
/// Prompts differ by several percent between two starts of the same server.
const LEAST_OFFLOAD_SPEEDUP: f32 = 1.15;
const LEAST_GRAPH_SPEEDUP: f32 = 1.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Setting {
    Ubatch(u32),
    /// Smaller batches are computed on the CPU, where their weights are.
    OffloadFrom(u32),
    ConcurrentStreams,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct OurSettings(pub BTreeSet<Setting>);

impl Setting {
    /// Whether it can change how `job` runs at this `ubatch`.
    pub fn reaches(self, job: Job, ubatch: u32) -> bool {
        match (self, job.work) {
            (Setting::OffloadFrom(least), Work::Prompt { tokens }) => tokens.min(ubatch) < least,
            (Setting::OffloadFrom(_), Work::Generation { .. }) => false,
            _ => true,
        }
    }

    fn variable(self) -> Option<(&'static str, String)> {
        match self {
            Setting::Ubatch(_) => None,
            Setting::OffloadFrom(tokens) => Some((OFFLOAD, tokens.to_string())),
            Setting::ConcurrentStreams => Some((GRAPH_OPT, "1".into())),
        }
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Setting::Ubatch(tokens) => write!(f, "-ub {tokens}"),
            _ => self.variable().iter().try_for_each(|(name, value)| write!(f, "{name}={value}")),
        }
    }
}

fn number(line: &ServerLine, flags: &[&str], variable: &str) -> Option<u32> {
    line.value_of(flags).map(str::to_owned).or(line.variable(variable))?.parse().ok()
}

fn owners_ubatch(line: &ServerLine) -> Option<u32> {
    number(line, &UBATCH, "LLAMA_ARG_UBATCH")
}

fn owners_batch(line: &ServerLine) -> Option<u32> {
    number(line, &BATCH, "LLAMA_ARG_BATCH")
}

impl OurSettings {
    fn with(&self, setting: Setting) -> OurSettings {
        OurSettings(self.0.iter().copied().chain([setting]).collect())
    }

    fn own_ubatch(&self) -> Option<u32> {
        self.0.iter().find_map(|setting| if let Setting::Ubatch(tokens) = setting { Some(*tokens) } else { None })
    }

    /// That with which `line` then runs.
    pub fn ubatch(&self, line: &ServerLine) -> u32 {
        self.own_ubatch().or(owners_ubatch(line)).unwrap_or(USUAL_UBATCH)
    }

    /// To follow `line`. The batch must be no less than the ubatch.
    pub fn words(&self, line: &ServerLine) -> Vec<String> {
        let batch = self.own_ubatch().filter(|ubatch| *ubatch > USUAL_BATCH && owners_batch(line).is_none());
        let with_flag = |flag: &str, tokens: Option<u32>| tokens.map(|tokens| [flag.to_owned(), tokens.to_string()]);
        [with_flag(UBATCH[0], self.own_ubatch()), with_flag(BATCH[0], batch)].into_iter().flatten().flatten().collect()
    }

    pub fn variables(&self) -> Vec<(&'static str, String)> {
        self.0.iter().filter_map(|setting| setting.variable()).collect()
    }
}

pub struct Screening<'a> {
    pub timer: &'a Timer<'a>,
    pub build: &'a Build,
}

impl Screening<'_> {
    /// Each on top of those before it.
    pub fn propose(&self, ubatches: &[u32]) -> Result<OurSettings> {
        let (line, mut settings) = (&self.timer.served.line, OurSettings::default());
        if owners_ubatch(line).is_none() {
            settings.0.extend(self.best_ubatch(ubatches)?);
        }
        if line.variable(OFFLOAD).is_none() {
            settings.0.extend(self.offload(&settings)?);
        }
        if line.variable(GRAPH_OPT).is_none() {
            settings.0.extend(self.concurrent_streams(&settings)?);
        }
        Ok(settings)
    }

    /// `None` if the server cannot run so, or has less context then.
    fn speeds(&self, settings: &OurSettings, jobs: &[Job]) -> Result<Option<Vec<f32>>> {
        match self.timer.screen(&Setup { build: self.build, settings: settings.clone() }, jobs) {
            Err(error) if error.is::<Failed>() => {
                note(&format!("  that is left out, since {error}"));
                Ok(None)
            }
            speeds => speeds.map(Some),
        }
    }

    /// The smallest that is nearly as fast as any. One that pushes weights off the GPU slows generation, and is left out.
    fn best_ubatch(&self, ubatches: &[u32]) -> Result<Option<Setting>> {
        let (layout, nearly) = (self.timer.layout, 1.0 - NEARLY_PERCENT as f32 / 100.0);
        let most = owners_batch(&self.timer.served.line).unwrap_or(u32::MAX).min(layout.context / 2);
        let jobs = [layout.prompt(ubatches.iter().copied().max().unwrap_or(USUAL_UBATCH)), layout.generation()];
        let Some(usual) = self.speeds(&OurSettings::default(), &jobs)? else { return Ok(None) };
        let mut prompt_speeds = vec![(USUAL_UBATCH, usual[0])];
        for &ubatch in ubatches.iter().filter(|ubatch| **ubatch != USUAL_UBATCH && **ubatch <= most) {
            let Some(speeds) = self.speeds(&OurSettings::default().with(Setting::Ubatch(ubatch)), &jobs)? else {
                break;
            };
            prompt_speeds.extend((speeds[1] >= nearly * usual[1]).then_some((ubatch, speeds[0])));
        }
        let fastest = prompt_speeds.iter().map(|(_, speed)| *speed).fold(0.0, f32::max);
        let best =
            prompt_speeds.into_iter().filter(|(_, speed)| *speed >= nearly * fastest).map(|(ubatch, _)| ubatch).min();
        Ok(best.filter(|ubatch| *ubatch != USUAL_UBATCH).map(Setting::Ubatch))
    }

    /// Up to the longest prompt that the CPU computes faster. Where no weights are on the CPU, there is none.
    fn offload(&self, settings: &OurSettings) -> Result<Option<Setting>> {
        let (layout, ubatch) = (self.timer.layout, settings.ubatch(&self.timer.served.line));
        let prompts =
            OFFLOADED_PROMPTS.into_iter().filter(|tokens| *tokens <= ubatch.min(layout.context / 2)).collect_vec();
        let (jobs, Some(longest)) = (prompts.iter().map(|tokens| layout.prompt(*tokens)).collect_vec(), prompts.last())
        else {
            return Ok(None);
        };
        let both =
            self.speeds(settings, &jobs)?.zip(self.speeds(&settings.with(Setting::OffloadFrom(longest + 1)), &jobs)?);
        let Some((copied, on_cpu)) = both else { return Ok(None) };
        let gaining =
            copied.iter().zip(on_cpu).take_while(|(copied, on_cpu)| *on_cpu >= LEAST_OFFLOAD_SPEEDUP * **copied);
        Ok(prompts[..gaining.count()].last().map(|tokens| Setting::OffloadFrom(tokens + 1)))
    }

    fn concurrent_streams(&self, settings: &OurSettings) -> Result<Option<Setting>> {
        let jobs = [self.timer.layout.generation()];
        let both = self.speeds(settings, &jobs)?.zip(self.speeds(&settings.with(Setting::ConcurrentStreams), &jobs)?);
        Ok(both
            .filter(|(without, with)| with[0] >= LEAST_GRAPH_SPEEDUP * without[0])
            .map(|_| Setting::ConcurrentStreams))
    }
}
