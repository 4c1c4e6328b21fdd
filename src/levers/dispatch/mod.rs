//! `dispatch` and `blas-type`: which kernel runs, and what BLAS computes in.

mod crossovers;
mod patch;

use anyhow::Result;

use super::{Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{BlasType, Choice, Kernel, LeverName, Patch, Point, QuantType, TypeTuning, Value};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

pub use crossovers::{CROSSOVERS, Crossover};

pub struct Dispatch;

impl Lever for Dispatch {
    fn patch(&self) -> Patch {
        Patch::Dispatch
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
                most_rules: 1,
            };
            return Vec::from_iter(has_bf16.then_some(alone));
        }
        let mut parts = Vec::new();
        for crossover in CROSSOVERS.iter().filter(|crossover| crossover.is_offered(space.target)) {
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

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        for crossover in &CROSSOVERS {
            if crossover.moves(point, route.kernel)
                && tuning.value(crossover.choice, point, target.limits.sms).is_some()
            {
                route.kernel = crossover.to;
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

fn part_of(crossover: &'static Crossover, space: &Space) -> Part {
    Part {
        patch: Patch::Dispatch,
        types: if crossover.is_for_floats() { QuantType::floats().into() } else { space.mmq_types() },
        rules: vec![RuleForm { choice: crossover.choice, values: vec![Value::Yes], bounds: crossover.bounds.into() }],
        rows: None,
        reaches: Box::new(|point, stock| crossover.moves(point, stock.kernel)),
        extra_n: crossover.extra_n,
        most_rules: crossover.most_rules,
    }
}
