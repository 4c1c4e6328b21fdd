//! The models that a sweep tunes for, and the points that they run.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Point, QuantType, Recorded, Routing};

/// A weight matrix of a model, and how many of its like there are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Op {
    /// At n = 1, with uniform routing.
    pub shape: Point,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub ops: Vec<Op>,
    pub ubatches: Vec<u32>,
    /// The FLOPs per token of all its matrices, those that are not among `ops` included.
    pub flops: f64,
    /// Its points may not get slower, but their gains count for nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub guard: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// In the order in which they are tuned.
    pub types: Vec<QuantType>,
    /// A model that is known by name appears once for each type.
    pub models: Vec<Model>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recorded: Option<Recorded>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

/// The points of one matrix of a model at one n: one per routing, each with its share of the matrix's runs.
pub struct Runs {
    pub point: Point,
    pub count: u32,
    pub share: f64,
}

impl Model {
    /// The share of the model's FLOPs that `keep` accepts.
    pub fn share(&self, keep: impl Fn(&Op) -> bool) -> f64 {
        self.ops.iter().filter(|op| keep(op)).map(|op| op.shape.flops() * f64::from(op.count)).sum::<f64>() / self.flops
    }

    /// Its name and types: `Llama-3-8B q4_K`.
    pub fn title(&self) -> String {
        match self.ops.iter().map(|op| op.shape.ty).all_equal_value() {
            Ok(ty) if !self.name.contains(ty.name()) => format!("{} {ty}", self.name),
            _ => self.name.clone(),
        }
    }
}

impl Workload {
    /// What `model` runs at `n` tokens. Recorded routing, where there is one, takes all the weight.
    pub fn runs(&self, model: &Model, n: u32) -> Vec<Runs> {
        let mut runs = Vec::new();
        for op in &model.ops {
            let recorded = self.recorded.as_ref().filter(|recorded| recorded.experts() == op.shape.experts());
            let routings = match (op.shape.moe, recorded) {
                (None, _) => vec![(Routing::Uniform, 1.0)],
                (_, None) => vec![(Routing::Uniform, 0.5), (Routing::Skewed, 0.5)],
                (_, Some(recorded)) => vec![(Routing::Uniform, 0.0), (Routing::Skewed, 0.0), (recorded.routing(), 1.0)],
            };
            let at =
                |(routing, share)| Runs { point: op.shape.with_n(n).with_routing(routing), count: op.count, share };
            runs.extend(routings.into_iter().map(at));
        }
        runs
    }

    /// The points of the models, or of the guards, and how often the models run each.
    pub fn points(&self, guards: bool) -> BTreeMap<Point, u32> {
        let mut points = BTreeMap::new();
        for model in self.models.iter().filter(|model| model.guard == guards) {
            for runs in model.ubatches.iter().flat_map(|n| self.runs(model, *n)) {
                *points.entry(runs.point).or_default() += runs.count;
            }
        }
        points
    }

    /// The part of the workload that has one type.
    pub fn of_type(&self, ty: QuantType) -> Workload {
        let mut part = Workload { notes: Vec::new(), ..self.clone() };
        part.keep_types(&[ty]);
        part
    }

    /// Drops all but `types`.
    pub fn keep_types(&mut self, types: &[QuantType]) {
        self.types.retain(|ty| types.contains(ty));
        self.models.iter_mut().for_each(|model| model.ops.retain(|op| types.contains(&op.shape.ty)));
        self.models.retain(|model| !model.ops.is_empty());
    }

    /// Every point, the guards' too, in order.
    pub fn all_points(&self) -> Vec<Point> {
        self.points(false).into_keys().merge(self.points(true).into_keys()).dedup().collect()
    }
}
