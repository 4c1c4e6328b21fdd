//! `mmq-tune verify`

use std::process::ExitCode;

use anyhow::Result;

use super::{columns, say};
use crate::emit::{REPORT, tokens};
use crate::verify::{Options, verify};

pub fn run(options: Options) -> Result<ExitCode> {
    let mut sound = true;
    let verifications = verify(&options, super::arguments())?.verifications;
    if let Some(ops) = verifications.first().and_then(|first| first.backend_ops.as_ref()) {
        say(tokens::backend_ops(ops))?;
    }
    if let Some(uses) = verifications.first().map(|first| &first.uses).filter(|uses| !uses.is_empty()) {
        say(columns(&tokens::USE_COLUMNS, uses.iter().map(|one| tokens::use_cells(one).to_vec())))?;
        say(tokens::uses(uses))?;
    }
    for verification in verifications {
        say(format!("{}: {}", verification.model, tokens::logits(verification.logits)))?;
        if let Some(found) = &verification.perplexity {
            say(format!("{}: {}", verification.model, tokens::perplexity(found, &found.text)))?;
        }
        if !verification.tests.is_empty() {
            say(columns(&tokens::COLUMNS, verification.tests.iter().map(|test| tokens::cells(test).to_vec())))?;
        }
        for fault in verification.faults() {
            say(format!("Warning: {fault}"))?;
            sound = false;
        }
    }
    say(format!("Wrote {}", options.run.join(REPORT).display()))?;
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
