//! The arguments of `refine`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::value_parser;
use itertools::Itertools;

use crate::arguments::named;
use crate::domain::{Patch, QuantType, Step};
use crate::levers::model_knobs;
use crate::verify::{Machine, Models, Purpose, Settings};

const DEPTHS: [u32; 2] = [8192, 32768];
const MAX_DEPTHS: usize = 8;
/// Generation, the small batches of drafts and slots, and prompts.
const TOKENS: [u32; 6] = [1, 2, 4, 8, 64, 512];
/// It is timed once, on an empty context, to see the large end.
const LONGEST_PROMPT: u32 = 2048;

#[derive(clap::Args)]
pub struct Options {
    /// The output folder of a sweep
    pub run: PathBuf,
    #[command(flatten)]
    pub models: Models,
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = lever, help = help_for_levers())]
    pub levers: Vec<Patch>,
    /// A TOML file of your own knobs
    #[arg(long, value_name = "FILE")]
    pub knobs: Option<PathBuf>,
    /// The tokens that are in the context before a step, beside 0 [default: 8192,32768]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = value_parser!(u32).range(..=1 << 20))]
    pub depth: Vec<u32>,
    /// Time the knobs without the sweep's patches, in stock's build
    #[arg(long)]
    pub on_stock: bool,
    #[command(flatten)]
    pub machine: Machine,
    /// Your settings of llama.cpp, after `--`, as for `verify`; -ctk and -ctv name the one cache to time [default: f16 and q8_0]
    #[arg(last = true, value_name = "ARGS")]
    pub settings: Vec<String>,

    /// In place of `settings`, one for each model.
    #[arg(skip)]
    pub settings_of_models: Vec<Vec<String>>,
    #[arg(skip)]
    pub purpose: Purpose,
}

fn help_for_levers() -> String {
    format!("Which of {} [default: all; with --knobs, none]", model_knobs::levers().iter().join(", "))
}

fn lever(name: &str) -> Result<Patch> {
    let levers = model_knobs::levers();
    let known = named::<Patch>("lever", name).ok().filter(|patch| levers.contains(patch));
    known.ok_or_else(|| anyhow::anyhow!(crate::names::unknown("lever", name, levers.iter().map(Patch::to_string))))
}

impl Options {
    pub fn levers(&self) -> Vec<Patch> {
        if self.levers.is_empty() && self.knobs.is_none() { model_knobs::levers() } else { self.levers.clone() }
    }

    /// An empty context is always among them, so that no rule reaches it unmeasured.
    pub fn steps(&self, settings: &Settings) -> Result<Vec<Step>> {
        let asked = [self.depth.clone(), Vec::from_iter(Some(settings.depth).filter(|depth| *depth > 0))].concat();
        ensure!(asked.len() <= MAX_DEPTHS, "--depth is past the limit of {MAX_DEPTHS} values; name fewer");
        let usual = DEPTHS.map(|depth| depth.min(settings.context().unwrap_or(u32::MAX)));
        let depths = crate::arguments::or(asked, usual.into()).into_iter().chain([0]).sorted().dedup().collect_vec();
        let caches: Vec<[QuantType; 2]> = settings.caches()?;
        let mut steps = Vec::new();
        for (&cache, &depth) in caches.iter().cartesian_product(&depths) {
            let longest = (depth == 0 && cache == caches[0]).then_some(LONGEST_PROMPT);
            steps.extend(TOKENS.into_iter().chain(longest).map(|tokens| Step { cache, depth, tokens }));
        }
        Ok(steps)
    }
}
