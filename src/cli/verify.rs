//! `mmq-tune verify`

use std::process::ExitCode;

use anyhow::Result;

use super::{columns, say};
use crate::emit::tokens;
use crate::verify::{Options, verify};

pub fn run(options: Options) -> Result<ExitCode> {
    let mut sound = true;
    for verification in verify(&options, super::arguments())? {
        say(format!("{}: {}", verification.model, tokens::logits(verification.logits)))?;
        if !verification.tests.is_empty() {
            say(columns(&tokens::COLUMNS, verification.tests.iter().map(|test| tokens::cells(test).to_vec())))?;
        }
        for fault in verification.faults() {
            say(format!("Warning: {fault}"))?;
            sound = false;
        }
    }
    say(format!("Wrote {}", options.run.join("report.md").display()))?;
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
