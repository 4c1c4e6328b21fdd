//! A real compiler and GPU as one type's source of samples. Each record goes to the journal as it is made.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use super::audit;
use super::lab::{Gpu, Lab, Urgency};
use super::plan::Work;
use crate::compile::BuiltRow;
use crate::domain::{Audit, Batch, Candidate, Check, Fault, Kernel, Patch, Point, QuantType, Row, Stage};
use crate::gpu::client::{Answer, Client};
use crate::gpu::protocol::{Arm, ArmResult, Outcome, Task, Timing};
use crate::journal::Record;
use crate::tune::{Bench, Request};
use crate::upstream::Tuning;
use crate::upstream::patch::Patcher;
use crate::upstream::tuning::{ClassTuning, TypeTuning};

/// The limits of upstream's test-backend-ops; the second is for FP4 activations.
const MAX_NMSE: f64 = 5e-4;
const MAX_NMSE_FP4: f64 = 2e-2;

/// A SwiGLU about squares its input, which doubles the relative error.
const GATED_NMSE_FACTOR: f64 = 4.0;

const SCREEN: Timing = Timing { rounds: 3, quiet_rounds: 2, span_us: 150.0, routings: 2, race: true, direct: false };
const CONFIRM: Timing = Timing { rounds: 8, quiet_rounds: 5, span_us: 500.0, routings: 4, race: false, direct: false };
const STOCK_ALONE: Timing = Timing { rounds: 4, quiet_rounds: 2, ..CONFIRM };

pub struct Live<'a> {
    lab: &'a Lab<'a>,
    gpu: &'a Gpu,
    ty: QuantType,
    rows: BTreeMap<Row, BuiltRow>,
    /// The stock table's module, or the float kernels.
    stock: Option<PathBuf>,
    urgency: Urgency,
    pub done: Work,
    pub gpu_time: Duration,
}

