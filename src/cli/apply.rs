//! `mmq-tune apply`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::say;
use crate::arguments::named;
use crate::domain::Patch;
use crate::emit;
use crate::journal::Run;
use crate::upstream::Tree;
use crate::upstream::checkout::{self, Checkout};

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep
    run: PathBuf,
    /// The llama.cpp or ggml checkout to change
    #[arg(long, value_name = "DIR")]
    llama_cpp: PathBuf,
    /// Which of table, moe, dense and dispatch [default: all that the run has]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = |name: &str| named::<Patch>("patch", name))]
    only: Vec<Patch>,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Take the patches out again
    #[arg(long)]
    revert: bool,
    /// Apply though the kernel sources are not those that were measured
    #[arg(long)]
    force: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let patches = emit::read_patches(&arguments.run)?;
    let run = Run::open(&arguments.run)?;
    for patch in arguments.only.iter().filter(|patch| !patches.contains_key(patch)) {
        say(format!("The run has no {}.", patch.file_name()))?;
    }
    let chosen = Patch::chosen(patches.keys(), &arguments.only);

    let tree = Tree::open(Some(&arguments.llama_cpp))?;
    let checkout = Checkout::new(&tree, &patches);
    let wanted = if arguments.revert { &checkout.applied - &chosen } else { &checkout.applied | &chosen };
    let changed = run.header.sources.changed_files(&checkout.unpatched()?.sources()).join(", ");
    if wanted == checkout.applied {
        say(if arguments.revert {
            "Nothing to revert: the checkout has none of these patches whole."
        } else {
            "Nothing to apply."
        })?;
        ensure!(
            changed.is_empty() || !arguments.revert,
            "{changed} differ from the measured sources; if a patch was edited there, undo it with git"
        );
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        changed.is_empty() || arguments.force || arguments.revert,
        "the kernel sources are not those that were measured: {changed}; sweep this checkout, or pass --force"
    );
    let changes = checkout.changes(&wanted).context("nothing was changed")?;
    if !arguments.dry_run {
        checkout::write(&arguments.llama_cpp, &changes)?;
    }
    let verb = [["Applied", "Would apply"], ["Reverted", "Would revert"]][usize::from(arguments.revert)]
        [usize::from(arguments.dry_run)];
    let touched = &wanted ^ &checkout.applied;
    say(format!(
        "{verb} {}:\n  {}",
        touched.iter().map(|patch| patch.file_name()).join(", "),
        changes.keys().join("\n  ")
    ))?;
    if touched.contains(&Patch::Dispatch) && !arguments.revert {
        say(
            "dispatch.patch changes the arithmetic: other kernels round otherwise, and BLAS computes in f16 and takes more memory. The report has the figures.",
        )?;
    }
    if touched.contains(&Patch::Moe) {
        say("moe.patch can add source files: run CMake's configure step again before you build.")?;
    }
    Ok(ExitCode::SUCCESS)
}
