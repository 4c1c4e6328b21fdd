//! Runs a whole table through upstream's own selector, and holds what it launches against our model of it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::iproduct;

use crate::domain::{Moe, Patch, Point, QuantType, Routing};
use crate::gpu::client::Answer;
use crate::gpu::protocol::{ArmResult, Launch};
use crate::upstream::Target;
use crate::upstream::tuning::{ClassTuning, TypeTuning};

/// Rows that are legal one by one can abort together, depending on which fallback variant is launched first.
const ORDERS: [[bool; 3]; 2] = [[false, true, false], [true, false, true]];

/// A ragged n for every J, and some that take several tiles.
fn token_counts() -> impl Iterator<Item = u32> {
    (7..=135).step_by(8).chain([16, 64, 129, 192, 257, 515, 1024, 2047])
}

/// What is wrong, if `launch` is MMQ with another row or size than `class` should launch at `point`.
pub fn unexpected(target: &Target, class: &ClassTuning, point: &Point, launch: Launch) -> Option<String> {
    let (row, shared_bytes) = launch.row?;
    let expected = class.row(target, point).map(|row| (row, target.shared_bytes(point.ty, row.j, row.setting)));
    let words = expected.map_or("no row".into(), |(row, bytes)| format!("{} with {bytes} bytes", row.describe()));
    (expected != launch.row).then(|| {
        format!("launched {} with {shared_bytes} bytes at {point}, where mmq-tune expects {words}", row.describe())
    })
}

/// The number of launches that were right, or the first fault.
pub fn run(
    target: &Target,
    ty: QuantType,
    tuning: &TypeTuning,
    module: &Path,
    run_one: &mut dyn FnMut(Point, PathBuf, bool) -> Result<Answer>,
) -> Result<Result<u32, String>> {
    let mut launches = 0;
    for order in ORDERS {
        // A copy is loaded anew, with no kernel's limit of shared memory set yet.
        let copy = tempfile::Builder::new()
            .prefix("mmq-tune-")
            .suffix(".so")
            .tempfile_in(module.parent().unwrap_or(Path::new(".")))?;
        std::fs::copy(module, copy.path())?;
        for fallback in order {
            let class = &tuning.classes[usize::from(fallback)];
            let experts = class.moe.as_ref().map_or(32, |rule| *rule.experts.start());
            let moe = Moe { experts, used: experts.min(4), shared: order[0], routing: Routing::Sparse };
            let k = class.moe.as_ref().map_or(768, |rule| rule.min_k.next_multiple_of(256));
            let dense = Point { ty, m: if fallback { 168 } else { 256 }, k, moe: None, n: 1 };
            let wide = Point { m: dense.m + 8192, ..dense };
            let variants: &[bool] = if target.fused.contains(&ty) && !fallback { &[false, true] } else { &[false] };
            let shapes = iproduct!(variants, [dense, wide, Point { moe: Some(moe), ..dense }]);
            for (gated, point) in
                shapes.flat_map(|(gated, shape)| token_counts().map(move |n| (*gated, shape.with_n(n))))
            {
                // Of the patches, only the shared table reaches a fused launch.
                let class = if gated { &class.only(&[Patch::Table]) } else { class };
                let fault = match run_one(point, copy.path().to_owned(), gated)? {
                    Answer::Done(outcome) => match outcome.arms.into_iter().next() {
                        Some(ArmResult::Passed { launch, .. }) => unexpected(target, class, &point, launch),
                        Some(ArmResult::Wrong(reason)) => Some(format!("{reason} at {point}")),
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
                    return Ok(Err(if gated { format!("{fault}, fused") } else { fault }));
                }
                launches += 1;
            }
        }
    }
    Ok(Ok(launches))
}
