//! `mmq-tune optimize`

use std::process::ExitCode;

use anyhow::Result;
use itertools::Itertools;

use super::{columns, say};
use crate::emit::tokens;
use crate::journal::verification::{NEARLY_PERCENT, Speed, Verification};
use crate::optimize::{Optimized, Options, optimize};
use crate::verify::INSTALLED;

pub fn run(options: Options) -> Result<ExitCode> {
    let Optimized { verification, left_out, unproven, speeds, ubatch, prefix, gpu, command } = optimize(&options)?;
    for (patch, fault) in left_out {
        say(format!("Left out {}: {fault}.", patch.file_name()))?;
    }
    say(verification.map_or_else(|| of_stock(&speeds), |verification| gains(&verification, ubatch)))?;
    if let Some(test) = unproven {
        say(format!(
            "With the patches, {test} ran at {}. That is too noisy to count; the same command with more --rounds may prove it.",
            tokens::gain(&test)
        ))?;
    }
    say(format!(
        "Installed {} in {}. The report and the patches are in {}.",
        INSTALLED.join(", "),
        prefix.display(),
        options.run_folder().display()
    ))?;
    say(format!(
        "Ubatch {ubatch} is the smallest within {NEARLY_PERCENT}% of the fastest that fits. To start the server:"
    ))?;
    say(format!(
        "  {}={} {}",
        gpu.variable,
        shlex::try_quote(&gpu.value)?,
        shlex::try_join(command.iter().map(String::as_str))?
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn gains(verification: &Verification, ubatch: u32) -> String {
    let table = columns(&tokens::COLUMNS, verification.tests.iter().map(|test| tokens::cells(test).to_vec()));
    let headline = |what: &str, ubatch: Option<u32>| {
        let test = verification.tests.iter().find(|test| test.ubatch == ubatch)?;
        Some(format!("{what}: {}", tokens::gain(test)))
    };
    let patches = verification.patches.keys().map(|patch| patch.file_name()).join(", ");
    let start = [format!("{} with {patches}:", verification.model), table];
    start
        .into_iter()
        .chain(headline(&format!("Prompts at ubatch {ubatch}"), Some(ubatch)))
        .chain(headline("Generation", None))
        .join("\n")
}

fn of_stock(speeds: &[Speed]) -> String {
    let row = |speed: &Speed| {
        let test = speed.ubatch.map_or("generation".into(), |ubatch| format!("prompt, ubatch {ubatch}"));
        vec![test, format!("{:.1}", speed.tokens_per_second)]
    };
    let table = columns(&["Test", "t/s stock"], speeds.iter().map(row));
    format!("No patch is shown to make this model faster, so this is stock llama.cpp:\n{table}")
}
