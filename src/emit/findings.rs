//! One generation of a run, decided: what every output is made from.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::domain::stats::{Estimate, mean};
use crate::domain::{Changes, Counted, MAX_SMALL_N, Model, Patch, Point, Policy, QuantType, Role, Tuning, TypeTuning};
use crate::journal::verification::Verification;
use crate::journal::{Job, Run};
use crate::levers::{LeftOut, Patcher, Space};
use crate::tune::results::{self, PointResult};
use crate::tune::{Case, Decision, Evidence, Problem};
use crate::upstream::{Target, Tree};
use crate::workload::catalog;

/// A model counts as whole if this share of its work was measured.
const WHOLE: f64 = 0.95;

pub struct TypeFindings {
    pub problem: Problem,
    pub evidence: Evidence,
    pub decision: Decision,
    /// The decision's rules and rows that the tree does not have yet.
    pub new: TypeTuning,
    /// Those that change anything for this type.
    pub patches: Vec<Patch>,
    /// The models' points that were measured.
    pub results: BTreeMap<Point, PointResult>,
    /// The other points at which something changes: the grid's, the guards', and those at other n, and those that were drawn.
    pub probes: Vec<PointResult>,
}

pub struct Findings<'a> {
    /// With all of its cards, and what `verify` and `cost` have measured.
    pub whole: &'a Run,
    /// Of the generation, if the whole run has several.
    pub name: Option<&'static str>,
    /// Among the cards of the whole run, from 0.
    pub card_index: usize,
    pub run: &'a Run,
    pub job: &'a Job,
    pub tree: &'a Tree,
    pub target: &'a Target,
    /// As the user gave it.
    pub asked: Policy,
    /// The same, with only the levers that work on this tree and these cards.
    pub policy: Policy,
    /// The types that are done, in the job's order.
    pub types: Vec<TypeFindings>,
    /// With the standing rules and rows that stay, of any type.
    pub tuning: Tuning,
    pub patches: BTreeMap<Patch, String>,
    pub left_out: Vec<LeftOut>,
    /// The same decision on the generation's other cards.
    pub others: Vec<Findings<'a>>,
}

/// The time of one model's matmuls at one ubatch.
#[derive(Clone, Copy)]
pub struct ModelTime {
    pub n: u32,
    pub flops: f64,
    /// Of the weights that are read, where that is known.
    pub bytes: Option<f64>,
    pub base_us: f64,
    pub estimate: Estimate,
}

impl ModelTime {
    pub fn is_prompt(self) -> bool {
        self.n > MAX_SMALL_N
    }

    pub fn tuned_us(self) -> f64 {
        self.base_us * (-self.estimate.gain).exp()
    }
}

impl TypeFindings {
    pub fn new(space: Space, problem: Problem, evidence: Evidence, decision: Decision) -> TypeFindings {
        let case = Case { space, problem: &problem, evidence: &evidence };
        let all = case.measured().filter_map(|(point, _)| results::at(&case, &decision.tuning, point));
        let (results, mut probes): (Vec<PointResult>, Vec<PointResult>) =
            all.partition(|result| problem.reported.contains(&result.point));
        probes.retain(|result| !result.unchanged());
        TypeFindings {
            new: decision.tuning.beyond(case.standing()),
            patches: decision.tuning.patches_unlike(case.standing()),
            results: results.into_iter().map(|result| (result.point, result)).collect(),
            probes,
            problem,
            evidence,
            decision,
        }
    }
}

impl<'a> Findings<'a> {
    pub fn case<'b>(&'b self, TypeFindings { problem, evidence, .. }: &'b TypeFindings) -> Case<'b> {
        Case { space: Space { target: self.target, policy: &self.policy }, problem, evidence }
    }

    /// For each type that has any.
    pub fn changes(&self) -> Changes {
        let space = Space { target: self.target, policy: &self.policy };
        let of_types = self.tuning.iter().map(|(ty, tuning)| (*ty, space.changes(*ty, tuning)));
        of_types.filter(|(_, changes)| !changes.is_empty()).collect()
    }

