//! A real compiler and GPU as one type's source of samples. Each observation goes to the journal as it is made.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::audit::{self, Auditor};
use super::plan::Work;
use super::running::{Gpu, Sweep, Urgency};
use crate::compile::{BuiltRow, Rejected};
use crate::domain::{
    Audit, Batch, Candidate, Check, Draw, Fault, MAX_EXTRA_MEBIBYTES, Observation, Point, QuantType, Stage, TypeTuning,
};
use crate::gpu::client::{Answer, Client};
use crate::gpu::protocol::{CandidateResult, Outcome, Runnable, Task, Timing};
use crate::journal::Record;
use crate::tune::{AuditRequest, Bench, Request, tuning_key};

/// The limits of upstream's test-backend-ops; the second is for FP4 activations.
const MAX_NMSE: f64 = 5e-4;
const MAX_NMSE_FP4: f64 = 2e-2;

/// A SwiGLU about squares its input, which doubles the relative error.
const GATED_NMSE_FACTOR: f64 = 4.0;

const SCREEN: Timing = Timing { rounds: 3, quiet_rounds: 2, span_us: 150.0, routings: 2, race: true };
const CONFIRM: Timing = Timing { rounds: 8, quiet_rounds: 4, span_us: 250.0, routings: 4, race: false };
const STOCK_ALONE: Timing = Timing { rounds: 4, quiet_rounds: 2, ..CONFIRM };

type BuiltRows = BTreeMap<Candidate, BuiltRow>;

pub struct Live<'a, 'env> {
    threads: &'a Scope<'a, 'env>,
    sweep: &'a Sweep<'a>,
    gpu: &'a Gpu,
    ty: QuantType,
    rows: BuiltRows,
    /// Kernels that have been asked for, and may not be done.
    compiling: Option<ScopedJoinHandle<'a, Result<BuiltRows>>>,
    /// Once it is built: the stock table's module, or the float kernels. A type that only MMVQ runs has neither.
    stock: Option<PathBuf>,
    urgency: Urgency,
    pub done: Work,
    pub gpu_time: Duration,
}

impl<'a, 'env> Live<'a, 'env> {
    pub fn new(threads: &'a Scope<'a, 'env>, sweep: &'a Sweep, gpu: &'a Gpu, ty: QuantType) -> Live<'a, 'env> {
        let urgency = if ty.is_float() { Urgency::Usual } else { Urgency::CoresWait };
        Live {
            threads,
            sweep,
            gpu,
            ty,
            rows: BTreeMap::new(),
            compiling: None,
            stock: None,
            urgency,
            done: Work::default(),
            gpu_time: Duration::ZERO,
        }
    }

    fn load_stock(&mut self) -> Result<()> {
        let sweep = self.sweep;
        if self.ty.is_float() {
            self.stock = Some(sweep.float_kernels.get(|| sweep.builder.float_kernels())?);
        } else if self.stock.is_none() && sweep.space.target.types.contains_key(&self.ty) {
            let (module, rows) = sweep.builder.stock_table(self.ty)?;
            self.rows.extend(rows.into_iter().map(|(row, resources)| (row, Ok((module.clone(), resources)))));
            self.stock = Some(module);
        }
        Ok(())
    }

    /// If the module of MMVQ's blocks does not compile, takes those out of `requests`, and says so of each.
    fn refuse_unbuilt_blocks(&self, requests: &mut [Request]) -> Result<Vec<Observation>> {
        let asked = requests.iter().flat_map(|request| &request.candidates).copied();
        let blocks = asked.filter(|candidate| candidate.block().is_some()).unique().collect_vec();
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        let Err(complaint) = self.sweep.mmvq_blocks(self.ty)? else { return Ok(Vec::new()) };
        requests.iter_mut().for_each(|request| request.candidates.retain(|candidate| !blocks.contains(candidate)));
        let failed = blocks.into_iter().map(|block| (block, complaint.clone())).collect();
        self.keep(vec![Observation::Built { ty: self.ty, rows: BTreeMap::new(), failed }])
    }

