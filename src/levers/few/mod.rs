//! `few`: where `mmq-few` starts and ends.

mod patch;

use anyhow::Result;

use super::cpp::{Names, WITHOUT_IDS};
use super::dispatch::thresholds::{FEW_ROWS, FEW_TOKENS, SMALL_BATCH, THRESHOLD, moves, return_false};
use super::knob::{DENSE, EXPERTS, Effect};
use super::site::Site;
use super::standing::{Mark, Standing};
use super::{Bound, Knob, Lever, Patcher, Space};
use crate::domain::{Condition, Kernel, KnobName, LeverName, Numbers, Patch, Point, QuantType, Quantity, Tag, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::FEW_MAX_N;
use crate::upstream::{Anchor, Target, Vendor};

/// The tokens of one channel: two groups, for which the kernel has its tallest tiles.
const COLUMNS: u32 = 16;
const COLUMNS_TAG: Tag = Tag::letter('c');

const WITHIN_ITS_KERNELS: Condition = Condition::at_most(Quantity::N, FEW_MAX_N);
/// It takes its tokens in groups of eight, so it is slowest per token where a group begins.
const GROUPS_BEGIN: Bound = Bound::at_least(Quantity::N, &[17, 9]).required();

const SITE: Site = Site {
    file: patch::FILE,
    function: patch::PREDICATE,
    // For any other type, upstream's answer is no with or without a rule.
    sees: types,
    kind: &WITHOUT_IDS,
    names: Names {
        ty: "src0->type",
        m: "src0->ne[1]",
        k: "src0->ne[0]",
        n: "ncols",
        experts: "src0->ne[2]",
        ..Names::TYPE_ALONE
    },
    statement: return_false,
};

/// It takes a dense matrix over from MMVQ at an n that may move either way. A value is that n.
pub static START: Knob = Knob {
    name: named("few-start"),
    words: |Value(n, _)| format!("mmq-few starts at n = {n}"),
    values: &[Value(2, 0), Value(3, 0), Value(4, 0), Value(5, 0), Value(6, 0), Value(7, 0), Value(8, 0), Value(9, 0)],
    types,
    scope: &[DENSE, Condition::at_least(Quantity::N, 2), SMALL_BATCH],
    bounds: &[],
    extra_n: FEW_TOKENS,
    applies: |target, point, _| can_run(target, point),
    effect: Effect::Steers(|route, target, point, Value(least_n, _)| {
        let without_it = target.small_batches.thresholds[&point.shape.ty].kernel_without_few(point);
        route.kernel = if point.n >= least_n { Kernel::MmqFew } else { without_it };
    }),
    site: Site {
        // At 0, upstream has found that the kernel cannot run.
        kind: &[WITHOUT_IDS[0], WITHOUT_IDS[1], WITHOUT_IDS[2], "min_ncols > 0"],
        statement: |Value(n, _)| format!("min_ncols = {n};"),
        ..SITE
    },
    in_rust: |_, Value(n, _)| format!("FewFrom({n})"),
};

pub static END: Knob = Knob {
    name: named("few-to-mmq"),
    words: |_| "MMQ in place of mmq-few".into(),
    types,
    scope: &[DENSE, WITHIN_ITS_KERNELS],
    bounds: &[
        GROUPS_BEGIN,
        Bound::at_least(Quantity::M, &[16384, 8192, 4096, 2048]),
        Bound::at_least(Quantity::K, &[8192, 4096]),
        FEW_ROWS,
    ],
    extra_n: &[9, 17],
    effect: moves(&[Kernel::MmqFew], Kernel::Mmq),
    site: SITE,
    ..THRESHOLD
};

pub static MOE_END: Knob = Knob {
    name: named("moe-few-to-mmq"),
    words: |_| "MMQ in place of mmq-few for MoE".into(),
    types,
    scope: &[EXPERTS, WITHIN_ITS_KERNELS],
    bounds: &[
        GROUPS_BEGIN,
        Bound::at_least(Quantity::Experts, &[128, 64, 32]),
        Bound::at_most(Quantity::K, &[512, 1024, 2048]),
    ],
    extra_n: &[9, 17],
    effect: moves(&[Kernel::MmqFew], Kernel::Mmq),
    site: Site { kind: &["ids"], ..SITE },
    ..THRESHOLD
};

/// Past its kernels, it can take a batch as several channels. Each reads all the weights, so there is an end to that.
pub static CHANNELS: Knob = Knob {
    name: named("few-channels"),
    words: |_| format!("mmq-few past n = {FEW_MAX_N}, where n is a multiple of {COLUMNS}"),
    values: &[Value::YES],
    types,
    scope: &[DENSE, Condition::at_least(Quantity::N, FEW_MAX_N + 1)],
    bounds: &[
        Bound::at_most(Quantity::N, &[32, 48, 64, 96, 128]).required(),
        Bound::at_most(Quantity::M, &[1024, 2048, 4096, 8192, 16384]),
        Bound::at_most(Quantity::MebiWeights, &[4, 8, 16, 32, 64]),
    ],
    extra_n: &[32, 48, 64, 96, 128],
    applies: |target, point, _| point.n.is_multiple_of(COLUMNS) && can_run(target, &point.with_n(COLUMNS)),
    effect: Effect::Runs {
        from: &[Kernel::Mmq, Kernel::Blas],
        to: Kernel::MmqFew,
        numbers: |_| Numbers::NONE.with(COLUMNS_TAG, COLUMNS),
    },
    site: Site {
        kind: &[WITHOUT_IDS[0], WITHOUT_IDS[1], WITHOUT_IDS[2], "ncols > 16", "ncols % 16 == 0"],
        statement: |_| "return mmq_few_takes_channels(src0, mmq_few_as_channels(*src1), cc);".into(),
        ..SITE
    },
    in_rust: |_, _| format!("FewChannels({COLUMNS})"),
};

const fn named(name: &'static str) -> KnobName {
    KnobName { lever: LeverName::Few, name }
}

fn types(target: &Target) -> Vec<QuantType> {
    target.small_batches.thresholds.iter().filter(|(_, own)| own.few.is_some()).map(|(ty, _)| *ty).collect()
}

fn can_run(target: &Target, point: &Point) -> bool {
    target.small_batches.thresholds.get(&point.shape.ty).is_some_and(|own| own.few_can_run(point))
}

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
        patch::ANCHORS.into()
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::SHOULD_USE_FEW]
    }

    fn instrument(&self, name: LeverName, _: &Target, source: &mut Edited) -> Result<()> {
        patch::let_it_take_channels(source)?;
        self.observe(name, source)
    }

    fn observe(&self, _: LeverName, source: &mut Edited) -> Result<()> {
        patch::note_channels(source)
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
