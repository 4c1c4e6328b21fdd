//! Our end of the driver's model bench, with one model loaded. `kernels/verify/bench.h` has the other.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use tempfile::TempDir;

use crate::children;
use crate::domain::Step;
use crate::gpu::Process;
use crate::tune::refine::Outcome;
use crate::upstream::Tree;
use crate::verify::Programs;

/// To load a model and fill its cache can take long, above all on the CPU.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3600);
/// A variant has hung if it takes so many times longer than anything that the unchanged build did, and a minute.
const PATIENCE: u32 = 4;
const LEAST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(untagged)]
enum Reply {
    Probed { calls: BTreeMap<String, u32> },
    Timed { speed: f32, gpu_bytes: u64, vocabulary: NonZeroUsize },
}

pub struct Sample {
    pub speed: f32,
    pub gpu_bytes: u64,
    /// Of the last token of each of the first steps.
    pub logits: Vec<Vec<f32>>,
}

pub struct Loaded<'a> {
    build: &'a Programs,
    tree: &'a Tree,
    file: &'a Path,
    /// `None` after a crash.
    process: Option<Process<Reply>>,
    folder: TempDir,
    /// Of the requests that had no variant.
    longest: Duration,
}

impl<'a> Loaded<'a> {
    pub fn new(build: &'a Programs, tree: &'a Tree, file: &'a Path) -> Result<Loaded<'a>> {
        Ok(Loaded { build, tree, file, process: None, folder: children::scratch()?, longest: Duration::ZERO })
    }

    fn logits_file(&self) -> PathBuf {
        self.folder.path().join("logits")
    }

    /// Each line that the probes tell, with its count.
    pub fn probe(&mut self, step: Step, probes: &[PathBuf]) -> Result<Outcome<BTreeMap<String, u32>>> {
        Ok(self.ask("probe", step, probes, FIRST_TIMEOUT)?.and_then(|reply| match reply {
            Reply::Probed { calls } => Ok(calls),
            Reply::Timed { .. } => Err("gives the wrong answer".into()),
        }))
    }

    pub fn time(&mut self, step: Step, libraries: &[PathBuf]) -> Result<Outcome<Sample>> {
        let start = Instant::now();
        let timeout = if libraries.is_empty() { FIRST_TIMEOUT } else { LEAST_TIMEOUT + PATIENCE * self.longest };
        let (speed, gpu_bytes, vocabulary) = match self.ask("time", step, libraries, timeout)? {
            Ok(Reply::Timed { speed, gpu_bytes, vocabulary }) => (speed, gpu_bytes, vocabulary.get()),
            Ok(Reply::Probed { .. }) => return Ok(Err("gives the wrong answer".into())),
            Err(reason) => return Ok(Err(reason)),
        };
        if libraries.is_empty() {
            self.longest = self.longest.max(start.elapsed());
        }
        let bytes = std::fs::read(self.logits_file()).context("cannot read the logits")?;
        let all = bytes.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes)).collect_vec();
        let logits = all.chunks(vocabulary).map(<[f32]>::to_vec).collect();
        Ok(Ok(Sample { speed, gpu_bytes, logits }))
    }

    fn ask(&mut self, verb: &str, step: Step, libraries: &[PathBuf], timeout: Duration) -> Result<Outcome<Reply>> {
        let [keys, values] = step.cache.map(|ty| self.tree.type_info(ty));
        let numbers = [step.tokens, step.depth, keys?.id, values?.id].map(|number| number.to_string());
        let paths = libraries.iter().map(|path| path.display().to_string());
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(self.build.bench_command(self.file, &self.logits_file())?)?,
        };
        process.send_line(&[verb.to_owned()].into_iter().chain(numbers).chain(paths).join("\t"));
        let reply = process.receive(timeout);
        self.process = reply.is_ok().then_some(process);
        Ok(reply.map_err(|reason| crate::shareable::without_folders(&reason)))
    }
}