    /// The kernel that runs for `candidate`. In a null test, every row is stock's under another name.
    fn real(&self, candidate: Candidate) -> Candidate {
        let stock = self.sweep.space.stock_kernel(self.ty, candidate).filter(|_| self.sweep.job.strategy.null_test);
        stock.unwrap_or(candidate).compiled()
    }

    /// The kernels of `candidates` that have no module yet.
    fn missing(&self, candidates: &[Candidate]) -> Vec<Candidate> {
        let in_stock = self.sweep.builder.stock_kernels(self.ty);
        let is_missing = |kernel: &Candidate| {
            kernel.row().is_some() && !self.rows.contains_key(kernel) && !in_stock.contains(kernel)
        };
        candidates.iter().map(|candidate| self.real(*candidate)).filter(is_missing).sorted().dedup().collect()
    }

    fn start_to_compile(&mut self, candidates: &[Candidate]) {
        let (sweep, ty, missing) = (self.sweep, self.ty, self.missing(candidates));
        let progress = move |kernels: usize| {
            sweep.progress.advance(Work { kernels, timings: 0 });
            sweep.stop.check()
        };
        self.done.kernels += missing.len();
        self.compiling = Some(self.threads.spawn(move || sweep.builder.rows(ty, &missing, &progress)));
    }

