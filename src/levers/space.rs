//! All that the search may ask of the levers, for one GPU and one tree.

use super::{ALL, Part, reach, route};
use crate::domain::{Candidate, Family, Kernel, LeverName, MAX_SMALL_N, Pick, Point, Policy, QuantType, TypeTuning};
use crate::upstream::Target;

#[derive(Clone, Copy)]
pub struct Space<'a> {
    pub target: &'a Target,
    pub policy: &'a Policy,
}

impl Space<'_> {
    pub fn allows(&self, lever: LeverName) -> bool {
        self.policy.levers.contains(&lever)
    }

    pub fn tunes_mmvq(&self, ty: QuantType) -> bool {
        self.allows(LeverName::Mmvq) && self.target.small_batches.types.contains(&ty)
    }

    pub fn sms(&self) -> u32 {
        self.target.limits.sms
    }

    pub(super) fn mmq_types(&self) -> Vec<QuantType> {
        self.target.types.keys().copied().collect()
    }

    /// In the order in which they are decided.
    pub fn parts(&self) -> Vec<Part> {
        let last = ALL.iter().flat_map(|lever| lever.last_parts(self));
        ALL.iter().flat_map(|lever| lever.parts(self)).chain(last).map(closed_in_kind).collect()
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
        Pick { kernel, fused: row.is_some_and(|row| route::fusion_is_efficient(target, point, row)), block: None }
    }

    /// What upstream usually picks, for a point that has not run yet.
    pub fn usual_pick(&self, point: &Point) -> Pick {
        let (ty, thresholds) = (point.shape.ty, self.target.small_batches.thresholds.get(&point.shape.ty));
        let kernel = match thresholds {
            Some(thresholds) => thresholds.kernel(point),
            // MMF goes twice as far as MMVQ.
            None if ty.is_float() && point.n <= 2 * MAX_SMALL_N => Kernel::Mmf,
            None if !ty.is_float() && point.is_small_batch() => Kernel::Mmvq,
            None => Kernel::Mmq,
        };
        let with_mmq = self.pick_with(point, Kernel::Mmq);
        match kernel {
            Kernel::Mmq if !self.target.types.contains_key(&ty) => self.pick_with(point, Kernel::Blas),
            // Experts fuse in MMQ before `mmq-few` is asked.
            Kernel::MmqFew if point.family() == Family::Moe && with_mmq.fused => with_mmq,
            _ => self.pick_with(point, kernel),
        }
    }
}

/// `part` without the kinds of operation that its patch leaves to stock.
fn closed_in_kind(part: Part) -> Part {
    let Part { patch, reaches, .. } = part;
    let reaches = move |point: &Point, stock: Pick| reach::reaches_kind(patch, point, stock) && reaches(point, stock);
    Part { reaches: Box::new(reaches), ..part }
}
