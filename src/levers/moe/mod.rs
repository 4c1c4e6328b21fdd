//! `moe-width` and `moe-rows`: the width that MUL_MAT_ID picks J for, and a table of its own.

mod patch;

use anyhow::Result;
use itertools::Itertools;

use super::knob::{self, Effect};
use super::standing::{Mark, Standing};
use super::{Bound, Knob, Lever, Patcher, Reach, RowSpace, Space};
use crate::domain::{KnobName, LeverName, Patch, Point, Quantity, RowTable, Value, Width, select};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

/// Where a rule holds, MUL_MAT_ID also takes its own rows, if it has any. A value is a [`Width::percent`].
pub static WIDTH: Knob = Knob {
    name: KnobName { lever: LeverName::MoeWidth, name: "moe-width" },
    words: |Value(percent, _)| format!("MoE's tiles: J for {}", Width::from_percent(percent)),
    values: &[Value(0, 0), Value(100, 0), Value(150, 0), Value(200, 0), Value(300, 0), Value(400, 0)],
    types: knob::mmq_types,
    scope: &[knob::EXPERTS],
    bounds: &[
        Bound::at_most(Quantity::TokensPerExpert, &[16, 32, 64, 128, 256, 512]),
        Bound::at_most(Quantity::N, &[128, 512, 1024, 2048]),
        Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
        Bound::at_most(Quantity::Experts, &[64, 128, 256]),
        Bound::at_least(Quantity::K, &[2048, 1024, 768]),
        // Without stream-k, small experts make too few tiles to fill the GPU.
        Bound::at_least(Quantity::Rows, &[4096, 2048]),
        Bound::at_most(Quantity::Fallback, &[0]),
    ],
    extra_n: &[],
    applies: knob::anywhere,
    effect: Effect::Steers(|route, _, point, Value(percent, _)| {
        (route.table, route.width) = (RowTable::Moe, Width::from_percent(percent).of(point));
    }),
    site: patch::SITE,
    in_rust: |_, Value(percent, _)| format!("MoeWidth({percent})"),
};

/// A table may end at this J, and leave wider operations to several tiles.
const SMALLEST_LAST_J: u32 = 48;

pub struct Moe;

impl Lever for Moe {
    fn patch(&self) -> Patch {
        Patch::Moe
    }

    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        let mut anchors = patch::width_anchors(target.dialect);
        anchors.extend(patch::row_anchors().into_iter().filter(|_| name == LeverName::MoeRows));
        anchors
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMQ]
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

/// With `moe-rows` upstream's width, and with `moe-width` the others too. Sizing J against n again never pays where
/// upstream has left it.
pub(super) fn values(space: &Space) -> Vec<Value> {
    let is_tried = |Value(percent, _): &Value| {
        let is_stocks = *percent == space.target.moe_width.percent();
        (is_stocks && space.allows(LeverName::MoeRows)) || (*percent > 0 && space.allows(LeverName::MoeWidth))
    };
    WIDTH.values.iter().copied().filter(is_tried).collect()
}

pub(super) fn reach(rows: &RowSpace, point: &Point) -> Reach {
    let mut widths =
        values(&rows.space).into_iter().map(|Value(percent, _)| Width::from_percent(percent)).collect_vec();
    // Sized against n, its own rows are no better than the shared ones, unless that is all there is.
    if widths.len() > 1 {
        widths.retain(|width| *width != Width::Tokens);
    }
    reach_over(rows, point, &widths)
}

/// The J that `point` can launch from a table of our own under any of `widths`, which go from narrow to wide.
pub(super) fn reach_over(rows: &RowSpace, point: &Point, widths: &[Width]) -> Reach {
    let j_for = |width: &Width| select(rows.widths.iter().copied(), width.of(point));
    let (Some(narrowest), Some(widest)) = (widths.first().and_then(j_for), widths.last()) else {
        return Reach::default();
    };
    let lowest = narrowest.min(SMALLEST_LAST_J);
    // A table that lacks a J launches the next that it has.
    let highest = widest.of(point).next_power_of_two().max(narrowest);
    let middle = &widths[(widths.len() - 1) / 2];
    Reach { typical: j_for(middle).into_iter().collect(), all: rows.widths.range(lowest..=highest).copied().collect() }
}
