//! A sweep on real GPUs.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use super::lab::{Gpu, Lab, Shared};
use super::live::Live;
use super::plan::{self, TypePlan, Work};
use super::progress::Progress;
use super::stop::Stop;
use super::{Options, conclude};
use crate::cache::Root;
use crate::children;
use crate::compile::{self, Builder};
use crate::domain::QuantType;
use crate::gpu::devices;
use crate::journal::record::FORMAT;
use crate::journal::{Card, Header, Job, Journal, Record, Run, file};
use crate::levers::{self, Space};
use crate::tune::{self, Evidence, Problem, Search};
use crate::turns::lock;
use crate::upstream::{Repository, Target, Tree};

/// While one type is timed, the others compile. The earlier a type, the sooner it gets a core or the GPU.
/// More of them keep the cores busier, but the first is done later, which counts when time is short.
fn types_per_gpu(options: &Options) -> usize {
    let most = if options.budget.is_some() { 3 } else { 12 };
    (options.jobs() * 3 / 4).clamp(2, most)
}

/// Measures what the journal lacks, writes the outputs, and returns their folder and a summary.
/// Nothing is written until the tree, the GPU, the compiler and the workload have been found in order.
pub fn sweep(options: Options, arguments: Vec<String>) -> Result<conclude::Written> {
    let tree = tree_to_measure(&options)?;
    sweep_tree(options, tree, arguments)
}

/// The same, once [`tree_to_measure`] has found the tree.
pub fn sweep_tree(options: Options, tree: Tree, arguments: Vec<String>) -> Result<conclude::Written> {
    let stop = Stop::new(options.budget);
    // The user's input is checked first, so that a mistake in it shows on any machine.
    let any_arch = options.arch.map_or_else(|| "sm_90".parse(), Ok)?;
    options.job(&tree, &Target::new(&tree, any_arch, any_arch.nominal_limits())?, Vec::new())?;

    let devices = devices::choose(options.arch, &options.devices(), compile::build_hip_probe)?;
    let (device, arch) = (&devices[0], devices[0].arch()?);
    let target = Target::new(&tree, arch, device.limits)?;
    let job = options.job(&tree, &target, arguments)?;
    options.check_folder(&options.out_dir(arch))?;
    let compiler = compile::find_compiler(arch.vendor())?;
    let cache = Root::open(options.cache.as_deref())?;
    let builder = Builder::new(
        levers::instrumented(&tree, &target)?,
        &target,
        &*compiler,
        &cache,
        job.own_types(),
        options.jobs(),
    )?;
    let card = Card {
        name: device.name.clone(),
        arch,
        driver: device.driver.clone(),
        limits: device.limits,
        bandwidth: device.bandwidth,
        overridden_from: device.overridden_from(),
    };
    let tool = env!("CARGO_PKG_VERSION").to_owned();
    let header = Header {
        format: FORMAT,
        tool,
        card,
        compiler: compiler.version().to_owned(),
        sources: tree.sources().read_by(arch, &tree),
        replay: false,
    };

    let peers = options.peers(&header)?;
    if tree.root.is_none() {
        crate::note(&format!("note: {}", header.sources.age_of_bundled()));
    }
    let (policy, left_out) = levers::usable(&tree, &target, &job.policy);
    left_out.iter().for_each(|lever| crate::note(&lever.to_string()));
    let space = Space { target: &target, policy: &policy };

    let out = options.out_dir(arch);
    let (journal, mut earlier) = open_journal(&out, header, &job, options.fresh)?;
    if earlier.jobs.last() != Some(&job) {
        journal.append(&Record::Job(job.clone()))?;
        earlier.push(Record::Job(job.clone()));
    }
    let own = job.own_types();
    let pending =
        own.iter().filter(|ty| !earlier.is_done(&job, **ty) || peers.iter().any(|run| run.by_type.contains_key(ty)));
    let plans = pending.map(|ty| plan::of_type(space, &job, *ty)).collect_vec();
    let samples = children::scratch()?;
    let lab = Lab {
        options: &options,
        tree: &tree,
        space,
        job: &job,
        peers: &peers,
        compiler: &*compiler,
        builder: &builder,
        journal: &journal,
        progress: Progress::new(plans.iter().fold(Work::default(), |sum, plan| sum + plan.expected)),
        stop: &stop,
        samples: samples.path(),
        gpus: devices.iter().cloned().map(Gpu::new).collect(),
        reserved: Default::default(),
        harness: Shared::default(),
        float_kernels: Shared::default(),
        mmvq_blocks: own.iter().map(|ty| (*ty, Default::default())).collect(),
    };
    let (done, all) = (own.iter().filter(|ty| earlier.is_done(&job, **ty)).count(), own.len());
    lab.progress.say(&format!(
        "{}, {}; {done} of {all} types are in the journal",
        devices.iter().join("; "),
        compiler.version()
    ));
    search_all(&lab, &earlier, &plans)?;
    drop(earlier);
    // A stop makes whatever is running fail, which is no fault.
    settle_all(&lab, &Run::open(&out)?).or_else(|error| if stop.requested() { Ok(()) } else { Err(error) })?;
    drop(lab);

    let run = Run::open(&out)?;
    if !own.is_empty() && !own.iter().any(|ty| run.is_done(&job, *ty)) {
        bail!(
            "stopped before any type was done; the same command resumes from {}",
            out.join(file::FILE_NAME).display()
        );
    }
    Ok(conclude::Written { interrupted: stop.interrupted(), ..conclude::finish(&run, &tree, &out)? })
}

