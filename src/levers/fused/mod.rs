//! `fused`: when MMQ multiplies a gate and an up matrix in one launch, and a table for that kernel alone.
//!
//! Where a rule holds, the two always fuse and take that table. Elsewhere upstream's own test decides, as before.

mod patch;

use anyhow::Result;
use itertools::iproduct;

use super::standing::{Mark, Standing};
use super::{Bound, Lever, Part, Patcher, Reach, Route, RowSpace, RuleForm, Space, moe};
use crate::domain::{Choice, Family, Kernel, LeverName, Patch, Point, Quantity, RowTable, TypeTuning, Value, Width};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Vendor};

const DENSE_BOUNDS: [Bound; 3] = [
    // The fused kernel does not split k, so it needs enough tiles of its own.
    Bound::at_least(Quantity::RowsPerSm, &[192, 128, 96, 80, 64, 48, 32, 24, 16, 8]),
    Bound::at_least(Quantity::N, &[96, 64, 48, 32]),
    Bound::at_most(Quantity::N, &[32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048]),
];
const MOE_BOUNDS: [Bound; 3] = [
    Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
    Bound::at_least(Quantity::N, &[64, 32]),
    Bound::at_most(Quantity::N, &[128, 256, 512, 1024, 2048]),
];
const MOE_WIDTHS: [Width; 3] =
    [Width::Mean { percent: 100 }, Width::Mean { percent: 150 }, Width::Mean { percent: 200 }];
/// Dense matrices need the table's wide rows, and experts are often faster on several narrow tiles.
const MOST_MOE_COLUMNS: [u32; 3] = [48, 64, 128];

pub struct Fused;

impl Lever for Fused {
    fn patch(&self) -> Patch {
        Patch::Fused
    }

    fn is_offered(&self, _: LeverName, Space { target, .. }: &Space) -> bool {
        let tree_fuses = target.dialect.has_fusion || target.dialect.should_fuse;
        tree_fuses && target.arch.vendor() == Vendor::Nvidia && target.matrix_cores
    }

    fn anchors<'a>(&self, _: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        patch::anchors(target)
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMQ, callers::FUSION_IS_EFFICIENT]
    }

    fn parts(&self, space: &Space) -> Vec<Part> {
        let target = space.target;
        let part = Part {
            patch: Patch::Fused,
            types: target.fused.iter().copied().filter(|ty| !target.native_fp4(*ty)).collect(),
            rules: vec![
                RuleForm {
                    choice: Choice::FuseDense,
                    values: vec![Value::Width(Width::Tokens)],
                    bounds: DENSE_BOUNDS.into(),
                },
                RuleForm {
                    choice: Choice::FuseMoe,
                    values: iproduct!(MOE_WIDTHS, MOST_MOE_COLUMNS)
                        .map(|(width, most)| Value::CappedWidth(width, most))
                        .collect(),
                    bounds: MOE_BOUNDS.into(),
                },
            ],
            rows: Some(RowTable::Fused),
            reaches: Box::new(|point, stock| {
                let is_mmq =
                    stock.kernel == Kernel::Mmq || (stock.kernel == Kernel::MmqFew && point.family() == Family::Moe);
                is_mmq && point.shape.op.is_gated() && !point.shape.fallback()
            }),
            extra_n: &[],
            most_rules: Some(1),
        };
        Vec::from_iter(space.allows(LeverName::Fused).then_some(part))
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        let choice = if point.family() == Family::Dense { Choice::FuseDense } else { Choice::FuseMoe };
        route.fused_width = match tuning.value(choice, point, target.limits.sms) {
            Some(Value::Width(width)) if point.shape.op.is_gated() => Some(width.of(point)),
            Some(Value::CappedWidth(width, most)) if point.shape.op.is_gated() => Some(width.of(point).min(most)),
            _ => None,
        };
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

pub(super) fn reach(rows: &RowSpace, point: &Point) -> Reach {
    moe::reach_over(rows, point, &MOE_WIDTHS)
}
