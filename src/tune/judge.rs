//! What the evidence says of one candidate at one point, and whether more samples could change that.

use super::evidence::Screened;
use super::{Evidence, Problem};
use crate::domain::stats::{Estimate, gain_of};
use crate::domain::{Candidate, Kernel, Pick, Point, TypeTuning};
use crate::levers::{Part, Space};

/// A close call gets more confirmation samples until it has this many.
const MAX_SAMPLES: usize = 32;
/// Screening rules a candidate out only if it is this many standard errors past the allowed loss.
const SCREENING_ERRORS: f64 = 3.0;
/// `mmq-few` and MMF end here. Above it, upstream's pick at one n says much about its pick at the next.
const SMALL_KERNELS_END: u32 = 24;

/// One type on one card.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub space: Space<'a>,
    pub problem: &'a Problem,
    pub evidence: &'a Evidence,
}

/// A change that was not made, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub change: String,
    pub reason: String,
    pub point: Option<Point>,
}

/// Confirmation samples that a decision is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub point: Point,
    pub candidate: Candidate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// More can be measured, so what is unconfirmed is taken on trust, and asked for.
    Exploring,
    /// Only what has been confirmed counts.
    Final,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outlook {
    /// Nothing speaks against it. This is the gain to rank it by, which is screening's.
    Gain(f64),
    /// It loses more than is allowed. The gain is negative.
    Loss(f64),
    /// It has no samples, and can still get some.
    Untimed,
    /// It will get no confirmation samples, but screening shows clearly that it does not lose.
    OnlyScreened(f64),
    /// It will get no confirmation samples, and screening leaves a loss open.
    Unproven,
    /// It is wrong, or cannot run here.
    Unusable,
}

impl Outlook {
    /// `None` without samples.
    pub fn gain(self) -> Option<f64> {
        match self {
            Outlook::Gain(gain) | Outlook::OnlyScreened(gain) | Outlook::Loss(gain) => Some(gain),
            Outlook::Untimed | Outlook::Unproven | Outlook::Unusable => None,
        }
    }
}

impl<'a> Case<'a> {
    /// The points that count, and at which stock has run: those of the workload's shapes, and those that were drawn.
    pub fn measured(self) -> impl Iterator<Item = (Point, Pick)> {
        let counts = move |point: &&Point| self.problem.shapes.contains(&point.shape) || self.evidence.is_drawn(point);
        self.evidence.points.keys().filter(counts).filter_map(move |point| Some((*point, self.evidence.pick(point)?)))
    }

    /// What our merged patches have for this type. It is the baseline of all results.
    pub fn standing(&self) -> &'a TypeTuning {
        self.space.target.standing(self.problem.ty)
    }

    /// What upstream picks at `point`. Until stock has run there, it is a guess.
    pub fn pick(&self, point: &Point) -> Pick {
        self.evidence.pick(point).unwrap_or_else(|| {
            let of_shape = self.evidence.points.range(point.with_n(SMALL_KERNELS_END + 1)..=point.with_n(u32::MAX));
            let nearest =
                of_shape.min_by_key(|(other, _)| other.n.abs_diff(point.n)).filter(|_| point.n > SMALL_KERNELS_END);
            match nearest.and_then(|(_, at)| at.pick) {
                Some(pick) => self.space.pick_with(point, pick.kernel),
                None => self.space.usual_pick(point),
            }
        })
    }

    /// `base` with what another run has decided for `part`, if only that is tried.
    pub fn carried(&self, part: &Part, base: &TypeTuning) -> Option<TypeTuning> {
        Some(self.space.with_changes(self.problem.ty, part, &part.removed_from(base), self.problem.carried.as_ref()?))
    }

    /// Why `candidate` may not be used, whatever its speed.
    pub fn objection(&self, candidate: Candidate) -> Option<Refusal> {
        let refusal = |reason: String, point: Option<Point>| Refusal { change: candidate.describe(), reason, point };
        if let Some(failure) = self.evidence.failed.get(&candidate) {
            return Some(refusal(failure.reason.clone(), Some(failure.point)));
        }
        match self.evidence.built.get(&candidate)? {
            Err(complaint) => Some(refusal(format!("does not compile: {complaint}"), None)),
            Ok(own) => {
                let stock = self.space.stock_kernel(self.problem.ty, candidate);
                let of_stock = stock.and_then(|stock| self.evidence.built.get(&stock)?.as_ref().ok());
                self.space.over_budget(own, of_stock).map(|reason| refusal(reason, None))
            }
        }
    }
}

