//! The models that a sweep tunes for, and the points that they run.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{MAX_SMALL_N, Point, QuantType, Recorded, Routing, Shape, is_default};

/// A shape of a model, and how often one pass through the model runs it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counted {
    pub shape: Shape,
    pub count: u32,
    /// How many of those runs have a bias or the residual added to their product.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sums: u32,
}

/// What a model's points count for. None of them may get slower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// The user named it. These carry the weight.
    #[default]
    Tuned,
    /// A shape of the grid that rules are also fitted on.
    Grid,
    /// A shape of the grid whose gains count for nothing. A loss there narrows a rule, so it too shapes the fit.
    #[serde(rename = "held-out")]
    Check,
    /// The user named it, but its gains count for nothing.
    Guard,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub ops: Vec<Counted>,
    /// The matrix that gives the logits. A small batch wants them for every token, and a prompt for its last alone,
    /// so only small batches run it here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Shape>,
    pub ubatches: Vec<u32>,
    /// The FLOPs per token of all its matrices, those that are not among `ops` included.
    pub flops: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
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

/// One shape of a model at one n and one routing, which has `share` of the shape's `count` runs.
pub struct Runs {
    pub point: Point,
    pub count: u32,
    pub share: f64,
}

impl Counted {
    pub fn new(shape: Shape, count: u32) -> Counted {
        Counted { shape, count, sums: 0 }
    }

    /// One `Counted` for each shape among `all`, in order.
    pub fn merge(all: impl IntoIterator<Item = Counted>) -> Vec<Counted> {
        let mut by_shape: BTreeMap<Shape, Counted> = BTreeMap::new();
        for one in all.into_iter().filter(|one| one.count > 0) {
            let total = by_shape.entry(one.shape).or_insert(Counted::new(one.shape, 0));
            total.count += one.count;
            total.sums += one.sums;
        }
        by_shape.into_values().collect()
    }

    /// The same, if each run has a sum.
    pub fn with_sums(self, has_sums: bool) -> Counted {
        Counted { sums: if has_sums { self.count } else { 0 }, ..self }
    }

    /// What it runs at `n` tokens. A sum changes the kernel only for few tokens and quantized weights.
    /// Elsewhere it keeps a gate and an up matrix from fusing.
    pub fn at(self, n: u32) -> impl Iterator<Item = Counted> {
        let Counted { shape, count, sums } = self;
        let in_one_launch = shape.op.with_sum().filter(|op| n <= op.most_tokens_with_sum() && !shape.ty.is_float());
        let with_sums = match in_one_launch {
            Some(op) => Counted::new(Shape { op, ..shape }, sums),
            None => Counted::new(shape.lone(), sums * shape.op.tensors()),
        };
        Counted::merge([Counted::new(shape, count.saturating_sub(sums)), with_sums]).into_iter()
    }

    pub fn flops_per_token(&self) -> f64 {
        self.shape.flops_per_token() * f64::from(self.count)
    }
}

impl Model {
    /// The shapes of its layers, and its output.
    pub fn shapes(&self) -> impl Iterator<Item = Shape> {
        self.ops.iter().map(|op| op.shape).chain(self.output)
    }

    /// With only its matrices of `types`, if it has any.
    pub fn of_types(&self, types: &[QuantType]) -> Option<Model> {
        let ops = self.ops.iter().copied().filter(|op| types.contains(&op.shape.ty)).collect_vec();
        let output = self.output.filter(|shape| types.contains(&shape.ty));
        (!ops.is_empty() || output.is_some()).then(|| Model { ops, output, ..self.clone() })
    }

    /// The share of the FLOPs of the model's layers that `keep` accepts.
    pub fn share(&self, keep: impl Fn(&Counted) -> bool) -> f64 {
        self.ops.iter().filter(|op| keep(op)).map(Counted::flops_per_token).sum::<f64>() / self.flops
    }

