//! Which kinds of operation a patch reaches. A rule is open in size, and closed in kind: `docs/reach.md`.

use crate::domain::{Kernel, Patch, Pick, Point};
use crate::upstream::Target;

/// Whether `patch` can change what runs at `point`, given what upstream picks there.
///
/// The shared table and the kernels that dequantize cannot see what they serve, so the grid measures them on the
/// unusual kinds too. The other patches leave those to stock.
pub fn reaches_kind(patch: Patch, point: &Point, stock: Pick) -> bool {
    let op = point.shape.op;
    // BLAS leaves a scale to a launch of its own, after an ordinary matmul.
    let has_fused_scale = op.is_scaled() && stock.kernel != Kernel::Blas;
    let is_usual = op.heads().is_none() && !has_fused_scale;
    is_usual || matches!(patch, Patch::Table | Patch::Dequantize)
}

/// C++ for MMQ's host function: the launch is of one tensor, with no scale, at the precision that a sweep measures.
/// It ends in `&&` unless it is empty.
pub fn is_usual_launch(target: &Target) -> String {
    let mut tests = String::new();
    if target.dialect.has_fusion {
        tests += "!fusion && ";
    }
    // A model may ask for 8-bit activations in place of FP4, and then gets other kernels.
    let native_fp4 = target.types.keys().filter(|ty| target.dialect.has_precision && target.native_fp4(**ty));
    for ty in native_fp4 {
        tests += &format!("(src0->type != {} || use_native_fp4) && ", ty.enumerator());
    }
    tests
}
