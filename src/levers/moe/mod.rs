//! `moe-width` and `moe-rows`: the width that MUL_MAT_ID picks J for, and a table of its own.

mod patch;

use anyhow::Result;

use super::standing::{Mark, Standing};
use super::{Bound, Lever, Part, Patcher, Reach, Route, RowSpace, RuleForm, Space};
use crate::domain::{
    Choice, Family, Kernel, LeverName, Patch, Point, Quantity, RowTable, TypeTuning, Value, Width, select,
};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

const BOUNDS: [Bound; 6] = [
    Bound::at_most(Quantity::TokensPerExpert, &[16, 32, 64, 128, 256, 512]),
    Bound::at_most(Quantity::N, &[128, 512, 1024, 2048]),
    Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
    Bound::at_most(Quantity::Experts, &[64, 128, 256]),
    Bound::at_least(Quantity::K, &[2048, 1024, 768]),
    Bound::at_most(Quantity::Fallback, &[0]),
];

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

    fn parts(&self, space: &Space) -> Vec<Part> {
        let rule = RuleForm {
            choice: Choice::MoeWidth,
            values: widths(space).into_iter().map(Value::Width).collect(),
            bounds: BOUNDS.into(),
        };
        let part = Part {
            patch: Patch::Moe,
            types: space.mmq_types(),
            rules: vec![rule],
            rows: space.allows(LeverName::MoeRows).then_some(RowTable::Moe),
            reaches: Box::new(|point, stock| {
                point.family() == Family::Moe && stock.kernel == Kernel::Mmq && !stock.fused
            }),
            extra_n: &[],
            most_rules: Some(3),
        };
        Vec::from_iter((space.allows(LeverName::MoeWidth) || space.allows(LeverName::MoeRows)).then_some(part))
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        if point.family() == Family::Moe
            && let Some(Value::Width(width)) = tuning.value(Choice::MoeWidth, point, target.limits.sms)
        {
            (route.table, route.width) = (RowTable::Moe, width.of(point));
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

/// Upstream's width, and with `moe-width` the others. Sizing J against n again never pays where upstream has left it.
fn widths(space: &Space) -> Vec<Width> {
    let stock = space.target.moe_width;
    let is_tried = |width: &Width| *width == stock || (space.allows(LeverName::MoeWidth) && *width != Width::Tokens);
    Width::ALL.into_iter().filter(is_tried).collect()
}

pub(super) fn reach(rows: &RowSpace, point: &Point) -> Reach {
    let mut widths = widths(&rows.space);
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
