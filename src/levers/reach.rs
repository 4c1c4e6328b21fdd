//! Which kinds of operation a patch reaches. A rule is open in size, and closed in kind: `docs/reach.md`.

use itertools::Itertools;

use super::Patcher;
use crate::domain::{Kernel, Patch, Pick, Point};

/// Whether `patch` can change what runs at `point`, given what upstream picks there.
///
/// The shared table cannot see what it serves, so the grid measures it on the unusual kinds too. The other patches
/// leave those to stock.
pub fn reaches_kind(patch: Patch, point: &Point, stock: Pick) -> bool {
    let op = point.shape.op;
    // BLAS leaves a scale to a launch of its own, after an ordinary matmul.
    let has_fused_scale = op.is_scaled() && stock.kernel != Kernel::Blas;
    let is_usual = op.heads().is_none() && !has_fused_scale;
    is_usual || patch == Patch::Table
}

/// C++ for MMQ's host function: the launch is of one tensor, with no scale, at the precision that a sweep measures.
/// It ends in `&&` unless it is empty.
pub fn is_usual_launch(generations: &[Patcher]) -> String {
    let (dialect, mut tests) = (generations[0].target.dialect, String::new());
    if dialect.has_fusion {
        tests += "!fusion && ";
    }
    // On Blackwell, a model may ask for 8-bit activations in place of FP4, and then gets other kernels.
    let targets = generations.iter().map(|patcher| patcher.target).filter(|_| dialect.has_precision);
    let native_fp4 = targets.flat_map(|target| target.types.keys().filter(|ty| target.native_fp4(**ty)));
    let other_types = native_fp4.sorted().dedup().map(|ty| format!("src0->type != {}", ty.enumerator())).join(" && ");
    if !other_types.is_empty() {
        tests += &format!("(use_native_fp4 || !blackwell_mma_available(cc) || ({other_types})) && ");
    }
    tests
}
