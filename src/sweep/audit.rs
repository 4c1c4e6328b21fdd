//! Runs a type's operations with all patches applied, and holds what they launch against our model of upstream's dispatch.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::iproduct;

use super::audit_build::AuditBuild;
use crate::domain::{
    Activations, Candidate, Experts, Kernel, Numbers, Op, Patch, Pick, Point, QuantType, Routing, Shape, Tag,
    TypeTuning,
};
use crate::gpu::client::Answer;
use crate::gpu::protocol::{CandidateResult, Launch, Runnable};
use crate::levers::Space;
use crate::upstream::Target;

pub const UNKNOWN_KERNEL: &str = "launched a kernel that mmq-tune does not know";

/// Upstream's own code sets these too. Any other number comes from a rule.
const UPSTREAMS_TAGS: [Tag; 3] = [Tag::BRAIN_FLOAT, Tag::WARPS, Tag::ROWS];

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

/// What is wrong, if `launch` is not the `expected` one. `stock` is what the unchanged tree picks at `point`.
pub fn unexpected(target: &Target, expected: Candidate, point: &Point, stock: Pick, launch: Launch) -> Option<String> {
    let expected_bytes = expected.row().map_or(0, |row| target.shared_bytes(point.shape.ty, row.j, row.setting));
    let has_form = match expected {
        Candidate::Row(_) | Candidate::Fused(_) => {
            launch.mmq_kernel() == Some(expected.compiled()) && launch.shared_bytes == expected_bytes
        }
        Candidate::Kernel(Kernel::Mmvq, Numbers::NONE) => stock.block.is_none() || launch.pick().block == stock.block,
        Candidate::Kernel(_, numbers) => {
            let is_expected = |(tag, _): (Tag, u32)| numbers.get(tag).is_some() || UPSTREAMS_TAGS.contains(&tag);
            launch.has_numbers_of(expected) && launch.numbers.iter().all(is_expected)
        }
        Candidate::Stock | Candidate::Twin => true,
    };
    let bytes =
        |bytes: u32| if expected_bytes > 0 && bytes > 0 { format!(" with {bytes} bytes") } else { String::new() };
    (!has_form || expected.kernel() != Some(launch.kernel)).then(|| {
        format!(
            "launched {}{} at {point}, where mmq-tune expects {}{}",
            launch.candidate().describe(),
            bytes(launch.shared_bytes),
            expected.describe(),
            bytes(expected_bytes)
        )
    })
}

/// Runs one candidate at a point, beside a module of MMQ or the float kernels.
type Run<'a> = &'a mut dyn FnMut(Point, Option<PathBuf>, Runnable) -> Result<Answer>;

/// The first fault, if there is one.
type Finding = Result<Option<String>>;

pub struct Auditor<'a> {
    pub space: Space<'a>,
    pub ty: QuantType,
    pub tuning: &'a TypeTuning,
    pub build: &'a AuditBuild,
    pub run: Run<'a>,
    /// Those that were right so far.
    pub launches: u32,
}

impl Auditor<'_> {
    /// The number of launches that were right, or the first fault. Each of `points` has what stock picks there.
    pub fn audit(mut self, points: &[(Point, Pick)]) -> Result<Result<u32, String>> {
        let fault = match self.every_row()? {
            None => self.whole_dispatch(points)?,
            fault => fault,
        };
        Ok(fault.map_or(Ok(self.launches), Err))
    }

    /// Has MMQ take every operation, so that a row is seen even where another patch gives its work to another kernel.
    fn every_row(&mut self) -> Finding {
        let Some(module) = self.build.table.as_ref().filter(|_| !self.ty.is_float()) else { return Ok(None) };
        let (space, of_mmq) = (self.space, self.tuning.only(&Patch::OF_MMQ));
        let orders = if space.target.dialect.pairs_share_limit { &FALLBACK_ORDERS[..] } else { &FALLBACK_ORDERS[1..] };
        for order in orders {
            // A copy is loaded anew, with no kernel's limit of shared memory set yet.
            let copy = tempfile::Builder::new()
                .prefix("mmq-tune-")
                .suffix(".so")
                .tempfile_in(module.parent().unwrap_or(Path::new(".")))?;
            std::fs::copy(module, copy.path())?;
            let shapes = order.iter().flat_map(|fallback| shapes(&space, self.ty, *fallback)).collect::<Vec<Shape>>();
            for (shape, n) in iproduct!(shapes, token_counts().collect::<Vec<u32>>()) {
                let point = shape.at(n).with_routing(Routing::Sparse);
                let stock = space.pick_with(&point, Kernel::Mmq);
                let mmq = Runnable { candidate: Candidate::of_kernel(Kernel::Mmq), module: None };
                let answer = (self.run)(point, Some(copy.path().to_owned()), mmq)?;
                if let Some(fault) = self.judge(answer, space.launch(&of_mmq, &point, stock), &point, stock)? {
                    return Ok(Some(fault));
                }
            }
        }
        Ok(None)
    }

    /// Leaves every choice to the patched tree.
    fn whole_dispatch(&mut self, points: &[(Point, Pick)]) -> Finding {
        for &(point, stock) in points {
            let as_the_tree_says = Runnable { candidate: Candidate::Stock, module: self.build.mmvq.clone() };
            let answer = (self.run)(point, self.build.table.clone(), as_the_tree_says)?;
            if let Some(fault) = self.judge(answer, self.space.launch(self.tuning, &point, stock), &point, stock)? {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    fn judge(&mut self, answer: Answer, expected: Candidate, point: &Point, stock: Pick) -> Finding {
        Ok(match answer {
            Answer::Done(outcome) => match outcome.results.into_iter().next() {
                Some(CandidateResult::Passed { launch, .. }) => {
                    self.launches += 1;
                    unexpected(self.space.target, expected, point, stock, launch)
                }
                Some(CandidateResult::Wrong(reason)) => Some(format!("{reason} at {point}")),
                Some(CandidateResult::UnknownKernel) => Some(format!("{UNKNOWN_KERNEL} at {point}")),
                // Upstream does not run this operation on MMQ on this GPU.
                Some(CandidateResult::Unsupported) | None => None,
            },
            Answer::Died { reason, .. } => Some(format!("{reason} at {point}")),
            Answer::OutOfMemory { .. } if self.launches > 0 => None,
            Answer::OutOfMemory { .. } => {
                bail!("too little GPU memory for even a small matmul; free some, or raise --max-memory")
            }
        })
    }
}
