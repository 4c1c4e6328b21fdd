//! The run-time settings that we choose where the owner has not.

use std::collections::BTreeSet;

use serde::Serialize;

use super::jobs::{Job, Work};
use super::line::ServerLine;

const UBATCH: [&str; 2] = ["-ub", "--ubatch-size"];
const BATCH: [&str; 2] = ["-b", "--batch-size"];
pub const OFFLOAD: &str = "GGML_OP_OFFLOAD_MIN_BATCH";
pub const GRAPH_OPT: &str = "GGML_CUDA_GRAPH_OPT";

/// llama-server's own.
pub const USUAL_UBATCH: u32 = 512;
const USUAL_BATCH: u32 = 2048;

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

pub fn owners_ubatch(line: &ServerLine) -> Option<u32> {
    number(line, &UBATCH, "LLAMA_ARG_UBATCH")
}

pub fn owners_batch(line: &ServerLine) -> Option<u32> {
    number(line, &BATCH, "LLAMA_ARG_BATCH")
}

impl OurSettings {
    pub fn with(&self, setting: Setting) -> OurSettings {
        OurSettings(self.0.iter().copied().chain([setting]).collect())
    }

    fn own_ubatch(&self) -> Option<u32> {
        self.0.iter().find_map(|setting| if let Setting::Ubatch(tokens) = setting { Some(*tokens) } else { None })
    }

    /// That with which `line` then runs.
    pub fn ubatch(&self, line: &ServerLine) -> u32 {
        self.own_ubatch().or(owners_ubatch(line)).unwrap_or(USUAL_UBATCH)
    }

    /// Those that can change how `job` runs.
    pub fn reaching(&self, job: Job, line: &ServerLine) -> Vec<Setting> {
        self.0.iter().copied().filter(|setting| setting.reaches(job, self.ubatch(line))).collect()
    }

    /// Whether the CPU computes `job`'s batches where it would otherwise copy its weights.
    pub fn moves_to_cpu(&self, job: Job, line: &ServerLine) -> bool {
        self.reaching(job, line).iter().any(|setting| matches!(setting, Setting::OffloadFrom(_)))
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
