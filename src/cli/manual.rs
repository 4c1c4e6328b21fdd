//! `mmq-tune completions` and `mmq-tune man`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

use super::say;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to write them for
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Man {
    /// Write a page for each command into this folder [default: print the main page]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn completions(Completions { shell }: Completions, mut command: clap::Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
    say(String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
}

pub fn man(Man { out }: Man, command: clap::Command) -> Result<ExitCode> {
    if let Some(out) = out {
        std::fs::create_dir_all(&out)
            .and_then(|()| clap_mangen::generate_to(command, &out))
            .with_context(|| format!("cannot write to {}", out.display()))?;
    } else {
        let mut page = Vec::new();
        clap_mangen::Man::new(command).render(&mut page)?;
        say(String::from_utf8_lossy(&page))?;
    }
    Ok(ExitCode::SUCCESS)
}
