//! From a journal to its outputs: decide every type that is done, and write.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use crate::domain::{LeverName, Patch, Policy, QuantType, TableScope, Tuning};
use crate::emit::{self, Conclusion, Earlier, Findings, Outputs, TypeFindings};
use crate::journal::merge::check_points;
use crate::journal::{Job, Run, refinement};
use crate::levers::model_knobs::{self, Refined};
use crate::levers::{self, Patcher, Space, Stock};
use crate::tune::{self, Case, Decision, Evidence, Problem};
use crate::upstream::checkout::Checkout;
use crate::upstream::{Arch, Target, Tree};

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

/// A card of a run, and the tree as it sees it.
#[derive(Clone, Copy)]
struct Card<'a> {
    /// Among the run's cards, from 0.
    index: usize,
    run: &'a Run,
    target: &'a Target,
}

/// What a run is decided on.
pub struct Basis {
    pub stock: Stock,
    /// One for each of the run's cards.
    pub targets: Vec<Target>,
}

impl Basis {
    pub fn new(run: &Run, tree: Tree) -> Result<Basis> {
        let stock = Stock::new(tree);
        let targets =
            run.cards().map(|run| stock.target(run.header.card.arch, run.header.card.limits)).try_collect()?;
        Ok(Basis { stock, targets })
    }

    /// The cards that share one decision: those of a generation, or with `--scope family` those of a table.
    fn groups<'a>(&'a self, run: &'a Run, scope: TableScope) -> Vec<Vec<Card<'a>>> {
        let cards =
            run.cards().zip(&self.targets).enumerate().map(|(index, (run, target))| Card { index, run, target });
        let shared = |card: &Card<'a>| match scope {
            TableScope::Generation => card.target.arch.generation(),
            TableScope::Family => card.target.tables[0].name.as_str(),
        };
        cards.into_group_map_by(shared).into_values().sorted_by_key(|group| group[0].index).collect()
    }

    /// The types that are done in any group of cards. It fails where [`conclude`] would for want of one.
    pub fn done_types(&self, run: &Run, scope: TableScope) -> Result<Vec<QuantType>> {
        self.groups(run, scope)
            .iter()
            .map(|group| done_types(group))
            .flatten_ok()
            .process_results(|all| all.unique().collect())
    }
}

/// The types that are done on all of `cards`. With none, they cannot be decided.
fn done_types(cards: &[Card]) -> Result<Vec<QuantType>> {
    let mut done = cards[0].run.job()?.own_types();
    for Card { run, .. } in cards {
        let job = run.job()?;
        done.retain(|ty| run.is_done(job, *ty));
    }
    let place = if cards.len() == 1 { "in this run" } else { "on all cards" };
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

/// `known` has what each of `cards` knows of each type.
fn decide(cards: &[Card], known: &[Vec<Known>], policy: &Policy) -> Vec<Decision> {
    let mut by_type: Vec<Vec<Case>> = vec![Vec::new(); known[0].len()];
    for (Card { target, .. }, of_card) in cards.iter().zip(known) {
        for (cases, Known { problem, evidence }) in by_type.iter_mut().zip(of_card) {
            cases.push(Case { space: Space { target, policy }, problem, evidence });
        }
    }
    let mut decisions = tune::decide(&by_type);
    for (decision, cases) in decisions.iter_mut().zip(&by_type).filter(|_| !policy.only.is_empty()) {
        decision.tuning = cases[0].standing().with_patches_of(&decision.tuning, &policy.only);
    }
    decisions
}

/// The decisions for one run's samples, tree and policy, by the first card of each group. A fit of all types takes many
/// seconds, and what is measured after the sweep cannot change it.
#[derive(Default)]
pub struct Decided(BTreeMap<usize, Vec<Decision>>);

/// Decides under `asked`. A lever whose anchors the tree lacks is left out, and the rest decided without it.
pub fn conclude<'a>(run: &'a Run, basis: &'a Basis, asked: &Policy) -> Result<Conclusion<'a>> {
    conclude_from(run, basis, asked, &mut Decided::default())
}

/// The same, but it makes only the decisions that `decided` lacks, and adds them to it.
pub fn conclude_from<'a>(
    run: &'a Run,
    basis: &'a Basis,
    asked: &Policy,
    decided: &mut Decided,
) -> Result<Conclusion<'a>> {
    let groups = basis.groups(run, asked.scope);
    let mut generations = Vec::new();
    for cards in &groups {
        let mut allowed = asked.clone();
        if groups.len() > 1 {
            let swept = &cards[0].run.job()?.policy.levers;
            allowed.levers.retain(|lever| swept.contains(lever));
        }
        let name = (groups.len() > 1).then(|| cards[0].target.arch.generation());
        let found = findings(run, cards, &basis.stock, allowed, decided)?;
        generations.push(Findings { asked: asked.clone(), name, ..found });
    }
    let patches = match &generations[..] {
        [only] => only.patches.clone(),
        several => {
            let of_sweep = basis.stock.patches(&several.iter().map(Findings::patcher).collect_vec())?;
            with_refined(of_sweep, run, &basis.stock.found, asked, |_| true)?
        }
    };
    Ok(Conclusion { run, generations, patches })
}

