//! Picks the few points on which all of a key's rows are tried, and the rows that go on from there.

use itertools::Itertools;

use crate::domain::stats::mean;
use crate::domain::{Candidate, Point, Policy, Row, select};
use crate::tune::space::{self, Hope, Key, Space};
use crate::tune::{Evidence, Problem};
use crate::upstream::tuning::Width;

const DENSE_SCOUTS: usize = 3;
const SHARED_MOE_SCOUTS: usize = 2;
const OWN_SCOUTS: usize = 4;

/// A higher occupancy can make up a loss of this much.
const RECOVERABLE: f64 = -0.2;

/// A row for the shared table that loses this much more than is allowed at a scout will be refused anyway.
const HOPELESS: f64 = -0.02;

const SHARED_FINALISTS: usize = 2;
const OWN_FINALISTS: usize = 3;

/// The scouts of one key.
pub struct Scouts {
    /// For the shared table, where a row must lose nowhere.
    shared: Vec<Point>,
    /// For MoE's own rows, where the fastest wins.
    own: Vec<Point>,
}

/// Up to `count` of the points, evenly spread from the least work to the most.
fn spread(points: impl Iterator<Item = Point>, count: usize) -> Vec<Point> {
    let sorted = points.sorted_by(|a, b| a.flops().total_cmp(&b.flops())).collect_vec();
    (0..count)
        .filter_map(|index| sorted.get(index * sorted.len().saturating_sub(1) / (count - 1)).copied())
        .dedup()
        .collect()
}

impl Scouts {
    pub fn new(space: &Space, (fallback, j): Key, tunes_table: bool) -> Scouts {
        let of_class = || space.reach.iter().filter(move |(point, _)| point.fallback() == fallback);
        let natural = |moe: bool| {
            of_class()
                .filter(move |(point, reach)| tunes_table && point.moe.is_some() == moe && reach.natural.contains(&j))
                .map(|(point, _)| *point)
        };
        let shared = [spread(natural(false), DENSE_SCOUTS), spread(natural(true), SHARED_MOE_SCOUTS)].concat();

        let in_reach = || of_class().filter(|(_, reach)| reach.own.contains(&j));
        let typical = in_reach().filter(|(point, reach)| {
            select(reach.own.iter().copied(), Width::Mean { percent: 200 }.of(point)) == Some(j)
        });
        let mut own = spread(typical.map(|(point, _)| *point), OWN_SCOUTS);
        if own.is_empty() {
            own = spread(in_reach().map(|(point, _)| *point), OWN_SCOUTS);
        }
        Scouts { shared, own }
    }

    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.shared.iter().chain(&self.own).copied().unique()
    }

    /// The geometries worth trying at other J and higher occupancies.
    pub fn promising(&self, problem: &Problem, evidence: &Evidence, rows: &[Row]) -> Vec<(Row, Hope)> {
        let shared = rank(problem, evidence, &self.shared, rows).into_iter().filter(|score| score.worst > RECOVERABLE);
        let count = if space::is_charted(problem.target) { 1 } else { 2 };
        let own = rank(problem, evidence, &self.own, rows).into_iter().take(count).map(|score| (score.row, Hope::Own));
        shared.take(count).map(|score| (score.row, Hope::Shared)).chain(own).collect()
    }

    /// The rows to try on every point that the shared table brings to this key.
    pub fn shared_finalists(&self, problem: &Problem, policy: &Policy, evidence: &Evidence, rows: &[Row]) -> Vec<Row> {
        let slack = 2.0 * evidence.screening_noise();
        let ranked = rank(problem, evidence, &self.shared, rows).into_iter();
        ranked
            .filter(|score| score.worst > HOPELESS - policy.max_regression / 100.0 - slack && score.mean > -slack)
            .take(SHARED_FINALISTS)
            .map(|score| score.row)
            .collect()
    }

    /// The rows to try on every point that MoE's own rows bring to this key. A fallback row must match the
    /// size of its twin without fallback, so there the best of each size goes on too.
    pub fn own_finalists(&self, problem: &Problem, evidence: &Evidence, rows: &[Row]) -> Vec<Row> {
        let ranked = rank(problem, evidence, &self.own, rows).into_iter().map(|score| score.row).collect_vec();
        let of_each_size = ranked
            .iter()
            .filter(|row| row.fallback && problem.target.dialect.pairs_share_limit)
            .unique_by(|row| row.setting.i);
        ranked.iter().take(OWN_FINALISTS).chain(of_each_size).copied().unique().collect()
    }
}

struct Score {
    row: Row,
    mean: f64,
    /// At the scout where its best sample is lowest.
    worst: f64,
}

/// The rows that were screened on all of `points`, best first.
fn rank(problem: &Problem, evidence: &Evidence, points: &[Point], rows: &[Row]) -> Vec<Score> {
    let score = |row: &Row| {
        let gain = |point: &Point| match problem.candidate(evidence, point, *row) {
            Candidate::Stock => Some((0.0, 0.0)),
            candidate => {
                evidence.trial(point, candidate).and_then(|trial| Some((trial.screened()?.0, trial.best_screened()?)))
            }
        };
        let (gains, best): (Vec<f64>, Vec<f64>) = points.iter().map(gain).collect::<Option<_>>()?;
        Some(Score { row: *row, worst: best.into_iter().reduce(f64::min)?, mean: mean(gains) })
    };
    rows.iter().filter_map(score).sorted_by(|a, b| b.mean.total_cmp(&a.mean)).collect()
}
