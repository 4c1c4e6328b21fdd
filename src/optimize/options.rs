//! The arguments of `optimize`, and the `sweep` and `verify` commands that they stand for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::value_parser;
use itertools::Itertools;

use super::served::{Served, Wishes};
use crate::arguments::{List, flatten, ubatches};
use crate::domain::Patch;
use crate::gpu::Device;
use crate::workload::ubatch;

/// The folder within the prefix that has the run.
const RUN_FOLDER: &str = "tuning";

const UBATCHES: [u32; 4] = [512, 1024, 2048, 4096];
/// The logits are compared at these ubatches, beside those of generation and a small batch.
const CHECKED_UBATCHES: &str = "32,64,128,512,2048";

#[derive(clap::Args)]
pub struct Options {
    /// A GGUF file, or the Hugging Face or Ollama name of one on disk, such as org/repo:Q4_K_M or qwen3:30b; repeatable. It joins those that the prefix has [default: -m after `--`]
    #[arg(long, value_name = "FILE|NAME")]
    pub model: Vec<String>,
    /// Where llama-server, llama-cli and llama-bench go
    #[arg(long, value_name = "DIR")]
    pub prefix: PathBuf,
    /// A llama.cpp checkout, which is only read; or a git URL[@REF], or upstream's master or tag, which is fetched [default: the prefix's, or master]
    #[arg(long, value_name = "DIR|URL")]
    pub llama_cpp: Option<PathBuf>,
    /// Take the newest commit, and carry the tuning along
    #[arg(long)]
    pub update: bool,
    /// An option for llama.cpp's CMake, which the prefix keeps; repeatable [default: none]
    #[arg(short = 'D', value_name = "NAME=VALUE", value_parser = definition)]
    pub definitions: Vec<String>,
    /// A TOML file of your own knobs [default: the prefix's, if it has one]
    #[arg(long, value_name = "FILE")]
    pub knobs: Option<PathBuf>,
    /// The ubatches to choose from, as 512,2048 or 128-4096*2 [default: 512-4096*2]
    #[arg(long, value_name = "LIST", value_parser = ubatches)]
    ubatch: Vec<List<u32>>,
    /// Times that each server runs every test; a test in doubt gets up to eight times as many
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(2..=1000))]
    pub rounds: u32,
    /// A TOML file of further flags for the sweep, or a preset [default: default]
    #[arg(long, value_name = "FILE|PRESET")]
    spec: Option<String>,
    /// Where the sweep's journal, report and patches go [default: <prefix>/tuning]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Set that journal aside, take the newest commit, and measure anew
    #[arg(long)]
    pub fresh: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Device numbers [default: all, or all discrete ones if there is any]
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',')]
    pub device: Vec<u32>,
    /// Folder for the compiled kernels and the builds [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE")]
    pub cache: Option<PathBuf>,
    /// Compilers to run at once, for the sweep and again for llama.cpp [default: the cores, or as many as memory allows]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,
    /// Your command line of llama-server, after `--` [default: the model alone]
    #[arg(last = true, value_name = "ARGS")]
    pub settings: Vec<String>,
}

fn definition(text: &str) -> Result<String, &'static str> {
    let is_one = crate::patterns::regex(r"^[A-Za-z_][\w.-]*(:[A-Z]+)?=").is_match(text);
    is_one.then(|| text.to_owned()).ok_or("write NAME=VALUE, such as GGML_CUDA_GRAPHS=OFF")
}

/// The journal keeps each command as text.
fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8; rename it", path.display()))
}

impl Options {
    pub fn run_folder(&self) -> PathBuf {
        self.out.clone().unwrap_or_else(|| self.prefix.join(RUN_FOLDER))
    }

    pub fn ubatches(&self) -> Result<Vec<u32>> {
        ubatch::distinct(&crate::arguments::or(flatten(&self.ubatch), UBATCHES.into()))
    }

    /// The flags of a sweep that do not change what it measures.
    pub(super) fn machine_words(&self, device: &Device, jobs: usize) -> Result<Vec<String>> {
        let cache = self.cache.as_deref().map(text).transpose()?.map(|cache| format!("--cache={cache}"));
        Ok([format!("--jobs={jobs}"), format!("--device={}", device.ordinal)].into_iter().chain(cache).collect())
    }

    pub(super) fn sweep_words(&self, wishes: &Wishes, out: &Path, carried: Option<&PathBuf>) -> Result<Vec<String>> {
        let mut words = vec![format!("--llama-cpp={}", wishes.llama_cpp.as_deref().map_or(Ok("master"), text)?)];
        for served in &wishes.models {
            words.push(format!("--model={}", text(&served.file)?));
        }
        words.push(format!("--out={}", text(out)?));
        words.extend(self.spec.as_ref().map(|spec| format!("--spec={spec}")));
        words.extend(carried.map(|run| format!("--from={}", run.display())));
        words.extend(self.fresh.then(|| "--fresh".to_owned()));
        Ok(words)
    }

    pub(super) fn verify_words(
        &self,
        run: &Path,
        served: &Served,
        patches: &BTreeSet<Patch>,
        settings: &[String],
    ) -> Result<Vec<String>> {
        let words = vec![
            text(run)?.to_owned(),
            format!("--model={}", text(&served.file)?),
            format!("--ubatch={CHECKED_UBATCHES}"),
            "--no-backend-ops".to_owned(),
            format!("--only={}", patches.iter().join(",")),
            "--".to_owned(),
        ];
        Ok([words, settings.to_vec()].concat())
    }
}
