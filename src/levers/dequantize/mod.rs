//! `dequantize`: the kernel that converts the weights for BLAS, to 16 bits.
//!
//! Upstream gives each block of weights a thread block of one or two warps. On a large GPU, launching those takes longer
//! than the conversion, and than the matmul of a few hundred tokens. Two kernels of ours can take their place.

mod patch;

use anyhow::Result;

use super::cpp::Names;
use super::knob::Effect;
use super::site::Site;
use super::standing::{Mark, Standing};
use super::{Knob, Lever, Patcher};
use crate::domain::{Kernel, KnobName, LeverName, Numbers, Op, Patch, QuantType, Tag, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

const VALUES_PER_THREAD: u32 = 8;
const VALUES_TAG: Tag = Tag::letter('v');
/// Of 256 weights each.
const GATHERED_BLOCKS: u32 = 16;
const BLOCKS_TAG: Tag = Tag::letter('x');

/// `unpack.cu.in` has a function for each.
const WIDE_TYPES: [&str; 7] = ["q4_0", "q8_0", "q4_K", "q5_K", "q6_K", "mxfp4", "iq4_xs"];

/// Those for which upstream has a device function that converts 256 weights, and the threads that it takes.
const GATHERED_TYPES: [(&str, u32); 13] = [
    ("q2_K", 64),
    ("q3_K", 64),
    ("q4_K", 32),
    ("q5_K", 64),
    ("q6_K", 64),
    ("iq1_s", 32),
    ("iq2_xxs", 32),
    ("iq2_xs", 32),
    ("iq2_s", 32),
    ("iq3_xxs", 32),
    ("iq3_s", 32),
    ("iq4_xs", 32),
    ("mxfp4", 32),
];

/// Near the speed of memory, and with a few lines for each type. So only the common ones have it.
pub static WIDE: Knob = Knob {
    name: KnobName { lever: LeverName::Dequantize, name: "dequantize-wide" },
    words: |_| format!("dequantizing for BLAS: {VALUES_PER_THREAD} neighbouring weights per thread"),
    values: &[Value::YES],
    types: wide_types,
    scope: &[],
    bounds: &[],
    extra_n: &[],
    applies: |_, point, _| point.shape.op != Op::MulMatF32,
    effect: Effect::Runs {
        from: &[Kernel::Blas],
        to: Kernel::Blas,
        numbers: |_| Numbers::NONE.with(VALUES_TAG, VALUES_PER_THREAD),
    },
    site: WIDE_SITE,
    in_rust: |_, _| "DequantizeWide".into(),
};

const WIDE_SITE: Site = Site {
    file: patch::FILE,
    function: "ggml_cuda_get_blas_convert",
    // Any other type has no line that could take the kernel.
    sees: wide_types,
    kind: &["ggml_is_matrix(src0)"],
    names: Names::TYPE_ALONE,
    statement: |_| "wide = true;".into(),
};

/// Upstream's own function for the type, on many blocks at once. It runs where [`WIDE`] does not.
pub static GATHERED: Knob = Knob {
    name: KnobName { lever: LeverName::Dequantize, name: "dequantize-gathered" },
    words: |_| format!("dequantizing for BLAS: {GATHERED_BLOCKS} blocks of weights per thread block"),
    values: &[Value::YES],
    types: gathered_types,
    scope: &[],
    bounds: &[],
    extra_n: &[],
    applies: |_, point, _| {
        let weights = u64::from(point.shape.m) * u64::from(point.shape.k);
        point.shape.op != Op::MulMatF32 && weights.is_multiple_of((256 * GATHERED_BLOCKS).into())
    },
    effect: Effect::Steers(|route, _, _, _| {
        if route.kernel == Kernel::Blas && route.numbers.get(VALUES_TAG).is_none() {
            route.numbers = route.numbers.with(BLOCKS_TAG, GATHERED_BLOCKS);
        }
    }),
    site: Site {
        sees: gathered_types,
        statement: |_| "gathered = ggml_nelements(src0) % (16*QK_K) == 0;".into(),
        ..WIDE_SITE
    },
    in_rust: |_, _| format!("DequantizeBlocks({GATHERED_BLOCKS})"),
};

fn wide_types(target: &Target) -> Vec<QuantType> {
    target.types.keys().copied().filter(|ty| WIDE_TYPES.contains(&ty.name())).collect()
}

fn gathered_types(target: &Target) -> Vec<QuantType> {
    target.types.keys().copied().filter(|ty| gathering_threads(*ty).is_some()).collect()
}

fn gathering_threads(ty: QuantType) -> Option<u32> {
    GATHERED_TYPES.iter().find(|(name, _)| *name == ty.name()).map(|(_, threads)| *threads)
}

pub struct Dequantize;

impl Lever for Dequantize {
    fn patch(&self) -> Patch {
        Patch::Dequantize
    }

    fn anchors<'a>(&self, _: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        patch::anchors(target)
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::BLAS]
    }

    fn instrument(&self, name: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        patch::instrument(target, source)?;
        self.observe(name, source)
    }

    fn observe(&self, _: LeverName, source: &mut Edited) -> Result<()> {
        patch::note_kernels(source)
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
