//! `mmq-tune cache`

mod contents;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use strum::VariantArray;

use super::{columns, say};
use crate::arguments::{named, or};
use crate::cache::{self, Part};
use contents::Entry;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    List,
    Clear,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// What to do
    #[arg(value_enum, default_value = "list", ignore_case = true)]
    action: Action,
    /// Which of modules, builds, models and trees [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = |name: &str| named::<Part>("part", name))]
    only: Vec<Part>,
    /// The cache's folder [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE")]
    cache: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (root, parts) = (cache::location(arguments.cache.as_deref())?, or(arguments.only, Part::VARIANTS.to_vec()));
    match arguments.action {
        Action::Clear => say(format!("Removed {} from {}", ByteSize(contents::clear(&root, &parts)?), root.display()))?,
        Action::List => {
            let entries: Vec<Entry> = parts.iter().flat_map(|part| contents::entries(&root, *part)).collect();
            let cells = |entry: &Entry| {
                let name = entry.path.strip_prefix(&root).unwrap_or(&entry.path).display().to_string();
                let written = humantime::format_rfc3339_seconds(entry.written).to_string();
                vec![name, ByteSize(entry.bytes).to_string(), written]
            };
            if !entries.is_empty() {
                say(columns(&["entry", "size", "written"], entries.iter().map(cells)))?;
            }
            say(format!("{} in {}", ByteSize(entries.iter().map(|entry| entry.bytes).sum()), root.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
