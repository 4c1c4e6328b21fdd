//! `dispatch` and `blas-type`: which kernel runs, and what BLAS computes in.

mod crossovers;
mod few;
mod patch;

use anyhow::Result;

use super::route::unfused_kernel;
use super::{Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{BlasType, Choice, Kernel, LeverName, Patch, Pick, Point, QuantType, TypeTuning, Value};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

pub use crossovers::{CROSSOVERS, Crossover};
pub use few::Few;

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

    /// Where BLAS takes over depends on what it computes in, so those two are one part.
    fn parts(&self, space: &Space) -> Vec<Part> {
        let has_bf16 = space.allows(LeverName::BlasType) && space.target.has_bf16;
        let blas_type = || RuleForm { choice: Choice::BlasType, values: vec![Value::Yes], bounds: Vec::new() };
        if !space.allows(LeverName::Dispatch) {
            let alone = Part {
                patch: Patch::Dispatch,
                types: space.mmq_types(),
                rules: vec![blas_type()],
                rows: None,
                reaches: Box::new(|_, stock| stock.kernel == Kernel::Blas),
                extra_n: &[],
                most_rules: Some(1),
            };
            return Vec::from_iter(has_bf16.then_some(alone));
        }
        let mut parts = Vec::new();
        for crossover in CROSSOVERS.iter().filter(|crossover| !crossover.is_for_few_tokens()) {
            let mut part = part_of(crossover, space);
            if has_bf16 && crossover.choice == Choice::MmqToBlas {
                part.rules.push(blas_type());
                part.reaches =
                    Box::new(|point, stock| stock.kernel == Kernel::Blas || crossover.moves(point, stock.kernel));
            }
            parts.push(part);
        }
        parts
    }

    fn last_parts(&self, space: &Space) -> Vec<Part> {
        let crossovers = crossovers_of(Patch::Dispatch).filter(|crossover| crossover.is_for_few_tokens());
        let parts = crossovers.map(|crossover| few_tokens_part(crossover, space));
        parts.filter(|_| space.allows(LeverName::Dispatch)).collect()
    }

    /// The rules of [`Few`] go in between its own, so it applies those too.
    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        route.kernel = few::kernel(tuning, point, target).unwrap_or(route.kernel);
        for crossover in &CROSSOVERS {
            if crossover.moves(point, route.kernel)
                && tuning.value(crossover.choice, point, target.limits.sms).is_some()
            {
                route.kernel = crossover.destination(point, target);
            }
        }
        // A matmul that asks for F32 precision gets that, whatever the rule says.
        if route.kernel == Kernel::Blas
            && point.shape.op != crate::domain::Op::MulMatF32
            && tuning.rules.contains_key(&Choice::BlasType)
        {
            route.blas.compute = BlasType::Bf16;
        }
    }

    fn edit(&self, patcher: &Patcher, source: &mut Edited) -> Result<()> {
        patch::edit(patcher, source)
    }
}

fn crossovers_of(patch: Patch) -> impl Iterator<Item = &'static Crossover> {
    CROSSOVERS.iter().filter(move |crossover| crossover.choice.patch() == patch)
}

fn part_of(crossover: &'static Crossover, space: &Space) -> Part {
    Part {
        patch: crossover.choice.patch(),
        types: if crossover.is_for_floats() { QuantType::floats().into() } else { space.mmq_types() },
        rules: vec![RuleForm { choice: crossover.choice, values: vec![Value::Yes], bounds: crossover.bounds.into() }],
        rows: None,
        reaches: Box::new(|point, stock| crossover.moves(point, stock.kernel)),
        extra_n: crossover.extra_n,
        most_rules: Some(crossover.most_rules),
    }
}

/// An earlier rule may have handed a point to the kernel that this one takes it from, so it reaches those points too.
fn few_tokens_part(crossover: &'static Crossover, space: &Space) -> Part {
    let by_type = space.target.small_batches.thresholds.clone();
    let reaches = move |point: &Point, stock: Pick| {
        let thresholds = by_type.get(&point.shape.ty);
        let without_few = thresholds.filter(|own| few::decides(own, point)).map(|own| own.kernel_without_few(point));
        let mut kernels = without_few.into_iter().chain([unfused_kernel(&by_type, point, stock)]);
        kernels.any(|kernel| crossover.moves(point, kernel))
    };
    let mut part = Part { reaches: Box::new(reaches), ..part_of(crossover, space) };
    let thresholds = &space.target.small_batches.thresholds;
    part.types.retain(|ty| thresholds.get(ty).is_some_and(|own| crossover.has_points(own)));
    part
}
