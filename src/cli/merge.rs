//! `mmq-tune merge`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::emit::{lock_for, swept_policy, write_with_journal};
use crate::journal::Run;
use crate::journal::merge::{Named, merge};
use crate::sweep::conclude::{self, Basis};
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
    crate::emit::check_folder(&out)?;
    let runs: Vec<Named> = runs
        .iter()
        .map(|path| Run::open(path).map(|run| Named { name: path.display().to_string(), run }))
        .try_collect()?;
    let mut run = merge(runs)?;
    let tree = conclude::measured_tree(&run, llama_cpp.as_deref(), None, &Default::default())?;
    let (basis, policy) = (Basis::new(&run, tree)?, policy.over(&swept_policy(&run)?));
    let (journal, earlier) = lock_for(&run, &basis, &policy, &out)?;
    if let Some(earlier) = &earlier {
        ensure!(
            earlier.header.replay || earlier.is_within(&run),
            "{} holds samples that these runs lack; choose another folder with --out",
            out.display()
        );
        let kept = earlier.verifications.iter().filter(|kept| !run.verifications.contains(kept)).cloned().collect_vec();
        run.verifications.splice(..0, kept);
        let kept = earlier.costs.iter().filter(|kept| !run.costs.contains(kept)).cloned().collect_vec();
        run.costs.splice(..0, kept);
    }
    super::say(write_with_journal(&run, &basis, &policy, &out, &journal, earlier.as_ref())?)?;
    Ok(ExitCode::SUCCESS)
}