/// A sweep that resumes stays with the commit that it began on, wherever the branch that it names is now.
pub fn tree_to_measure(options: &Options) -> Result<Tree> {
    let named = options.llama_cpp.as_deref().and_then(Repository::named).filter(|_| !options.fresh);
    let begun_on = |named: Repository| {
        let of_device = || devices::choose(None, &options.devices(), compile::build_hip_probe).ok()?[0].arch().ok();
        let earlier = Run::open(&options.out_dir(options.arch.or_else(of_device)?)).ok()?;
        earlier.job().ok()?.commit.clone().filter(|commit| commit.repository == named)
    };
    let Some(commit) = named.and_then(begun_on) else { return options.tree() };
    crate::note(&format!("staying with {commit}; --fresh takes the newest"));
    Tree::at_commit(&commit, options.cache.as_deref())
}

/// The folder's journal, ready for more records of `header`'s kind, and what it holds already.
fn open_journal(out: &Path, header: Header, job: &Job, fresh: bool) -> Result<(Journal, Run)> {
    let (journal, earlier) = Journal::lock(out)?;
    // A replay's journal is only a copy, and one without records has nothing to lose.
    let mut earlier = earlier.filter(|run| !run.header.replay && !run.by_type.is_empty());
    // A compressed journal is not written to, and so needs no copy.
    if earlier.take_if(|_| fresh).is_some() && file::in_folder(out) == out.join(file::FILE_NAME) {
        let mut names = (1..).map(|number: u32| out.join(format!("run-{number}.jsonl")));
        let aside: PathBuf = names.find(|path| !path.exists()).context("no name is free")?;
        std::fs::copy(out.join(file::FILE_NAME), &aside)
            .with_context(|| format!("cannot write {}", aside.display()))?;
        crate::note(&format!("the earlier journal is now {}", aside.display()));
    }
    let difference = |run: &Run| match run.header.difference(&header) {
        None if !run.others.is_empty() => Some("of several cards".into()),
        None if job.strategy.null_test && !run.is_null_test() => Some("that is no null test".into()),
        difference => difference,
    };
    if let Some(difference) = earlier.as_ref().and_then(difference) {
        bail!(
            "{} holds a run {difference}; pass --fresh to set its journal aside, or choose another folder with --out",
            out.display()
        );
    }
    match &mut earlier {
        // An older journal does not have the card's bandwidth.
        Some(run) if run.stored_format < FORMAT || run.header.card.bandwidth < header.card.bandwidth => {
            run.header.card.bandwidth = header.card.bandwidth;
            journal.replace(run)?;
        }
        kept => journal.keep(kept.as_ref())?,
    }
    if earlier.is_none() {
        journal.append(&Record::Header(header.clone()))?;
    }
    Ok((journal, earlier.unwrap_or_else(|| Run::new(header))))
}

