//! Proposes settings from a few trials. A contest then decides on them.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;

use super::jobs::Job;
use super::rounds::{Build, Setup, Timer, Trial};
use super::server::Failed;
use super::settings::{GRAPH_OPT, OFFLOAD, OurSettings, Setting, USUAL_UBATCH, owners_batch, owners_ubatch};
use crate::journal::verification::{PromptSpeed, best_ubatch};
use crate::note;

/// From the first on, llama.cpp copies weights from the CPU to the GPU for each batch.
const OFFLOADED_PROMPTS: [u32; 5] = [32, 64, 128, 256, 512];
/// Prompts differ by several percent between two starts of the same server.
const LEAST_OFFLOAD_SPEEDUP: f32 = 1.15;
const LEAST_GRAPH_SPEEDUP: f32 = 1.02;

/// The settings for one model.
#[derive(Default)]
pub struct Choice {
    pub settings: OurSettings,
    /// Those that gain somewhere, each with what speaks against it.
    pub left_out: BTreeMap<Setting, String>,
}

pub struct Screening<'a> {
    pub timer: &'a Timer<'a>,
    pub build: &'a Build,
}

impl Screening<'_> {
    /// Each on top of those before it.
    pub fn propose(&self, ubatches: &[u32]) -> Result<Choice> {
        let line = &self.timer.served.line;
        let mut choice = if owners_ubatch(line).is_none() { self.ubatch(ubatches)? } else { Choice::default() };
        if line.variable(OFFLOAD).is_none() {
            choice.settings.0.extend(self.offload(&choice.settings)?);
        }
        if line.variable(GRAPH_OPT).is_none() {
            choice.settings.0.extend(self.concurrent_streams(&choice.settings)?);
        }
        Ok(choice)
    }

    /// `None` if the server cannot run so, or has less context then.
    fn trial(&self, settings: &OurSettings, jobs: &[Job], number: usize) -> Result<Option<Trial>> {
        match self.timer.trial(&Setup { build: self.build, settings: settings.clone() }, jobs, number) {
            Err(error) if error.is::<Failed>() => {
                note(&format!("  that is left out, since {error}"));
                Ok(None)
            }
            trial => trial.map(Some),
        }
    }

    /// What `setting` adds to `settings`, for each job. Empty if either cannot run. They take turns to go first.
    fn speedups(&self, settings: &OurSettings, setting: Setting, jobs: &[Job], number: usize) -> Result<Vec<f32>> {
        let trial = |settings: &OurSettings| self.trial(settings, jobs, number);
        let both = if number.is_multiple_of(2) {
            trial(&settings.with(setting))?.zip(trial(settings)?).map(|(with, without)| (without, with))
        } else {
            trial(settings)?.zip(trial(&settings.with(setting))?)
        };
        let speeds = both.into_iter().flat_map(|(without, with)| without.speeds.into_iter().zip(with.speeds));
        Ok(speeds.map(|(without, with)| with / without).collect())
    }

    /// The best among those whose buffers leave room for the weights.
    fn ubatch(&self, ubatches: &[u32]) -> Result<Choice> {
        let (layout, mut choice) = (self.timer.layout, Choice::default());
        let most = owners_batch(&self.timer.served.line).unwrap_or(u32::MAX).min(layout.context / 2);
        let jobs = [layout.prompt(ubatches.iter().copied().max().unwrap_or(USUAL_UBATCH))];
        let Some(usual) = self.trial(&OurSettings::default(), &jobs, 1)? else { return Ok(choice) };
        let mut speeds = vec![PromptSpeed { ubatch: USUAL_UBATCH, tokens_per_second: usual.speeds[0].into() }];
        for &ubatch in ubatches.iter().filter(|ubatch| **ubatch != USUAL_UBATCH && **ubatch <= most) {
            let setting = Setting::Ubatch(ubatch);
            let Some(trial) = self.trial(&OurSettings::default().with(setting), &jobs, 1)? else { break };
            let tokens_per_second = f64::from(trial.speeds[0]);
            let Some(mebibytes) = trial.cpu_part.beyond(usual.cpu_part) else {
                speeds.push(PromptSpeed { ubatch, tokens_per_second });
                continue;
            };
            if speeds.iter().all(|smaller| smaller.tokens_per_second < tokens_per_second) {
                let speedup = trial.speeds[0] / usual.speeds[0];
                let reason = format!(
                    "it pushes {mebibytes:.0} MiB more off the GPU, which slows short prompts and generation. \
                     One trial ran a long prompt at {speedup:.2}x; if those matter most, put it into your line"
                );
                choice.left_out.insert(setting, reason);
            }
            break;
        }
        choice.settings.0.extend(best_ubatch(&speeds).filter(|ubatch| *ubatch != USUAL_UBATCH).map(Setting::Ubatch));
        Ok(choice)
    }

    /// Up to the longest prompt that the CPU computes faster. Where no weights are on the CPU, there is none.
    fn offload(&self, settings: &OurSettings) -> Result<Option<Setting>> {
        let (layout, ubatch) = (self.timer.layout, settings.ubatch(&self.timer.served.line));
        let prompts =
            OFFLOADED_PROMPTS.into_iter().filter(|tokens| *tokens <= ubatch.min(layout.context / 2)).collect_vec();
        let Some(longest) = prompts.last() else { return Ok(None) };
        let jobs = prompts.iter().map(|tokens| layout.prompt(*tokens)).collect_vec();
        let speedups = self.speedups(settings, Setting::OffloadFrom(longest + 1), &jobs, 1)?;
        let gaining = speedups.into_iter().take_while(|speedup| *speedup >= LEAST_OFFLOAD_SPEEDUP);
        Ok(prompts[..gaining.count()].last().map(|tokens| Setting::OffloadFrom(tokens + 1)))
    }

    /// Two starts differ by more than it may gain, so it must gain in several trials.
    fn concurrent_streams(&self, settings: &OurSettings) -> Result<Option<Setting>> {
        for number in 1..=self.timer.least_rounds {
            let jobs = [self.timer.layout.generation()];
            let speedups = self.speedups(settings, Setting::ConcurrentStreams, &jobs, number)?;
            if speedups.first().is_none_or(|speedup| *speedup < LEAST_GRAPH_SPEEDUP) {
                return Ok(None);
            }
        }
        Ok(Some(Setting::ConcurrentStreams))
    }
}
