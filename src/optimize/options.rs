//! The arguments of `optimize`, and the `sweep` and `verify` commands that they stand for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::value_parser;
use itertools::Itertools;

use crate::arguments::{List, flatten, ubatches};
use crate::domain::Patch;
use crate::workload::ubatch;

/// The folder within the prefix that has the run.
const RUN_FOLDER: &str = "tuning";

const UBATCHES: [u32; 6] = [128, 256, 512, 1024, 2048, 4096];
/// Weights on the CPU are copied to the GPU once for each ubatch, so a smaller one is never the best, and takes long.
const LEAST_UBATCH_WITH_CPU: u32 = 512;

#[derive(clap::Args)]
pub struct Options {
    /// A GGUF file, or the Hugging Face or Ollama name of one on disk, such as org/repo:Q4_K_M or qwen3:30b
    #[arg(long, value_name = "FILE|NAME")]
    pub model: String,
    /// Where llama-server, llama-cli and llama-bench go
    #[arg(long, value_name = "DIR")]
    pub prefix: PathBuf,
    /// A llama.cpp checkout, which is only read; or a git URL[@REF], or upstream's master or tag, which is fetched
    #[arg(long, value_name = "DIR|URL", default_value = "master")]
    llama_cpp: PathBuf,
    /// The ubatches to choose from, as 512,2048 or 128-4096*2 [default: 128-4096*2; from 512 if weights stay on the CPU]
    #[arg(long, value_name = "LIST", value_parser = ubatches)]
    ubatch: Vec<List<u32>>,
    /// Times that stock and the patched build each run every test
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(2..=1000))]
    rounds: u32,
    /// A TOML file of further flags for the sweep, or a preset [default: default]
    #[arg(long, value_name = "FILE|PRESET")]
    spec: Option<String>,
    /// Where the sweep's journal, report and patches go [default: <prefix>/tuning]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Set that journal aside, take the newest commit, and measure anew
    #[arg(long)]
    fresh: bool,
    /// The device's number [default: the first, discrete before integrated]
    #[arg(long, value_name = "N")]
    pub device: Option<u32>,
    /// Folder for the compiled kernels and the builds [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE")]
    pub cache: Option<PathBuf>,
    /// Compilers to run at once, for the sweep and again for llama.cpp [default: the cores, or as many as memory allows]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,
    /// Your settings of llama.cpp, after `--`: -ngl, --n-cpu-moe, --cpu-moe, -ot, -fa, -ctk, -ctv, -nkvo, -d, -c, -t [default: all layers on the GPU]
    #[arg(last = true, value_name = "ARGS")]
    pub settings: Vec<String>,
}

/// The journal keeps each command as text.
fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8; rename it", path.display()))
}

impl Options {
    pub fn run_folder(&self) -> PathBuf {
        self.out.clone().unwrap_or_else(|| self.prefix.join(RUN_FOLDER))
    }

    pub fn ubatches(&self, has_weights_on_cpu: bool) -> Result<Vec<u32>> {
        let usual = UBATCHES.into_iter().filter(|ubatch| !has_weights_on_cpu || *ubatch >= LEAST_UBATCH_WITH_CPU);
        ubatch::distinct(&crate::arguments::or(flatten(&self.ubatch), usual.collect()))
    }

    /// The flags that both commands have, and that do not change what they measure.
    pub fn machine_words(&self, jobs: usize) -> Result<Vec<String>> {
        let cache = self.cache.as_deref().map(text).transpose()?.map(|cache| format!("--cache={cache}"));
        let device = self.device.map(|device| format!("--device={device}"));
        Ok([format!("--jobs={jobs}")].into_iter().chain(cache).chain(device).collect())
    }

    pub fn sweep_words(&self) -> Result<Vec<String>> {
        let mut words = vec![
            format!("--llama-cpp={}", text(&self.llama_cpp)?),
            format!("--model={}", self.model),
            format!("--out={}", text(&self.run_folder())?),
        ];
        words.extend(self.spec.as_ref().map(|spec| format!("--spec={spec}")));
        words.extend(self.fresh.then(|| "--fresh".to_owned()));
        Ok(words)
    }

    /// Every ubatch gets a prompt of the same length, so that their speeds can be compared.
    pub fn verify_words(&self, patches: &BTreeSet<Patch>, ubatches: &[u32]) -> Result<Vec<String>> {
        let mut words = vec![
            text(&self.run_folder())?.to_owned(),
            format!("--model={}", self.model),
            format!("--ubatch={}", ubatches.iter().join(",")),
            format!("--prompt={}", ubatches.iter().max().unwrap_or(&1)),
            format!("--rounds={}", self.rounds),
            "--repetitions=1".to_owned(),
            "--no-backend-ops".to_owned(),
        ];
        words.extend((!patches.is_empty()).then(|| format!("--only={}", patches.iter().join(","))));
        words.extend((!self.settings.is_empty()).then(|| "--".to_owned()));
        Ok([words, self.settings.clone()].concat())
    }
}
