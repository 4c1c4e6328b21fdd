//! Runs one side's build: our driver, and llama-bench where the tree has it.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};

use anyhow::{Context, Result, anyhow};
use byteorder::{NativeEndian, ReadBytesExt};
use itertools::Itertools;
use serde::Deserialize;

use super::cmake::{DRIVER, LLAMA_BENCH};
use crate::children;
use crate::gpu::{ONLY_DEVICE, Visibility, environment};
use crate::upstream::TypeInfo;
use crate::workload::matrices;

/// llama.cpp has no exit code for it, so it is told from the log.
const OUT_OF_MEMORY: [&str; 3] = ["out of memory", "failed to allocate", "ALLOC_FAILED"];
/// That is the host's, and ggml goes on without it.
const PINNED_MEMORY: &str = "of pinned memory";

/// The GPU has too little memory for a model, its context and its ubatch.
#[derive(Debug)]
pub struct OutOfMemory;

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            "the GPU is out of memory; after `--`, keep more on the CPU with --n-cpu-moe or -ngl, or lower -c. \
             A model by name takes fewer --layers",
        )
    }
}

/// The user's settings, as each program spells them.
#[derive(Clone, Default)]
pub struct Flags {
    pub driver: Vec<String>,
    pub llama_bench: Vec<String>,
    /// For llama-bench, in the test at a depth.
    pub deep: Vec<String>,
    pub perplexity: Vec<String>,
}

#[derive(Clone)]
pub struct Programs {
    /// `stock` or `patched`.
    pub side: &'static str,
    pub folder: PathBuf,
    pub library_dirs: Vec<PathBuf>,
    pub gpu: Visibility,
    pub llama_bench: bool,
    pub flags: Flags,
}

/// So many tokens, as a prompt in ubatches of that size; with no ubatch, generated one by one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub ubatch: Option<u32>,
    pub tokens: u32,
}

/// What one prompt gave.
pub struct Answer {
    /// Of some of its tokens.
    pub logits: Vec<f32>,
    /// The GPU's memory that the model, its context and their operations took.
    pub gpu_bytes: u64,
}

/// A program ended with an error or a signal.
#[derive(Debug)]
pub struct Failure {
    pub side: &'static str,
    pub status: ExitStatus,
    pub log: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} llama.cpp failed ({}):\n{}", self.side, self.status, self.log.lines().tail(6).join("\n"))
    }
}

/// What we read of llama-bench's jsonl.
#[derive(Deserialize)]
struct Line {
    n_gen: u32,
    n_ubatch: u32,
    avg_ts: f32,
}

impl Programs {
    pub fn command<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<Command> {
        // This side's libraries come first, whichever other llama.cpp the user has.
        let mut command =
            environment::command(&self.folder.join(program), &self.gpu, Some(&self.folder), &self.library_dirs)?;
        command.args(arguments).current_dir(&self.folder);
        Ok(command)
    }

    /// Whether or not the program succeeds.
    pub fn output<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<Output> {
        self.command(program, arguments)?.output().with_context(|| format!("cannot run the {} {program}", self.side))
    }

    /// All that a program prints, if it succeeds.
    pub fn printed<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<String> {
        let output = self.succeed(program, arguments)?;
        Ok(String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned())
    }

    fn run<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<Vec<u8>> {
        Ok(self.succeed(program, arguments)?.stdout)
    }

    fn succeed<S: AsRef<OsStr>>(&self, program: &str, arguments: impl IntoIterator<Item = S>) -> Result<Output> {
        let output = self.output(program, arguments)?;
        if output.status.success() {
            return Ok(output);
        }
        let log = String::from_utf8_lossy(&output.stderr);
        let mut complaints = log.lines().filter(|line| !line.contains(PINNED_MEMORY));
        let is_out_of_memory = complaints.any(|line| OUT_OF_MEMORY.iter().any(|words| line.contains(words)));
        let failure = anyhow!(Failure { side: self.side, status: output.status, log: log.into_owned() });
        Err(if is_out_of_memory { failure.context(OutOfMemory) } else { failure })
    }

    fn drive(&self, verb: &str, model: &Path, jobs: &[Job]) -> Result<Vec<u8>> {
        let jobs = jobs.iter().map(|job| format!("{}:{}", job.ubatch.unwrap_or(0), job.tokens).into());
        self.run(DRIVER, self.driver_arguments(verb, model).chain(jobs))
    }

