//! `mmq-tune merge`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::sweep::merged::merge_into;
use crate::sweep::policy::PolicyOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folders of all shards of a sweep, or of sweeps on several cards of any architectures
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Where the merged journal and its outputs go
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The sources that were measured, if they have moved [default: where the first journal says]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub fn run(Arguments { runs, out, llama_cpp, policy }: Arguments) -> Result<ExitCode> {
    super::say(merge_into(&runs, &out, llama_cpp.as_deref(), &policy, false)?)?;
    Ok(ExitCode::SUCCESS)
}
