//! `mmq-tune compare`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use crate::compare::render::{self, SideNames};
use crate::compare::{self, Comparison, Threshold};

/// llama-bench's own default for `-r`.
const DEFAULT_REPETITIONS: u16 = 5;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Md,
    Csv,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The output of llama-bench, llama-batched-bench, llama-sweep-bench or `test-backend-ops perf` before the change
    base: PathBuf,
    /// The same after it
    new: PathBuf,
    /// How to print the comparison
    #[arg(long, value_enum, default_value = "md", ignore_case = true)]
    format: Format,
    /// Exit with 1 if a row's speedup is below this ratio, such as 0.98 or 98%, or NEW lacks a row [default: never]
    #[arg(long, value_name = "RATIO")]
    fail_below: Option<Threshold>,
    /// llama-bench's -r, for the formats that do not list their samples [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: Option<u16>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let base = compare::read(&arguments.base)?;
    let new = compare::read(&arguments.new)?;
    let comparison = compare::compare(&base, &new, arguments.repetitions.unwrap_or(DEFAULT_REPETITIONS).into())?;
    match arguments.format {
        Format::Md => super::say(render::markdown(&comparison, &side_names(&arguments)))?,
        Format::Csv => super::say(render::csv(&comparison)?)?,
        Format::Json => super::say(render::Json(&comparison))?,
    }
    note_assumptions(&comparison, &arguments);
    if let Some(threshold) = arguments.fail_below {
        threshold.check(&comparison)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The files' names, unless they are the same.
fn side_names(arguments: &Arguments) -> SideNames {
    let names = SideNames { base: stem(&arguments.base), new: stem(&arguments.new) };
    if names.base == names.new { SideNames { base: "base".into(), new: "new".into() } } else { names }
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn note_assumptions(comparison: &Comparison, arguments: &Arguments) {
    if arguments.repetitions.is_none() && comparison.pairs().any(|pair| pair.uses_repetitions) {
        crate::note(&format!(
            "note: {DEFAULT_REPETITIONS} repetitions were assumed for the intervals; if llama-bench ran with another -r, pass --repetitions"
        ));
    }
    let repeated = comparison.pairs().filter(|pair| pair.is_repeated).count();
    if repeated > 0 {
        crate::note(&format!(
            "note: a file repeats {repeated} of the rows with no field to tell them apart, so their runs were averaged"
        ));
    }
}
