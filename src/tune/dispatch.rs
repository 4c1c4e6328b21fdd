//! Decides which kernel runs, against the tuned MMQ.
//!
//! The measurements form a grid of weight size by n. A rule is a rectangle of it in which one kernel wins
//! everywhere, and which moves one of upstream's thresholds: an island would be an accident of one shape.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};

use super::judge::{Judge, Need, times};
use super::rectangle::{Cell, best_rectangle, close_gaps};
use super::{Evidence, Problem};
use crate::domain::stats::{self, gain_of};
use crate::domain::{Candidate, Fault, Kernel, Point, Stage};
use crate::upstream::tuning::{DispatchRule, TypeTuning};

/// Every n at which upstream's thresholds lie, and powers of two above.
const BASE_GRID: [u32; 18] = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048];

/// A patch stays readable with this many rules per type, operation and kernel.
const MAX_RULES: usize = 6;

/// A further rule must add this share of what its kernel's earlier rules gain.
const WORTH_A_RULE: f64 = 0.003;

/// The models also run at n that are not among their ubatches: short prompts, and the ends of long ones.
const OTHER_N_SAY: f64 = 0.25;

pub fn kernels(problem: &Problem) -> [Kernel; 3] {
    if problem.ty.is_float() {
        [Kernel::Mmvf, Kernel::Mmf, Kernel::Blas]
    } else {
        [Kernel::Mmvq, Kernel::Mmq, Kernel::Blas]
    }
}

/// The shapes and routings of one operation that fit the device.
pub fn series(problem: &Problem, evidence: &Evidence, moe: bool) -> Vec<Point> {
    let measured = |series: &Point| {
        problem.points.iter().any(|point| point.with_n(1) == *series && evidence.kernel(point).is_some())
    };
    problem.series.iter().filter(|series| series.moe.is_some() == moe && measured(series)).copied().sorted().collect()
}

/// The n at which kernels are compared: the base grid, the workload's, and those added around crossovers.
pub fn grid(problem: &Problem, evidence: &Evidence, moe: bool) -> Vec<u32> {
    let compared = |point: &Point| {
        kernels(problem).iter().any(|kernel| evidence.has(point, Stage::Screen, Candidate::Kernel(*kernel)))
    };
    let added = evidence.points.keys().filter(|point| compared(point) && problem.series.contains(&point.with_n(1)));
    added
        .chain(&problem.points)
        .filter(|point| point.moe.is_some() == moe)
        .map(|point| point.n)
        .chain(BASE_GRID)
        .sorted()
        .dedup()
        .collect()
}

/// What `kernel` means at `point`, tuned MMQ first; for MMQ, then what each subset of the patches would launch.
pub fn candidates(problem: &Problem, tuning: &TypeTuning, point: &Point, kernel: Kernel) -> Vec<Candidate> {
    if kernel != Kernel::Mmq {
        return vec![Candidate::Kernel(kernel)];
    }
    let subsets = tuning.class(point).subsets();
    subsets.iter().rev().filter_map(|class| class.row(problem.target, point)).unique().map(Candidate::Row).collect()
}

/// MUL_MAT_ID's BLAS path waits for the host, so it cannot be captured in a graph.
pub fn synchronizes(point: &Point, kernel: Kernel) -> bool {
    kernel == Kernel::Blas && point.moe.is_some()
}

struct Grid<'a, 'b> {
    judge: &'a mut Judge<'b>,
    tuning: &'a TypeTuning,
    series: Vec<Point>,
    sizes: Vec<u64>,
    ns: Vec<u32>,
    weights: BTreeMap<Point, f64>,
}

pub fn decide(judge: &mut Judge, tuning: &TypeTuning) -> Vec<DispatchRule> {
    let mut rules = Vec::new();
    for moe in [false, true] {
        let (series, ns) = (series(judge.problem, judge.evidence, moe), grid(judge.problem, judge.evidence, moe));
        let sizes = series.iter().map(Point::size).sorted().dedup().collect();
        let mut weights = judge.problem.weights(judge.evidence);
        for (point, weight) in judge.problem.weights_over(judge.evidence, |_| &ns) {
            *weights.entry(point).or_default() += OTHER_N_SAY * weight;
        }
        rules.extend(Grid { judge, tuning, series, sizes, ns, weights }.rules());
    }
    rules
}

