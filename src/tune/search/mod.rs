//! The search of one type: what to build and measure next. It asks only for what the evidence lacks, and so resumes.

mod kernels;
mod rows;
mod scout;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::decide::{decide, explore};
use super::judge::row_objection;
use super::space::Space;
use super::{Bench, Evidence, Problem, Request, dispatch};
use crate::domain::{Candidate, Lever, Levers, Moe, Point, Policy, Routing, Row, Stage, Strategy};
use crate::upstream::rules;
use crate::upstream::tuning::TypeTuning;

/// Every fifth point also times stock against itself.
const TWIN_SPACING: usize = 5;

/// Confirming one proposal can bring up the next; after this many rounds, what is proven stands.
const CONFIRM_ROUNDS: usize = 12;

struct Search<'a> {
    problem: &'a Problem<'a>,
    policy: &'a Policy,
    strategy: &'a Strategy,
    evidence: &'a mut Evidence,
    bench: &'a mut dyn Bench,
}

/// A candidate at a point, and whether to launch it from the host.
type Wanted = (Point, bool, Candidate);

pub fn search(
    problem: &Problem,
    policy: &Policy,
    strategy: &Strategy,
    evidence: &mut Evidence,
    bench: &mut dyn Bench,
) -> Result<()> {
    let mut search = Search { problem, policy, strategy, evidence, bench };
    // These compile while the harness does, before we can see where MMQ runs.
    let space = search.space();
    search.build(space.rows_for(space.pilots()))?;
    if !problem.ty.is_float() {
        let stock = TypeTuning::default();
        search.audit(&stock)?;
        if let Some(fault) = search.evidence.audits.get(&stock.mmq_digest()).and_then(|audit| audit.fault.as_ref()) {
            bail!(
                "the unchanged {} table {fault}; mmq-tune cannot tune a tree that it does not understand",
                problem.ty
            );
        }
    }
    search.baseline()?;
    search.rows()?;
    if policy.levers.contains(&Lever::Dispatch) {
        search.kernels()?;
    }
    search.confirm()?;
    let tuning = decide(problem, policy, search.evidence).tuning;
    if tuning.changes_mmq() { search.audit(&tuning) } else { Ok(()) }
}

/// Confirms here all that another card has confirmed, so that a merge can judge that card's changes on this one.
pub fn confirm_as(
    other: &Evidence,
    problem: &Problem,
    policy: &Policy,
    evidence: &mut Evidence,
    bench: &mut dyn Bench,
) -> Result<()> {
    let mut search = Search { problem, policy, strategy: &Strategy::default(), evidence, bench };
    let can_run = |point: &Point, candidate: Candidate| match candidate {
        Candidate::Row(row) => problem.target.fits(problem.ty, row.j, row.setting) && rules::is_legal(problem.target, problem.ty, row),
        _ => candidate != Candidate::Twin,
    } && problem.series.contains(&point.with_n(1));
    let trials = other.points.iter().flat_map(|(point, at)| at.trials.iter().map(move |trial| (*point, trial)));
    let confirmed =
        trials.filter(|(point, (candidate, trial))| trial.confirmed(false).is_some() && can_run(point, **candidate));
    let synchronizes = |point: &Point, candidate: Candidate| matches!(candidate, Candidate::Kernel(kernel) if dispatch::synchronizes(point, kernel));
    search.once(
        Stage::Confirm,
        confirmed.map(|(point, (candidate, _))| (point, synchronizes(&point, *candidate), *candidate)).collect_vec(),
    )
}

/// Small operations that no tile fits evenly: ragged in n, in k, and with fallback in m; for MoE, with empty experts.
fn gate_points(problem: &Problem, fallback: bool) -> [Point; 2] {
    let dense = Point { ty: problem.ty, m: if fallback { 296 } else { 384 }, k: 1280, moe: None, n: 139 };
    [
        dense,
        Point { moe: Some(Moe { experts: 12, used: 2, shared: fallback, routing: Routing::Sparse }), n: 251, ..dense },
    ]
}