    fn split_gated_pairs(&mut self) {
        let split = |&Counted { shape, count, sums }: &Counted| Counted {
            shape: shape.lone(),
            count: count * shape.op.tensors(),
            sums: sums * shape.op.tensors(),
        };
        self.ops = Counted::merge(self.ops.iter().map(split));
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
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Model> {
        self.models.iter().filter(move |model| model.role == role)
    }

    /// What `model` runs at `n` tokens. Recorded routing, where there is one, takes all the weight.
    pub fn runs(&self, model: &Model, n: u32) -> Vec<Runs> {
        let mut runs = Vec::new();
        let output = model.output.filter(|_| n <= MAX_SMALL_N).map(|shape| Counted::new(shape, 1));
        for Counted { shape, count, .. } in model.ops.iter().flat_map(|op| op.at(n)).chain(output) {
            let recorded = self.recorded.as_ref().filter(|recorded| recorded.experts() == shape.experts());
            let routings = match (shape.op.experts(), recorded.filter(|_| model.role == Role::Tuned)) {
                (None, _) => vec![(Routing::Uniform, 1.0)],
                (_, None) => vec![(Routing::Uniform, 0.5), (Routing::Skewed, 0.5)],
                (_, Some(recorded)) => vec![(Routing::Uniform, 0.0), (Routing::Skewed, 0.0), (recorded.routing(), 1.0)],
            };
            for (routing, share) in routings {
                runs.push(Runs { point: shape.at(n).with_routing(routing), count, share });
            }
        }
        runs
    }

    /// The points that the models of one role run, and how often.
    pub fn points(&self, role: Role) -> BTreeMap<Point, u32> {
        let mut points = BTreeMap::new();
        for model in self.with_role(role) {
            for runs in model.ubatches.iter().flat_map(|n| self.runs(model, *n)) {
                *points.entry(runs.point).or_default() += runs.count;
            }
        }
        points
    }

    /// The same, with each gated pair taken as two lone matmuls.
    pub fn lone_points(&self, role: Role) -> BTreeMap<Point, u32> {
        let mut points = BTreeMap::new();
        for (point, count) in self.points(role) {
            *points.entry(point.lone()).or_default() += count * point.shape.op.tensors();
        }
        points
    }

    /// The points of `results.csv`: the tuned models', and each of their matrices alone, without its gate or its sum.
    /// A pair runs that way under a LoRA, or where gate and up have different types.
    pub fn reported_points(&self) -> BTreeSet<Point> {
        self.points(Role::Tuned).into_keys().flat_map(|point| [point, point.lone()]).collect()
    }

    /// Every point that a sweep must prove its changes on.
    pub fn all_points(&self) -> BTreeSet<Point> {
        let others = [Role::Grid, Role::Check, Role::Guard].into_iter().flat_map(|role| self.points(role).into_keys());
        self.reported_points().into_iter().chain(others).collect()
    }

    pub fn has_small_batches(&self) -> bool {
        self.with_role(Role::Tuned).flat_map(|model| &model.ubatches).any(|n| *n <= MAX_SMALL_N)
    }

    /// The part of the workload that has one type.
    pub fn of_type(&self, ty: QuantType) -> Workload {
        let mut part = Workload { notes: Vec::new(), ..self.clone() };
        part.keep_types(&[ty]);
        part
    }

    /// Leaves out the kinds of point that `recorded` has none of. Without gated pairs, a pair becomes two lone matmuls.
    pub fn keep_kinds_of(&mut self, recorded: &Workload) {
        let is_gated = |op: &Counted| op.shape.op.is_gated();
        if !recorded.models.iter().flat_map(|model| &model.ops).any(is_gated) {
            self.models.iter_mut().for_each(Model::split_gated_pairs);
        }
        if recorded.models.iter().flat_map(|model| &model.ops).all(|op| op.sums == 0) {
            self.models.iter_mut().flat_map(|model| &mut model.ops).for_each(|op| op.sums = 0);
        }
        if recorded.with_role(Role::Grid).next().is_none() {
            self.models.retain(|model| !matches!(model.role, Role::Grid | Role::Check));
        }
    }

    /// Drops all but `types`.
    pub fn keep_types(&mut self, types: &[QuantType]) {
        self.types.retain(|ty| types.contains(ty));
        self.models = self.models.iter().filter_map(|model| model.of_types(types)).collect();
    }
}
