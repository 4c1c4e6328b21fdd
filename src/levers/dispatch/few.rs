//! The n from which `mmq-few` takes a dense matrix over from MMVQ. It may move either way.

use crate::domain::{Choice, Family, Kernel, MAX_SMALL_N, Patch, Point, TypeTuning, Value};
use crate::levers::{Part, RuleForm, Space};
use crate::upstream::Target;
use crate::upstream::small_batches::Thresholds;

use super::crossovers::FEW_TOKENS;

/// Whether the threshold decides between the two at `point`.
pub fn decides(thresholds: &Thresholds, point: &Point) -> bool {
    point.family() == Family::Dense && (2..=MAX_SMALL_N).contains(&point.n) && thresholds.few_can_run(point)
}

pub fn part(space: &Space) -> Part {
    let mut by_type = space.target.small_batches.thresholds.clone();
    by_type.retain(|_, thresholds| thresholds.few.is_some());
    let values = (2..=MAX_SMALL_N + 1).map(Value::FromTokens).collect();
    Part {
        patch: Patch::Dispatch,
        types: by_type.keys().copied().collect(),
        rules: vec![RuleForm { choice: Choice::FewStart, values, bounds: Vec::new() }],
        rows: None,
        reaches: Box::new(move |point, _| by_type.get(&point.shape.ty).is_some_and(|own| decides(own, point))),
        extra_n: FEW_TOKENS,
        most_rules: 3,
    }
}

/// The kernel that the rule gives `point`, if there is one and it has a say there.
pub fn kernel(tuning: &TypeTuning, point: &Point, target: &Target) -> Option<Kernel> {
    let Value::FromTokens(least) = tuning.rules.get(&Choice::FewStart)?.value else { return None };
    let thresholds = target.small_batches.thresholds.get(&point.shape.ty).filter(|own| decides(own, point))?;
    Some(if point.n >= least { Kernel::MmqFew } else { thresholds.kernel_without_few(point) })
}
