//! The thresholds between kernels that a rule can move. Each is a case in one of upstream's own predicates.
//!
//! None hands MUL_MAT_ID to BLAS. That path waits for the host and turns off graphs for the whole batch, which the time
//! of one operation does not show. And none hands work to a kernel that accumulates in 16 bits.

use itertools::Itertools;

use crate::domain::{
    Condition, Kernel, KnobName, LeverName, MAX_EXTRA_MEBIBYTES, MAX_SMALL_N, Numbers, QuantType, Quantity, Value,
    mmvq_can_fuse,
};
use crate::levers::cpp::Names;
use crate::levers::knob::{self, DENSE, EXPERTS, Effect};
use crate::levers::site::Site;
use crate::levers::{Bound, Knob};
use crate::upstream::{Target, Vendor};

pub const FEW_TOKENS: &[u32] = &[2, 3, 4, 5, 6, 7, 8];
pub const FEW_ROWS: Bound = Bound::at_most(Quantity::M, &[512, 1024, 2048, 4096, 8192]);
pub const SMALL_BATCH: Condition = Condition::at_most(Quantity::N, MAX_SMALL_N);
/// The kernels for a few tokens are asked before BLAS.
const LARGE_BATCH: Condition = Condition::at_least(Quantity::N, MAX_SMALL_N + 1);
const MMVQ_ENDS: &[Bound] = &[Bound::at_least(Quantity::N, &[8, 7, 6, 5, 4, 3, 2]).required()];
const MANY_TOKENS: &[u32] = &[64, 128, 192, 256, 384, 512, 768, 1024, 2048];
const UP_TO_MANY_TOKENS: Bound = Bound::at_most(Quantity::N, MANY_TOKENS);
/// For F32 precision, BLAS would convert the weights to floats, at twice the memory.
const NO_F32_PRECISION: Bound = Bound::at_most(Quantity::F32Precision, &[0]).required();

/// What ggml gives BLAS when it is first used.
const WORKSPACE_MEBIBYTES: u32 = 32;
/// There BLAS writes floats straight to the output.
const MEMORY_ON_NVIDIA: Bound =
    Bound::at_most(Quantity::BlasMebibytes, &[MAX_EXTRA_MEBIBYTES - WORKSPACE_MEBIBYTES]).required().on(Vendor::Nvidia);
/// There ggml's pool takes 5% more than it is asked for, which is less than one more workspace.
const MEMORY_ON_AMD: Bound =
    Bound::at_most(Quantity::BlasMebibytesWithOutput, &[MAX_EXTRA_MEBIBYTES - 2 * WORKSPACE_MEBIBYTES])
        .required()
        .on(Vendor::Amd);

const IN_MMQ: Site = Site {
    file: "mmq.cu",
    function: "ggml_cuda_should_use_mmq",
    sees: knob::mmq_types,
    kind: &["op", "n_experts == 0"],
    names: Names {
        m: "op->src[0]->ne[1]",
        k: "op->src[0]->ne[0]",
        n: "ne11",
        experts: "n_experts",
        precision: "op->op_params[0]",
        ..Names::TYPE_ALONE
    },
    // Asked about one token, and with no operation, a predicate says whether its kernel can run at all.
    statement: |_| "return ggml_cuda_should_use_mmq(type, cc, /*ne11 =*/ 1, n_experts);".into(),
};
const IN_MMVQ: Site = Site {
    file: "mmvq.cu",
    function: "ggml_cuda_should_use_mmvq",
    sees: knob::quantized_types,
    kind: &["op"],
    names: Names { n: "ne11", ..Names::TYPE_ALONE },
    statement: return_true,
};
const IN_MMVF: Site = Site {
    file: "mmvf.cu",
    function: "ggml_cuda_should_use_mmvf",
    sees: |target| [knob::quantized_types(target), QuantType::floats().into()].concat(),
    kind: &["op"],
    names: Names { m: "src0_ne[1]", k: "src0_ne[0]", experts: "src0_ne[2]", ..IN_MMQ.names },
    statement: return_true,
};
const IN_MMF: Site = Site {
    file: "mmf.cu",
    function: "ggml_cuda_should_use_mmf",
    kind: &["op", "!mul_mat_id"],
    names: Names { n: "src1_ncols", used: "op->src[2]->ne[0]", ..IN_MMVF.names },
    statement: return_false,
    ..IN_MMVF
};

