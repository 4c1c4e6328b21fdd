//! `mmvq`: the warps and rows of MMVQ's thread block, for each type and n.
//!
//! Upstream compiles a kernel for each n, a second one for short rows at n = 1, and one for several tokens of experts.
//! Each of these gets a rule, and together they are a type's row in a new table.

mod candidates;
mod patch;
mod table;

use anyhow::Result;

use super::{Bound, Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{Choice, Family, Kernel, LeverName, MAX_SMALL_N, Patch, Point, Quantity, TypeTuning, Value};
use crate::upstream::dialect::Selector;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

/// A short row is done in one pass of the block, which leaves many of a wide block's threads idle.
const SHORT_ROWS: Bound = Bound::at_most(Quantity::K, &[512, 768, 1024, 1536, 2048, 3072, 4096]).threshold();

/// From 1 on. Each is a kernel of its own, and so is measured whichever n the user names.
static EVERY_N: [u32; MAX_SMALL_N as usize] = [1, 2, 3, 4, 5, 6, 7, 8];

/// A rule is a cell of a table, and so costs a type nothing more if no other type has it.
const MOST_RULES: usize = 32;

pub struct Mmvq;

impl Lever for Mmvq {
    fn patch(&self) -> Patch {
        Patch::Mmvq
    }

    /// ggml 0.19 gives short rows no warps of their own.
    fn is_offered(&self, _: LeverName, space: &Space) -> bool {
        space.target.dialect.selector != Selector::Tokens
    }

    fn check(&self, _: LeverName, target: &Target) -> Result<()> {
        target.small_batches.check()
    }

    fn anchors<'a>(&self, _: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        patch::anchors(target)
    }

    fn parts(&self, space: &Space) -> Vec<Part> {
        if !space.allows(LeverName::Mmvq) {
            return Vec::new();
        }
        let mut parts = Vec::new();
        for n in EVERY_N.chunks(1) {
            parts.push(part(space, Choice::MmvqBlock(n[0]), n));
        }
        parts[0].rules.push(RuleForm { bounds: vec![SHORT_ROWS], ..form(Choice::MmvqShortRows) });
        parts.push(part(space, Choice::MmvqExperts, &EVERY_N[1..]));
        parts
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        if point.n > MAX_SMALL_N {
            return;
        }
        let block = |choice: Choice| match tuning.value(choice, point, target.limits.sms) {
            Some(Value::Block(block)) => Some(block),
            _ => None,
        };
        // Short rows have a block of their own only beside one for the others.
        let of_short_rows = block(Choice::MmvqShortRows).filter(|_| point.n == 1);
        route.block = block(choice_at(point)).map(|block| of_short_rows.unwrap_or(block));
    }

    fn instrument(&self, _: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        candidates::instrument(target, source)
    }

    fn edit(&self, patcher: &Patcher, source: &mut Edited) -> Result<()> {
        patch::edit(patcher.target, source)?;
        source.write(&table::file_name(patcher.target), table::render(patcher));
        Ok(())
    }
}

/// The choice whose rule gives `point` its block, unless its rows are short.
fn choice_at(point: &Point) -> Choice {
    if point.n > 1 && point.family() == Family::Moe { Choice::MmvqExperts } else { Choice::MmvqBlock(point.n) }
}

fn form(choice: Choice) -> RuleForm {
    RuleForm { choice, values: candidates::blocks(choice).into_iter().map(Value::Block).collect(), bounds: Vec::new() }
}

fn part(space: &Space, choice: Choice, extra_n: &'static [u32]) -> Part {
    Part {
        patch: Patch::Mmvq,
        types: space.target.small_batches.types.clone(),
        rules: vec![form(choice)],
        rows: None,
        reaches: Box::new(move |point, stock| stock.kernel == Kernel::Mmvq && choice_at(point) == choice),
        extra_n,
        most_rules: MOST_RULES,
    }
}