    fn wait_for_compilers(&mut self) -> Result<()> {
        if let Some(thread) = self.compiling.take() {
            self.rows.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(())
    }

    /// Makes sure of the modules of `candidates` and of stock. After a resume, the cache may lack what the journal has.
    fn load(&mut self, candidates: &[Candidate]) -> Result<()> {
        self.sweep.stop.check()?;
        if self.missing(candidates).is_empty() {
            return self.load_stock();
        }
        self.wait_for_compilers()?;
        self.start_to_compile(candidates);
        self.load_stock()?;
        self.wait_for_compilers()
    }

    fn task(&self, point: Point, table: Option<PathBuf>, runnables: Vec<Runnable>) -> Result<Task> {
        let of_type = if self.sweep.space.target.native_fp4(self.ty) { MAX_NMSE_FP4 } else { MAX_NMSE };
        let max_nmse = of_type * if point.shape.op.is_gated() { GATED_NMSE_FACTOR } else { 1.0 };
        let type_id = self.sweep.tree.type_info(self.ty)?.id;
        Ok(Task { point, type_id, table, runnables, checks: 1, outliers: false, max_nmse, timing: None })
    }

    fn runnable(&self, candidate: Candidate) -> Result<Runnable> {
        if candidate.block().is_some() {
            return Ok(Runnable { candidate, module: self.sweep.mmvq_blocks(self.ty)?.ok() });
        }
        match self.rows.get(&self.real(candidate)) {
            None => Ok(Runnable { candidate, module: None }),
            Some(Ok((module, _))) => Ok(Runnable { candidate, module: Some(module.clone()) }),
            Some(Err(complaint)) => {
                bail!("{} {candidate} compiled when the journal was written, but does not now: {complaint}", self.ty)
            }
        }
    }

    fn ask(&self, client: &mut Client, request: &Request, candidates: &[Candidate]) -> Result<Answer> {
        self.sweep.stop.check()?;
        let runnables =
            [Candidate::Stock].iter().chain(candidates).map(|candidate| self.runnable(*candidate)).try_collect()?;
        let (checks, timing) = match request.stage {
            Stage::FirstCheck => (2, None),
            Stage::Outliers => (1, None),
            Stage::Screen => (1, Some(SCREEN)),
            Stage::Confirm if candidates.is_empty() => (1, Some(STOCK_ALONE)),
            Stage::Confirm => (2, Some(CONFIRM)),
        };
        let task = self.task(request.point, self.stock.clone(), runnables)?;
        let task = Task { checks, timing, outliers: request.stage == Stage::Outliers, ..task };
        match client.run(&task)? {
            // A fresh worker holds nothing of earlier points.
            Answer::OutOfMemory { .. } => {
                client.restart();
                client.run(&task)
            }
            answer => Ok(answer),
        }
    }

    /// A candidate that kills the worker costs that candidate alone, and only once stock has passed on the same point.
    fn run(&self, client: &mut Client, request: &Request, candidates: &[Candidate]) -> Result<Vec<Observation>> {
        let skipped = |reason: String| Ok(vec![Observation::Skipped { point: request.point, reason }]);
        let (suspect, reason) = match self.ask(client, request, candidates)? {
            Answer::Done(outcome) => return Ok(vec![self.observation(request, candidates, outcome)?]),
            Answer::OutOfMemory { missing_bytes } => {
                return skipped(format!("too little GPU memory for {} more", bytesize::ByteSize(missing_bytes)));
            }
            Answer::Died { reason, .. } if candidates.is_empty() => return skipped(format!("stock {reason}")),
            Answer::Died { suspect, reason } => {
                (suspect.and_then(|index| index.checked_sub(1)).or((candidates.len() == 1).then_some(0)), reason)
            }
        };
        let Some(suspect) = suspect else {
            let (first, second) = candidates.split_at(candidates.len() / 2);
            return Ok([self.run(client, request, first)?, self.run(client, request, second)?].concat());
        };
        let others = [&candidates[..suspect], &candidates[suspect + 1..]].concat();
        let mut observations = self.run(client, request, &others)?;
        if let Some(Observation::Batch(batch)) = observations.last_mut() {
            batch.faults.insert(candidates[suspect], Fault::Failed(reason));
        }
        Ok(observations)
    }

    fn observation(&self, request: &Request, candidates: &[Candidate], outcome: Outcome) -> Result<Observation> {
        let point = request.point;
        let stock = match outcome.results.first() {
            Some(CandidateResult::Passed { launch, .. }) => *launch,
            Some(CandidateResult::Wrong(reason)) => {
                let suspect = crate::compile::as_suspect(self.sweep.compiler);
                return Ok(Observation::Skipped { point, reason: format!("stock {reason}; {suspect}") });
            }
            Some(CandidateResult::UnknownKernel) => bail!(
                "stock {} at {point}; try a newer mmq-tune or an older tree, or leave {} out of --types",
                audit::UNKNOWN_KERNEL,
                self.ty
            ),
            _ => bail!("the worker did not run stock at {point}"),
        };
        let expected = self.sweep.space.launch(&TypeTuning::STOCK, &point, stock.pick());
        if let Some(fault) = audit::unexpected(self.sweep.space.target, expected, &point, stock.pick(), stock) {
            bail!("stock {fault}; mmq-tune cannot tune a tree that it does not understand");
        }
        let Outcome { results, direct, unsettled, reading } = outcome;
        let mut batch = Batch { direct, unsettled, reading, ..Batch::new(point, request.stage, stock.pick()) };
        let most_bytes = stock.scratch_bytes + (u64::from(MAX_EXTRA_MEBIBYTES) << 20);
        for (&candidate, result) in [Candidate::Stock].iter().chain(candidates).zip(results) {
            match result {
                CandidateResult::Unsupported => _ = batch.faults.insert(candidate, Fault::Unsupported),
                CandidateResult::Wrong(reason) => _ = batch.faults.insert(candidate, Fault::Failed(reason)),
                CandidateResult::UnknownKernel => {
                    batch.faults.insert(candidate, Fault::Failed(audit::UNKNOWN_KERNEL.into()));
                }
                CandidateResult::Passed { launch, .. } if launch.scratch_bytes > most_bytes => {
                    batch.faults.insert(candidate, Fault::Unsupported);
                }
                CandidateResult::Passed { launch, nmse, ns } => {
                    let launched = launch.mmq_kernel();
                    ensure!(
                        candidate.row().is_none() || launched == Some(self.real(candidate)),
                        "the module of {} {candidate} launched {launched:?}",
                        self.ty
                    );
                    batch.ns.insert(candidate, ns);
                    if request.stage == Stage::Outliers {
                        batch
                            .checks
                            .insert(candidate, Check { nmse: nmse as f32, scratch_bytes: launch.scratch_bytes });
                    }
                }
            }
        }
        Ok(Observation::Batch(batch))
    }

    fn keep(&self, observations: Vec<Observation>) -> Result<Vec<Observation>> {
        // A stop ends the worker and the compilers, for which no candidate is to blame.
        self.sweep.stop.check()?;
        observations
            .iter()
            .try_for_each(|observation| self.sweep.journal.append(&Record::Observed(observation.clone())))?;
        Ok(observations)
    }
}

impl Bench for Live<'_, '_> {
    fn build(&mut self, kernels: &[Candidate]) -> Result<Vec<Observation>> {
        self.load(kernels)?;
        let (mut rows, mut failed) = (BTreeMap::new(), BTreeMap::new());
        for &kernel in kernels {
            match self.rows[&self.real(kernel)].clone() {
                Ok((_, resources)) => _ = rows.insert(kernel, resources),
                Err(complaint) => _ = failed.insert(kernel, complaint),
            }
        }
        self.keep(vec![Observation::Built { ty: self.ty, rows, failed }])
    }

