//! A source of invented samples, for testing the search and the decision.

use std::sync::LazyLock;

use anyhow::Result;
use clap::{Args, FromArgMatches};
use mmq_tune::domain::{Audit, Batch, Candidate, Check, Fault, Kernel, Point, QuantType, Resources, Row, Stage};
use mmq_tune::journal::{Job, Record};
use mmq_tune::sweep::Options;
use mmq_tune::tune::{self, Bench, Decision, Evidence, Problem, Request};
use mmq_tune::upstream::tuning::{TypeTuning, stock_row};
use mmq_tune::upstream::{Target, Tree};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

pub static TREE: LazyLock<Tree> = LazyLock::new(|| Tree::open(None).unwrap());

pub fn target(tree: &Tree, arch: &str) -> Target {
    let arch: mmq_tune::upstream::Arch = arch.parse().unwrap();
    Target::new(tree, arch, arch.nominal_limits()).unwrap()
}

/// The job that these flags of `sweep` ask for.
pub fn job(target: &Target, flags: &str) -> Job {
    let matches =
        Options::augment_args(clap::Command::new("sweep").no_binary_name(true)).get_matches_from(flags.split(' '));
    Options::from_arg_matches(&matches).unwrap().with_spec().unwrap().job(&TREE, target, Vec::new()).unwrap()
}

/// What runs: an MMQ row, or another kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Code {
    Row(Row),
    Kernel(Kernel),
}

pub struct ModelGpu<'a> {
    pub target: &'a Target,
    pub ty: QuantType,
    /// The true time in microseconds; `None` for wrong output.
    pub time: &'a dyn Fn(&Point, Code, Stage) -> Option<f64>,
    /// The standard deviation of a sample. Above zero there are drift and outliers too.
    pub noise: f64,
    pub random: Pcg64Mcg,
    pub registers: &'a dyn Fn(Row) -> Resources,
    pub audit_fault: Option<&'a str>,
    pub log: Vec<Record>,
    /// How much of the log there was when scouting ended.
    pub scouted: Option<usize>,
}

impl<'a> ModelGpu<'a> {
    pub fn new(target: &'a Target, time: &'a dyn Fn(&Point, Code, Stage) -> Option<f64>) -> ModelGpu<'a> {
        let registers = &|_| Resources { registers: 60, spills: 0, code: None };
        ModelGpu {
            target,
            ty: "q4_K".parse().unwrap(),
            time,
            noise: 0.0,
            random: Pcg64Mcg::seed_from_u64(0),
            registers,
            audit_fault: None,
            log: Vec::new(),
            scouted: None,
        }
    }

    pub fn sweep(&mut self, job: &Job) -> Decision {
        self.resume(job, &mut Evidence::default())
    }

    pub fn resume(&mut self, job: &Job, evidence: &mut Evidence) -> Decision {
        let problem = Problem::new(self.target, &job.workload, self.ty);
        tune::search(&problem, &job.policy, &job.strategy, evidence, self).unwrap();
        tune::decide(&problem, &job.policy, evidence)
    }

    fn sample(&mut self, us: f64, drift: f64) -> u32 {
        let normal = (0..12).map(|_| self.random.random::<f64>()).sum::<f64>() - 6.0;
        let outlier = if self.noise > 0.0 && self.random.random_bool(0.02) { 1.5 } else { 1.0 };
        (1e3 * us * drift * outlier * (self.noise * normal).exp()) as u32
    }

    fn batch(&mut self, Request { point, stage, direct, candidates }: &Request) -> Record {
        let kernel = if point.n <= 8 { Kernel::Mmvq } else { Kernel::Mmq };
        let stock = if point.n <= 8 { Code::Kernel(kernel) } else { Code::Row(stock_row(self.target, point).unwrap()) };
        let mut batch = Batch { direct: *direct, ..Batch::new(*point, *stage, kernel) };
        let rounds = [0, 0, 3, 8][*stage as usize];
        let drifts: Vec<f64> =
            (0..rounds).map(|round| 1.0 + self.noise * (self.log.len() as f64 + 0.3 * round as f64).sin()).collect();
        for &candidate in [Candidate::Stock].iter().chain(candidates) {
            let code = match candidate {
                Candidate::Stock | Candidate::Twin => stock,
                Candidate::Row(row) => Code::Row(row),
                Candidate::Kernel(other) if other == kernel => {
                    batch.faults.insert(candidate, Fault::Unsupported);
                    continue;
                }
                Candidate::Kernel(other) => Code::Kernel(other),
            };
            match (self.time)(point, code, *stage) {
                Some(us) => {
                    batch.ns.insert(candidate, drifts.iter().map(|drift| self.sample(us, *drift)).collect());
                    batch.checks.insert(candidate, Check { nmse: 1e-5, scratch_bytes: 0 });
                }
                None => _ = batch.faults.insert(candidate, Fault::Failed("left values unwritten".into())),
            }
        }
        self.logged(Record::Batch(batch))
    }

    fn logged(&mut self, record: Record) -> Record {
        self.log.push(record.clone());
        record
    }
}

impl Bench for ModelGpu<'_> {
    fn build(&mut self, rows: &[Row]) -> Result<Vec<Record>> {
        let rows = rows.iter().map(|row| (*row, (self.registers)(*row))).collect();
        Ok(vec![self.logged(Record::Built { ty: self.ty, rows, failed: Default::default() })])
    }

    fn scouting_is_over(&mut self) {
        self.scouted = Some(self.log.len());
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Record>> {
        Ok(requests.iter().map(|request| self.batch(request)).collect())
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Record>> {
        let fault = self.audit_fault.filter(|_| tuning.changes_mmq()).map(str::to_owned);
        Ok(vec![self.logged(Record::Audit(Audit { ty: self.ty, tuning: tuning.mmq_digest(), launches: 1, fault }))])
    }
}