impl Grid<'_, '_> {
    fn rules(&mut self) -> Vec<DispatchRule> {
        let mut cells = kernels(self.judge.problem).map(|kernel| {
            let row = |size: &u64| self.ns.iter().map(|n| self.cell(kernel, *size, *n)).collect_vec();
            (kernel, self.sizes.iter().map(row).collect_vec(), 0.0)
        });
        let mut rules: Vec<DispatchRule> = Vec::new();
        loop {
            let best_of = |(index, (kernel, cells, gained)): (usize, &(Kernel, Vec<Vec<Cell>>, f64))| {
                let has_room = rules.iter().filter(|rule| rule.kernel == *kernel).count() < MAX_RULES;
                best_rectangle(cells)
                    .filter(|(value, ..)| has_room && *value > WORTH_A_RULE * gained)
                    .map(|best| (index, best))
            };
            let best = cells.iter().enumerate().filter_map(best_of).max_by(|a, b| a.1.0.total_cmp(&b.1.0));
            let Some((winner, (value, [smallest, largest], ns))) = best else { break };
            let [first, last] = close_gaps(&cells[winner].1[smallest..=largest], ns);
            let experts =
                self.series.iter().filter(|series| series.moe.is_some()).map(Point::experts).minmax().into_option();
            let rule = DispatchRule {
                kernel: cells[winner].0,
                experts: experts.map(|(fewest, most)| fewest..=most),
                size: self.sizes[smallest]..=self.sizes[largest],
                n: self.ns[first]..=if last + 1 == self.ns.len() { u32::MAX } else { self.ns[last] },
            };
            let proven = self.prove(&rule, &rules);
            // A proven rule's cells are its kernel's from now on; an unproven one's stay as they are.
            for (index, (_, cells, gained)) in
                cells.iter_mut().enumerate().filter(|(index, _)| proven || *index == winner)
            {
                let taken = proven && index == winner;
                cells[smallest..=largest]
                    .iter_mut()
                    .for_each(|row| row[first..=last].fill(if taken { Cell::Taken } else { Cell::Closed }));
                *gained += if taken { value } else { 0.0 };
            }
            rules.extend(proven.then_some(rule));
        }
        self.note_refusals(&rules);
        rules
    }

    /// What runs at `point` with no rule.
    fn incumbent(&self, judge: &Judge, point: &Point) -> Candidate {
        if judge.problem.runs_mmq(judge.evidence, point) {
            judge.candidate(self.tuning.class(point), point)
        } else {
            Candidate::Stock
        }
    }

    fn margin(&self, kernel: Kernel) -> f64 {
        if kernel == Kernel::Blas { gain_of(self.judge.policy.blas_margin) } else { self.judge.loss_limit() }
    }

    /// The gain of `kernel` over the incumbent by screening, and by confirmation if there is one.
    fn lead(&self, judge: &Judge, point: &Point, kernel: Kernel) -> Option<(f64, Option<f64>)> {
        let (candidates, incumbent) =
            (candidates(judge.problem, self.tuning, point, kernel), self.incumbent(judge, point));
        let tuned = *candidates.first()?;
        let own = judge.expect_here(point, tuned, false).ok()?;
        candidates.iter().try_for_each(|candidate| judge.expect_here(point, *candidate, true).ok().map(drop))?;
        let confirmed = |candidate| {
            judge.evidence.confirmed(point, candidate, synchronizes(point, kernel)).map(|estimate| estimate.gain)
        };
        let confirmed = confirmed(tuned).zip(confirmed(incumbent)).map(|(own, other)| own - other);
        let other = judge.expect_here(point, incumbent, true).unwrap_or(0.0);
        let can_wait = judge.may_sample(Need { point: *point, direct: false, candidate: incumbent }, 0);
        (confirmed.is_some() || can_wait).then_some((own - other, confirmed))
    }

