//! `mmq-tune emit`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::journal::{Run, file};
use crate::sweep::conclude;
use crate::sweep::options::PolicyOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep
    run: PathBuf,
    /// Where the outputs go [default: RUN]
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
    let tree = conclude::measured_tree(&run, arguments.llama_cpp.as_deref())?;
    let own_folder =
        if arguments.run.is_dir() { &arguments.run } else { arguments.run.parent().unwrap_or(Path::new("")) };
    let out = Path::new(".").join(arguments.out.as_deref().unwrap_or(own_folder));
    if out.join(file::FILE_NAME).exists() {
        ensure!(
            Run::open(&out)?.header == run.header,
            "{} holds another run; choose another folder with --out",
            out.display()
        );
    }
    let policy = arguments.policy.over(&run.job()?.policy);
    super::say(
        conclude::write(
            &run,
            &tree,
            &policy,
            out.strip_prefix(".").ok().filter(|path| path != &Path::new("")).unwrap_or(&out),
        )?
        .summary,
    )?;
    Ok(ExitCode::SUCCESS)
}
