//! Where each choice of `dispatch.patch` has its cases.

use crate::domain::Choice;
use crate::levers::cpp::Names;
use crate::levers::site::{Answer, Site};

// Asked about one token, and with no operation, a predicate says whether its kernel can run at all.
const IF_MMQ_CAN_RUN: &str = "return ggml_cuda_should_use_mmq(type, cc, /*ne11 =*/ 1, n_experts);";
const IF_MMF_CAN_RUN: &str =
    "return ggml_cuda_should_use_mmf(type, cc, warp_size, src0_ne, src0_nb, /*src1_ncols =*/ 1, mul_mat_id);";

const MMQ_NAMES: Names = Names {
    m: "op->src[0]->ne[1]",
    k: "op->src[0]->ne[0]",
    n: "ne11",
    experts: "n_experts",
    precision: "op->op_params[0]",
    ..Names::TYPE_ALONE
};
const MMVF_NAMES: Names = Names { m: "src0_ne[1]", k: "src0_ne[0]", experts: "src0_ne[2]", ..MMQ_NAMES };
const MMF_NAMES: Names = Names { n: "src1_ncols", used: "op->src[2]->ne[0]", ..MMVF_NAMES };

const YES: Answer = Answer::Fixed("return true;");
const NO: Answer = Answer::Fixed("return false;");

pub const MMQ_TO_BLAS: Site = Site {
    choice: Choice::MmqToBlas,
    file: "mmq.cu",
    function: "ggml_cuda_should_use_mmq",
    kind: &["op", "n_experts == 0"],
    names: MMQ_NAMES,
    answer: NO,
};
pub const BLAS_TO_MMQ: Site = Site { choice: Choice::BlasToMmq, answer: Answer::Fixed(IF_MMQ_CAN_RUN), ..MMQ_TO_BLAS };
pub const MOE_BLAS_TO_MMQ: Site = Site { choice: Choice::MoeBlasToMmq, kind: &["op", "n_experts > 0"], ..BLAS_TO_MMQ };

pub const MMQ_TO_MMVQ: Site = Site {
    choice: Choice::MmqToMmvq,
    file: "mmvq.cu",
    function: "ggml_cuda_should_use_mmvq",
    kind: &["op"],
    names: Names { n: "ne11", ..Names::TYPE_ALONE },
    answer: YES,
};
pub const MMVQ_TO_MMQ: Site = Site { choice: Choice::MmvqToMmq, answer: NO, ..MMQ_TO_MMVQ };
pub const MOE_MMVQ_TO_MMQ: Site = Site {
    choice: Choice::MoeMmvqToMmq,
    function: "get_mmvq_mmid_max_batch",
    names: Names::TYPE_ALONE,
    answer: Answer::LargestN,
    ..MMQ_TO_MMVQ
};

pub const TO_MMVF: Site = Site {
    choice: Choice::ToMmvf,
    file: "mmvf.cu",
    function: "ggml_cuda_should_use_mmvf",
    kind: &["op"],
    names: MMVF_NAMES,
    answer: YES,
};

pub const MMF_TO_BLAS: Site = Site {
    choice: Choice::MmfToBlas,
    file: "mmf.cu",
    function: "ggml_cuda_should_use_mmf",
    kind: &["op", "!mul_mat_id"],
    names: MMF_NAMES,
    answer: NO,
};
pub const MOE_BLAS_TO_MMF: Site = Site {
    choice: Choice::MoeBlasToMmf,
    kind: &["op", "mul_mat_id"],
    answer: Answer::Fixed(IF_MMF_CAN_RUN),
    ..MMF_TO_BLAS
};

pub const BLAS_TYPE: Site = Site {
    choice: Choice::BlasType,
    file: "ggml-cuda.cu",
    function: "ggml_cuda_mul_mat_cublas",
    kind: &["ggml_cuda_if_weights(dst)"],
    names: Names { ty: "src0->type", ..Names::TYPE_ALONE },
    answer: Answer::Fixed("compute_type = GGML_TYPE_BF16; // Accumulates in F32."),
};

pub const SITES: [Site; 10] = [
    MMQ_TO_BLAS,
    BLAS_TO_MMQ,
    MOE_BLAS_TO_MMQ,
    MMQ_TO_MMVQ,
    MMVQ_TO_MMQ,
    MOE_MMVQ_TO_MMQ,
    TO_MMVF,
    MMF_TO_BLAS,
    MOE_BLAS_TO_MMF,
    BLAS_TYPE,
];
