//! `mmq-tune cost`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::{columns, say};
use crate::emit::{REPORT, costs};
use crate::journal::Record;
use crate::journal::cost::PatchCost;
use crate::sweep::stored::Opened;
use crate::sweep::{conclude, cost};

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep
    run: PathBuf,
    /// The sources that were measured, if they have moved [default: where the journal says]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// Compilers to run at once [default: the number of cores]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
}

pub fn run(Arguments { run: folder, llama_cpp, jobs }: Arguments) -> Result<ExitCode> {
    let mut opened = Opened::new(&folder)?;
    let Opened { run, patches, .. } = &opened;
    ensure!(!patches.is_empty(), "{} has no patch, so nothing costs anything", folder.display());
    let tree = conclude::measured_tree(run, llama_cpp.as_deref(), None, patches)?;
    let measured = cost::measure(patches, &tree, run.header.card.arch, crate::arguments::jobs(jobs))?;
    opened.add(measured.iter().cloned().map(Record::Cost), &tree)?;
    let line = |cost: &PatchCost| [vec![cost.patch.file_name()], costs::cells(cost).to_vec()].concat();
    say(columns(&[&["Patch"], &costs::COLUMNS[..]].concat(), measured.iter().map(line)))?;
    say(format!("Wrote {}", folder.join(REPORT).display()))?;
    Ok(ExitCode::SUCCESS)
}
