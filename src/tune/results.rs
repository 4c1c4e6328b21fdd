//! What a tuning does at each point, by the confirmation samples alone.

use super::{Evidence, Problem};
use crate::domain::stats::{self, Estimate};
use crate::domain::{Candidate, Kernel, Point, Row};
use crate::upstream::tuning::{TypeTuning, stock_row};

/// What runs, on one side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Side {
    pub kernel: Kernel,
    pub row: Option<Row>,
    pub us: f64,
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
        (self.base.kernel, self.base.row) == (self.tuned.kernel, self.tuned.row)
    }

    pub fn tflops(&self, side: Side) -> f64 {
        self.point.flops() / side.us / 1e6
    }
}

/// `None` if the point, or what `tuning` runs there, has no confirmation samples.
pub fn at(problem: &Problem, evidence: &Evidence, tuning: &TypeTuning, point: Point) -> Option<PointResult> {
    let at = evidence.points.get(&point)?;
    let (stock, us) = (at.kernel?, at.stock_ns()? / 1e3);
    let kernel = tuning.dispatch.iter().find(|rule| rule.covers(&point)).map_or(stock, |rule| rule.kernel);
    let base = Side { kernel: stock, row: stock_row(problem.target, &point).filter(|_| stock == Kernel::Mmq), us };
    let row = tuning.class(&point).row(problem.target, &point).filter(|_| kernel == Kernel::Mmq);
    let candidate = match row {
        _ if (kernel, row) == (base.kernel, base.row) => Candidate::Stock,
        Some(row) => Candidate::Row(row),
        None => Candidate::Kernel(kernel),
    };
    let estimate = evidence.confirmed(&point, candidate, false)?;
    Some(PointResult { point, base, tuned: Side { kernel, row, us: us * (-estimate.gain).exp() }, estimate })
}

/// The gain in the summed time of results that each run so many times.
pub fn total(results: &[(f64, PointResult)]) -> Estimate {
    stats::combined(
        &results
            .iter()
            .map(|(runs, result)| (runs * result.base.us, Estimate::default(), result.estimate))
            .collect::<Vec<_>>(),
    )
}

/// How far stock is from itself at each point where it was timed twice, as gains without sign.
pub fn noise(evidence: &Evidence) -> impl Iterator<Item = f64> {
    evidence.points.values().filter_map(|at| Some(at.trials.get(&Candidate::Twin)?.confirmed(false)?.gain.abs()))
}