    pub fn patcher(&self) -> Patcher<'_> {
        Patcher { tree: self.tree, target: self.target, tuning: &self.tuning, scope: self.policy.scope }
    }

    /// Every measured point of one type, with only `patch` applied.
    pub fn with_only(&self, of_type: &TypeFindings, patch: Patch) -> Vec<PointResult> {
        self.at_points(of_type, patch, self.case(of_type).measured().map(|(point, _)| point))
    }

    /// The same at the models' points.
    pub fn alone(&self, of_type: &TypeFindings, patch: Patch) -> Vec<PointResult> {
        self.at_points(of_type, patch, of_type.results.keys().copied())
    }

    fn at_points(&self, of_type: &TypeFindings, patch: Patch, points: impl Iterator<Item = Point>) -> Vec<PointResult> {
        let case = self.case(of_type);
        let tuning = case.standing().with_patches_of(&of_type.decision.tuning, &[patch]);
        points.filter_map(|point| results::at(&case, &tuning, point)).collect()
    }

    /// The measured points of one type at which its tuning launches something else than `other` does.
    pub fn differing(&self, of_type: &TypeFindings, other: &TypeTuning) -> Vec<PointResult> {
        let case = self.case(of_type);
        let differs = |result: &PointResult| {
            case.space.launch(other, &result.point, case.pick(&result.point)) != result.tuned.launch
        };
        of_type.results.values().chain(&of_type.probes).copied().filter(differs).collect()
    }

    /// What it would take to get the best rules, if the journal proves only others.
    pub fn left_to_measure(&self) -> Option<String> {
        let waiting = self.types.iter().filter(|of_type| of_type.decision.timings_left > 0).collect_vec();
        let timings: usize = waiting.iter().map(|of_type| of_type.decision.timings_left).sum();
        (timings > 0 && !self.run.header.replay).then(|| {
            format!(
                "The best rules for these types together lack about {timings} timings, of {}. These are the best that are proven. \
                 The run's `sweep` command, with this folder as --out and without --shard, measures the rest.",
                waiting.iter().map(|of_type| of_type.problem.ty).join(", ")
            )
        })
    }

    pub fn cards(&self) -> impl Iterator<Item = &Findings<'a>> {
        [self].into_iter().chain(&self.others)
    }

    /// The latest verification of each model, card and set of these patches.
    pub fn verified(&self) -> Vec<&'a Verification> {
        self.patch_set().verified()
    }

    /// The types that the run was to tune, and has not.
    pub fn unfinished(&self) -> Vec<QuantType> {
        let is_done = |ty: &QuantType| self.types.iter().any(|of_type| of_type.problem.ty == *ty);
        self.job.own_types().into_iter().filter(|ty| self.policy.writes(*ty) && !is_done(ty)).collect()
    }

    pub fn results(&self) -> impl Iterator<Item = &PointResult> {
        self.types.iter().flat_map(|of_type| of_type.results.values())
    }

    pub fn probes(&self) -> impl Iterator<Item = &PointResult> {
        self.types.iter().flat_map(|of_type| &of_type.probes)
    }

    /// The changed point with the least gain, probes included.
    pub fn worst(&self) -> Option<&PointResult> {
        self.results()
            .chain(self.probes())
            .filter(|result| !result.unchanged())
            .min_by(|a, b| a.estimate.gain.total_cmp(&b.estimate.gain))
    }

    pub fn bytes_read(&self, point: &Point) -> Option<f64> {
        Some(point.weights_read()? * self.tree.type_info(point.shape.ty).ok()?.bytes_per_weight()?)
    }

    /// Each model that has a measured point, with its time at each ubatch. Those of the first type come first.
    pub fn models(&self) -> Vec<(&Model, Vec<ModelTime>)> {
        self.models_by(|point| {
            self.types.iter().find(|of_type| of_type.problem.ty == point.shape.ty)?.results.get(point).copied()
        })
    }

    /// The same with other results.
    pub fn models_by(&self, result: impl Fn(&Point) -> Option<PointResult>) -> Vec<(&Model, Vec<ModelTime>)> {
        let workload = &self.job.workload;
        let time = |model: &Model, n: u32| {
            let runs = workload.runs(model, n);
            let parts = runs
                .iter()
                .filter_map(|runs| Some((f64::from(runs.count) * runs.share, result(&runs.point)?)))
                .collect_vec();
            let base_us = parts.iter().map(|(runs, result)| runs * result.base.us).sum::<f64>();
            let flops = parts.iter().map(|(runs, result)| runs * result.point.flops()).sum();
            let bytes = parts.iter().map(|(runs, result)| Some(runs * self.bytes_read(&result.point)?)).sum();
            (base_us > 0.0).then(|| ModelTime { n, flops, bytes, base_us, estimate: results::total(&parts) })
        };
        let rank = |model: &&Model| workload.types.iter().position(|ty| model.ops.iter().any(|op| op.shape.ty == *ty));
        let models = workload.with_role(Role::Tuned).sorted_by_key(rank);
        let timed = models.map(|model| (model, model.ubatches.iter().filter_map(|n| time(model, *n)).collect_vec()));
        timed.filter(|(_, times)| !times.is_empty()).collect()
    }

    /// Those of [`Findings::models`] that stand for the others: each in the type that it is published in, or
    /// else the first that can hold all of it.
    pub fn first_models(&self) -> Vec<(&Model, Vec<ModelTime>)> {
        self.first_of(self.models())
    }

    pub fn first_of<'m>(&self, models: Vec<(&'m Model, Vec<ModelTime>)>) -> Vec<(&'m Model, Vec<ModelTime>)> {
        let is_as_published = |model: &Model| {
            let own_type = catalog::find(&model.name).and_then(|(_, dimensions)| dimensions.own_type);
            model.ops.iter().any(|op| Some(op.shape.ty) == own_type)
        };
        let published =
            models.iter().filter(|(model, _)| is_as_published(model)).map(|(model, _)| &model.name).collect_vec();
        let others_wait = |model: &Model| published.contains(&&model.name) && !is_as_published(model);
        let best_first = models.iter().cloned().sorted_by_key(|(model, _)| (!self.is_whole(model), others_wait(model)));
        best_first.unique_by(|(model, _)| &model.name).collect()
    }

    pub fn is_whole(&self, model: &Model) -> bool {
        self.measured_share(model) >= WHOLE
    }

    fn measured_share(&self, model: &Model) -> f64 {
        let is_measured = |point: Point| self.types.iter().any(|of_type| of_type.results.contains_key(&point));
        model.share(|op: &Counted| model.ubatches.iter().any(|n| op.at(*n).any(|part| is_measured(part.shape.at(*n)))))
    }

    /// A model's title, and how much of it was measured if that is not all.
    pub fn title(&self, model: &Model) -> String {
        if self.is_whole(model) {
            return model.title();
        }
        format!("{} ({:.0}% of its matmul work)", model.title(), 100.0 * self.measured_share(model))
    }
}

/// `models` with only their times for prompts, and without those that have none.
pub fn prompts(mut models: Vec<(&Model, Vec<ModelTime>)>) -> Vec<(&Model, Vec<ModelTime>)> {
    models.iter_mut().for_each(|(_, times)| times.retain(|time| time.is_prompt()));
    models.retain(|(_, times)| !times.is_empty());
    models
}

/// The geometric mean of some gains as a speedup, or a dash if there are none.
pub fn mean_speedup(gains: impl IntoIterator<Item = f64>) -> String {
    Some(mean(gains)).filter(|gain| gain.is_finite()).map_or("–".into(), speedup)
}

pub fn speedup(gain: f64) -> String {
    format!("{:.2}x", gain.exp())
}

/// `1.02x (1.01 to 1.03)`
pub fn with_interval(estimate: Estimate) -> String {
    format!("{} ({:.2} to {:.2})", speedup(estimate.gain), estimate.low.exp(), estimate.high.exp())
}
