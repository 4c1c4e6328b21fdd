//! `mmq-tune emit`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::emit;
use crate::journal::{Run, file};
use crate::sweep::conclude;
use crate::sweep::policy::PolicyOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep
    run: PathBuf,
    /// Where the outputs go, with a copy of the journal [default: RUN]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The sources that were measured, if they have moved [default: where the journal says]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let run = Run::open(&arguments.run)?;
    let beside = arguments.run.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let own_folder = if arguments.run.is_dir() { &arguments.run } else { beside };
    let tree = conclude::measured_tree(&run, arguments.llama_cpp.as_deref(), &emit::read_patches(own_folder)?)?;
    let out = arguments.out.as_deref().unwrap_or(own_folder);
    let held = file::in_folder(out);
    if held.exists() && held.canonicalize()? != file::in_folder(&arguments.run).canonicalize().unwrap_or_default() {
        let held = Run::open(out)?;
        ensure!(
            held.is_within(&run) && held.verifications.iter().all(|one| run.verifications.contains(one)),
            "{} holds another run; choose another folder with --out",
            out.display()
        );
    }
    let written = conclude::write(&run, &tree, &arguments.policy.over(&run.job()?.policy), out)?;
    if !held.exists() || out.canonicalize()? != own_folder.canonicalize()? {
        run.save(out)?;
    }
    super::say(written.summary)?;
    Ok(ExitCode::SUCCESS)
}
