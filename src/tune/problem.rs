//! One type's share of a sweep: its points, and what each is worth.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};

use super::Evidence;
use crate::domain::{Change, Point, QuantType, Role, Runs, Shape, Strategy, Workload};
use crate::levers::Part;

/// What the grid is worth beside the user's models.
const GRID_WEIGHT: f64 = 0.25;
/// What a part's extra n are worth beside those. Models also run there: short prompts, and the ends of long ones.
const EXTRA_N_WEIGHT: f64 = 0.15;

pub type Weights = BTreeMap<Point, f64>;

pub struct Problem {
    pub ty: QuantType,
    pub workload: Workload,
    /// Every change is proven on these.
    pub points: BTreeSet<Point>,
    /// Those of them that rules are fitted on: the points of the user's models, and of the grid.
    pub fitted: BTreeSet<Point>,
    /// Those of them that `results.csv` has.
    pub reported: BTreeSet<Point>,
    pub shapes: BTreeSet<Shape>,
    /// Those of them that run only small batches, as an output matrix does.
    small_only: BTreeSet<Shape>,
    /// Another run's changes, if they alone are tried.
    pub carried: Option<Vec<Change>>,
}

impl Problem {
    pub fn new(workload: &Workload, strategy: &Strategy, ty: QuantType) -> Problem {
        let workload = workload.of_type(ty);
        let points = workload.all_points();
        let fitted = [Role::Tuned, Role::Grid].into_iter().flat_map(|role| workload.points(role).into_keys()).collect();
        let shapes: BTreeSet<Shape> = points.iter().map(|point| point.shape).collect();
        let with_large = points.iter().filter(|point| !point.is_small_batch()).map(|point| point.shape).collect();
        let small_only = &shapes - &with_large;
        let carried = strategy.carried.as_ref().map(|changes| changes.get(&ty).cloned().unwrap_or_default());
        Problem { ty, carried, reported: workload.reported_points(), workload, points, fitted, shapes, small_only }
    }

    /// Whether one of the workload's shapes is worth measuring at an n that the workload does not have.
    pub fn may_probe(&self, point: &Point) -> bool {
        point.is_small_batch() || !self.small_only.contains(&point.shape)
    }

    /// The fitted shapes at the n that `part` wants beside the ubatches.
    pub fn extra_points(&self, part: &Part) -> Vec<Point> {
        let shapes = self.fitted.iter().map(|point| point.shape).dedup();
        iproduct!(shapes, part.extra_n)
            .map(|(shape, n)| shape.at(*n))
            .filter(|point| !self.fitted.contains(point) && self.may_probe(point))
            .collect()
    }

    /// What a point's time is worth. Each model and ubatch has an equal say, which its points share by stock's
    /// time; a model of several types gives each type its share of the FLOPs.
    pub fn model_weights(&self, evidence: &Evidence) -> Weights {
        let mut weights = Weights::new();
        for model in self.workload.with_role(Role::Tuned) {
            let of_output = model.output.map_or(0.0, |shape| shape.flops_per_token() / model.flops);
            let share = if model.ops.is_empty() { of_output } else { model.share(|_| true) };
            let say = share / model.ubatches.len() as f64;
            for n in &model.ubatches {
                let times =
                    self.workload.runs(model, *n).into_iter().filter_map(|runs| time_of(runs, evidence)).collect_vec();
                let total: f64 = times.iter().map(|(_, time)| time).sum();
                for (point, time) in times.into_iter().filter(|_| total > 0.0) {
                    *weights.entry(point).or_default() += say * time / total;
                }
            }
        }
        weights
    }

    /// The models' weights, and equal ones for the points of the grid and for the extra points of `part`.
    pub fn weights(&self, evidence: &Evidence, part: &Part) -> Weights {
        let mut weights = self.model_weights(evidence);
        let of_models: f64 = weights.values().sum();
        let (grid, extra) = (self.workload.points(Role::Grid).into_keys().collect_vec(), self.extra_points(part));
        let of_grid_point = GRID_WEIGHT * of_models / grid.len() as f64;
        // A part of one n has only a few extra points, which would outweigh all that the models run there.
        let of_mean_point = of_models / weights.len() as f64;
        let of_extra_point = f64::min(EXTRA_N_WEIGHT * of_models / extra.len() as f64, of_mean_point);
        for (points, each) in [(grid, of_grid_point), (extra, of_extra_point)] {
            points.into_iter().for_each(|point| *weights.entry(point).or_default() += each);
        }
        weights
    }
}

fn time_of(runs: Runs, evidence: &Evidence) -> Option<(Point, f64)> {
    Some((runs.point, evidence.points.get(&runs.point)?.first_ns? * f64::from(runs.count) * runs.share))
}
