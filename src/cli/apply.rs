//! `mmq-tune apply`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use strum::VariantArray;

use super::say;
use crate::arguments::{help_for_patches, named};
use crate::domain::Patch;
use crate::journal::Run;
use crate::upstream::Tree;
use crate::upstream::checkout::{Locked, Origin, Plan, RunPatches, names};
use crate::{emit, levers};

#[derive(clap::Args)]
pub struct Arguments {
    /// The output folder of a sweep; --revert can do without it
    #[arg(required_unless_present = "revert")]
    run: Option<PathBuf>,
    /// The llama.cpp or ggml checkout to change
    #[arg(long, value_name = "DIR")]
    llama_cpp: PathBuf,
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = |name: &str| named::<Patch>("patch", name))]
    #[arg(help = help_for_patches())]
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

/// How each part of a plan is introduced.
struct Verbs {
    apply: &'static str,
    revert: &'static str,
    clear: &'static str,
}

const DONE: Verbs = Verbs { apply: "Applied", revert: "Reverted", clear: "Removed what was left of" };
const DRY_RUN: Verbs = Verbs { apply: "Would apply", revert: "Would revert", clear: "Would remove what is left of" };

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let checkout = Locked::open(&arguments.llama_cpp)?;
    let folder = arguments.run.as_deref().context("name the output folder of the sweep");
    let run = folder.and_then(|folder| read_run(folder, &checkout.tree));
    if !arguments.dry_run {
        checkout.tidy()?;
    }
    let plan = if arguments.revert {
        plan_revert(&arguments, &checkout, run)?
    } else {
        plan_apply(&arguments, &checkout, &run?)?
    };
    if arguments.dry_run {
        checkout.check(&plan)?;
    } else {
        // Writing takes a moment, so Ctrl-C lets it finish.
        _ = ctrlc::set_handler(|| {});
        checkout.write(&plan)?;
    }
    describe(&plan, &arguments)?;
    ensure!(plan.remains.is_empty(), "not all can be reverted:\n  {}", plan.remains.join("\n  "));
    Ok(ExitCode::SUCCESS)
}

fn read_run(folder: &Path, tree: &Tree) -> Result<RunPatches> {
    let patches = emit::read_patches(folder)?;
    let run = Run::open(folder)?;
    let searched =
        run.cards().flat_map(|card| &card.jobs).flat_map(|job| &job.policy.levers).map(|lever| lever.patch()).collect();
    let archs = run.cards().map(|card| card.header.card.arch).unique_by(|arch| arch.generation());
    let origin = Origin {
        arch: run.header.card.arch,
        others: archs.skip(1).collect(),
        fingerprint: run.header.sources.fingerprint.clone(),
    };
    RunPatches::new(origin, run.sources_in(tree), &patches, searched)
}

fn plan_apply(arguments: &Arguments, checkout: &Locked, run: &RunPatches) -> Result<Plan> {
    for patch in arguments.only.iter().filter(|patch| !run.has(**patch)) {
        let holder = Patch::VARIANTS.iter().find(|other| other.holds(*patch) && run.has(**other));
        let hint = holder.map_or(String::new(), |other| format!(" Any such change is part of {}.", other.file_name()));
        say(format!("The run has no {}.{hint}", patch.file_name()))?;
    }
    Plan::apply(checkout, run, &arguments.only, arguments.force, levers::restack)
}

/// The checkout's record stands in for a run folder that is gone or damaged.
fn plan_revert(arguments: &Arguments, checkout: &Locked, run: Result<RunPatches>) -> Result<Plan> {
    let run = match run {
        Ok(run) => Some(run),
        Err(error) if !checkout.has_record() => {
            return Err(error.context(format!("{} has no record of applied patches", arguments.llama_cpp.display())));
        }
        Err(_) => None,
    };
    if let (None, Some(folder)) = (&run, &arguments.run) {
        crate::note(&format!("{} holds no readable run, so the checkout's own record is used", folder.display()));
    }
    Plan::revert(checkout, run.as_ref(), &arguments.only, levers::restack)
}

fn describe(plan: &Plan, arguments: &Arguments) -> Result<()> {
    let verbs = if arguments.dry_run { DRY_RUN } else { DONE };
    let parts = [(verbs.clear, &plan.cleared), (verbs.revert, &plan.reverted), (verbs.apply, &plan.applied)];
    let parts = parts.into_iter().filter(|(_, patches)| !patches.is_empty());
    let heading = parts.map(|(verb, patches)| format!("{verb} {}", names(patches))).join(". ");
    if !plan.changes.is_empty() {
        let heading = if heading.is_empty() { format!("{} earlier patches", verbs.clear) } else { heading };
        say(format!("{heading}:\n  {}", plan.changes.keys().join("\n  ")))?;
    } else if !arguments.revert {
        say("Nothing to apply.")?;
    } else if plan.remains.is_empty() {
        say("Nothing to revert: the checkout has none of these patches.")?;
    }
    if !plan.of_other_runs.is_empty() {
        say(format!("Still applied, from another run: {}.", names(&plan.of_other_runs)))?;
    }
    if plan.applied.contains(&Patch::Dispatch) {
        say(
            "dispatch.patch changes the arithmetic: other kernels round otherwise, and BLAS computes in bf16 and takes more memory. The report has the figures.",
        )?;
    }
    if plan.adds_or_removes_files {
        say("This adds or removes source files: run CMake's configure step again before you build.")?;
    }
    Ok(())
}
