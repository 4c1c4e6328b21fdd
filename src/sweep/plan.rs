//! What a job will build and time, worked out with no GPU.

use std::time::Duration;

use crate::domain::{Lever, QuantType, Row};
use crate::journal::Job;
use crate::tune::space::Space;
use crate::tune::{Evidence, Problem};
use crate::upstream::Target;

// What an H100 host showed. The share of higher occupancies depends on registers, which only the compiler knows.
const KERNELS_PER_FIRST_ROW: [f64; 2] = [0.68, 5.4];
const FINALISTS_PER_KEY: [f64; 2] = [2.5, 30.0];
const DISPATCH_TIMINGS_PER_SERIES: usize = 50;
const CORE_SECONDS_PER_KERNEL: f64 = 3.7;
const CORE_SECONDS_PER_TABLE: f64 = 170.0;
const HARNESS_SECONDS: f64 = 90.0;
const GPU_SECONDS_PER_TIMING: f64 = 0.0035;

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Work {
    pub kernels: usize,
    /// One candidate at one point, checked and sampled.
    pub timings: usize,
}

impl std::ops::Add for Work {
    type Output = Work;

    fn add(self, other: Work) -> Work {
        Work { kernels: self.kernels + other.kernels, timings: self.timings + other.timings }
    }
}

pub struct TypePlan {
    pub ty: QuantType,
    /// Stock's rows in reach, and each legal geometry at occupancy 1.
    pub first_rows: Vec<Row>,
    pub expected: Work,
}

/// The candidates of `problem` if MMQ runs wherever it usually does.
pub fn space<'a>(problem: &'a Problem, job: &'a Job) -> Space<'a> {
    let nothing_seen = Evidence::default();
    let points: Vec<_> =
        problem.points.iter().filter(|point| problem.runs_mmq(&nothing_seen, point)).copied().collect();
    Space::new(problem, &job.policy.levers, &job.strategy, &points)
}

pub fn of_type(target: &Target, job: &Job, ty: QuantType) -> TypePlan {
    let problem = Problem::new(target, &job.workload, ty);
    let (space, mode) = (space(&problem, job), usize::from(job.strategy.exhaustive));
    let first_rows = space.first_rows();
    let kernels = (first_rows.len() as f64 * KERNELS_PER_FIRST_ROW[mode]) as usize;
    let keys: usize = space.reach.values().map(|reach| reach.all().count()).sum();
    let dispatch = if job.policy.levers.contains(&Lever::Dispatch) {
        DISPATCH_TIMINGS_PER_SERIES * problem.series.len()
    } else {
        0
    };
    let timings = 12 * kernels + (keys as f64 * FINALISTS_PER_KEY[mode]) as usize + 2 * problem.points.len() + dispatch;
    TypePlan { ty, first_rows, expected: Work { kernels, timings } }
}

/// With an empty cache and an H100. Compiling and timing overlap, once the harness is built.
pub fn expected_time(plans: &[TypePlan], cores: usize) -> Duration {
    let total = plans.iter().fold(Work::default(), |sum, plan| sum + plan.expected);
    let compiling =
        (total.kernels as f64 * CORE_SECONDS_PER_KERNEL + plans.len() as f64 * CORE_SECONDS_PER_TABLE) / cores as f64;
    let timing = total.timings as f64 * GPU_SECONDS_PER_TIMING;
    Duration::from_secs_f64(HARNESS_SECONDS + compiling.max(timing) + compiling.min(timing) / plans.len().max(1) as f64)
}
