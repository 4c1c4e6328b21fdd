//! `fused`: when MMQ multiplies a gate and an up matrix in one launch, and a table for that kernel alone.
//!
//! Where a rule holds, the two always fuse and take that table. Elsewhere upstream's own test decides, as before.

mod patch;

use anyhow::Result;
use itertools::Itertools;

use super::knob::{self, Effect};
use super::standing::{Mark, Standing};
use super::{Bound, Knob, Lever, Patcher, Reach, RowSpace, Space, moe};
use crate::domain::{KnobName, LeverName, Patch, Point, QuantType, Quantity, Value, Width};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Vendor};

pub static OF_DENSE: Knob = Knob {
    name: KnobName { lever: LeverName::Fused, name: "fuse-dense" },
    words: |_| "fuse dense gate and up".into(),
    values: &[Value::YES],
    types,
    scope: &[knob::DENSE],
    bounds: &[
        // The fused kernel does not split k, so it needs enough tiles of its own.
        Bound::at_least(Quantity::RowsPerSm, &[192, 128, 96, 64, 48, 32, 16, 8]),
        Bound::at_least(Quantity::N, &[96, 64, 48, 32]),
        Bound::at_most(Quantity::N, &[32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048]),
    ],
    extra_n: &[],
    applies: knob::anywhere,
    effect: Effect::Steers(|route, _, point, _| route.fused_width = Some(point.n)),
    site: patch::DENSE,
    in_rust: |_, _| "Fuse { width: 0, most_columns: u32::MAX }".into(),
};

/// A value is a [`Width::percent`], and the most columns. Dense matrices need the table's wide rows, and experts are
/// often faster on several narrow tiles.
pub static OF_EXPERTS: Knob = Knob {
    name: KnobName { lever: LeverName::Fused, name: "fuse-moe" },
    words: |Value(percent, most)| {
        format!("fuse experts' gate and up: J for {}, and at most {most}", Width::from_percent(percent))
    },
    values: &[
        Value(100, 48),
        Value(100, 64),
        Value(100, 128),
        Value(150, 48),
        Value(150, 64),
        Value(150, 128),
        Value(200, 48),
        Value(200, 64),
        Value(200, 128),
    ],
    types,
    scope: &[knob::EXPERTS],
    bounds: &[
        Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
        Bound::at_least(Quantity::N, &[64, 32]),
        Bound::at_most(Quantity::TokensPerExpert, &[16, 32, 64, 128, 256]),
        Bound::at_most(Quantity::N, &[128, 256, 512, 1024, 2048]),
    ],
    extra_n: &[],
    applies: knob::anywhere,
    effect: Effect::Steers(|route, _, point, Value(percent, most)| {
        route.fused_width = Some(Width::from_percent(percent).of(point).min(most));
    }),
    site: patch::EXPERTS,
    in_rust: |_, Value(percent, most)| format!("Fuse {{ width: {percent}, most_columns: {most} }}"),
};

pub(super) fn types(target: &Target) -> Vec<QuantType> {
    target.fused.iter().copied().filter(|ty| !target.native_fp4(*ty)).collect()
}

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
    let widths = OF_EXPERTS.values.iter().map(|Value(percent, _)| Width::from_percent(*percent));
    moe::reach_over(rows, point, &widths.dedup().collect_vec())
}
