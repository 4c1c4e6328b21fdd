//! Holds a proposed change to MMQ against the confirmation samples, at every n that it touches.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::judge::{Judge, Need, Objection, Refusal, Voter, times};
use super::problem::MMVQ_MAX_N;
use crate::domain::{Candidate, MAX_J, Point, Row, stats};
use crate::upstream::tuning::{ClassTuning, stock_row};

/// Past this n the selector only repeats choices that it has made before.
const LARGEST_PROBED_N: u32 = 4096;

/// A stock row giving way to another, for dense or MoE, below or above MMVQ's range.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Swap {
    moe: bool,
    tiny: bool,
    from: u32,
    to: Row,
}

impl Judge<'_> {
    fn swap(&self, class: &ClassTuning, point: &Point) -> Option<Swap> {
        let (from, to) = (stock_row(self.problem.target, point)?, class.row(self.problem.target, point)?);
        (from != to).then_some(Swap { moe: point.moe.is_some(), tiny: point.n <= MMVQ_MAX_N, from: from.j, to })
    }

    /// A point for each swap that `class` makes at some n and that no point of the workload shows.
    fn probes(&self, class: &ClassTuning, fallback: bool, voters: &[Voter]) -> Vec<Point> {
        let shown: BTreeSet<Swap> =
            voters.iter().filter(|voter| !voter.probe).filter_map(|voter| self.swap(class, &voter.point)).collect();
        let mut probes: BTreeMap<Swap, Point> = BTreeMap::new();
        // The selector sees no more of a shape than this.
        let seen = |series: &&Point| series.moe.map_or((series.m, 0, 0), |moe| (series.k, moe.experts, moe.used));
        for series in self.problem.series.iter().filter(|series| series.fallback() == fallback).unique_by(seen) {
            let mut previous = None;
            for n in (1..2 * MAX_J).chain((2 * MAX_J..=LARGEST_PROBED_N).step_by(16)) {
                let point = series.with_n(n);
                if let Some(swap) = self.swap(class, &point).filter(|swap| !shown.contains(swap)) {
                    // The last n of a swap's first stretch fills stock's tile best, and so is the hardest test.
                    let probe = probes.entry(swap).or_insert(point);
                    if Some(*probe) == previous {
                        *probe = point;
                    }
                }
                previous = Some(point);
            }
        }
        probes.into_values().collect()
    }

    /// Whether no subset of the patches makes any n slower than allowed. Asks for what is unconfirmed.
    pub fn loses_nothing(&mut self, change: &str, class: &ClassTuning, fallback: bool, voters: &[Voter]) -> bool {
        let mut variants = class.subsets().to_vec();
        variants.dedup();
        for variant in variants.iter().skip(1) {
            let workload = voters.iter().filter(|voter| !voter.probe).map(|voter| voter.point);
            for point in workload.chain(self.probes(variant, fallback, voters)).collect::<Vec<_>>() {
                let candidate = self.candidate(variant, &point);
                if self.evidence.kernel(&point).is_some() && !self.problem.runs_mmq(self.evidence, &point) {
                    continue;
                }
                let verdict = if self.evidence.is_skipped(&point) {
                    Err(Objection::Unmeasured)
                } else {
                    self.expect_here(&point, candidate, true)
                };
                match verdict {
                    Ok(_) => _ = self.confirm(Need { point, direct: false, candidate }),
                    Err(objection) => {
                        self.refuse(change.to_owned(), objection.to_string(), Some(point));
                        return false;
                    }
                }
            }
        }
        for peer in &mut self.peers {
            if !peer.loses_nothing(change, class, fallback, &peer.voters(fallback)) {
                let on_peer =
                    |refusal: Refusal| Refusal { reason: format!("{} on another card", refusal.reason), ..refusal };
                self.refusals.extend(peer.refusals.pop().map(on_peer));
                return false;
            }
        }
        true
    }

    /// Whether going from `before` to `after` gains enough over the voters at which they differ.
    pub fn gains(&mut self, change: &str, before: &ClassTuning, after: &ClassTuning, voters: &[Voter]) -> bool {
        let (mut parts, mut needs) = (Vec::new(), Vec::new());
        for Voter { point, weight, .. } in voters.iter().filter(|voter| voter.weight > 0.0) {
            let (old, new) = (self.candidate(before, point), self.candidate(after, point));
            let confirmed = |candidate: Candidate| self.evidence.confirmed(point, candidate, false);
            match (confirmed(old), confirmed(new)) {
                _ if old == new => continue,
                (Some(old), Some(new)) => parts.push((*weight, old, new)),
                _ => return self.exploring,
            }
            needs.push(Need { point: *point, direct: false, candidate: new });
        }
        if parts.is_empty() {
            return false;
        }
        let gain = stats::combined(&parts);
        let enough = self.gains_enough(gain, &needs);
        if !enough {
            let reason = format!(
                "{} on fresh samples ({} to {}) is no clear gain",
                times(gain.gain),
                times(gain.low),
                times(gain.high)
            );
            self.refuse(change.to_owned(), reason, None);
        }
        enough
    }

    /// The voters' weighted time under `class`; infinite if a subset of its patches meets an objection.
    pub fn class_cost(&self, class: &ClassTuning, voters: &[Voter]) -> f64 {
        let total = |variant: &ClassTuning| {
            voters.iter().map(|voter| self.cost(voter, self.candidate(variant, &voter.point))).sum::<f64>()
        };
        let [_, _, without_table, whole] = class.subsets();
        if class.table.is_some() && total(&without_table).is_infinite() { f64::INFINITY } else { total(&whole) }
    }

    /// Notes a change that gains over the voters that have measured it, but makes one of them slower.
    pub fn note_if_refused(&mut self, change: String, choices: impl Iterator<Item = (Voter, Candidate)>) {
        if let Some((gain, point, loss)) = self.tempting(choices) {
            self.refuse(
                change,
                format!("{} over the points that reach it, but {}", times(gain), times(loss)),
                Some(point),
            );
        }
    }

    /// The overall gain, the worst point and its loss, if the gain is enough and the loss too much.
    pub fn tempting(&self, choices: impl Iterator<Item = (Voter, Candidate)>) -> Option<(f64, Point, f64)> {
        let (mut before, mut after, mut worst): (f64, f64, Option<(Point, f64)>) = (0.0, 0.0, None);
        for (voter, candidate) in choices.filter(|(_, candidate)| *candidate != Candidate::Stock) {
            let gain = match self.expect(&voter.point, candidate, false) {
                Ok(gain) => gain,
                Err(Objection::Unmeasured) => continue,
                Err(Objection::Slower(loss)) => {
                    worst = worst.filter(|(_, lowest)| *lowest < loss).or(Some((voter.point, loss)));
                    loss
                }
            };
            before += voter.weight;
            after += voter.weight * (-gain).exp();
        }
        let gain = (before / after).ln();
        worst.filter(|_| gain >= self.min_gain()).map(|(point, loss)| (gain, point, loss))
    }
}

impl std::fmt::Display for Objection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Objection::Unmeasured => f.write_str("has no confirmation samples"),
            Objection::Slower(loss) => write!(f, "runs at {}", times(*loss)),
        }
    }
}
