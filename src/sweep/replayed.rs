//! A sweep whose samples come from a recording: the real search, decision and output, with no GPU.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use super::recording::{self, Replay};
use super::{Options, conclude};
use crate::domain::{QuantType, Row};
use crate::journal::{Header, Job, Journal, Record, Run};
use crate::tune::{self, Bench, Evidence, Problem, Request};
use crate::upstream::tuning::TypeTuning;
use crate::upstream::{Target, Tree, patch};

/// Keeps what a bench hands out, for the replay's own journal.
struct Copying<'a> {
    bench: Replay<'a>,
    records: Vec<Record>,
}

impl Copying<'_> {
    fn copy(&mut self, records: Vec<Record>) -> Vec<Record> {
        self.records.extend(records.iter().cloned());
        records
    }
}

impl Bench for Copying<'_> {
    fn build(&mut self, rows: &[Row]) -> Result<Vec<Record>> {
        self.bench.build(rows).map(|records| self.copy(records))
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Record>> {
        self.bench.measure(requests).map(|records| self.copy(records))
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Record>> {
        self.bench.audit(tuning).map(|records| self.copy(records))
    }
}

/// The recording that `options` name, with its tree and target, and what they ask of it.
pub fn prepare(options: &Options, arguments: Vec<String>) -> Result<(Run, Tree, Target, Job)> {
    let full = options.clone().with_spec()?;
    let recording = full.replay.clone().flatten().map_or_else(recording::bundled, |path| Run::open(&path))?;
    let card = &recording.header.card;
    if let Some(arch) = full.arch.filter(|arch| *arch != card.arch) {
        bail!(
            "--arch is {arch}, but the recording is of an {} ({}); leave --arch out, or pass a run of that GPU to --replay",
            card.arch,
            card.name
        );
    }
    let tree = conclude::measured_tree(&recording, full.llama_cpp.as_deref(), &Default::default())?;
    let target = Target::new(&tree, card.arch, card.limits)?;
    let mut job = full.job(&tree, &target, arguments)?;

    let recorded = recording.by_type.keys().join(", ");
    let (present, absent): (Vec<QuantType>, Vec<QuantType>) =
        job.workload.types.iter().partition(|ty| recording.by_type.contains_key(ty));
    ensure!(
        !present.is_empty() && (absent.is_empty() || full.named_types().is_none()),
        "the recording has no {}; choose --types among {recorded}",
        absent.iter().join(", ")
    );
    if !options.names_workload() {
        job.workload = recording.job()?.workload.clone();
    }
    job.workload.keep_types(&present);
    Ok((recording, tree, target, job))
}

pub fn sweep(options: Options, arguments: Vec<String>) -> Result<conclude::Written> {
    let (recording, tree, target, job) = prepare(&options, arguments)?;
    let options = options.with_spec()?;
    ensure!(options.confirm.is_empty(), "--confirm measures, which a replay cannot; leave one of the two out");
    let mut policy = job.policy.clone();
    patch::drop_unfit(&tree, &target, policy.scope, &mut policy.levers);
    let search = |ty: &QuantType| {
        let mut bench = Copying { bench: Replay::new(&recording, *ty), records: Vec::new() };
        tune::search(
            &Problem::new(&target, &job.workload, *ty),
            &policy,
            &job.strategy,
            &mut Evidence::default(),
            &mut bench,
        )?;
        bench.records.push(Record::Done { ty: *ty, job: job.digest(*ty), gpu_seconds: 0.0 });
        Ok(bench.records)
    };
    let records: Vec<Vec<Record>> = job.own_types().par_iter().map(search).collect::<Result<_>>()?;
    let has_samples = |record: &Record| matches!(record, Record::Batch(batch) if !batch.ns.is_empty());
    ensure!(
        records.is_empty() || records.iter().flatten().any(has_samples),
        "the recording has none of these points; leave out --model, --shape and --ubatch to replay its own"
    );

    let is_measured = |folder: &Path| {
        folder.join(crate::journal::file::FILE_NAME).metadata().is_ok_and(|file| file.len() > 0)
            && !Run::open(folder).is_ok_and(|run| run.header.replay)
    };
    let mut out = options.out_dir(target.arch);
    if options.out.is_none() && is_measured(&out) {
        out.as_mut_os_string().push("-replay");
    }
    let (journal, earlier) = Journal::lock(&out)?;
    ensure!(
        earlier.is_none_or(|run| run.header.replay),
        "{} holds a measured run, which a replay never overwrites; choose another folder with --out",
        out.display()
    );
    journal.keep(None)?;
    let start = [Record::Header(Header { replay: true, ..recording.header.clone() }), Record::Job(job.clone())];
    start.iter().chain(records.iter().flatten()).try_for_each(|record| journal.append(record))?;
    conclude::finish(&Run::open(&out)?, &tree, &out)
}