    fn driver_arguments(&self, verb: &str, model: &Path) -> impl Iterator<Item = OsString> {
        let start = [verb.into(), model.as_os_str().to_owned(), ONLY_DEVICE.to_string().into()];
        start.into_iter().chain(self.flags.driver.iter().map(OsString::from))
    }

    /// What starts the model bench, which writes to the file `logits`.
    pub fn bench_command(&self, model: &Path, logits: &Path) -> Result<Command> {
        self.command(DRIVER, self.driver_arguments("bench", model).chain([logits.into()]))
    }

    /// The same programs, with llama-bench set up for the test at a depth.
    pub fn at_depth(&self) -> Programs {
        Programs { flags: Flags { llama_bench: self.flags.deep.clone(), ..self.flags.clone() }, ..self.clone() }
    }

    /// So many random weights from minus `range` to `range`, quantized.
    pub fn sample(&self, info: TypeInfo, weights: u64, range: f32) -> Result<Vec<u8>> {
        self.run(DRIVER, ["sample".into(), info.id.to_string(), weights.to_string(), range.to_string()])
    }

    pub fn logits(&self, model: &Path, prompts: &[Job]) -> Result<Vec<Answer>> {
        let output = self.drive("logits", model, prompts)?;
        let mut output = output.as_slice();
        let mut next = || -> std::io::Result<Answer> {
            let logits = (0..output.read_u32::<NativeEndian>()?).map(|_| output.read_f32::<NativeEndian>());
            Ok(Answer { logits: logits.try_collect()?, gpu_bytes: output.read_u64::<NativeEndian>()? })
        };
        prompts.iter().map(|_| next()).try_collect().with_context(|| format!("the {} logits end early", self.side))
    }

    /// The tokens per second of each job. Our driver repeats a job by the clock, and not `repetitions` times.
    pub fn time(&self, model: &Path, jobs: &[Job], repetitions: u32) -> Result<Vec<f32>> {
        let output =
            if self.llama_bench { self.bench(model, jobs, repetitions)? } else { self.drive("time", model, jobs)? };
        let lines: Vec<Line> =
            output.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect();
        let speed = |job: &Job| {
            let line = lines.iter().find(|line| (line.n_gen == 0).then_some(line.n_ubatch) == job.ubatch);
            let speed = line.map(|line| line.avg_ts).filter(|speed| *speed > 0.0);
            speed.with_context(|| format!("{} llama.cpp printed no speed for {job:?}", self.side))
        };
        jobs.iter().map(speed).collect()
    }

    fn bench(&self, model: &Path, jobs: &[Job], repetitions: u32) -> Result<Vec<u8>> {
        let (folder, mut output) = (children::scratch()?, Vec::new());
        let model = link_without_commas(model, folder.path())?;
        for jobs in jobs.chunk_by(|a, b| (a.ubatch.is_some(), a.tokens) == (b.ubatch.is_some(), b.tokens)) {
            let (tokens, ubatches) = (jobs[0].tokens, jobs.iter().filter_map(|job| job.ubatch).join(","));
            let test = match jobs[0].ubatch {
                Some(_) => format!("-p {tokens} -n 0 -b {tokens} -ub {ubatches}"),
                None => format!("-p 0 -n {tokens}"),
            };
            let flags = format!("{test} -r {repetitions} -o jsonl -sm none -mg {ONLY_DEVICE}");
            let flags = flags.split(' ').chain(self.flags.llama_bench.iter().map(String::as_str)).chain(["-m"]);
            output.extend(self.run(LLAMA_BENCH, flags.map(OsStr::new).chain([model.as_os_str()]))?);
        }
        Ok(output)
    }
}

/// llama-bench splits its arguments at commas, so it gets the model, and each other part of it, under a name without any.
fn link_without_commas(model: &Path, folder: &Path) -> Result<PathBuf> {
    let link = |part: &Path| folder.join(part.file_name().unwrap_or_default().to_string_lossy().replace(',', "_"));
    for part in matrices::parts(model) {
        std::os::unix::fs::symlink(&part, link(&part)).with_context(|| format!("cannot link {}", part.display()))?;
    }
    Ok(link(model))
}
