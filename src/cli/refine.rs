//! `mmq-tune refine`

use std::process::ExitCode;

use anyhow::Result;

use super::{columns, say};
use crate::emit::{REPORT, refined};
use crate::refine::{Options, refine};

pub fn run(options: Options) -> Result<ExitCode> {
    let refinement = refine(&options, super::arguments())?;
    refinement.left_out.iter().try_for_each(|what| say(format!("Left out: {what}.")))?;
    for one in &refinement.knobs {
        say(refined::headline(one))?;
        one.rules.iter().try_for_each(|rule| say(format!("  {}", refined::rule(&one.knob, rule))))?;
        one.refusals.iter().try_for_each(|refusal| say(format!("  refused: {refusal}")))?;
        if !one.proof.is_empty() {
            say(columns(&refined::COLUMNS, one.proof.iter().map(|step| refined::cells(step).to_vec())))?;
        }
    }
    say(format!("Wrote {}. `mmq-tune verify` times all patches together.", options.run.join(REPORT).display()))?;
    Ok(ExitCode::SUCCESS)
}
