//! `mmq-tune check`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::upstream::{Tree, lint};

#[derive(clap::Args)]
pub struct Arguments {
    /// A llama.cpp or ggml checkout [default: the bundled sources]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let lint = lint::lint(&Tree::open(arguments.llama_cpp.as_deref())?)?;
    lint.unchecked.iter().chain(&lint.faults).try_for_each(super::say)?;
    let unchecked =
        if lint.unchecked.is_empty() { String::new() } else { format!(", {} not checked", lint.unchecked.len()) };
    super::say(format!("{} tables, {} rows, {} faults{unchecked}", lint.tables, lint.rows, lint.faults.len()))?;
    Ok(if lint.faults.is_empty() && lint.unchecked.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
