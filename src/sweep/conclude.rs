//! From a journal to its outputs: decide every type that is done, and write.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use crate::domain::{LeverName, Patch, Policy, QuantType, TableScope, Tuning};
use crate::emit::{self, Earlier, Findings, Outputs, TypeFindings};
use crate::journal::{Job, Run};
use crate::levers::{self, Patcher, Space};
use crate::tune::{self, Case, Decision, Evidence, Problem};
use crate::upstream::checkout::Checkout;
use crate::upstream::{Target, Tree};

const PASS_SOURCES: &str = "pass the sources that were measured with --llama-cpp";

pub struct Written {
    /// What to tell the user.
    pub summary: String,
    /// Ctrl-C ended the sweep before all types were done.
    pub interrupted: bool,
}

/// The tree that the user names, or else the one that the journal does, as it is now.
pub fn tree_of(run: &Run, named: Option<&Path>, cache: Option<&Path>) -> Result<Tree> {
    let job = run.job()?;
    let folder = job.tree_folder();
    match (named, &job.commit) {
        (Some(_), _) => Tree::find(named, cache),
        (None, Some(commit)) if !folder.as_deref().is_some_and(Path::is_dir) => Tree::at_commit(commit, cache),
        (None, _) => Tree::open(folder.as_deref()),
    }
}

/// The tree that `run` was measured on: see [`tree_of`] and [`as_measured`].
pub fn measured_tree(
    run: &Run,
    named: Option<&Path>,
    cache: Option<&Path>,
    patches: &BTreeMap<Patch, String>,
) -> Result<Tree> {
    let tree = tree_of(run, named, cache).with_context(|| format!("cannot read the run's sources; {PASS_SOURCES}"))?;
    as_measured(run, &tree, patches)
}

/// `tree` without those of the run's `patches` that it has. It fails if anything that was measured has changed.
pub fn as_measured(run: &Run, tree: &Tree, patches: &BTreeMap<Patch, String>) -> Result<Tree> {
    let sources = run.sources_in(tree);
    let unpatched = match tree.root {
        Some(_) => Checkout::new(tree, patches).measured_as(&sources).unpatched()?,
        None => tree.clone(),
    };
    let changed = sources.changed_in(&unpatched.files).iter().map(|path| format!("{}{path}", tree.prefix)).join(", ");
    ensure!(changed.is_empty(), "{} differs from the measured sources in {changed}; {PASS_SOURCES}", tree.name());
    Ok(unpatched.with_line_ends_of(&sources))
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
    let Job { workload, strategy, .. } = card.job()?;
    Ok(types
        .par_iter()
        .map(|ty| Known {
            problem: Problem::new(workload, strategy, *ty),
            evidence: Evidence::new(card.observations(*ty)),
        })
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
    // All types are decided even if only some are written, so that those get the rules that were audited.
    let decisions = decide(&cards, targets, &policy);
    let of_types = done.iter().zip(&decisions).filter(|(ty, _)| policy.writes(**ty));
    let tuning: Tuning = of_types.map(|(ty, decision)| (*ty, decision.tuning.clone())).collect();
    let patches = Patcher { tree, target: &targets[0], tuning: &tuning, scope: policy.scope }.files()?;

    let mut all = Vec::new();
    for ((run, target), known) in run.cards().zip(targets).zip(cards) {
        let space = Space { target, policy: &policy };
        let types = known.into_par_iter().zip(decisions.clone()).filter(|(known, _)| policy.writes(known.problem.ty));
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

/// Decides, and replaces the outputs in `out`. `earlier` gives the run that those were written from.
pub fn write(
    run: &Run,
    tree: &Tree,
    policy: &Policy,
    out: &Path,
    earlier: impl FnOnce() -> Result<Option<Earlier>>,
) -> Result<Written> {
    let targets = targets(run, tree)?;
    let findings = findings(run, tree, &targets, policy)?;
    let outputs = Outputs::new(&findings, out)?;
    outputs.keep_earlier(&findings, earlier)?;
    Ok(Written { summary: emit::summary(&findings, out, &outputs.write()?), interrupted: false })
}

/// Ends a sweep that has written its journal to `out`.
pub fn finish(run: &Run, tree: &Tree, out: &Path, earlier: Option<Earlier>) -> Result<Written> {
    let job = run.job()?;
    match job.shard.filter(|_| job.own_types().is_empty()) {
        Some(shard) => {
            let summary = format!("Shard {shard} has no type: there are only {}.", job.workload.types.len());
            Ok(Written { summary, interrupted: false })
        }
        None => write(run, tree, &job.policy, out, || Ok(earlier)),
    }
}