    fn scouting_is_over(&mut self, last: &[Candidate]) {
        self.urgency = Urgency::Usual;
        self.start_to_compile(last);
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>> {
        self.load(&requests.iter().flat_map(|request| &request.candidates).copied().collect_vec())?;
        let mut requests = requests.to_vec();
        let mut observations = self.refuse_unbuilt_blocks(&mut requests)?;
        let (_turn, mut client) = self.sweep.client(self.gpu, self.ty, self.urgency, &self.sweep.harness()?);
        let start = Instant::now();
        for request in &requests {
            observations.extend(self.keep(self.run(&mut client, request, &request.candidates)?)?);
            let timings = request.candidates.len().max(1);
            self.done.timings += timings;
            self.sweep.progress.advance(Work { kernels: 0, timings });
        }
        self.gpu_time += start.elapsed();
        Ok(observations)
    }

    fn draw(&mut self, draw: Draw) -> Result<Vec<Observation>> {
        self.keep(vec![Observation::Draw(draw)])
    }

    fn audit(&mut self, request: &AuditRequest) -> Result<Vec<Observation>> {
        self.sweep.stop.check()?;
        let tuning = request.tuning_of(self.ty);
        let built = self.sweep.build_for_audit(self.ty, &request.tuning);
        let outcome = match built.map_err(|error| error.downcast::<Rejected>()) {
            Ok(build) => {
                let (_turn, mut client) = self.sweep.client(self.gpu, self.ty, self.urgency, &build.harness);
                let start = Instant::now();
                let run = &mut |point: Point, table: Option<PathBuf>, runnable: Runnable| {
                    client.run(&self.task(point, table, vec![runnable])?)
                };
                let auditor = Auditor { space: self.sweep.space, ty: self.ty, tuning, build: &build, run, launches: 0 };
                let outcome = auditor.audit(&request.points)?;
                self.gpu_time += start.elapsed();
                let suspect = (*tuning == TypeTuning::STOCK).then(|| crate::compile::as_suspect(self.sweep.compiler));
                outcome.map_err(|fault| itertools::join([fault].into_iter().chain(suspect), "; "))
            }
            Err(Ok(complaint)) => Err(format!("does not compile: {complaint}")),
            Err(Err(error)) => return Err(error),
        };
        let (launches, fault) = (outcome.as_ref().copied().unwrap_or(0), outcome.err());
        self.keep(vec![Observation::Audit(Audit { ty: self.ty, tuning: tuning_key(tuning), launches, fault })])
    }
}
