//! All that the search may ask of the levers, for one GPU and one tree.

use super::{ALL, Part, route};
use crate::domain::{Candidate, Kernel, LeverName, Pick, Point, Policy, QuantType, TypeTuning};
use crate::upstream::Target;

/// Up to this n, upstream runs MMVQ unless a tree says otherwise. MMF goes twice as far.
pub const MMVQ_MAX_N: u32 = 8;

#[derive(Clone, Copy)]
pub struct Space<'a> {
    pub target: &'a Target,
    pub policy: &'a Policy,
}

impl Space<'_> {
    pub fn allows(&self, lever: LeverName) -> bool {
        self.policy.levers.contains(&lever)
    }

    pub fn sms(&self) -> u32 {
        self.target.limits.sms
    }

    pub(super) fn mmq_types(&self) -> Vec<QuantType> {
        self.target.types.keys().copied().collect()
    }

    /// In the order in which they are decided.
    pub fn parts(&self) -> Vec<Part> {
        ALL.iter().flat_map(|lever| lever.parts(self)).collect()
    }

    /// What runs at `point` under `tuning`, where the unchanged tree picks `stock`.
    pub fn launch(&self, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
        route::launch(self.target, tuning, point, stock)
    }

    /// The same, but [`Candidate::Stock`] if that is what the unchanged tree runs.
    pub fn candidate(&self, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
        self.as_candidate(self.launch(tuning, point, stock), point, stock)
    }

    pub fn as_candidate(&self, launch: Candidate, point: &Point, stock: Pick) -> Candidate {
        if launch == self.launch(&TypeTuning::STOCK, point, stock) { Candidate::Stock } else { launch }
    }

    /// What upstream picks if `kernel` runs `point`.
    pub fn pick_with(&self, point: &Point, kernel: Kernel) -> Pick {
        let (target, shape) = (self.target, point.shape);
        let can_fuse = kernel == Kernel::Mmq && target.can_fuse(&shape);
        let row = target.select(shape.ty, false, target.stock(shape.ty, false), point.n).filter(|_| can_fuse);
        Pick { kernel, fused: row.is_some_and(|row| route::fusion_is_efficient(target, point, row)) }
    }

    /// What upstream usually picks, for a point that has not run yet.
    pub fn usual_pick(&self, point: &Point) -> Pick {
        let kernel = match (point.shape.ty.is_float(), point.n) {
            (false, ..=MMVQ_MAX_N) => Kernel::Mmvq,
            (false, _) => Kernel::Mmq,
            (true, n) if n <= 2 * MMVQ_MAX_N => Kernel::Mmf,
            (true, _) => Kernel::Blas,
        };
        self.pick_with(point, kernel)
    }
}
