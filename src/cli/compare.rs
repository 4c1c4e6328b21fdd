//! `mmq-tune compare`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::compare::{self, render};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Md,
    Csv,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The output of llama-bench or `test-backend-ops perf` before the change
    base: PathBuf,
    /// The same after it
    new: PathBuf,
    /// How to print the comparison
    #[arg(long, value_enum, default_value = "md", ignore_case = true)]
    format: Format,
    /// Exit with 1 if a row's speedup is below this ratio, such as 0.98 [default: never] [default: never]
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    fail_below: Option<f64>,
    /// llama-bench's -r, for the formats that do not list their samples
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: u16,
}

fn ratio(text: &str) -> Result<f64> {
    let ratio: f64 = text.parse()?;
    ensure!(ratio > 0.0 && ratio < 10.0, "it is a ratio, such as 0.98");
    Ok(ratio)
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let paths = [&arguments.base, &arguments.new];
    let [base, new] = paths.map(|path| compare::read(path, arguments.repetitions.into()));
    let comparison = compare::compare(&base?, &new?)?;
    let stems = paths.map(|path| path.file_stem().unwrap_or_default().to_string_lossy());
    super::say(match arguments.format {
        Format::Md => {
            render::markdown(&comparison, if stems[0] == stems[1] { ["base", "new"] } else { [&stems[0], &stems[1]] })
        }
        Format::Csv => render::csv(&comparison)?,
        Format::Json => render::json(&comparison).to_string(),
    })?;
    if let (Some(limit), Some(worst)) = (arguments.fail_below, comparison.worst()) {
        ensure!(worst.speedup() >= limit, "{} runs at {:.3}x, below {limit}", worst.key.join(", "), worst.speedup());
    }
    Ok(ExitCode::SUCCESS)
}
