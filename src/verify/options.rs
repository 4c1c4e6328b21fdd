//! The arguments of `verify`.

use std::path::{Path, PathBuf};

use clap::value_parser;

use super::builds::Purpose;
use super::timing::Timing;
use crate::arguments::{List, flatten, help_for_patches, named, ubatches};
use crate::domain::Patch;
use crate::upstream::Arch;

/// Which models to run. `refine` has these arguments too.
#[derive(clap::Args, Clone, Default)]
pub struct Models {
    /// A GGUF file, the Hugging Face or Ollama name of one on disk, or a name from the catalog to have one written with random weights, with =TYPE for a type of its own; repeatable
    #[arg(long, value_name = "FILE|NAME", required = true)]
    pub model: Vec<String>,
    /// The weight types of the models given by name, as q4_K,q8_0 or a mix such as Q4_K_M [default: the run's first]
    #[arg(long = "type", visible_alias = "types", value_name = "LIST", value_delimiter = ',')]
    pub types: Vec<String>,
    /// Give a model by name at most this many layers [default: all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub layers: Option<u32>,
}

/// Where and with what to build. Likewise.
#[derive(clap::Args, Clone, Default)]
pub struct Machine {
    /// The llama.cpp checkout to build, which is only read, or a git URL[@REF] [default: the sources that the run measured]
    #[arg(long, value_name = "DIR|URL")]
    pub llama_cpp: Option<PathBuf>,
    /// The device's number [default: the first of the run's architecture]
    #[arg(long, value_name = "N")]
    pub device: Option<u32>,
    /// Folder for the builds and the written models [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE")]
    pub cache: Option<PathBuf>,
    /// Compilers to run at once [default: the number of cores]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,

    /// Those that the builds are for, beside the device's.
    #[arg(skip)]
    pub archs: Vec<Arch>,
    /// For CMake, as `NAME=VALUE`.
    #[arg(skip)]
    pub definitions: Vec<String>,
}

#[derive(clap::Args)]
pub struct Options {
    /// The output folder of a sweep
    pub run: PathBuf,
    #[command(flatten)]
    pub models: Models,
    /// Tokens per batch, as 16,64,512 or 16-2048*2; those past a --prompt that is given are left out
    #[arg(long, value_name = "LIST", value_parser = ubatches, default_value = "2-2048*2")]
    ubatch: Vec<List<u32>>,
    /// Tokens in the prompt [default: 2048, or one ubatch if that is longer; 128 for a ubatch up to 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 17))]
    prompt: Option<u32>,
    /// Tokens to generate
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..=1 << 17))]
    pub generate: u32,
    /// Also time generation after so many tokens, with a cache of q8_0 unless your settings name one; 0 for never
    #[arg(long, value_name = "N", default_value_t = 32768, value_parser = value_parser!(u32).range(..=1 << 20))]
    pub depth: u32,
    /// Times that each side runs every test
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(2..=1000))]
    pub rounds: u32,
    /// llama-bench's repetitions of a test in each round, where the tree has llama-bench
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    pub repetitions: u32,
    /// The largest NMSE between stock's logits and the patched ones [default: 5 times stock's own, from 0.005 to 0.1]
    #[arg(long, value_name = "NMSE", value_parser = tolerance)]
    pub tolerance: Option<f32>,
    /// A text on which to compare the perplexity of each GGUF file, and its KL divergence from stock [default: none]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Leave out the tree's test-backend-ops
    #[arg(long)]
    pub no_backend_ops: bool,
    /// Leave out the unusual uses: all logits, several streams, quantized caches, MLA, scales, float experts, a LoRA and a split
    #[arg(long)]
    pub no_uses: bool,
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = |name: &str| named::<Patch>("patch", name))]
    #[arg(help = help_for_patches())]
    pub only: Vec<Patch>,
    #[command(flatten)]
    pub machine: Machine,
    /// Your settings of llama.cpp, after `--`: -ngl, --n-cpu-moe, --cpu-moe, -ot, -fa, -ctk, -ctv, -nkvo, -d, -c, -t [default: all layers on the GPU]
    #[arg(last = true, value_name = "ARGS")]
    pub settings: Vec<String>,

    #[arg(skip)]
    pub purpose: Purpose,
}

fn tolerance(text: &str) -> Result<f32, &'static str> {
    text.trim().parse().ok().filter(|nmse| (0.0..=1.0).contains(nmse)).ok_or("an NMSE is from 0 to 1, such as 0.01")
}

impl Models {
    pub fn of_files<'a>(files: impl Iterator<Item = &'a Path>) -> Models {
        Models { model: files.map(|file| file.display().to_string()).collect(), ..Models::default() }
    }
}

impl Options {
    pub(super) fn timing(&self) -> anyhow::Result<Timing> {
        let Options { prompt, generate, rounds, repetitions, .. } = *self;
        let ubatches = crate::workload::ubatch::distinct(&flatten(&self.ubatch))?;
        Timing { ubatches, prompt, generate, rounds, repetitions, deep: None }.without_ubatches_past_the_prompt()
    }
}
