//! A sweep whose samples come from a recording: the real search, decision and output, with no GPU.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::recording::{self, Replay};
use super::{Options, conclude, plan};
use crate::domain::{Batch, Candidate, Draw, Observation, QuantType};
use crate::journal::{Header, Job, Journal, Record, Run, file};
use crate::levers::{self, Space, Stock};
use crate::tune::{self, AuditRequest, Bench, Evidence, Problem, Request, Search};
use crate::upstream::{Arch, Sources, Target};

/// Keeps what a bench hands out, for the replay's own journal.
struct Copying<'a> {
    bench: Replay<'a>,
    copies: Vec<Observation>,
}

impl Copying<'_> {
    fn copy(&mut self, observations: Vec<Observation>) -> Vec<Observation> {
        self.copies.extend(observations.iter().cloned());
        observations
    }
}

impl Bench for Copying<'_> {
    fn build(&mut self, kernels: &[Candidate]) -> Result<Vec<Observation>> {
        self.bench.build(kernels).map(|observations| self.copy(observations))
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>> {
        self.bench.measure(requests).map(|observations| self.copy(observations))
    }

    fn draw(&mut self, draw: Draw) -> Result<Vec<Observation>> {
        self.bench.draw(draw).map(|observations| self.copy(observations))
    }

    fn audit(&mut self, request: &AuditRequest) -> Result<Vec<Observation>> {
        self.bench.audit(request).map(|observations| self.copy(observations))
    }
}

/// All that the search of the job's types takes from `recording`.
fn search(recording: &Run, space: Space, job: &Job) -> Result<Vec<Observation>> {
    let types = job.own_types();
    let mut benches =
        types.iter().map(|ty| Copying { bench: Replay::new(recording, *ty), copies: Vec::new() }).collect_vec();
    let mut searches = Vec::new();
    for (ty, bench) in types.iter().zip(&mut benches) {
        let problem = Problem::new(&job.workload, &job.strategy, *ty);
        searches.push(Search { space, problem, strategy: &job.strategy, evidence: Evidence::default(), bench });
    }
    tune::run_in_turn(&mut searches, &plan::lineup(space, job))?;
    tune::settle(&mut searches)?;
    Ok(benches.into_iter().flat_map(|bench| bench.copies).collect())
}

/// The recording that `options` name, with its tree and target, and what they ask of it.
pub fn prepare(options: &Options, arguments: Vec<String>) -> Result<(Run, Stock, Target, Job)> {
    let recording = options.replay.clone().flatten().map_or_else(recording::bundled, |path| Run::open(&path))?;
    ensure!(!recording.is_null_test(), "the recording is a null test, whose rows are stock under other names");
    let card = &recording.header.card;
    if let Some(arch) = options.arch.filter(|arch| *arch != card.arch) {
        bail!(
            "--arch is {arch}, but the recording is of an {} ({}); leave --arch out, or pass a run of that GPU to --replay",
            card.arch,
            card.name
        );
    }
    let tree = conclude::measured_tree(
        &recording,
        options.llama_cpp.as_deref(),
        options.cache.as_deref(),
        &Default::default(),
    )?;
    let stock = Stock::new(tree);
    let target = stock.target(card.arch, card.limits)?;
    let mut job = options.job(&stock.bare, &target, arguments)?;
    job.commit = stock.found.commit.clone().or(recording.job()?.commit.clone());

    let recorded = recording.by_type.keys().join(", ");
    let (present, absent): (Vec<QuantType>, Vec<QuantType>) =
        job.workload.types.iter().partition(|ty| recording.by_type.contains_key(ty));
    ensure!(
        !present.is_empty() && !absent.iter().any(|ty| options.names_type(*ty)),
        "the recording has no {}; choose --types among {recorded}",
        absent.iter().join(", ")
    );
    if options.takes_recorded_workload() {
        job.workload = recording.job()?.workload.clone();
    } else {
        job.workload.keep_kinds_of(&recording.job()?.workload);
    }
    job.workload.keep_types(&present);
    Ok((recording, stock, target, job))
}

/// By default, a replay goes beside a measured run.
fn out_dir(options: &Options, arch: Arch) -> PathBuf {
    let mut out = options.out_dir(arch);
    if options.out.is_none() && file::has_journal(&out) && !Run::open(&out).is_ok_and(|run| run.header.replay) {
        out.as_mut_os_string().push("-replay");
    }
    out
}

pub fn sweep(options: Options, arguments: Vec<String>) -> Result<conclude::Written> {
    let (recording, Stock { found: tree, bare, .. }, target, job) = prepare(&options, arguments)?;
    ensure!(options.confirm.is_empty(), "--confirm measures, which a replay cannot; leave one of the two out");
    ensure!(!job.strategy.null_test, "--null-test measures, which a replay cannot; leave one of the two out");
    let out = out_dir(&options, target.arch);
    options.check_folder(&out)?;
    let policy = levers::usable(&bare, &target, &job.policy).0;
    let observations = search(&recording, Space { target: &target, policy: &policy }, &job)?;
    let asked = job.workload.reported_points();
    let is_timed = |batch: &Batch| asked.contains(&batch.point) && !batch.ns.is_empty();
    ensure!(
        job.own_types().is_empty() || observations.iter().filter_map(Observation::batch).any(is_timed),
        "the recording has none of these points; leave out --model, --shape and --ubatch to replay its own"
    );

    let (journal, earlier) = Journal::lock(&out)?;
    ensure!(
        earlier.as_ref().is_none_or(|run| run.header.replay),
        "{} holds a measured run, which a replay never overwrites; choose another folder with --out",
        out.display()
    );
    let earlier = super::stored::earlier(earlier.as_ref(), &tree, &out)?;
    journal.keep(None)?;
    let sources = Sources {
        kernel_files: tree.sources().read_by(target.arch, &tree).kernel_files,
        ..recording.header.sources.clone()
    };
    let start =
        [Record::Header(Header { replay: true, sources, ..recording.header.clone() }), Record::Job(job.clone())];
    let done = job.own_types().into_iter().map(|ty| Record::Done { ty, job: job.digest(ty), gpu_seconds: 0.0 });
    start
        .into_iter()
        .chain(observations.into_iter().map(Record::Observed))
        .chain(done)
        .try_for_each(|record| journal.append(&record))?;
    conclude::finish(&Run::open(&out)?, &tree, &out, earlier)
}
