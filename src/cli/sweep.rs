//! `mmq-tune sweep`

use std::process::ExitCode;

use anyhow::Result;

use crate::sweep::{Options, measured, replayed};

pub fn run(options: Options) -> Result<ExitCode> {
    let full = options.clone().with_spec()?;
    super::limit_jobs(&full)?;
    let arguments = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect();
    let written =
        if full.replay.is_some() { replayed::sweep(options, arguments) } else { measured::sweep(options, arguments) }?;
    super::say(written.summary)?;
    Ok(if written.interrupted { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