fn search_all(lab: &Lab, earlier: &Run, plans: &[TypePlan]) -> Result<()> {
    let (queue, failure) = (Mutex::new(plans.iter()), Mutex::new(None));
    let next = || lock(&queue).next();
    let work = |gpu: &Gpu, first: &TypePlan| {
        let result = [first]
            .into_iter()
            .chain(std::iter::from_fn(|| next().map(|plan| plan as &TypePlan)))
            .try_for_each(|plan| search_one(lab, gpu, earlier, plan));
        if let Some(error) = result.err().filter(|_| lab.stop.fail()) {
            *lock(&failure) = Some(error);
        }
    };
    std::thread::scope(|scope| {
        // Nothing can be timed without the harness, so it starts first.
        let mut threads = Vec::from_iter((!plans.is_empty()).then(|| scope.spawn(|| drop(lab.harness()))));
        let gpus = lab.gpus.iter().cycle().take(lab.gpus.len() * types_per_gpu(lab.options));
        let firsts = gpus.zip(&mut *lock(&queue)).collect_vec();
        threads.extend(firsts.into_iter().map(|(gpu, first)| scope.spawn(|| work(gpu, first))));
        watch(lab, &threads);
    });
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
}

fn search<'a>(lab: &'a Lab, run: &Run, ty: QuantType, bench: &'a mut Live) -> Search<'a> {
    let (problem, evidence) =
        (Problem::new(&lab.job.workload, &lab.job.strategy, ty), Evidence::new(run.observations(ty)));
    Search { space: lab.space, problem, strategy: &lab.job.strategy, evidence, bench }
}

/// Pools the rules of the types that are done, and audits their finished tables.
fn settle_all(lab: &Lab, run: &Run) -> Result<()> {
    lab.stop.check()?;
    let done = lab.job.own_types().into_iter().filter(|ty| run.is_done(lab.job, *ty)).collect_vec();
    let mut benches = done.iter().zip(lab.gpus.iter().cycle()).map(|(ty, gpu)| Live::new(lab, gpu, *ty)).collect_vec();
    let mut searches = done.iter().zip(&mut benches).map(|(ty, bench)| search(lab, run, *ty, bench)).collect_vec();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| tune::settle(&mut searches));
        watch(lab, std::slice::from_ref(&thread));
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Waits for `threads`, and ends the compilers and workers that they wait for once the sweep is to stop.
fn watch<T>(lab: &Lab, threads: &[ScopedJoinHandle<T>]) {
    while !threads.iter().all(|thread| thread.is_finished()) {
        if lab.stop.check().is_err() {
            children::end_all();
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn search_one(lab: &Lab, gpu: &Gpu, earlier: &Run, plan: &TypePlan) -> Result<()> {
    let (ty, job) = (plan.ty, lab.job);
    let mut bench = Live::new(lab, gpu, ty);
    let mut search = search(lab, earlier, ty, &mut bench);
    for peer in lab.peers {
        search.confirm_as(&Evidence::new(peer.observations(ty)))?;
    }
    std::thread::scope(|scope| {
        // The search asks for this module last, and meets any failure then. Until the harness is built, the GPU idles.
        if lab.space.tunes_mmvq(ty) {
            scope.spawn(|| drop(lab.harness().and_then(|_| lab.mmvq_blocks(ty))));
        }
        search.run()
    })?;
    // A budget may end the sweep before the types are settled together.
    if lab.options.budget.is_some() {
        tune::settle(std::slice::from_mut(&mut search))?;
    }
    let Search { problem, evidence, .. } = search;
    lab.journal.append(&Record::Done { ty, job: job.digest(ty), gpu_seconds: bench.gpu_time.as_secs_f32() })?;
    lab.progress.settle(plan.expected, bench.done);
    let skipped = problem
        .points
        .iter()
        .filter_map(|point| Some((point, evidence.points.get(point)?.skipped.as_ref()?)))
        .collect_vec();
    if let Some((point, reason)) = skipped.first() {
        lab.progress.say(&format!("{ty}: skipped {} points, the first {}: {reason}", skipped.len(), point.describe()));
    }
    let Work { kernels, timings } = bench.done;
    lab.progress.say(&format!(
        "{ty}: done, {kernels} kernels, {timings} timings, {:.0} s on the GPU",
        bench.gpu_time.as_secs_f64()
    ));
    Ok(())
}