    fn cell(&self, kernel: Kernel, size: u64, n: u32) -> Cell {
        let of_size = self.series.iter().filter(|series| series.size() == size);
        let changed =
            of_size.map(|series| series.with_n(n)).filter(|point| self.judge.evidence.kernel(point) != Some(kernel));
        let worth = |point: Point| {
            let on_card = |judge: &Judge| {
                let (screened, confirmed) = self.lead(judge, &point, kernel)?;
                let sound = kernel != Kernel::Blas || outlier_fault(judge.evidence, &point).is_none();
                (sound && screened.min(confirmed.unwrap_or(screened)) >= self.margin(kernel))
                    .then(|| self.weights.get(&point).unwrap_or(&0.0) * (screened - self.judge.min_gain()))
            };
            self.judge.cards().map(on_card).sum::<Option<f64>>()
        };
        match changed.map(worth).collect::<Option<Vec<f64>>>() {
            None => Cell::Closed,
            Some(values) if values.is_empty() => Cell::Stock,
            Some(values) => Cell::Open(values.iter().sum()),
        }
    }

    /// Asks for the confirmation of every point that `rule` changes, and tests the gain over them all.
    fn prove(&mut self, rule: &DispatchRule, earlier: &[DispatchRule]) -> bool {
        let (mut parts, mut needs, mut complete) = (Vec::new(), Vec::new(), true);
        for point in iproduct!(&self.series, &self.ns).map(|(series, n)| series.with_n(*n)).collect_vec() {
            let is_new = rule.covers(&point) && !earlier.iter().any(|rule| rule.covers(&point));
            if !is_new || self.judge.evidence.kernel(&point) == Some(rule.kernel) {
                continue;
            }
            let need = |candidate| Need { point, direct: synchronizes(&point, rule.kernel), candidate };
            let candidates = candidates(self.judge.problem, self.tuning, &point, rule.kernel);
            let old = self.judge.confirm(need(self.incumbent(self.judge, &point)));
            let new = candidates.iter().map(|candidate| self.judge.confirm(need(*candidate))).collect_vec();
            match (old, new.first()) {
                (Some(old), Some(Some(new))) => parts.push((1.0, old, *new)),
                _ => complete = false,
            }
            needs.extend(candidates.first().copied().map(need));
        }
        if !complete {
            return self.judge.exploring;
        }
        !parts.is_empty() && self.judge.gains_enough(stats::combined(&parts), &needs)
    }

    /// Notes the largest n at which BLAS wins on some shape and is left out all the same.
    fn note_refusals(&mut self, rules: &[DispatchRule]) {
        let points = iproduct!(self.ns.iter().rev(), &self.series).map(|(n, series)| series.with_n(*n));
        let left_out = points.filter(|point| !rules.iter().any(|rule| rule.covers(point)));
        let mut seen = BTreeSet::new();
        let mut refusals = Vec::new();
        for point in left_out {
            let Some((screened, confirmed)) = self.lead(self.judge, &point, Kernel::Blas) else { continue };
            let lead = confirmed.unwrap_or(screened);
            let reason = match outlier_fault(self.judge.evidence, &point) {
                _ if lead < self.judge.min_gain() => continue,
                Some(fault) => fault,
                None if lead < self.margin(Kernel::Blas) => format!("{} is within the margin for BLAS", times(lead)),
                None => continue,
            };
            if seen.insert(reason.contains("margin")) {
                refusals.push((format!("BLAS for {} at n = {}", point.op(), point.n), reason, point));
            }
        }
        refusals.into_iter().for_each(|(change, reason, point)| self.judge.refuse(change, reason, Some(point)));
    }
}

/// BLAS computes in f16, so it must also be right on activations with outliers.
fn outlier_fault(evidence: &Evidence, series: &Point) -> Option<String> {
    let points = evidence.points.range(series.with_n(0)..=series.with_n(u32::MAX));
    let trials = points.filter_map(|(_, at)| at.trials.get(&Candidate::Kernel(Kernel::Blas))).collect_vec();
    match trials.iter().find_map(|trial| trial.fault.as_ref().filter(|fault| matches!(fault, Fault::Failed(_)))) {
        Some(Fault::Failed(reason)) => Some(reason.clone()),
        _ => trials.iter().all(|trial| trial.outliers.is_none()).then(|| "is unchecked on outliers".into()),
    }
}