/// What all thresholds share.
pub const THRESHOLD: Knob = Knob {
    name: named(""),
    words: |_| String::new(),
    values: &[Value::YES],
    types: knob::mmq_types,
    scope: &[],
    bounds: &[],
    extra_n: &[],
    applies: knob::anywhere,
    effect: moves(&[], Kernel::Mmq),
    site: IN_MMQ,
    in_rust: as_a_move,
};

pub static MMQ_TO_MMVQ: Knob = Knob {
    name: named("mmq-to-mmvq"),
    words: |_| "MMVQ in place of MMQ".into(),
    scope: &[DENSE, SMALL_BATCH],
    bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).required()],
    extra_n: FEW_TOKENS,
    effect: moves(&[Kernel::Mmq], Kernel::Mmvq),
    site: IN_MMVQ,
    ..THRESHOLD
};

pub static MMVQ_TO_MMQ: Knob = Knob {
    name: named("mmvq-to-mmq"),
    words: |_| "MMQ in place of MMVQ".into(),
    scope: &[DENSE, SMALL_BATCH],
    bounds: MMVQ_ENDS,
    extra_n: FEW_TOKENS,
    effect: moves(&[Kernel::Mmvq], Kernel::Mmq),
    site: Site { statement: return_false, ..IN_MMVQ },
    ..THRESHOLD
};

pub static MOE_MMVQ_TO_MMQ: Knob = Knob {
    name: named("moe-mmvq-to-mmq"),
    words: |_| "MMVQ ends earlier for MoE".into(),
    scope: &[EXPERTS, SMALL_BATCH],
    bounds: MMVQ_ENDS,
    extra_n: FEW_TOKENS,
    // A fused launch may also have a scale or a shared expert, and stays.
    applies: |target, point, _| !(target.small_batches.mmvq_fuses_experts && mmvq_can_fuse(point)),
    effect: moves(&[Kernel::Mmvq], Kernel::Mmq),
    site: Site {
        function: "get_mmvq_mmid_max_batch",
        names: Names { n: "op->ne[2]", ..Names::TYPE_ALONE },
        statement: |_| "return 0;".into(),
        ..IN_MMVQ
    },
    ..THRESHOLD
};

pub static BLAS_TO_MMQ: Knob = Knob {
    name: named("blas-to-mmq"),
    words: |_| "MMQ in place of BLAS".into(),
    scope: &[DENSE, LARGE_BATCH],
    bounds: &[UP_TO_MANY_TOKENS],
    extra_n: MANY_TOKENS,
    effect: moves(&[Kernel::Blas], Kernel::Mmq),
    ..THRESHOLD
};

pub static MOE_BLAS_TO_MMQ: Knob = Knob {
    name: named("moe-blas-to-mmq"),
    words: |_| "MMQ in place of BLAS for MoE".into(),
    scope: &[EXPERTS, LARGE_BATCH],
    bounds: &[UP_TO_MANY_TOKENS, Bound::at_least(Quantity::Experts, &[64, 32, 16])],
    extra_n: MANY_TOKENS,
    effect: moves(&[Kernel::Blas], Kernel::Mmq),
    site: Site { kind: &["op", "n_experts > 0"], ..IN_MMQ },
    ..THRESHOLD
};

