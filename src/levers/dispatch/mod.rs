//! `dispatch` and `blas-type`: which kernel runs, and what BLAS computes in.

mod crossovers;
mod few;
mod patch;
mod predicates;
mod sites;

use anyhow::Result;

use super::route::unfused_kernel;
use super::standing::{Mark, Standing};
use super::{Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{BlasType, Choice, Family, Kernel, LeverName, Op, Patch, Pick, Point, TypeTuning, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

pub use crossovers::{CROSSOVERS, Crossover};
pub use few::Few;
pub(super) use predicates::PREDICATES;

pub struct Dispatch;

impl Lever for Dispatch {
    fn patch(&self) -> Patch {
        Patch::Dispatch
    }

    fn check(&self, name: LeverName, target: &Target) -> Result<()> {
        if name == LeverName::Dispatch { target.small_batches.check() } else { Ok(()) }
    }

    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        if name == LeverName::BlasType { patch::blas_type_anchors() } else { patch::crossover_anchors(target) }
    }

    fn callers(&self, name: LeverName) -> Vec<Callers> {
        let of_thresholds =
            PREDICATES.iter().map(|predicate| predicate.callers).filter(|_| name == LeverName::Dispatch);
        of_thresholds.chain([callers::BLAS]).collect()
    }

    /// What BLAS computes in comes first, since its thresholds depend on that.
    fn parts(&self, space: &Space) -> Vec<Part> {
        let blas_type = Part {
            patch: Patch::Dispatch,
            types: space.mmq_types(),
            rules: vec![RuleForm { choice: Choice::BlasType, values: vec![Value::Yes], bounds: Vec::new() }],
            rows: None,
            reaches: Box::new(|point, stock| stock.kernel == Kernel::Blas && point.family() == Family::Dense),
            extra_n: &[],
            most_rules: Some(1),
        };
        let blas_type = (space.allows(LeverName::BlasType) && space.target.has_bf16).then_some(blas_type);
        let crossovers = CROSSOVERS.iter().filter(|crossover| !crossover.is_for_few_tokens());
        let thresholds = crossovers.filter(|_| space.allows(LeverName::Dispatch));
        blas_type.into_iter().chain(thresholds.map(|crossover| part_of(crossover, space))).collect()
    }

    fn last_parts(&self, space: &Space) -> Vec<Part> {
        let crossovers = crossovers_of(Patch::Dispatch).filter(|crossover| crossover.is_for_few_tokens());
        let parts = crossovers.map(|crossover| few_tokens_part(crossover, space));
        parts.filter(|_| space.allows(LeverName::Dispatch)).collect()
    }

    /// The rules of [`Few`] go in between its own, so it applies those too.
    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        let stock = route.kernel;
        route.kernel = few::kernel(tuning, point, target).unwrap_or(stock);
        for crossover in &CROSSOVERS {
            if crossover.moves(point, route.kernel, target.small_batches.mmvq_fuses_experts)
                && tuning.value(crossover.choice, point, target.limits.sms).is_some()
            {
                route.kernel = crossover.to;
            }
        }
        // A matmul that asks for F32 precision gets that, whatever the rule says.
        let can_take_rule = point.family() == Family::Dense && point.shape.op != Op::MulMatF32;
        let has_rule = can_take_rule && tuning.rules.contains_key(&Choice::BlasType);
        if route.kernel == Kernel::Blas && (stock == Kernel::Mmq || has_rule) {
            route.blas.compute = BlasType::Bf16;
        }
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        patch::edit(generations, source)
    }

    fn mark(&self) -> Option<Mark> {
        Some(patch::MARK)
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        patch::take_out(source)
    }
}

fn crossovers_of(patch: Patch) -> impl Iterator<Item = &'static Crossover> {
    CROSSOVERS.iter().filter(move |crossover| crossover.choice.patch() == patch)
}

fn part_of(crossover: &'static Crossover, space: &Space) -> Part {
    let (bounds, fuses) = (crossover.bounds(space.target), space.target.small_batches.mmvq_fuses_experts);
    Part {
        patch: crossover.choice.patch(),
        types: crossover.types(space.target),
        rules: vec![RuleForm { choice: crossover.choice, values: vec![Value::Yes], bounds }],
        rows: None,
        reaches: Box::new(move |point, stock| crossover.moves(point, stock.kernel, fuses)),
        extra_n: crossover.extra_n,
        most_rules: Some(crossover.most_rules),
    }
}

/// An earlier rule may have handed a point to the kernel that this one takes it from, so it reaches those points too.
fn few_tokens_part(crossover: &'static Crossover, space: &Space) -> Part {
    let by_type = space.target.small_batches.thresholds.clone();
    let fuses = space.target.small_batches.mmvq_fuses_experts;
    let reaches = move |point: &Point, stock: Pick| {
        let thresholds = by_type.get(&point.shape.ty);
        let without_few = thresholds.filter(|own| few::decides(own, point)).map(|own| own.kernel_without_few(point));
        let mut kernels = without_few.into_iter().chain([unfused_kernel(&by_type, point, stock)]);
        kernels.any(|kernel| crossover.moves(point, kernel, fuses))
    };
    let mut part = Part { reaches: Box::new(reaches), ..part_of(crossover, space) };
    let thresholds = &space.target.small_batches.thresholds;
    part.types.retain(|ty| thresholds.get(ty).is_some_and(|own| crossover.has_points(own)));
    part
}
