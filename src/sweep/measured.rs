//! A sweep on real GPUs.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::plan::{self, Work};
use super::progress::Progress;
use super::running::{Gpu, Shared, Sweep};
use super::searches::{EvidenceByType, search_all, settle_all};
use super::stop::Stop;
use super::{Options, conclude, stored};
use crate::cache::Root;
use crate::children;
use crate::compile::{self, Builder, Compiler};
use crate::domain::QuantType;
use crate::emit::Earlier;
use crate::gpu::{Device, devices};
use crate::journal::record::FORMAT;
use crate::journal::{Card, Header, Job, Journal, Record, Run, file};
use crate::levers::{self, Space, Stock};
use crate::tune::Evidence;
use crate::upstream::{Commit, Repository, Tree};

/// Measures what the journal lacks, writes the outputs, and returns a summary.
/// Nothing is written until the tree, the GPU, the compiler and the workload have been found in order.
pub fn sweep(options: Options, arguments: Vec<String>) -> Result<conclude::Written> {
    let tree = tree_to_measure(&options)?;
    sweep_tree(options, tree, arguments)
}

/// The same, once [`tree_to_measure`] has found the tree.
pub fn sweep_tree(options: Options, tree: Tree, arguments: Vec<String>) -> Result<conclude::Written> {
    let stop = Stop::new(options.budget);
    let stock = Stock::new(tree);
    check_input(&options, &stock)?;

    let devices = devices::choose(options.arch, &options.devices(), compile::build_hip_probe)?;
    let (device, arch) = (&devices[0], devices[0].arch()?);
    let (tree, target) = (&stock.bare, stock.target(arch, device.limits)?);
    let job = options.job(tree, &target, arguments)?;
    options.check_folder(&options.out_dir(arch))?;
    let compiler = compile::find_compiler(arch.vendor())?;
    let cache = Root::open(options.cache.as_deref())?;
    let builder = Builder::new(
        levers::instrumented(tree, &target)?,
        &target,
        &*compiler,
        &cache,
        job.own_types(),
        options.jobs(),
    )?;
    let header = header(device, &*compiler, &stock.found)?;
    let peers = options.peers(&header)?;
    if tree.root.is_none() {
        crate::note(&format!("note: {}", header.sources.age_of_bundled()));
    }
    let (policy, left_out) = levers::usable(tree, &target, &job.policy);
    left_out.iter().for_each(|lever| crate::note(&lever.to_string()));
    let space = Space { target: &target, policy: &policy };

    let out = options.out_dir(arch);
    let (journal, held) = Journal::lock(&out)?;
    let replaced = stored::earlier(held.as_ref(), &stock.found, &out)?;
    let mut earlier = resume(&journal, held, &out, header, &job, options.fresh)?;
    if earlier.jobs.last() != Some(&job) {
        journal.append(&Record::Job(job.clone()))?;
        earlier.push(Record::Job(job.clone()));
    }
    let mut plans = plan::of_types(space, &job);
    plans.retain(|plan| is_pending(plan.ty, &earlier, &job, &peers));
    let samples = children::scratch()?;
    let sweep = Sweep {
        options: &options,
        tree,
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
        building_patched: Default::default(),
        mmvq_blocks: job.own_types().into_iter().map(|ty| (ty, Shared::default())).collect(),
    };
    announce(&sweep, &devices, &earlier);
    let searched = search_all(&sweep, into_evidence(earlier, &job), &plans)?;
    // A stop makes whatever is running fail, which is no fault.
    settle_all(&sweep, searched).or_else(|error| if stop.requested() { Ok(()) } else { Err(error) })?;
    drop(sweep);
    Ok(conclude::Written { interrupted: stop.interrupted(), ..write_outputs(&job, &stock.found, &out, replaced)? })
}

/// This comes before the search for a GPU, so that a mistake shows on any machine.
fn check_input(options: &Options, stock: &Stock) -> Result<()> {
    let any_arch = options.arch.map_or_else(|| "sm_90".parse(), Ok)?;
    options.job(&stock.bare, &stock.target(any_arch, any_arch.nominal_limits())?, Vec::new()).map(drop)
}

