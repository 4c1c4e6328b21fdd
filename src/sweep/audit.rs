//! Runs a type's whole MMQ through upstream's own selector, and holds what it launches against our model of it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::iproduct;

use crate::domain::{Activations, Experts, Kernel, Op, Pick, Point, QuantType, Routing, Shape, TypeTuning};
use crate::gpu::client::Answer;
use crate::gpu::protocol::{CandidateResult, Launch};
use crate::levers::Space;

/// Rows that are legal one by one can abort together, depending on which fallback variant is launched first.
const FALLBACK_ORDERS: [[bool; 3]; 2] = [[false, true, false], [true, false, true]];

/// A ragged n for every J, and some that take several tiles.
fn token_counts() -> impl Iterator<Item = u32> {
    (7..=135).step_by(8).chain([16, 64, 129, 192, 257, 515, 1024, 2047])
}

/// Small and large ones, so that a rule's conditions hold at some and fail at others.
fn shapes(space: &Space, ty: QuantType, fallback: bool) -> Vec<Shape> {
    let m = if fallback { 168 } else { 256 };
    let experts = |count: u32, activations: Activations| Op::MulMatId(Experts { count, used: 4, activations });
    let mut shapes = vec![
        Shape { ty, m, k: 2048, op: Op::MulMat },
        Shape { ty, m: m + 16384, k: 768, op: Op::MulMat },
        Shape { ty, m, k: 768, op: experts(16, Activations::PerExpert) },
        Shape { ty, m, k: 2048, op: experts(128, Activations::Shared) },
    ];
    let gated = shapes
        .iter()
        .map(|shape| Shape { op: shape.op.gated(), ..*shape })
        .filter(|shape| space.target.can_fuse(shape));
    let takes_one_row =
        |shape: &Shape| shape.op.experts().is_none_or(|experts| experts.activations == Activations::Shared);
    shapes.extend(gated.filter(takes_one_row).collect::<Vec<Shape>>());
    shapes
}

/// What is wrong, if `launch` is MMQ with another kernel or size than `tuning` should launch at `point`.
pub fn unexpected(space: &Space, tuning: &TypeTuning, point: &Point, stock: Pick, launch: Launch) -> Option<String> {
    let (launched, bytes) = (launch.mmq_kernel()?, launch.shared_bytes);
    let expected = space.launch(tuning, point, stock).compiled();
    // Our model says that another kernel than MMQ takes this point, which an audit does not let it.
    expected.kernel().is_none_or(|kernel| kernel == Kernel::Mmq).then_some(())?;
    let expected_bytes = expected.row().map_or(0, |row| space.target.shared_bytes(point.shape.ty, row.j, row.setting));
    ((expected, expected_bytes) != (launched, bytes)).then(|| {
        format!(
            "launched {} with {bytes} bytes at {point}, where mmq-tune expects {} with {expected_bytes} bytes",
            launched.describe(),
            expected.describe()
        )
    })
}

/// The number of launches that were right, or the first fault.
pub fn run(
    space: &Space,
    ty: QuantType,
    tuning: &TypeTuning,
    module: &Path,
    run_one: &mut dyn FnMut(Point, PathBuf) -> Result<Answer>,
) -> Result<Result<u32, String>> {
    let mut launches = 0;
    let orders = if space.target.dialect.pairs_share_limit { &FALLBACK_ORDERS[..] } else { &FALLBACK_ORDERS[1..] };
    for order in orders {
        // A copy is loaded anew, with no kernel's limit of shared memory set yet.
        let copy = tempfile::Builder::new()
            .prefix("mmq-tune-")
            .suffix(".so")
            .tempfile_in(module.parent().unwrap_or(Path::new(".")))?;
        std::fs::copy(module, copy.path())?;
        let shapes = order.iter().flat_map(|fallback| shapes(space, ty, *fallback));
        for point in iproduct!(shapes, token_counts().collect::<Vec<u32>>())
            .map(|(shape, n)| shape.at(n).with_routing(Routing::Sparse))
        {
            let fault = match run_one(point, copy.path().to_owned())? {
                Answer::Done(outcome) => match outcome.results.into_iter().next() {
                    Some(CandidateResult::Passed { launch, .. }) => {
                        unexpected(space, tuning, &point, space.pick_with(&point, Kernel::Mmq), launch)
                    }
                    Some(CandidateResult::Wrong(reason)) => Some(format!("{reason} at {point}")),
                    // Upstream does not run this operation on MMQ on this GPU.
                    _ => continue,
                },
                Answer::Died { reason, .. } => Some(format!("{reason} at {point}")),
                Answer::OutOfMemory { .. } if launches > 0 => continue,
                Answer::OutOfMemory { .. } => {
                    bail!("too little GPU memory for even a small matmul; free some, or raise --max-memory")
                }
            };
            if let Some(fault) = fault {
                return Ok(Err(fault));
            }
            launches += 1;
        }
    }
    Ok(Ok(launches))
}
