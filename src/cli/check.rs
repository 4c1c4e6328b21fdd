//! `mmq-tune check`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use itertools::Itertools;

use crate::domain::{Patch, Policy, TypeTuning};
use crate::levers::model_knobs::{self, KnobList, Offered};
use crate::levers::{self, Stock};
use crate::upstream::{Arch, Tree, lint};

#[derive(clap::Args)]
pub struct Arguments {
    /// A llama.cpp or ggml checkout, a git URL[@REF], or upstream's master or tag [default: the bundled sources]
    #[arg(long, value_name = "DIR|URL")]
    llama_cpp: Option<PathBuf>,
    /// The GPUs whose levers are listed; the tables of all are checked
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "sm_90,gfx1100")]
    arch: Vec<Arch>,
    /// A TOML file of your own knobs, to hold against the tree
    #[arg(long, value_name = "FILE")]
    knobs: Option<PathBuf>,
}

/// The levers that work on `stock`, and a line for each whose anchor has moved. That is no fault of the tree's.
fn levers_for(stock: &Stock, arch: Arch) -> Vec<String> {
    let target = match stock.target(arch, arch.nominal_limits()) {
        Ok(target) => target,
        Err(error) => return vec![format!("{arch}: no lever works: {error:#}")],
    };
    let (policy, left_out) = levers::usable(&stock.bare, &target, &Policy::default());
    let working = format!("{arch}: these levers work: {}", policy.levers.iter().join(", "));
    let merged =
        target.standing.values().flat_map(TypeTuning::patches).sorted().dedup().map(Patch::file_name).join(", ");
    let merged = (!merged.is_empty()).then(|| format!("{arch}: the tree has its rules of {merged}"));
    [working].into_iter().chain(merged).chain(left_out.iter().map(|lever| format!("{arch}: {lever}"))).collect()
}

fn knobs_for(offered: &Offered, arch: Arch) -> Vec<String> {
    let names = offered.knobs.iter().map(|knob| format!("{} ({} values)", knob.name, knob.values.len())).join(", ");
    let working = (!names.is_empty()).then(|| format!("{arch}: refine has these knobs: {names}"));
    working.into_iter().chain(offered.left_out.iter().map(|unfit| format!("{arch}: {unfit}"))).collect()
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let knobs = KnobList::new(&model_knobs::levers(), arguments.knobs.as_deref())?;
    let tree = Tree::find(arguments.llama_cpp.as_deref(), None)?;
    let lint = lint::lint(&tree)?;
    let stock = Stock::new(tree);
    let mut has_unfit_knob = false;
    for &arch in &arguments.arch {
        let offered = knobs.offered(&stock.found, arch);
        [levers_for(&stock, arch), knobs_for(&offered, arch)].concat().into_iter().try_for_each(super::say)?;
        has_unfit_knob |= offered.left_out.iter().any(|unfit| unfit.patch == Patch::Knobs);
    }
    lint.unchecked.iter().chain(&lint.faults).try_for_each(super::say)?;
    let unchecked =
        if lint.unchecked.is_empty() { String::new() } else { format!(", {} not checked", lint.unchecked.len()) };
    super::say(format!("{} tables, {} rows, {} faults{unchecked}", lint.tables, lint.rows, lint.faults.len()))?;
    let is_sound = lint.faults.is_empty() && lint.unchecked.is_empty() && !has_unfit_knob;
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
