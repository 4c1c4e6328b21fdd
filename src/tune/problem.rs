//! One type's share of a sweep: its points, and what each is worth.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};

use super::Evidence;
use crate::domain::{Change, Model, Point, QuantType, Role, Runs, Shape, Strategy, Workload};
use crate::levers::Part;

/// What the grid is worth beside the user's models.
const GRID_WEIGHT: f64 = 0.25;
/// What a part's extra n are worth beside those. Models also run there: short prompts, and the ends of long ones.
const EXTRA_N_WEIGHT: f64 = 0.15;
/// People wait longer for generation than for a prompt at any one ubatch. It counts as this many of those.
const GENERATION_WEIGHT: f64 = 4.0;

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
    /// What its models are worth, if those of the type that counts most are worth 1 together.
    say: f64,
    /// Another run's changes, if they alone are tried.
    pub carried: Option<Vec<Change>>,
}

impl Problem {
    pub fn new(workload: &Workload, strategy: &Strategy, ty: QuantType) -> Problem {
        let most = workload.types.iter().map(|other| unscaled_say(workload, *other)).fold(0.0, f64::max);
        let say = if most > 0.0 { unscaled_say(workload, ty) / most } else { 1.0 };
        let workload = workload.of_type(ty);
        let points = workload.all_points();
        let fitted = [Role::Tuned, Role::Grid].into_iter().flat_map(|role| workload.points(role).into_keys()).collect();
        let shapes: BTreeSet<Shape> = points.iter().map(|point| point.shape).collect();
        let with_large = points.iter().filter(|point| !point.is_small_batch()).map(|point| point.shape).collect();
        let small_only = &shapes - &with_large;
        let carried = strategy.carried.as_ref().map(|changes| changes.get(&ty).cloned().unwrap_or_default());
        Problem { ty, say, carried, reported: workload.reported_points(), workload, points, fitted, shapes, small_only }
    }

    /// Whether one of the workload's shapes is worth measuring at an n that the workload does not have.
    pub fn may_probe(&self, point: &Point) -> bool {
        point.is_small_batch() || !self.small_only.contains(&point.shape)
    }

    /// The fitted shapes at the n that `part` wants beside the ubatches.
    pub fn extra_points(&self, part: &Part) -> Vec<Point> {
        let shapes = self.fitted.iter().map(|point| point.shape).dedup();
        iproduct!(shapes, part.extra_n())
            .map(|(shape, n)| shape.at(n))
            .filter(|point| !self.fitted.contains(point) && self.may_probe(point))
            .collect()
    }

    /// What a point's time is worth. Each model has its share of the type's say, each ubatch its share of that, and
    /// the points share that by stock's time.
    pub fn model_weights(&self, evidence: &Evidence) -> Weights {
        let of_ubatch = |n: &u32| if *n == 1 { GENERATION_WEIGHT } else { 1.0 };
        let all_shares: f64 = self.workload.with_role(Role::Tuned).map(share_of_work).sum();
        let mut weights = Weights::new();
        for model in self.workload.with_role(Role::Tuned) {
            let of_model = self.say * share_of_work(model) / all_shares;
            let all_ubatches: f64 = model.ubatches.iter().map(of_ubatch).sum();
            for n in &model.ubatches {
                let times =
                    self.workload.runs(model, *n).into_iter().filter_map(|runs| time_of(runs, evidence)).collect_vec();
                let total: f64 = times.iter().map(|(_, time)| time).sum();
                for (point, time) in times.into_iter().filter(|_| total > 0.0) {
                    *weights.entry(point).or_default() += of_model * of_ubatch(n) / all_ubatches * time / total;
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

/// Of a model that has been cut down to one type: that type's share of its FLOPs.
fn share_of_work(model: &Model) -> f64 {
    let of_output = model.output.map_or(0.0, |shape| shape.flops_per_token() / model.flops);
    if model.ops.is_empty() { of_output } else { model.share(|_| true) }
}

/// A file says how much of each type it runs. A model that is swept in several types does not, and there each type
/// counts by how much people use it.
fn unscaled_say(workload: &Workload, ty: QuantType) -> f64 {
    let is_in_several_types =
        |model: &Model| workload.with_role(Role::Tuned).filter(|other| other.name == model.name).count() > 1;
    let own = workload.with_role(Role::Tuned).filter_map(|model| {
        let share = share_of_work(&model.of_types(&[ty])?);
        Some(if is_in_several_types(model) { share * ty.relative_use() } else { share })
    });
    own.sum()
}

fn time_of(runs: Runs, evidence: &Evidence) -> Option<(Point, f64)> {
    Some((runs.point, evidence.points.get(&runs.point)?.first_ns? * f64::from(runs.count) * runs.share))
}
