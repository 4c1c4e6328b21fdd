//! `mmvq`: the warps and rows of MMVQ's thread block, for each of its kernels.
//!
//! The best block depends on the matrix too: a larger one needs enough rows to fill the GPU. So a rule has bounds on
//! the rows and their length, and a point outside them keeps upstream's block.

mod candidates;
mod patch;
mod table;

use anyhow::Result;

use super::cpp::Names;
use super::knob::{self, DENSE, EXPERTS, Effect};
use super::site::Site;
use super::standing::{Mark, Standing};
use super::{Bound, Knob, Lever, Patcher, Space};
use crate::domain::{
    Block, Condition, Kernel, KnobName, LeverName, MAX_SMALL_N, Patch, Point, Quantity, Value, mmvq_can_fuse,
};
use crate::upstream::callers::{self, Callers};
use crate::upstream::dialect::Selector;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Arch, Target};

const ENOUGH_ROWS: Bound = Bound::at_least(Quantity::Rows, &[65536, 16384, 8192, 4096, 2048, 1024]);
const MIN_K: Bound = Bound::at_least(Quantity::K, &[8192, 4096, 2048, 1024]);
/// A short row is done in one pass of the block, which leaves many of a wide block's threads idle.
const MAX_K: Bound = Bound::at_most(Quantity::K, &[512, 1024, 2048, 4096, 8192, 16384]);

/// A value is a block's warps and its rows.
const FOR_ONE_TOKEN: &[Value] = &[
    Value(1, 1),
    Value(1, 2),
    Value(1, 4),
    Value(1, 8),
    Value(2, 1),
    Value(2, 2),
    Value(2, 4),
    Value(2, 8),
    Value(4, 1),
    Value(4, 2),
    Value(4, 4),
    Value(4, 8),
    Value(8, 1),
    Value(8, 2),
    Value(8, 4),
    Value(8, 8),
];
/// Each further row costs a register per token, so large blocks are not tried.
const FOR_SEVERAL_TOKENS: &[Value] = &[
    Value(1, 1),
    Value(1, 2),
    Value(1, 4),
    Value(2, 1),
    Value(2, 2),
    Value(2, 4),
    Value(4, 1),
    Value(4, 2),
    Value(4, 4),
];
/// Each token has one warp.
const FOR_EXPERTS: &[Value] = &[Value(1, 1), Value(1, 2), Value(1, 4), Value(1, 8)];

/// The kernel for one token, which serves experts too.
const ONE_TOKEN: Knob = Knob {
    name: named("mmvq-1"),
    words: |block| words("n = 1", block),
    values: FOR_ONE_TOKEN,
    types: knob::quantized_types,
    scope: &[Condition::at_most(Quantity::N, 1)],
    bounds: &[ENOUGH_ROWS, MIN_K, MAX_K],
    extra_n: &[1],
    applies: |target, point, block| fits(point, block) && !is_fused(target, point),
    effect: Effect::Runs { from: &[Kernel::Mmvq], to: Kernel::Mmvq, numbers: |value| block_of(value).numbers() },
    // Its rules are rows of a table, which start with the kernel's `ncols_dst` and `has_fusion`.
    site: Site {
        file: patch::FILE,
        function: "",
        sees: knob::quantized_types,
        kind: &["1", "false"],
        names: Names::TYPE_ALONE,
        statement: |Value(warps, rows)| format!("{warps}, {rows}"),
    },
    in_rust: |knob, Value(warps, rows)| {
        format!("Mmvq {{ fused: {}, block: MmvqBlock {{ warps: {warps}, rows: {rows} }} }}", knob.site.kind[1])
    },
};

const OF_EXPERTS: Knob = Knob {
    name: named("mmvq-experts"),
    words: |block| words("experts from n = 2", block),
    values: FOR_EXPERTS,
    scope: &[EXPERTS, Condition::at_least(Quantity::N, 2), Condition::at_most(Quantity::N, MAX_SMALL_N)],
    extra_n: &[2, 3, 4, 5, 6, 7, 8],
    site: Site { kind: &["0", "false"], ..ONE_TOKEN.site },
    ..ONE_TOKEN
};

/// The kernel for a dense matrix and this many tokens. It is measured whichever n the user names.
macro_rules! dense {
    ($n:literal) => {
        Knob {
            name: named(concat!("mmvq-", $n)),
            words: |block| words(concat!("n = ", $n), block),
            values: FOR_SEVERAL_TOKENS,
            scope: &[DENSE, Condition::at_least(Quantity::N, $n), Condition::at_most(Quantity::N, $n)],
            // mmq-few leaves these kernels only a few of the grid's small matrices. A least k would dodge the loss
            // on those, and keep it for the small matrices with longer rows.
            bounds: &[ENOUGH_ROWS, MAX_K],
            extra_n: &[$n],
            site: Site { kind: &[stringify!($n), "false"], ..ONE_TOKEN.site },
            ..ONE_TOKEN
        }
    };
}

/// A knob for each of MMVQ's kernels.
pub static BLOCKS: [Knob; 11] = [
    ONE_TOKEN,
    Knob {
        name: named("mmvq-1-fused"),
        words: |block| words("n = 1, fused", block),
        applies: |target, point, block| fits(point, block) && is_fused(target, point),
        site: Site { kind: &["1", "true"], ..ONE_TOKEN.site },
        ..ONE_TOKEN
    },
    dense!(2),
    dense!(3),
    dense!(4),
    dense!(5),
    dense!(6),
    dense!(7),
    dense!(8),
    OF_EXPERTS,
    Knob {
        name: named("mmvq-experts-fused"),
        words: |block| words("experts from n = 2, fused", block),
        applies: |target, point, block| fits(point, block) && is_fused(target, point),
        site: Site { kind: &["0", "true"], ..ONE_TOKEN.site },
        ..OF_EXPERTS
    },
];

const fn named(name: &'static str) -> KnobName {
    KnobName { lever: LeverName::Mmvq, name }
}

fn block_of(Value(warps, rows): Value) -> Block {
    Block { warps, rows }
}

fn words(kernel: &str, block: Value) -> String {
    format!("MMVQ for {kernel}: {}", block_of(block).describe())
}

fn fits(point: &Point, block: Value) -> bool {
    block_of(block).divides(point.shape.m)
}

fn is_fused(target: &Target, point: &Point) -> bool {
    target.small_batches.mmvq_fuses && mmvq_can_fuse(point)
}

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
