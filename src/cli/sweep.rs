//! `mmq-tune sweep`

use std::process::ExitCode;

use anyhow::Result;

use crate::sweep::{Options, measured, replayed};

pub fn run(options: Options) -> Result<ExitCode> {
    let options = options.with_spec()?;
    let arguments = super::arguments();
    let written = if options.replay.is_some() {
        replayed::sweep(options, arguments)
    } else {
        measured::sweep(options, arguments)
    }?;
    super::say(written.summary)?;
    Ok(if written.interrupted { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