/// What it takes from MMQ computes in bf16, which accumulates in 32 bits as MMQ does.
pub static MMQ_TO_BLAS: Knob = Knob {
    name: named("mmq-to-blas"),
    words: |_| "BLAS in place of MMQ".into(),
    types: |target| if target.has_bf16 { knob::mmq_types(target) } else { Vec::new() },
    scope: &[DENSE],
    bounds: &[
        Bound::at_least(Quantity::N, &[2048, 1024, 768, 512, 384, 256, 192, 128, 64]).required(),
        // The weights are converted once for n tokens, and the output once for k weights, so a short k needs a larger n.
        Bound::at_least(Quantity::KibiActivations, &[4096, 2048, 1024, 512, 256]),
        Bound::at_least(Quantity::K, &[4096, 2048, 1024, 768]),
        Bound::at_least(Quantity::MebiWeights, &[8, 4, 2]),
        // The converted weights of a small matrix stay in the cache.
        Bound::at_most(Quantity::MebiWeights, &[4, 8, 16, 32, 64]),
        Bound::at_most(Quantity::M, &[32768]),
        NO_F32_PRECISION,
        MEMORY_ON_NVIDIA,
        MEMORY_ON_AMD,
    ],
    extra_n: MANY_TOKENS,
    effect: Effect::Runs { from: &[Kernel::Mmq], to: Kernel::Blas, numbers: |_| Numbers::bf16() },
    site: Site { statement: return_false, ..IN_MMQ },
    ..THRESHOLD
};

pub static TO_MMVF: Knob = Knob {
    name: named("to-mmvf"),
    words: |_| "MMVF in place of MMF or BLAS".into(),
    types: floats_but_f16,
    scope: &[DENSE, SMALL_BATCH],
    bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).required(), FEW_ROWS],
    extra_n: FEW_TOKENS,
    effect: moves(&[Kernel::Mmf, Kernel::Blas], Kernel::Mmvf),
    site: IN_MMVF,
    ..THRESHOLD
};

/// Up to n = 8, ggml 1.0 gives MMVF what MMF declines.
pub static MMF_TO_BLAS: Knob = Knob {
    name: named("mmf-to-blas"),
    words: |_| "BLAS in place of MMF".into(),
    types: floats_but_f16,
    scope: &[DENSE, Condition::at_most(Quantity::N, 2 * MAX_SMALL_N)],
    bounds: &[Bound::at_least(Quantity::N, &[16, 12, 9]).required(), FEW_ROWS, NO_F32_PRECISION],
    extra_n: &[9, 12, 16],
    effect: moves(&[Kernel::Mmf], Kernel::Blas),
    site: IN_MMF,
    ..THRESHOLD
};

pub static MOE_BLAS_TO_MMF: Knob = Knob {
    name: named("moe-blas-to-mmf"),
    words: |_| "MMF in place of BLAS for MoE".into(),
    types: |_| QuantType::floats().into(),
    scope: &[EXPERTS, LARGE_BATCH],
    // MMF saves a launch for each expert, and is slower at the work itself. So it must lose on enough of that.
    bounds: &[
        Bound::at_most(Quantity::MebiProductsPerExpert, &[32, 64, 128, 192, 256]).required(),
        Bound::at_most(Quantity::MebiWeights, &[1, 2, 4]).required(),
        UP_TO_MANY_TOKENS,
        Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
    ],
    effect: moves(&[Kernel::Blas], Kernel::Mmf),
    site: Site {
        kind: &["op", "mul_mat_id"],
        statement: |_| {
            "return ggml_cuda_should_use_mmf(type, cc, warp_size, src0_ne, src0_nb, /*src1_ncols =*/ 1, mul_mat_id);"
                .into()
        },
        ..IN_MMF
    },
    ..THRESHOLD
};

const fn named(name: &'static str) -> KnobName {
    KnobName { lever: LeverName::Dispatch, name }
}

pub const fn moves(from: &'static [Kernel], to: Kernel) -> Effect {
    Effect::Runs { from, to, numbers: |_| Numbers::NONE }
}

/// With f16 weights, BLAS and MMVF do not accumulate in 32 bits.
fn floats_but_f16(_: &Target) -> Vec<QuantType> {
    QuantType::floats().into_iter().filter(|ty| ty.name() != "f16").collect()
}

fn return_true(_: Value) -> String {
    "return true;".into()
}

pub fn return_false(_: Value) -> String {
    "return false;".into()
}

fn as_a_move(knob: &Knob, _: Value) -> String {
    let Effect::Runs { from, to, .. } = knob.effect else { unreachable!("a threshold names its kernels") };
    let from = from.iter().map(|kernel| format!("Method::{kernel:?}")).join(", ");
    format!("Move {{ from: &[{from}], to: Kernel::{to:?} }}")
}
