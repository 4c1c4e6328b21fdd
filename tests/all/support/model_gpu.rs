//! A source of invented samples, for testing the search and the decision.

use std::sync::LazyLock;

use anyhow::Result;
use clap::{Args, FromArgMatches};
use mmq_tune::domain::{
    Audit, Batch, Candidate, Check, Draw, Family, Fault, Kernel, Observation, Point, QuantType, Resources, Row, Rule,
    Stage, TypeTuning, Value,
};
use mmq_tune::journal::Job;
use mmq_tune::levers::{self, Space};
use mmq_tune::sweep::{Options, plan};
use mmq_tune::tune::{self, AuditRequest, Bench, Decision, Evidence, Problem, Request, Search};
use mmq_tune::upstream::{Target, Tree};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

pub static TREE: LazyLock<Tree> = LazyLock::new(|| Tree::open(None).unwrap());

pub fn target(tree: &Tree, arch: &str) -> Target {
    let arch: mmq_tune::upstream::Arch = arch.parse().unwrap();
    Target::new(tree, arch, arch.nominal_limits()).unwrap()
}

/// The job that these flags of `sweep` ask for, with the levers that work on the tree.
pub fn job_on(tree: &Tree, target: &Target, flags: &str) -> Job {
    let command = Options::augment_args(clap::Command::new("sweep").no_binary_name(true));
    let options = Options::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap();
    let job = options.with_spec().unwrap().job(tree, target, Vec::new()).unwrap();
    Job { policy: levers::usable(tree, target, &job.policy).0, ..job }
}

pub fn job(target: &Target, flags: &str) -> Job {
    job_on(&TREE, target, flags)
}

pub fn rules<'a>(tuning: &'a TypeTuning, knob: &str) -> &'a [Rule] {
    tuning.rules_of(levers::knob_named(knob).unwrap().name)
}

/// Of each of a knob's rules, in words.
pub fn conditions(tuning: &TypeTuning, knob: &str) -> Vec<String> {
    rules(tuning, knob).iter().map(Rule::describe_conditions).collect()
}

pub fn values(tuning: &TypeTuning, knob: &str) -> Vec<Value> {
    rules(tuning, knob).iter().map(|rule| rule.value).collect()
}

/// The true time of what is launched, in microseconds; `None` for wrong output.
pub type Time<'a> = &'a (dyn Fn(&Point, Candidate, Stage) -> Option<f64> + Sync);

#[derive(Clone, Copy)]
pub struct ModelGpu<'a> {
    pub target: &'a Target,
    pub time: Time<'a>,
    /// The standard deviation of a sample. Above zero there are drift and outliers too.
    pub noise: f64,
    pub seed: u64,
    pub registers: &'a (dyn Fn(Row) -> Resources + Sync),
    pub audit_fault: Option<&'a str>,
    /// From this n, stock gives dense matrices to BLAS.
    pub blas_from: u32,
}

/// One type's sweep.
pub struct Swept {
    pub decision: Decision,
    pub log: Vec<Observation>,
    /// How much of the log there was when scouting ended.
    pub scouted: usize,
}

impl<'a> ModelGpu<'a> {
    pub fn new(target: &'a Target, time: Time<'a>) -> ModelGpu<'a> {
        let registers = &|_| Resources { registers: 60, spills: 0, code: None };
        ModelGpu { target, time, noise: 0.0, seed: 0, registers, audit_fault: None, blas_from: u32::MAX }
    }

    /// The decision for a job of one type.
    pub fn sweep(self, job: &Job) -> Decision {
        self.resume(job, &[]).remove(0).decision
    }

    /// Sweeps each type of the job, given what has been observed `earlier`.
    pub fn resume(self, job: &Job, earlier: &[Observation]) -> Vec<Swept> {
        let space = Space { target: self.target, policy: &job.policy };
        let random = Pcg64Mcg::seed_from_u64(self.seed);
        let bench = |&ty| ModelBench { gpu: self, space, ty, random: random.clone(), log: Vec::new(), scouted: 0 };
        let mut benches: Vec<ModelBench> = job.workload.types.iter().map(bench).collect();
        let mut searches = Vec::new();
        for bench in &mut benches {
            let problem = Problem::new(&job.workload, &job.strategy, bench.ty);
            let evidence = Evidence::new(earlier.iter().filter(|observation| observation.ty() == problem.ty));
            searches.push(Search { space, problem, strategy: &job.strategy, evidence, bench });
        }
        tune::run_in_turn(&mut searches, &plan::lineup(space, job)).unwrap();
        tune::settle(&mut searches).unwrap();
        let decisions = tune::decide(&searches.iter().map(|search| vec![search.case()]).collect::<Vec<_>>());
        let of_types = benches.into_iter().zip(decisions);
        of_types.map(|(ModelBench { log, scouted, .. }, decision)| Swept { decision, log, scouted }).collect()
    }
}

