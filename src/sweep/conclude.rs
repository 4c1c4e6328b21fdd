//! From a journal to its outputs: decide every type that is done, and write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use crate::domain::{LeverName, Patch, Policy, QuantType, TableScope, Tuning};
use crate::emit::{self, Findings, TypeFindings};
use crate::journal::Run;
use crate::levers::{self, Patcher, Space};
use crate::tune::{self, Case, Decision, Evidence, Problem};
use crate::upstream::checkout::Checkout;
use crate::upstream::{Target, Tree};

pub struct Written {
    /// What to tell the user.
    pub summary: String,
    /// Ctrl-C ended the sweep before all types were done.
    pub interrupted: bool,
}

/// The tree that `run` was measured on: the one at `root`, or else the one that the journal names, without
/// those of the run's `patches` that it has.
pub fn measured_tree(run: &Run, root: Option<&Path>, patches: &BTreeMap<Patch, String>) -> Result<Tree> {
    let root: Option<PathBuf> = root.map(Path::to_owned).or(run.job()?.tree.clone());
    let remedy = "pass the sources that were measured with --llama-cpp";
    let tree = Tree::open(root.as_deref()).with_context(|| format!("cannot read the run's sources; {remedy}"))?;
    let tree = if root.is_some() {
        Checkout::new(&tree, patches)
            .measured_as(&run.header.sources)
            .unpatched()?
            .with_line_ends_of(&run.header.sources)
    } else {
        tree
    };
    let changed = run.header.sources.changed_files(&tree.sources());
    ensure!(
        changed.is_empty(),
        "{} differs from the measured sources in {}; {remedy}",
        tree.name(),
        changed.iter().join(", ")
    );
    Ok(tree)
}

/// One for each of the run's cards.
pub fn targets(run: &Run, tree: &Tree) -> Result<Vec<Target>> {
    let targets: Vec<Target> =
        run.cards().map(|run| Target::new(tree, run.header.card.arch, run.header.card.limits)).try_collect()?;
    ensure!(
        targets.iter().map(|target| &target.tables[0].name).all_equal(),
        "{} read different tables, so their runs need no merging; apply the patches of each",
        targets.iter().map(|target| target.arch).dedup().join(" and ")
    );
    Ok(targets)
}

/// The types that are done on all of the run's cards. A run with none cannot be decided.
pub fn done_types(run: &Run) -> Result<Vec<QuantType>> {
    let mut done = run.job()?.own_types();
    for card in run.cards() {
        let job = card.job()?;
        done.retain(|ty| card.is_done(job, *ty));
    }
    let place = if run.others.is_empty() { "in this run" } else { "on all cards" };
    ensure!(!done.is_empty(), "no type is done {place}; run the sweep again to resume it");
    Ok(done)
}

/// What one card knows of one type.
struct Known {
    problem: Problem,
    evidence: Evidence,
}

fn known(card: &Run, types: &[QuantType]) -> Result<Vec<Known>> {
    let workload = &card.job()?.workload;
    Ok(types
        .par_iter()
        .map(|ty| Known { problem: Problem::new(workload, *ty), evidence: Evidence::new(card.observations(*ty)) })
        .collect())
}

/// `cards` has what each card knows of each type.
fn decide(cards: &[Vec<Known>], targets: &[Target], policy: &Policy) -> Vec<Decision> {
    let mut by_type: Vec<Vec<Case>> = vec![Vec::new(); cards[0].len()];
    for (card, target) in cards.iter().zip(targets) {
        for (cases, Known { problem, evidence }) in by_type.iter_mut().zip(card) {
            cases.push(Case { space: Space { target, policy }, problem, evidence });
        }
    }
    tune::decide(&by_type)
}

/// Decides under `asked`. A lever whose anchors the tree lacks is left out, and the rest decided without it.
pub fn findings<'a>(run: &'a Run, tree: &'a Tree, targets: &'a [Target], asked: &Policy) -> Result<Findings<'a>> {
    let mut allowed = asked.clone();
    // Generations that share a table have nothing else in common: the other patches name one generation.
    if !targets.iter().map(|target| target.arch.generation()).all_equal() {
        allowed.scope = TableScope::Family;
        allowed.levers.retain(|lever| *lever == LeverName::Table);
    }
    let (policy, left_out) = levers::usable(tree, &targets[0], &allowed);
    let done = done_types(run)?;
    let cards: Vec<Vec<Known>> = run.cards().map(|card| known(card, &done)).try_collect()?;
    let decisions = decide(&cards, targets, &policy);
    let tuning: Tuning = done.iter().zip(&decisions).map(|(ty, decision)| (*ty, decision.tuning.clone())).collect();
    let patches = Patcher { tree, target: &targets[0], tuning: &tuning, scope: policy.scope }.files()?;

    let mut all = Vec::new();
    for ((run, target), known) in run.cards().zip(targets).zip(cards) {
        let space = Space { target, policy: &policy };
        let types = known.into_par_iter().zip(decisions.clone());
        all.push(Findings {
            run,
            job: run.job()?,
            tree,
            target,
            asked: asked.clone(),
            types: types
                .map(|(Known { problem, evidence }, decision)| TypeFindings::new(space, problem, evidence, decision))
                .collect(),
            policy: policy.clone(),
            tuning: tuning.clone(),
            patches: patches.clone(),
            left_out: left_out.clone(),
            others: Vec::new(),
        });
    }
    let first = all.remove(0);
    Ok(Findings { others: all, ..first })
}

/// The patch files that `policy` gives.
pub fn patches(run: &Run, tree: &Tree, policy: &Policy) -> Result<BTreeMap<Patch, String>> {
    Ok(findings(run, tree, &targets(run, tree)?, policy)?.patches)
}

pub fn write(run: &Run, tree: &Tree, policy: &Policy, out: &Path) -> Result<Written> {
    let targets = targets(run, tree)?;
    let findings = findings(run, tree, &targets, policy)?;
    let files = emit::write(&findings, out)?;
    Ok(Written { summary: emit::summary(&findings, out, &files), interrupted: false })
}

/// Ends a sweep that has written its journal to `out`.
pub fn finish(run: &Run, tree: &Tree, out: &Path) -> Result<Written> {
    let job = run.job()?;
    match job.shard.filter(|_| job.own_types().is_empty()) {
        Some(shard) => {
            let summary = format!("Shard {shard} has no type: there are only {}.", job.workload.types.len());
            Ok(Written { summary, interrupted: false })
        }
        None => write(run, tree, &job.policy, out),
    }
}
