//! Probes: points beside the workload's, at which a change does something that none of the workload's shows.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::judge::{Case, Need};
use crate::domain::{Candidate, Family, MAX_J, Point, TypeTuning};
use crate::levers::Part;

/// Past this n the selector only repeats choices that it has made before.
const LARGEST_PROBED_N: u32 = 4096;

/// One of stock's J giving way to another row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Swap {
    family: Family,
    /// Most GPUs run MMVQ at such an n, so a probe there says nothing of the others.
    is_tiny: bool,
    from: u32,
    to: Candidate,
}

/// `None` if `before` and `after` launch the same, or do not both launch MMQ.
fn swap(case: &Case, before: &TypeTuning, after: &TypeTuning, point: &Point) -> Option<Swap> {
    let stock = case.pick(point);
    let (from, to) = (case.space.launch(before, point, stock), case.space.launch(after, point, stock));
    to.row().filter(|_| from != to)?;
    Some(Swap { family: point.family(), is_tiny: point.is_small_batch(), from: from.row()?.j, to })
}

/// A point for each swap that going from `before` to `after` makes at some n, and that no point of the workload shows.
pub fn of_swaps(case: &Case, before: &TypeTuning, after: &TypeTuning) -> Vec<Need> {
    let shown: BTreeSet<Swap> =
        case.problem.points.iter().filter_map(|point| swap(case, before, after, point)).collect();
    let mut probes: BTreeMap<Swap, Point> = BTreeMap::new();
    // Large shapes come first: they carry the most time.
    let shapes = case.problem.fitted.iter().map(|point| point.shape).dedup();
    for shape in shapes.sorted_by(|a, b| b.flops_per_token().total_cmp(&a.flops_per_token())) {
        let mut previous = None;
        for n in (1..2 * MAX_J).chain((2 * MAX_J..=LARGEST_PROBED_N).step_by(64)) {
            let point = shape.at(n);
            let is_new = |swap: &Swap| !shown.contains(swap) && case.problem.may_probe(&point);
            if let Some(swap) = swap(case, before, after, &point).filter(is_new) {
                // The last n of a swap's first stretch fills stock's tile best, and so is the hardest test.
                let probe = probes.entry(swap).or_insert(point);
                if Some(*probe) == previous {
                    *probe = point;
                }
            }
            previous = Some(point);
        }
    }
    probes.into_iter().map(|(swap, point)| Need { point, candidate: swap.to }).collect()
}

/// A threshold gains least at its edge, so the shapes that it was not fitted on are measured there too.
pub fn of_thresholds(case: &Case, part: &Part, tuning: &TypeTuning) -> Vec<Need> {
    let mut needs = Vec::new();
    for form in &part.forms {
        let thresholds = form.bounds.iter().filter(|bound| bound.is_threshold());
        let in_rules = thresholds.cartesian_product(tuning.rules_of(form.knob.name));
        for n in in_rules.filter_map(|(bound, rule)| rule.bound(bound.quantity, bound.comparison)) {
            let at_edge = case.problem.shapes.iter().map(|shape| shape.at(n));
            for point in at_edge.filter(|point| case.problem.may_probe(point)) {
                let stock = case.pick(&point);
                let candidate = case.space.candidate(tuning, &point, stock);
                let changes_kernel = candidate.kernel().is_some_and(|kernel| kernel != stock.kernel);
                needs.extend(changes_kernel.then_some(Need { point, candidate }));
            }
        }
    }
    needs
}