struct ModelBench<'a> {
    gpu: ModelGpu<'a>,
    space: Space<'a>,
    ty: QuantType,
    random: Pcg64Mcg,
    log: Vec<Observation>,
    scouted: usize,
}

impl ModelBench<'_> {
    fn sample(&mut self, us: f64, drift: f64) -> u32 {
        let normal = (0..12).map(|_| self.random.random::<f64>()).sum::<f64>() - 6.0;
        let outlier = if self.gpu.noise > 0.0 && self.random.random_bool(0.02) { 1.5 } else { 1.0 };
        (1e3 * us * drift * outlier * (self.gpu.noise * normal).exp()) as u32
    }

    fn batch(&mut self, Request { point, stage, candidates }: &Request) -> Observation {
        let takes_blas = point.family() == Family::Dense && point.n >= self.gpu.blas_from;
        let pick = if takes_blas { self.space.pick_with(point, Kernel::Blas) } else { self.space.usual_pick(point) };
        let stock = self.space.launch(&TypeTuning::STOCK, point, pick);
        let mut batch = Batch::new(*point, *stage, pick);
        let rounds = [0, 0, 3, 8][*stage as usize];
        let phase = self.log.len() as f64;
        let drifts: Vec<f64> =
            (0..rounds).map(|round| 1.0 + self.gpu.noise * (phase + 0.3 * f64::from(round)).sin()).collect();
        for &candidate in [Candidate::Stock].iter().chain(candidates) {
            let launch = if candidate.kernel().is_none() { stock } else { candidate };
            match (self.gpu.time)(point, launch, *stage) {
                Some(us) => {
                    batch.ns.insert(candidate, drifts.iter().map(|drift| self.sample(us, *drift)).collect());
                    batch.checks.insert(candidate, Check { nmse: 1e-5, scratch_bytes: 0 });
                }
                None => _ = batch.faults.insert(candidate, Fault::Failed("left values unwritten".into())),
            }
        }
        self.logged(Observation::Batch(batch))
    }

    fn logged(&mut self, observation: Observation) -> Observation {
        self.log.push(observation.clone());
        observation
    }
}

impl Bench for ModelBench<'_> {
    fn build(&mut self, kernels: &[Candidate]) -> Result<Vec<Observation>> {
        let rows = kernels.iter().map(|kernel| (*kernel, (self.gpu.registers)(kernel.row().unwrap()))).collect();
        Ok(vec![self.logged(Observation::Built { ty: self.ty, rows, failed: Default::default() })])
    }

    fn scouting_is_over(&mut self, _: &[Candidate]) {
        self.scouted = self.log.len();
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>> {
        Ok(requests.iter().map(|request| self.batch(request)).collect())
    }

    fn draw(&mut self, draw: Draw) -> Result<Vec<Observation>> {
        Ok(vec![self.logged(Observation::Draw(draw))])
    }

    fn audit(&mut self, request: &AuditRequest) -> Result<Vec<Observation>> {
        let tuning = request.tuning_of(self.ty);
        let fault = self.gpu.audit_fault.filter(|_| *tuning != TypeTuning::STOCK).map(str::to_owned);
        let audit = Audit { ty: self.ty, tuning: tune::tuning_key(tuning), launches: 1, fault };
        Ok(vec![self.logged(Observation::Audit(audit))])
    }
}
