//! What a job will build and time, worked out with no GPU.

use std::time::Duration;

use itertools::Itertools;

use crate::domain::{Candidate, QuantType};
use crate::journal::Job;
use crate::levers::Space;
use crate::tune::{Case, Evidence, Lineup, Problem, Race, carried_kernels, races};

// What an H100 host showed. The share of higher occupancies depends on registers, which only the compiler knows.
const SEARCH: Breadth = Breadth { kernels_per_first_row: 0.88, finalists_per_race: 2.5 };
const FOLLOWING: Breadth = Breadth { kernels_per_first_row: 0.3, finalists_per_race: 1.0 };
const EXHAUSTIVE: Breadth = Breadth { kernels_per_first_row: 5.4, finalists_per_race: 30.0 };
const TIMINGS_PER_KERNEL: usize = 12;
const TIMINGS_PER_POINT: usize = 5;
const CORE_SECONDS_PER_KERNEL: f64 = 2.2;
const CORE_SECONDS_PER_TABLE: f64 = 110.0;
const HARNESS_SECONDS: f64 = 25.0;
const FINISHED_TABLE_SECONDS: f64 = 17.0;
const GPU_SECONDS_PER_TIMING: f64 = 0.003;

/// How much a strategy tries.
struct Breadth {
    kernels_per_first_row: f64,
    finalists_per_race: f64,
}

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
    /// It tries only the rows that the sweep's leaders come to.
    pub follows: bool,
    /// Stock's rows in reach, and each legal geometry at occupancy 1.
    pub first_kernels: Vec<Candidate>,
    pub expected: Work,
}

/// The races of a type's rows, if MMQ runs wherever it usually does.
pub fn usual_races<'a>(space: Space<'a>, problem: &Problem) -> Vec<Race<'a>> {
    races(&Case { space, problem, evidence: &Evidence::default() }, space)
}

pub fn lineup(space: Space, job: &Job) -> Lineup {
    Lineup::new(space, &job.workload, &job.strategy, &job.own_types())
}

/// A plan for each of the job's types, in the sweep's order.
pub fn of_types(space: Space, job: &Job) -> Vec<TypePlan> {
    let Lineup { followers, .. } = lineup(space, job);
    job.own_types().into_iter().map(|ty| estimate(space, job, ty, followers.contains(&ty))).collect()
}

/// The plan of a type that is searched in full.
pub fn of_type(space: Space, job: &Job, ty: QuantType) -> TypePlan {
    estimate(space, job, ty, false)
}

fn estimate(space: Space, job: &Job, ty: QuantType, follows: bool) -> TypePlan {
    let problem = Problem::new(&job.workload, &job.strategy, ty);
    if problem.carried.is_some() {
        let kernels = carried_kernels(&Case { space, problem: &problem, evidence: &Evidence::default() });
        let first_kernels = kernels.into_iter().sorted().dedup().collect_vec();
        let expected = Work { kernels: first_kernels.len(), timings: TIMINGS_PER_POINT * problem.points.len() };
        return TypePlan { ty, follows, first_kernels, expected };
    }
    let races = usual_races(space, &problem);
    let breadth = match (job.strategy.exhaustive, follows) {
        (true, _) => EXHAUSTIVE,
        (false, true) => FOLLOWING,
        (false, false) => SEARCH,
    };
    let of_races =
        races.iter().flat_map(|race| race.first_kernels(&job.strategy).into_iter().chain(race.stock_kernel()));
    let first_kernels = of_races.sorted().dedup().collect_vec();
    let kernels = (first_kernels.len() as f64 * breadth.kernels_per_first_row) as usize;
    let reached: usize = races.iter().map(|race| race.points.len()).sum();
    let timings = TIMINGS_PER_KERNEL * kernels
        + (reached as f64 * breadth.finalists_per_race) as usize
        + TIMINGS_PER_POINT * problem.points.len();
    TypePlan { ty, follows, first_kernels, expected: Work { kernels, timings } }
}

/// With an empty cache and an H100. Compiling and timing overlap, once the harness is built and until the finished tables are.
pub fn expected_time(plans: &[TypePlan], cores: usize) -> Duration {
    let total = plans.iter().fold(Work::default(), |sum, plan| sum + plan.expected);
    let compiling =
        (total.kernels as f64 * CORE_SECONDS_PER_KERNEL + plans.len() as f64 * CORE_SECONDS_PER_TABLE) / cores as f64;
    let timing = total.timings as f64 * GPU_SECONDS_PER_TIMING;
    let searching = compiling.max(timing) + compiling.min(timing) / plans.len().max(1) as f64;
    Duration::from_secs_f64(HARNESS_SECONDS + searching + FINISHED_TABLE_SECONDS)
}