/// `of_sweep`, and the patches of what `refine` has concluded for the architectures that `is_wanted` takes.
pub fn with_refined(
    of_sweep: BTreeMap<Patch, String>,
    run: &Run,
    tree: &Tree,
    policy: &Policy,
    is_wanted: impl Fn(Arch) -> bool,
) -> Result<BTreeMap<Patch, String>> {
    let latest = refinement::latest(&run.refinements).into_iter();
    let mut all = latest
        .map(|one| Refined { arch: one.of.arch, knob: &one.refined.knob, rules: &one.refined.rules })
        .collect_vec();
    all.retain(|one| is_wanted(one.arch) && (policy.only.is_empty() || policy.only.contains(&one.knob.patch)));
    model_knobs::patches(tree, of_sweep, &all)
}

/// The one decision that `cards` of the run `whole` share.
fn findings<'a>(
    whole: &'a Run,
    cards: &[Card<'a>],
    stock: &'a Stock,
    mut allowed: Policy,
    decided: &mut Decided,
) -> Result<Findings<'a>> {
    let (tree, first) = (&stock.bare, cards[0].target);
    // Generations that share a table have nothing else in common: the other patches name one generation.
    if !cards.iter().map(|card| card.target.arch.generation()).all_equal() {
        ensure!(
            cards.iter().all(|card| card.target.standing.is_empty()),
            "the tree has rules of ours for one of these generations, so they cannot share a decision; leave out --scope family"
        );
        cards.iter().try_for_each(|card| check_points(cards[0].run, card.run))?;
        allowed.levers.retain(|lever| *lever == LeverName::Table);
    }
    let (policy, left_out) = levers::usable(tree, first, &allowed);
    let done = done_types(cards)?;
    let known: Vec<Vec<Known>> = cards.iter().map(|card| known(card.run, &done)).try_collect()?;
    // All types are decided even if only some are written, so that those get the rules that were audited.
    let decisions = &*decided.0.entry(cards[0].index).or_insert_with(|| decide(cards, &known, &policy));
    let mut tuning: Tuning = first.standing.clone();
    let written = done.iter().zip(decisions).filter(|(ty, _)| policy.writes(**ty));
    tuning.extend(written.map(|(ty, decision)| (*ty, decision.tuning.clone())));
    let patches = stock.patches(&[Patcher { tree, target: first, tuning: &tuning, scope: policy.scope }])?;
    let is_own = |arch: Arch| cards.iter().any(|card| card.target.arch.generation() == arch.generation());
    let patches = with_refined(patches, whole, &stock.found, &policy, is_own)?;

    let mut all = Vec::new();
    for (&Card { index, run, target }, known) in cards.iter().zip(known) {
        let space = Space { target, policy: &policy };
        let types = known.into_par_iter().zip(decisions.clone()).filter(|(known, _)| policy.writes(known.problem.ty));
        all.push(Findings {
            whole,
            name: None,
            card_index: index,
            run,
            job: run.job()?,
            tree,
            target,
            asked: allowed.clone(),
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
    basis: &Basis,
    policy: &Policy,
    out: &Path,
    earlier: impl FnOnce() -> Result<Option<Earlier>>,
) -> Result<Written> {
    let conclusion = conclude(run, basis, policy)?;
    let outputs = Outputs::new(&conclusion, out)?;
    outputs.keep_earlier(&conclusion, earlier)?;
    Ok(Written { summary: emit::summary(&conclusion, out, &outputs.write()?), interrupted: false })
}

/// Ends a sweep that has written its journal to `out`.
pub fn finish(run: &Run, tree: &Tree, out: &Path, earlier: Option<Earlier>) -> Result<Written> {
    let job = run.job()?;
    match job.shard.filter(|_| job.own_types().is_empty()) {
        Some(shard) => {
            let summary = format!("Shard {shard} has no type: there are only {}.", job.workload.types.len());
            Ok(Written { summary, interrupted: false })
        }
        None => write(run, &Basis::new(run, tree.clone())?, &job.policy, out, || Ok(earlier)),
    }
}