fn header(device: &Device, compiler: &dyn Compiler, tree: &Tree) -> Result<Header> {
    let card = Card {
        name: device.name.clone(),
        arch: device.arch()?,
        driver: device.driver.clone(),
        limits: device.limits,
        bandwidth: device.bandwidth,
        overridden_from: device.overridden_from(),
    };
    Ok(Header {
        format: FORMAT,
        tool: env!("CARGO_PKG_VERSION").to_owned(),
        compiler: compiler.version().to_owned(),
        sources: tree.sources().read_by(card.arch, tree),
        card,
        replay: false,
    })
}

/// A type that is done still has to confirm what another card's run changes.
fn is_pending(ty: QuantType, earlier: &Run, job: &Job, peers: &[Run]) -> bool {
    !earlier.is_done(job, ty) || peers.iter().any(|run| run.by_type.contains_key(&ty))
}

/// A journal's records take more than twice the room of their evidence, so a sweep that resumes does not keep them.
fn into_evidence(earlier: Run, job: &Job) -> EvidenceByType {
    job.own_types().into_iter().map(|ty| (ty, Evidence::new(earlier.observations(ty)))).collect()
}

fn announce(sweep: &Sweep, devices: &[Device], earlier: &Run) {
    let types = sweep.job.own_types();
    let done = types.iter().filter(|ty| earlier.is_done(sweep.job, **ty)).count();
    let (devices, compiler) = (devices.iter().join("; "), sweep.compiler.version());
    sweep.progress.say(&format!("{devices}, {compiler}; {done} of {} types are in the journal", types.len()));
    if earlier.job().is_ok_and(|counting| counting != sweep.job) {
        sweep.progress.say("the journal's run was asked for other points or levers; its samples are reused, and it stays usable meanwhile");
    }
}

fn write_outputs(job: &Job, tree: &Tree, out: &Path, replaced: Option<Earlier>) -> Result<conclude::Written> {
    let (run, types) = (Run::open(out)?, job.own_types());
    ensure!(
        types.is_empty() || run.job()? == run.last_job()?,
        "stopped before the types that {} had finished were done for this sweep too, so its outputs stay as they were; \
         the same command resumes",
        out.display()
    );
    ensure!(
        types.is_empty() || types.iter().any(|ty| run.is_done(job, *ty)),
        "stopped before any type was done; the same command resumes from {}",
        out.join(file::FILE_NAME).display()
    );
    conclude::finish(&run, tree, out, replaced)
}

/// A sweep that resumes stays with the commit that it began on, wherever the branch that it names is now.
pub fn tree_to_measure(options: &Options) -> Result<Tree> {
    let named = options.llama_cpp.as_deref().and_then(Repository::named).filter(|_| !options.fresh);
    let begun_on = |named: Repository| {
        let of_device = || devices::choose(None, &options.devices(), compile::build_hip_probe).ok()?[0].arch().ok();
        let earlier = Run::open(&options.out_dir(options.arch.or_else(of_device)?)).ok()?;
        let commit = earlier.last_job().ok()?.commit.clone()?;
        (commit.repository.shareable() == named.shareable()).then_some(Commit { repository: named, ..commit })
    };
    let Some(commit) = named.and_then(begun_on) else { return options.tree() };
    crate::note(&format!("staying with {commit}; --fresh takes the newest"));
    Tree::at_commit(&commit, options.cache.as_deref())
}

/// Makes the journal of `out`, which has `held`, ready for more records of `header`'s kind. Returns what stays in it.
fn resume(journal: &Journal, held: Option<Run>, out: &Path, header: Header, job: &Job, fresh: bool) -> Result<Run> {
    // A replay's journal is only a copy, and one without records has nothing to lose.
    let mut earlier = held.filter(|run| !run.header.replay && !run.by_type.is_empty());
    if earlier.take_if(|_| fresh).is_some() {
        journal.copy_aside()?;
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
    Ok(earlier.unwrap_or_else(|| Run::new(header)))
}
