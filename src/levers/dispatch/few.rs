//! `few`: where `mmq-few` starts and ends. It takes a dense matrix over from MMVQ at an n that may move either way.

use anyhow::Result;

use super::crossovers::FEW_TOKENS;
use super::{crossovers_of, few_tokens_part, patch};
use crate::domain::{Choice, Family, Kernel, LeverName, MAX_SMALL_N, Patch, Point, TypeTuning, Value};
use crate::levers::{Lever, Part, Patcher, RuleForm, Space};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::Thresholds;
use crate::upstream::{Anchor, Target, Vendor};

pub struct Few;

impl Lever for Few {
    fn patch(&self) -> Patch {
        Patch::Few
    }

    fn is_offered(&self, _: LeverName, space: &Space) -> bool {
        space.target.dialect.has_few && space.target.arch.vendor() == Vendor::Nvidia
    }

    fn check(&self, _: LeverName, target: &Target) -> Result<()> {
        target.small_batches.check()
    }

    fn anchors<'a>(&self, _: LeverName, _: &'a Target) -> Vec<Anchor<'a>> {
        patch::few_anchors()
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::SHOULD_USE_FEW]
    }

    /// It is the last lever, so the kernels on both sides are tuned by now.
    fn parts(&self, space: &Space) -> Vec<Part> {
        let ends = crossovers_of(Patch::Few).map(|crossover| few_tokens_part(crossover, space));
        [start(space)].into_iter().chain(ends).filter(|_| space.allows(LeverName::Few)).collect()
    }

    fn edit(&self, patcher: &Patcher, source: &mut Edited) -> Result<()> {
        patch::edit_few(patcher, source)
    }
}

/// Whether the threshold decides between the two at `point`.
pub fn decides(thresholds: &Thresholds, point: &Point) -> bool {
    point.family() == Family::Dense && (2..=MAX_SMALL_N).contains(&point.n) && thresholds.few_can_run(point)
}

fn start(space: &Space) -> Part {
    let mut by_type = space.target.small_batches.thresholds.clone();
    by_type.retain(|_, thresholds| thresholds.few.is_some());
    let values = (2..=MAX_SMALL_N + 1).map(Value::FromTokens).collect();
    Part {
        patch: Patch::Few,
        types: by_type.keys().copied().collect(),
        rules: vec![RuleForm { choice: Choice::FewStart, values, bounds: Vec::new() }],
        rows: None,
        reaches: Box::new(move |point, _| by_type.get(&point.shape.ty).is_some_and(|own| decides(own, point))),
        extra_n: FEW_TOKENS,
        most_rules: Some(3),
    }
}

/// The kernel that the rule gives `point`, if there is one and it has a say there.
pub fn kernel(tuning: &TypeTuning, point: &Point, target: &Target) -> Option<Kernel> {
    let Value::FromTokens(least) = tuning.rules.get(&Choice::FewStart)?.value else { return None };
    let thresholds = target.small_batches.thresholds.get(&point.shape.ty).filter(|own| decides(own, point))?;
    Some(if point.n >= least { Kernel::MmqFew } else { thresholds.kernel_without_few(point) })
}
