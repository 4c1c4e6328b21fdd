//! What a tuning does at each point, by the confirmation samples.

use super::{Case, Evidence};
use crate::domain::stats::{self, Estimate, Term};
use crate::domain::{Block, Candidate, Kernel, Point, TypeTuning};

/// What runs, on one side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Side {
    pub launch: Candidate,
    /// MMVQ's, where that is known.
    pub block: Option<Block>,
    pub us: f64,
}

impl Side {
    pub fn kernel(self) -> Kernel {
        self.launch.kernel().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PointResult {
    pub point: Point,
    pub base: Side,
    pub tuned: Side,
    pub estimate: Estimate,
}

impl PointResult {
    /// Both sides run the same code.
    pub fn unchanged(&self) -> bool {
        self.base.launch == self.tuned.launch
    }

    pub fn tflops(&self, side: Side) -> f64 {
        self.point.flops() / side.us / 1e6
    }
}

/// `tuning` against the standing one. `None` if the point, or what either runs there, has no confirmation samples.
/// Where a journal has none for a model's point and can get none, screening stands in, and the report says so.
pub fn at(case @ Case { space, problem, evidence }: &Case, tuning: &TypeTuning, point: Point) -> Option<PointResult> {
    let (stock, us) = (evidence.pick(&point)?, evidence.points.get(&point)?.stock_ns()? / 1e3);
    let over_bare = |candidate: Candidate| {
        let screened = || evidence.screened_estimate(&point, candidate).filter(|_| problem.reported.contains(&point));
        evidence.confirmed(&point, candidate).or_else(screened)
    };
    let [old, new] = [case.standing(), tuning].map(|tuning| space.candidate(tuning, &point, stock));
    let after = over_bare(new)?;
    let (before, estimate) = match old {
        Candidate::Stock => (Estimate::default(), after),
        _ if old == new => (after, Estimate::default()),
        _ => over_bare(old).map(|before| (before, stats::between(before, after)))?,
    };
    let side = |tuning: &TypeTuning, us: f64| {
        let launch = space.launch(tuning, &point, stock);
        let stock_block = stock.block.filter(|_| launch.kernel() == Some(Kernel::Mmvq));
        Side { launch, block: launch.block().or(stock_block), us }
    };
    let (base, tuned) = (side(case.standing(), us * (-before.gain).exp()), side(tuning, us * (-after.gain).exp()));
    Some(PointResult { point, base, tuned, estimate })
}

/// The gain in the summed time of results that each run so many times.
pub fn total(results: &[(f64, PointResult)]) -> Estimate {
    let term = |(runs, result): &(f64, PointResult)| Term {
        time: runs * result.base.us,
        before: Estimate::default(),
        after: result.estimate,
    };
    stats::combined(&results.iter().map(term).collect::<Vec<Term>>())
}

/// The least gain of all that was confirmed at `point`.
pub fn worst_tried(evidence: &Evidence, point: &Point) -> Option<Estimate> {
    let confirmed = evidence.points.get(point)?.trials.values().filter_map(|trial| trial.confirmed());
    confirmed.min_by(|a, b| a.gain.total_cmp(&b.gain))
}

/// How far stock is from itself at each point where it was timed twice, as gains without sign.
pub fn noise(evidence: &Evidence) -> impl Iterator<Item = f64> {
    evidence.points.values().filter_map(|at| Some(at.trials.get(&Candidate::Twin)?.confirmed()?.gain.abs()))
}

/// What simple rules give up, against giving every point the fastest candidate that it has tried.
pub struct Ceiling {
    /// The speed of the models under the rules, as a share of the speed under the best choice per point.
    pub kept: f64,
    /// The point at which the most time is left, with its best candidate and that one's gain over the rules' choice.
    pub largest: Option<(Point, Candidate, f64)>,
}

/// Both sides go by screening, where there is any. The best of many short samples is a little too good, so `kept`
/// errs on the low side.
pub fn ceiling(Case { space, problem, evidence }: &Case, tuning: &TypeTuning) -> Ceiling {
    let (mut best_time, mut chosen_time, mut largest, mut most_left) = (0.0, 0.0, None, 0.0);
    for (point, weight) in problem.model_weights(evidence) {
        let Some(stock) = evidence.pick(&point) else { continue };
        let gain_of = |candidate: Candidate| {
            let screened = evidence.screened(&point, candidate).map(|screened| screened.median);
            Some((candidate, screened.or(evidence.confirmed(&point, candidate).map(|estimate| estimate.gain))?))
        };
        let Some((_, chosen)) = gain_of(space.candidate(tuning, &point, stock)) else { continue };
        let tried = evidence.points[&point]
            .trials
            .keys()
            .filter(|one| **one != Candidate::Twin && !evidence.failed.contains_key(one));
        let Some((winner, best)) = tried.filter_map(|one| gain_of(*one)).max_by(|a, b| a.1.total_cmp(&b.1)) else {
            continue;
        };
        let (with_best, with_chosen) = (weight * (-best).exp(), weight * (-chosen).exp());
        best_time += with_best;
        chosen_time += with_chosen;
        if with_chosen - with_best > most_left {
            (most_left, largest) = (with_chosen - with_best, Some((point, winner, best - chosen)));
        }
    }
    Ceiling { kept: if chosen_time > 0.0 { best_time / chosen_time } else { 1.0 }, largest }
}