impl<'a> Live<'a> {
    pub fn new(lab: &'a Lab, gpu: &'a Gpu, ty: QuantType) -> Live<'a> {
        let urgency = if ty.is_float() { Urgency::Usual } else { Urgency::CoresWait };
        Live {
            lab,
            gpu,
            ty,
            rows: BTreeMap::new(),
            stock: None,
            urgency,
            done: Work::default(),
            gpu_time: Duration::ZERO,
        }
    }

    fn build_stock(&mut self) -> Result<PathBuf> {
        let lab = self.lab;
        if self.ty.is_float() {
            return lab.float_kernels.get(|| lab.builder.float_kernels());
        }
        let (module, rows) = lab.builder.stock_table(self.ty)?;
        self.rows.extend(rows.into_iter().map(|(row, resources)| (row, Ok((module.clone(), resources)))));
        Ok(module)
    }

    /// In a null test, every row is stock's under another name.
    fn real(&self, row: Row) -> Row {
        let stock =
            self.lab.target.stock(self.ty, row.fallback).get(&row.j).filter(|_| self.lab.job.strategy.null_test);
        Row { setting: stock.copied().unwrap_or(row.setting), ..row }
    }

    /// Makes sure of the modules of `rows` and of stock. After a resume, the cache may lack what the journal has.
    fn load(&mut self, rows: impl Iterator<Item = Row>) -> Result<()> {
        self.lab.stop.check()?;
        let (lab, ty, in_stock) = (self.lab, self.ty, self.lab.builder.stock_rows(self.ty));
        let is_missing = |row: &Row| !self.rows.contains_key(row) && !in_stock.contains(row);
        let missing = rows.map(|row| self.real(row)).filter(is_missing).sorted().dedup().collect_vec();
        let progress = |kernels: usize| {
            lab.progress.advance(Work { kernels, timings: 0 });
            lab.stop.check()
        };
        let (stock, built) = std::thread::scope(|scope| {
            let built = scope.spawn(|| lab.builder.rows(ty, &missing, &progress));
            let stock = self.stock.clone().map_or_else(|| self.build_stock(), Ok);
            (stock, built.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        self.stock = Some(stock?);
        self.rows.extend(built?);
        self.done.kernels += missing.len();
        Ok(())
    }

    fn task(&self, point: Point, table: PathBuf, arms: Vec<Arm>) -> Result<Task> {
        let max_nmse = if self.lab.target.native_fp4(self.ty) { MAX_NMSE_FP4 } else { MAX_NMSE };
        Ok(Task {
            point,
            type_id: self.lab.tree.type_info(self.ty)?.id,
            table,
            arms,
            checks: 1,
            outliers: false,
            gated: false,
            max_nmse,
            timing: None,
        })
    }

    fn arm(&self, candidate: Candidate) -> Result<Arm> {
        Ok(match candidate {
            Candidate::Stock | Candidate::Twin => Arm { kernel: None, row: None },
            Candidate::Kernel(kernel) => Arm { kernel: Some(kernel), row: None },
            Candidate::Row(row) => match &self.rows[&self.real(row)] {
                Ok((module, _)) => Arm { kernel: Some(Kernel::Mmq), row: Some((row, module.clone())) },
                Err(complaint) => {
                    bail!("{} {row} compiled when the journal was written, but does not now: {complaint}", self.ty)
                }
            },
        })
    }

    fn ask(&self, client: &mut Client, request: &Request, candidates: &[Candidate]) -> Result<Answer> {
        self.lab.stop.check()?;
        let arms = [Candidate::Stock].iter().chain(candidates).map(|candidate| self.arm(*candidate)).try_collect()?;
        let (checks, timing) = match request.stage {
            Stage::Gate => (2, None),
            Stage::Outliers => (1, None),
            Stage::Screen => (1, Some(SCREEN)),
            Stage::Confirm if candidates.is_empty() => (1, Some(STOCK_ALONE)),
            Stage::Confirm => (3, Some(CONFIRM)),
        };
        let timing = timing.map(|timing| Timing { direct: request.direct, ..timing });
        let task = self.task(request.point, self.stock.clone().context("stock is not built")?, arms)?;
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
    fn run(&self, client: &mut Client, request: &Request, candidates: &[Candidate]) -> Result<Vec<Record>> {
        let skipped = |reason: String| Ok(vec![Record::Skipped { point: request.point, reason }]);
        let (suspect, reason) = match self.ask(client, request, candidates)? {
            Answer::Done(outcome) => return Ok(vec![self.record(request, candidates, outcome)?]),
            Answer::OutOfMemory { missing_bytes } => {
                return skipped(format!("too little GPU memory for {} more", bytesize::ByteSize(missing_bytes)));
            }
            Answer::Died { reason, .. } if candidates.is_empty() => return skipped(format!("stock {reason}")),
            Answer::Died { arm, reason } => {
                (arm.and_then(|arm| arm.checked_sub(1)).or((candidates.len() == 1).then_some(0)), reason)
            }
        };
        let Some(suspect) = suspect else {
            let (first, second) = candidates.split_at(candidates.len() / 2);
            return Ok([self.run(client, request, first)?, self.run(client, request, second)?].concat());
        };
        let others = [&candidates[..suspect], &candidates[suspect + 1..]].concat();
        let mut records = self.run(client, request, &others)?;
        if let Some(Record::Batch(batch)) = records.last_mut() {
            batch.faults.insert(candidates[suspect], Fault::Failed(reason));
        }
        Ok(records)
    }

    fn record(&self, request: &Request, candidates: &[Candidate], outcome: Outcome) -> Result<Record> {
        let point = request.point;
        let stock = match outcome.arms.first() {
            Some(ArmResult::Passed { launch, .. }) => *launch,
            Some(ArmResult::Wrong(reason)) => return Ok(Record::Skipped { point, reason: format!("stock {reason}") }),
            _ => bail!("the worker did not run stock at {point}"),
        };
        if let Some(fault) = audit::unexpected(self.lab.target, &ClassTuning::default(), &point, stock) {
            bail!("stock {fault}; mmq-tune cannot tune a tree that it does not understand");
        }
        let Outcome { arms, direct, unsettled, reading } = outcome;
        let mut batch = Batch { direct, unsettled, reading, ..Batch::new(point, request.stage, stock.kernel) };
        for (&candidate, result) in [Candidate::Stock].iter().chain(candidates).zip(arms) {
            match result {
                ArmResult::Unsupported => _ = batch.faults.insert(candidate, Fault::Unsupported),
                ArmResult::Wrong(reason) => _ = batch.faults.insert(candidate, Fault::Failed(reason)),
                ArmResult::Passed { launch, nmse, ns } => {
                    if let Candidate::Row(row) = candidate {
                        let launched = launch.row.map(|(row, _)| row);
                        anyhow::ensure!(
                            launched == Some(self.real(row)),
                            "the module of {} {row} launched {launched:?}",
                            self.ty
                        );
                    }
                    batch.ns.insert(candidate, ns);
                    if request.stage == Stage::Outliers {
                        batch
                            .checks
                            .insert(candidate, Check { nmse: nmse as f32, scratch_bytes: launch.scratch_bytes });
                    }
                }
            }
        }
        Ok(Record::Batch(batch))
    }

    fn keep(&self, records: Vec<Record>) -> Result<Vec<Record>> {
        // A stop ends the worker and the compilers, for which no candidate is to blame.
        self.lab.stop.check()?;
        records.iter().try_for_each(|record| self.lab.journal.append(record))?;
        Ok(records)
    }

    /// The module of the table as `tuning` leaves it; `None` if the patches do not fit the tree, and so are left out.
    fn tuned_table(&self, tuning: &TypeTuning) -> Result<Option<PathBuf>> {
        let Lab { tree, target, job, builder, .. } = *self.lab;
        let tuning = Tuning::from([(self.ty, tuning.clone())]);
        let patcher = Patcher { tree, target, tuning: &tuning, scope: job.policy.scope };
        let Ok(source) = patcher.edited(&[Patch::Table, Patch::Moe, Patch::Dense]) else { return Ok(None) };
        let built =
            if source.changed.is_empty() { builder.stock_table(self.ty) } else { builder.table(self.ty, source, &[]) };
        Ok(Some(built?.0))
    }
}

impl Bench for Live<'_> {
    fn build(&mut self, wanted: &[Row]) -> Result<Vec<Record>> {
        self.load(wanted.iter().copied())?;
        let (rows, failed) = wanted
            .iter()
            .map(|row| {
                self.rows[&self.real(*row)]
                    .clone()
                    .map(|(_, resources)| (*row, resources))
                    .map_err(|complaint| (*row, complaint))
            })
            .partition_result();
        self.keep(vec![Record::Built { ty: self.ty, rows, failed }])
    }

    fn scouting_is_over(&mut self) {
        self.urgency = Urgency::Usual;
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Record>> {
        let row_of = |candidate: &Candidate| if let Candidate::Row(row) = candidate { Some(*row) } else { None };
        self.load(requests.iter().flat_map(|request| &request.candidates).filter_map(row_of))?;
        let (_turn, mut client) = self.lab.client(self.gpu, self.ty, self.urgency)?;
        let (start, mut records) = (Instant::now(), Vec::new());
        for request in requests {
            records.extend(self.keep(self.run(&mut client, request, &request.candidates)?)?);
            let timings = request.candidates.len().max(1);
            self.done.timings += timings;
            self.lab.progress.advance(Work { kernels: 0, timings });
        }
        self.gpu_time += start.elapsed();
        Ok(records)
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Record>> {
        self.lab.stop.check()?;
        let outcome = match self.tuned_table(tuning).map_err(|error| error.downcast::<crate::compile::Rejected>()) {
            Ok(None) => return Ok(Vec::new()),
            Ok(Some(module)) => {
                let (_turn, mut client) = self.lab.client(self.gpu, self.ty, self.urgency)?;
                let (start, mmq) = (Instant::now(), || vec![Arm { kernel: Some(Kernel::Mmq), row: None }]);
                let mut run = |point: Point, module: PathBuf, gated: bool| {
                    let task = self.task(point, module, mmq())?;
                    let max_nmse = task.max_nmse * if gated { GATED_NMSE_FACTOR } else { 1.0 };
                    client.run(&Task { gated, max_nmse, ..task })
                };
                let outcome = audit::run(self.lab.target, self.ty, tuning, &module, &mut run)?;
                self.gpu_time += start.elapsed();
                outcome
            }
            Err(Ok(complaint)) => Err(format!("does not compile: {complaint}")),
            Err(Err(error)) => return Err(error),
        };
        let (launches, fault) = (outcome.as_ref().copied().unwrap_or(0), outcome.err());
        self.keep(vec![Record::Audit(Audit { ty: self.ty, tuning: tuning.mmq_digest(), launches, fault })])
    }
}