pub struct Judge<'a> {
    pub case: Case<'a>,
    pub mode: Mode,
    noise: f64,
}

impl<'a> Judge<'a> {
    pub fn new(case: Case<'a>, mode: Mode) -> Judge<'a> {
        Judge { case, mode, noise: case.evidence.screening_noise() }
    }

    pub fn min_gain(&self) -> f64 {
        gain_of(self.case.space.policy.min_gain)
    }

    /// The lowest gain that a point may have.
    pub fn loss_limit(&self) -> f64 {
        gain_of(-self.case.space.policy.max_regression)
    }

    pub fn confirmed(&self, Need { point, candidate }: Need) -> Option<Estimate> {
        self.case.evidence.confirmed(&point, candidate)
    }

    /// Whether a candidate can get more confirmation samples, and has room for them.
    pub fn may_sample(&self, need: Need) -> bool {
        let evidence = self.case.evidence;
        self.mode == Mode::Exploring
            && need.candidate != Candidate::Stock
            && self.confirmed(need).is_none_or(|estimate| estimate.samples < MAX_SAMPLES)
            && !evidence.is_skipped(&need.point)
            && !evidence.trial(&need.point, need.candidate).is_some_and(|trial| trial.exhausted)
    }

    /// Whether it can get more samples, and has none or only ones that leave a loss open.
    pub fn wants_samples(&self, need: Need) -> bool {
        let is_open = |estimate: Estimate| estimate.low < self.loss_limit() && self.loss_limit() <= estimate.high;
        self.may_sample(need) && self.confirmed(need).is_none_or(is_open)
    }

    pub fn outlook(&self, need: Need, stock: Pick) -> Outlook {
        if need.candidate == Candidate::Stock {
            return Outlook::Gain(0.0);
        }
        let trial = self.case.evidence.trial(&need.point, need.candidate);
        if trial.is_some_and(|trial| trial.is_unsupported) || self.is_unusable(need.candidate, stock) {
            return Outlook::Unusable;
        }
        let screened = trial.and_then(|trial| trial.screened());
        match (screened, self.confirmed(need)) {
            (_, Some(confirmed)) if confirmed.gain < self.loss_limit() && !self.wants_samples(need) => {
                Outlook::Loss(confirmed.gain)
            }
            (_, Some(confirmed)) => Outlook::Gain(screened.map_or(confirmed.gain, |screened| screened.median)),
            (Some(screened), None) if self.clearly_loses(screened) => Outlook::Loss(screened.median),
            (Some(screened), None) if self.may_sample(need) => Outlook::Gain(screened.median),
            (None, None) if self.may_sample(need) => Outlook::Untimed,
            (Some(screened), None) if self.clearly_holds(screened) => Outlook::OnlyScreened(screened.median),
            (_, None) => Outlook::Unproven,
        }
    }

    /// BLAS may compute in f16, so it takes over from another kernel only once it has borne outliers.
    fn is_unusable(&self, candidate: Candidate, stock: Pick) -> bool {
        let may_overflow = candidate.is_blas() && !self.case.evidence.has_borne_outliers(candidate);
        self.case.objection(candidate).is_some() || (may_overflow && stock.kernel != Kernel::Blas)
    }

    fn clearly_loses(&self, screened: Screened) -> bool {
        screened.median + self.doubt(screened) < self.loss_limit() && screened.best < self.loss_limit() - self.noise
    }

    fn clearly_holds(&self, screened: Screened) -> bool {
        screened.median - self.doubt(screened) > 0.0
    }

    fn doubt(&self, screened: Screened) -> f64 {
        SCREENING_ERRORS * self.noise / (screened.samples as f64).sqrt()
    }
}

/// A gain as a speedup: `0.93x`.
pub fn times(gain: f64) -> String {
    format!("{:.2}x", gain.exp())
}