impl<'a> Search<'a> {
    fn space(&self) -> Space<'a> {
        let points = self
            .problem
            .points
            .iter()
            .filter(|point| self.problem.runs_mmq(self.evidence, point))
            .copied()
            .collect_vec();
        Space::new(self.problem, &self.policy.levers, self.strategy, &points)
    }

    fn build(&mut self, mut rows: Vec<Row>) -> Result<()> {
        rows.retain(|row| !self.evidence.built.contains_key(row));
        if !rows.is_empty() {
            self.evidence.add(&self.bench.build(&rows.into_iter().sorted().dedup().collect_vec())?);
        }
        Ok(())
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<()> {
        if !self.evidence.audits.contains_key(&tuning.mmq_digest()) {
            self.evidence.add(&self.bench.audit(tuning)?);
        }
        Ok(())
    }

    /// Runs `wanted`, one batch per point and timing mode. Stock is in every batch.
    fn measure(&mut self, stage: Stage, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        let wanted: BTreeSet<Wanted> = wanted.into_iter().collect();
        let request = |((point, direct), group): ((Point, bool), _)| {
            let candidates = Iterator::map(group, |(_, _, candidate): Wanted| candidate)
                .filter(|candidate| *candidate != Candidate::Stock);
            Request { point, stage, direct, candidates: candidates.collect() }
        };
        let requests =
            wanted.into_iter().chunk_by(|(point, direct, _)| (*point, *direct)).into_iter().map(request).collect_vec();
        if !requests.is_empty() {
            self.evidence.add(&self.bench.measure(&requests)?);
        }
        Ok(())
    }

    /// Runs those of `wanted` that have not been through `stage`. Rows are built and gated first.
    fn once(&mut self, stage: Stage, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        let is_new = |(point, _, candidate): &Wanted| {
            !self.evidence.has(point, stage, *candidate) && !self.evidence.is_skipped(point)
        };
        let wanted = wanted.into_iter().filter(is_new).collect_vec();
        let wanted = if stage == Stage::Gate { wanted } else { self.admit(wanted)? };
        self.measure(stage, wanted)
    }

    /// Drops the rows that do not compile or fail the gate: no row is timed before it has been seen to be right.
    fn admit(&mut self, mut wanted: Vec<Wanted>) -> Result<Vec<Wanted>> {
        let row_of = |(_, _, candidate): &Wanted| if let Candidate::Row(row) = candidate { Some(*row) } else { None };
        let rows = wanted.iter().filter_map(row_of).unique().collect_vec();
        self.build(rows.clone())?;
        let gates = rows
            .iter()
            .filter(|row| self.is_sound(**row))
            .flat_map(|row| gate_points(self.problem, row.fallback).map(|point| (point, false, Candidate::Row(*row))));
        self.once(Stage::Gate, gates.collect_vec())?;
        wanted.retain(|wanted| row_of(wanted).is_none_or(|row| self.is_sound(row)));
        Ok(wanted)
    }

    fn is_sound(&self, row: Row) -> bool {
        self.evidence.built.contains_key(&row) && row_objection(self.problem, self.policy, self.evidence, row).is_none()
    }

    /// Stock's kernel and time at every point, and the noise floor. A point that was skipped gets another try.
    fn baseline(&mut self) -> Result<()> {
        let candidate =
            |index: usize| if index.is_multiple_of(TWIN_SPACING) { Candidate::Twin } else { Candidate::Stock };
        let points = self
            .problem
            .points
            .iter()
            .enumerate()
            .filter(|(_, point)| !self.evidence.has(point, Stage::Confirm, Candidate::Stock));
        self.measure(Stage::Confirm, points.map(|(index, point)| (*point, false, candidate(index))).collect_vec())
    }

    /// The sets of levers that `emit --levers` can decide from this run alone, at their best.
    fn lever_sets(&self) -> Vec<Levers> {
        let all = &self.policy.levers;
        let usual = [
            &[Lever::MoeWidth][..],
            &[Lever::Table, Lever::MoeWidth],
            &[Lever::MoeWidth, Lever::MoeRows],
            &[Lever::Dispatch],
        ];
        let subsets = all
            .iter()
            .copied()
            .powerset()
            .filter(|set| self.strategy.exhaustive || set.len() == all.len() || usual.contains(&&set[..]));
        subsets.map(Levers::from_iter).collect()
    }

    fn confirm(&mut self) -> Result<()> {
        let mut open = self.lever_sets();
        for _ in 0..CONFIRM_ROUNDS {
            let needs_of = |levers: &Levers| {
                explore(self.problem, &Policy { levers: levers.clone(), ..self.policy.clone() }, self.evidence).1
            };
            let needs = open.iter().map(needs_of).collect_vec();
            // What one set asks for can overturn another that had settled, so the run's own set is always looked at again.
            open = open
                .into_iter()
                .zip(&needs)
                .filter(|(levers, needs)| !needs.is_empty() || *levers == self.policy.levers)
                .map(|(levers, _)| levers)
                .collect();
            let wanted = self
                .admit(needs.into_iter().flatten().map(|need| (need.point, need.direct, need.candidate)).collect())?;
            if wanted.is_empty() {
                break;
            }
            self.measure(Stage::Confirm, wanted)?;
        }
        Ok(())
    }
}
