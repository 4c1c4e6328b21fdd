//! Decides how MUL_MAT_ID runs in one class: the width that J is sized against, and its own rows.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::judge::{Judge, Voter};
use super::space;
use super::table::{ATTEMPTS, Costs, assign};
use crate::domain::{Lever, Rows};
use crate::upstream::tuning::{ClassTuning, MoeRule, Width};

/// Every row is another kernel in every build, so each must save this share of MoE's time.
const ROW_PRICE: f64 = 0.002;

/// `class` has the shared table decided. `paired` is MoE's own rows without fallback, when deciding those with it.
pub fn decide(
    judge: &mut Judge,
    class: &ClassTuning,
    fallback: bool,
    voters: &[Voter],
    paired: Option<&Rows>,
) -> Option<MoeRule> {
    let of_workload =
        || voters.iter().filter(|voter| !voter.probe && voter.point.moe.is_some()).map(|voter| voter.point);
    let (fewest, most) = of_workload().map(|point| point.experts()).minmax().into_option()?;
    let lengths = of_workload().map(|point| point.k).sorted().dedup().collect_vec();
    let stock = MoeRule {
        width: judge.problem.target.moe_width,
        rows: None,
        experts: fewest..=most,
        max_n: of_workload().map(|point| point.n).max()?,
        min_k: *lengths.first()?,
    };
    let covered = voters.iter().filter(|voter| stock.covers(&voter.point)).copied().collect_vec();
    let with = |rule: &MoeRule| ClassTuning { moe: Some(rule.clone()), ..class.clone() };

    let mut widths = vec![stock.width];
    if judge.policy.levers.contains(&Lever::MoeWidth) {
        widths.extend([Width::Tokens].into_iter().chain(Width::MEANS).filter(|width| *width != stock.width));
    }
    let mut options = Vec::new();
    // With the shared rows, a width that loses on short rows or at large n may still hold for the rest.
    let ubatches = of_workload().map(|point| point.n).sorted().dedup().collect_vec();
    let ends =
        [1, 4, 16].iter().filter_map(|part| ubatches.iter().rfind(|n| **n <= stock.max_n / part)).dedup().collect_vec();
    for (width, min_k, max_n) in itertools::iproduct!(&widths[1..], &lengths, ends) {
        let rule = MoeRule { width: *width, min_k: *min_k, max_n: *max_n, ..stock.clone() };
        let tuned = with(&rule);
        let choices = covered.iter().map(|voter| (*voter, judge.candidate(&tuned, &voter.point))).collect_vec();
        if (rule.min_k, rule.max_n) == (stock.min_k, stock.max_n) {
            judge.note_if_refused(describe(&rule, fallback), choices.into_iter());
        }
        options.push((judge.class_cost(&tuned, &covered), rule));
    }
    // Extra kernels must gain over the width rule alone as much as any change must gain.
    let (before, handicap) = (judge.class_cost(class, &covered), judge.min_gain().exp());
    let without_rows = options.iter().map(|(cost, _)| *cost).fold(before, f64::min);
    if judge.policy.levers.contains(&Lever::MoeRows) {
        let own = own_rows(judge, &stock, &widths, fallback, &covered, paired);
        options.extend(own.into_iter().filter(|(cost, _)| cost * handicap < without_rows));
    }
    options.retain(|(cost, _)| cost * handicap < before);
    options.sort_by(|a, b| a.0.total_cmp(&b.0));

    let (with_rows, width_only): (Vec<MoeRule>, Vec<MoeRule>) =
        options.into_iter().map(|(_, rule)| rule).partition(|rule| rule.rows.is_some());
    // When nothing more can be measured, an attempt costs only arithmetic.
    let attempts = if judge.exploring { ATTEMPTS } else { 8 * ATTEMPTS };
    with_rows.into_iter().take(attempts).chain(width_only).find(|rule| {
        let (change, tuned) = (describe(rule, fallback), with(rule));
        judge.loses_nothing(&change, &tuned, fallback, voters) && judge.gains(&change, class, &tuned, &covered)
    })
}

/// For each width and each set of J, the best rows that no voter objects to, with their priced time.
fn own_rows(
    judge: &Judge,
    stock: &MoeRule,
    widths: &[Width],
    fallback: bool,
    voters: &[Voter],
    paired: Option<&Rows>,
) -> Vec<(f64, MoeRule)> {
    let (ty, target) = (judge.problem.ty, judge.problem.target);
    let universe = space::moe_widths(judge.problem, fallback);
    let mut usable = judge.usable_rows(fallback, false);
    usable.retain(|j, _| universe.contains(j));
    // Both fallback variants of a J share one limit of shared memory, so they must need the same.
    for (j, twin) in paired.into_iter().flatten().filter(|_| target.dialect.pairs_share_limit) {
        usable
            .entry(*j)
            .or_default()
            .retain(|row| target.shared_bytes(ty, *j, row.setting) == target.shared_bytes(ty, *j, *twin));
    }
    let costs = Costs::new(judge, usable, voters);
    let mut options = Vec::new();
    for width in widths {
        let columns = voters.iter().map(|voter| width.of(&voter.point)).collect_vec();
        let fill = |set: Vec<u32>| {
            let (mut rows, mut total) = (Rows::new(), 0.0);
            for (j, group) in assign(&BTreeSet::from_iter(set), &columns) {
                let best = costs.totals(j, &group).min_by(|a, b| a.1.total_cmp(&b.1));
                let (row, cost) = best.filter(|(_, cost)| *cost > 0.0)?;
                rows.insert(j, row.setting);
                total += cost;
            }
            Some((
                total * (1.0 + ROW_PRICE * rows.len() as f64),
                MoeRule { width: *width, rows: Some(rows), ..stock.clone() },
            ))
        };
        options.extend(universe.iter().copied().powerset().skip(1).filter_map(fill));
    }
    options
}

fn describe(rule: &MoeRule, fallback: bool) -> String {
    let rows = rule.rows.as_ref().map_or(String::new(), |rows| format!(", own rows J = {}", rows.keys().join(", ")));
    format!(
        "MoE{}, k from {}, n to {}: J for {}{rows}",
        if fallback { " (fallback)" } else { "" },
        rule.min_k,
        rule.max_n,
        rule.width
    )
}
