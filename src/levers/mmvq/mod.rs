//! `mmvq`: the warps and rows of MMVQ's thread block, for each type and each of its kernels.
//!
//! The best block depends on the matrix too: a larger one needs enough rows to fill the GPU. So a rule has bounds on
//! the rows and their length, and a point outside them keeps upstream's block.

mod candidates;
mod patch;
mod table;

use anyhow::Result;

use super::standing::{Mark, Standing};
use super::{Bound, Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{
    Block, Choice, Kernel, LeverName, MAX_SMALL_N, MmvqKernel, Patch, Point, Quantity, Tokens, TypeTuning, Value,
};
use crate::upstream::callers::{self, Callers};
use crate::upstream::dialect::Selector;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Arch, Target};

const ENOUGH_ROWS: Bound = Bound::at_least(Quantity::Rows, &[65536, 16384, 8192, 6144, 4096, 3072, 2048, 1024]);
const MIN_K: Bound = Bound::at_least(Quantity::K, &[8192, 4096, 3072, 2048, 1536, 1024]);
const MAX_K: Bound = Bound::at_most(Quantity::K, &[1024, 2048, 3072, 4096, 6144, 8192, 16384]);
/// A short row is done in one pass of the block, which leaves many of a wide block's threads idle.
const SHORT_ROWS: Bound = Bound::at_most(Quantity::K, &[512, 768, 1024, 1536, 2048, 3072, 4096]).required();

/// From 1 on. Each is a kernel of its own, and so is measured whichever n the user names.
static EVERY_N: [u32; MAX_SMALL_N as usize] = [1, 2, 3, 4, 5, 6, 7, 8];

pub struct Mmvq;

impl Lever for Mmvq {
    fn patch(&self) -> Patch {
        Patch::Mmvq
    }

    /// ggml 0.19 launches MMVQ in another way.
    fn is_offered(&self, _: LeverName, space: &Space) -> bool {
        space.target.dialect.selector != Selector::Tokens
    }

    fn check(&self, _: LeverName, target: &Target) -> Result<()> {
        target.small_batches.check()
    }

    fn anchors<'a>(&self, _: LeverName, _: &'a Target) -> Vec<Anchor<'a>> {
        patch::anchors()
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMVQ, callers::MMVQ_ON_A_SLICE]
    }

    fn parts(&self, space: &Space) -> Vec<Part> {
        MmvqKernel::all().filter(|_| space.allows(LeverName::Mmvq)).map(|kernel| part(space, kernel)).collect()
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        if !point.is_small_batch() {
            return;
        }
        let kernel = MmvqKernel::at(point, target.small_batches.mmvq_fuses);
        let block = |choice: Choice| match tuning.value(choice, point, target.limits.sms) {
            Some(Value::Block(block)) => Some(block).filter(|block: &Block| block.divides(point.shape.m)),
            _ => None,
        };
        route.block = block(Choice::MmvqShortRows(kernel)).or_else(|| block(Choice::MmvqBlock(kernel)));
    }

    fn instrument(&self, _: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        candidates::instrument(target, source)
    }

    fn observe(&self, _: LeverName, source: &mut Edited) -> Result<()> {
        candidates::note_blocks(source)
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        for patcher in generations {
            source.write(&table::file_name(patcher.target.arch), table::render(patcher));
        }
        let archs: Vec<Arch> = generations.iter().map(|patcher| patcher.target.arch).collect();
        patch::edit(&archs, patch::WITHIN_BOUNDS, source)
    }

    fn mark(&self) -> Option<Mark> {
        Some(patch::MARK)
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        patch::take_out(source)
    }
}

fn part(space: &Space, kernel: MmvqKernel) -> Part {
    let form = |choice: Choice, bounds: &[Bound]| RuleForm {
        choice,
        values: candidates::blocks(kernel.tokens).into_iter().map(Value::Block).collect(),
        bounds: bounds.to_vec(),
    };
    let bounds: &[Bound] = match kernel.tokens {
        // mmq-few leaves these kernels only a few of the grid's small matrices. A least k would dodge the loss
        // on those, and keep it for the small matrices with longer rows.
        Tokens::Exactly(2..) => &[ENOUGH_ROWS, MAX_K],
        _ => &[ENOUGH_ROWS, MIN_K, MAX_K],
    };
    let mut rules = vec![form(Choice::MmvqBlock(kernel), bounds)];
    if kernel.tokens == Tokens::Exactly(1) {
        rules.push(form(Choice::MmvqShortRows(kernel), &[SHORT_ROWS, ENOUGH_ROWS]));
    }
    let fuses = space.target.small_batches.mmvq_fuses;
    Part {
        patch: Patch::Mmvq,
        types: space.target.small_batches.types.clone(),
        rules,
        rows: None,
        reaches: Box::new(move |point, stock| stock.kernel == Kernel::Mmvq && MmvqKernel::at(point, fuses) == kernel),
        extra_n: match kernel.tokens {
            Tokens::Exactly(n) => &EVERY_N[n as usize - 1..n as usize],
            Tokens::OfExperts => &EVERY_N[1..],
        },
        most_rules: None,
    }
}
