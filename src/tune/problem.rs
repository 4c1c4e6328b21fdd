//! One type's share of a sweep: its points, and what each is worth.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Evidence;
use crate::domain::{Candidate, Kernel, Model, Point, QuantType, Row, Runs, Workload};
use crate::upstream::Target;
use crate::upstream::tuning::stock_row;

/// Up to this n, upstream runs MMVQ unless a tree says otherwise.
pub const MMVQ_MAX_N: u32 = 8;

pub struct Problem<'a> {
    pub ty: QuantType,
    pub target: &'a Target,
    pub workload: Workload,
    /// The workload's points, the guards' included, in order.
    pub points: Vec<Point>,
    /// The shapes and routings at n = 1, the one with the most work first.
    pub series: Vec<Point>,
}

impl<'a> Problem<'a> {
    pub fn new(target: &'a Target, workload: &Workload, ty: QuantType) -> Problem<'a> {
        let workload = workload.of_type(ty);
        let points = workload.all_points();
        let by_work = |a: &Point, b: &Point| b.flops().total_cmp(&a.flops());
        let series = points.iter().map(|point| point.with_n(1)).dedup().sorted_by(by_work).collect();
        Problem { ty, target, workload, points, series }
    }

    /// What a point's time is worth. Each model and ubatch has an equal say, which its points share by stock's
    /// time; a model of several types gives each type its share of the FLOPs.
    pub fn weights(&self, evidence: &Evidence) -> BTreeMap<Point, f64> {
        self.weights_over(evidence, |model| &model.ubatches)
    }

    /// The same, as if each model ran at `ubatches`.
    pub fn weights_over<'b>(
        &'b self,
        evidence: &Evidence,
        ubatches: impl Fn(&'b Model) -> &'b [u32],
    ) -> BTreeMap<Point, f64> {
        let mut weights = BTreeMap::new();
        for model in self.workload.models.iter().filter(|model| !model.guard) {
            let say = model.share(|_| true) / ubatches(model).len() as f64;
            for n in ubatches(model) {
                let time = |runs: Runs| {
                    Some((runs.point, evidence.points.get(&runs.point)?.first_ns? * f64::from(runs.count) * runs.share))
                };
                let times = self.workload.runs(model, *n).into_iter().filter_map(time).collect_vec();
                let total: f64 = times.iter().map(|(_, time)| time).sum();
                for (point, time) in times.into_iter().filter(|_| total > 0.0) {
                    *weights.entry(point).or_default() += say * time / total;
                }
            }
        }
        weights
    }

    /// Whether upstream runs MMQ at `point`. Until that has been seen, it is a guess.
    pub fn runs_mmq(&self, evidence: &Evidence, point: &Point) -> bool {
        let guess = point.n > MMVQ_MAX_N && !self.ty.is_float();
        !evidence.is_skipped(point) && evidence.kernel(point).map_or(guess, |kernel| kernel == Kernel::Mmq)
    }

    /// `row` as a candidate: stock, if that is what stock launches.
    pub fn candidate(&self, evidence: &Evidence, point: &Point, row: Row) -> Candidate {
        let is_stock = stock_row(self.target, point) == Some(row) && self.runs_mmq(evidence, point);
        if is_stock { Candidate::Stock } else { Candidate::Row(row) }
    }
}
