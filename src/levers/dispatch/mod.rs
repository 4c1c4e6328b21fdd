//! `dispatch` and `blas-type`: which kernel runs, and what BLAS computes in.

mod patch;
mod predicates;
pub mod thresholds;

use anyhow::Result;

use super::cpp::Names;
use super::knob::{self, Effect};
use super::site::Site;
use super::standing::{Mark, Standing};
use super::{Knob, Lever, Patcher};
use crate::domain::{Kernel, KnobName, LeverName, Numbers, Op, Patch, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

pub(super) use predicates::PREDICATES;

pub static BLAS_TYPE: Knob = Knob {
    name: KnobName { lever: LeverName::BlasType, name: "blas-type" },
    words: |_| "BLAS computes in bf16".into(),
    values: &[Value::YES],
    types: |target| if target.has_bf16 { knob::mmq_types(target) } else { Vec::new() },
    scope: &[knob::DENSE],
    bounds: &[],
    extra_n: &[],
    // A matmul that asks for F32 precision gets that, whatever the rule says.
    applies: |_, point, _| point.shape.op != Op::MulMatF32,
    effect: Effect::Runs { from: &[Kernel::Blas], to: Kernel::Blas, numbers: |_| Numbers::bf16() },
    site: Site {
        file: "ggml-cuda.cu",
        function: "ggml_cuda_mul_mat_cublas",
        sees: knob::quantized_types,
        kind: &["ggml_cuda_if_weights(dst)"],
        names: Names { ty: "src0->type", ..Names::TYPE_ALONE },
        statement: |_| "compute_type = GGML_TYPE_BF16; // Accumulates in F32.".into(),
    },
    in_rust: |_, _| "Bf16".into(),
};

pub struct Dispatch;

impl Lever for Dispatch {
    fn patch(&self) -> Patch {
        Patch::Dispatch
    }

    fn check(&self, name: LeverName, target: &Target) -> Result<()> {
        if name == LeverName::Dispatch { target.small_batches.check() } else { Ok(()) }
    }

    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        if name == LeverName::BlasType { patch::blas_type_anchors() } else { patch::threshold_anchors(target) }
    }

    fn callers(&self, name: LeverName) -> Vec<Callers> {
        let of_thresholds =
            PREDICATES.iter().map(|predicate| predicate.callers).filter(|_| name == LeverName::Dispatch);
        of_thresholds.chain([callers::BLAS]).collect()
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
