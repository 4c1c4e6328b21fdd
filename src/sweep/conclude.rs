//! From a journal to its outputs: decide every type that is done, and write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use crate::domain::{Lever, Patch, Policy, QuantType, TableScope};
use crate::emit::{self, Findings, TypeFindings};
use crate::journal::{Job, Run};
use crate::tune::{self, Evidence, Problem};
use crate::upstream::checkout::Checkout;
use crate::upstream::patch::{self, Patcher};
use crate::upstream::{Target, Tree, Tuning};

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
    let tree = if root.is_some() { Checkout::new(&tree, patches).unpatched()? } else { tree };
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

/// Decides under `policy`. A lever whose patch does not fit the tree is left out, and the rest decided without it.
pub fn findings<'a>(run: &'a Run, tree: &'a Tree, targets: &'a [Target], policy: &Policy) -> Result<Findings<'a>> {
    let cards: Vec<(&Run, &Job)> = run.cards().map(|run| run.job().map(|job| (run, job))).try_collect()?;
    let done = done_types(run)?;
    let of_cards = |ty: &QuantType| {
        let input = |((run, job), target): (&(&Run, &Job), &'a Target)| {
            (Problem::new(target, &job.workload, *ty), Evidence::new(run.records(*ty)))
        };
        cards.iter().zip(targets).map(input).collect_vec()
    };
    let inputs: Vec<Vec<(Problem, Evidence)>> = done.par_iter().map(of_cards).collect();

    let mut policy = policy.clone();
    // Generations that share a table have nothing else in common: the other patches name one generation.
    if !targets.iter().map(|target| target.arch.generation()).all_equal() {
        policy.scope = TableScope::Family;
        policy.levers.retain(|lever| *lever == Lever::Table);
    }
    let mut left_out = patch::drop_unfit(tree, &targets[0], policy.scope, &mut policy.levers);
    let (decisions, tuning, patches) = loop {
        let decisions: Vec<_> = inputs.par_iter().map(|cards| tune::decide_for_all(cards, &policy)).collect();
        let tuning: Tuning = done.iter().zip(&decisions).map(|(ty, decision)| (*ty, decision.tuning.clone())).collect();
        let patcher = Patcher { tree, target: &targets[0], tuning: &tuning, scope: policy.scope };
        let unfit = patcher.drop_unfit(&mut policy.levers);
        if unfit.is_empty() {
            let patches = patcher.files()?;
            break (decisions, tuning, patches);
        }
        left_out.extend(unfit);
    };

    let mut inputs = inputs.into_iter().map(Vec::into_iter).collect_vec();
    let of_card = |(&(run, job), target): (&(&'a Run, &'a Job), &'a Target)| {
        let own = inputs.iter_mut().filter_map(Iterator::next).zip(decisions.clone()).collect_vec();
        let types =
            own.into_par_iter().map(|((problem, evidence), decision)| TypeFindings::new(problem, evidence, decision));
        let (policy, tuning, patches, left_out) = (policy.clone(), tuning.clone(), patches.clone(), left_out.clone());
        Findings {
            run,
            job,
            tree,
            target,
            policy,
            types: types.collect(),
            tuning,
            patches,
            left_out,
            others: Vec::new(),
        }
    };
    let mut all = cards.iter().zip(targets).map(of_card).collect_vec();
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
    let files = emit::write(&findings, policy, out)?;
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
