//! Runs the searches of a measured sweep side by side, a thread for each type.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::Options;
use super::leaders::Leaders;
use super::live::Live;
use super::plan::{TypePlan, Work};
use super::running::{Gpu, Sweep};
use crate::children;
use crate::domain::QuantType;
use crate::heap;
use crate::journal::Record;
use crate::tune::{self, Bench, Evidence, Problem, Search};
use crate::turns::lock;

/// While one type is timed, the others compile. The earlier a type, the sooner it gets a core or the GPU.
/// More of them keep the cores busier, but the first is done later, which counts when time is short.
fn types_per_gpu(options: &Options) -> usize {
    let most = if options.budget.is_some() { 3 } else { 12 };
    (options.jobs() * 3 / 4).clamp(2, most)
}

const BETWEEN_TRIMS: Duration = Duration::from_secs(1);

pub type EvidenceByType = BTreeMap<QuantType, Evidence>;

/// Takes what the journal has of each type. Returns the evidence of each type whose search is over.
pub fn search_all(sweep: &Sweep, earlier: EvidenceByType, plans: &[TypePlan]) -> Result<EvidenceByType> {
    let (leaders, searched) = (Leaders::new(sweep), Mutex::new(EvidenceByType::new()));
    let earlier = Mutex::new(earlier);
    let take_earlier = |ty: QuantType| lock(&earlier).remove(&ty).unwrap_or_default();
    let finish = |ty: QuantType, evidence: Evidence| {
        leaders.hear_of(ty, &evidence);
        lock(&searched).insert(ty, evidence);
    };
    let done_before = sweep.job.own_types().into_iter().filter(|ty| plans.iter().all(|plan| plan.ty != *ty));
    done_before.for_each(|ty| finish(ty, take_earlier(ty)));

    let (queue, failure) = (Mutex::new(plans.iter()), Mutex::new(None));
    let next = || lock(&queue).next();
    let work = |gpu: &Gpu, first: &TypePlan| {
        let result = [first]
            .into_iter()
            .chain(std::iter::from_fn(|| next().map(|plan| plan as &TypePlan)))
            .try_for_each(|plan| {
                let earlier = take_earlier(plan.ty);
                let found = std::thread::scope(|threads| search_one(threads, sweep, gpu, earlier, plan, &leaders));
                found.map(|evidence| finish(plan.ty, evidence))
            });
        if let Some(error) = result.err().filter(|_| sweep.stop.fail()) {
            *lock(&failure) = Some(error);
        }
    };
    std::thread::scope(|scope| {
        // Nothing can be timed without the harness, so it starts first.
        let mut threads = Vec::from_iter((!plans.is_empty()).then(|| scope.spawn(|| drop(sweep.harness()))));
        let gpus = sweep.gpus.iter().cycle().take(sweep.gpus.len() * types_per_gpu(sweep.options));
        let firsts = gpus.zip(&mut *lock(&queue)).collect_vec();
        threads.extend(firsts.into_iter().map(|(gpu, first)| scope.spawn(|| work(gpu, first))));
        watch(sweep, &threads);
    });
    let searched = searched.into_inner().unwrap_or_else(PoisonError::into_inner);
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(searched), Err)
}

fn search<'a>(sweep: &'a Sweep, ty: QuantType, evidence: Evidence, bench: &'a mut dyn Bench) -> Search<'a> {
    let problem = Problem::new(&sweep.job.workload, &sweep.job.strategy, ty);
    Search { space: sweep.space, problem, strategy: &sweep.job.strategy, evidence, bench }
}

/// Fits the rules to the types that are done, and audits the patches.
pub fn settle_all(sweep: &Sweep, mut searched: EvidenceByType) -> Result<()> {
    sweep.stop.check()?;
    let done = sweep.job.own_types().into_iter().filter_map(|ty| searched.remove_entry(&ty)).collect_vec();
    let gpus = sweep.gpus.iter().cycle();
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || {
            let benches = done.iter().zip(gpus).map(|((ty, _), gpu)| Live::new(scope, sweep, gpu, *ty));
            let mut benches = benches.collect_vec();
            let with_benches = done.into_iter().zip(&mut benches);
            tune::settle(
                &mut with_benches.map(|((ty, evidence), bench)| search(sweep, ty, evidence, bench)).collect_vec(),
            )
        });
        watch(sweep, std::slice::from_ref(&thread));
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Waits for `threads`, and ends the compilers and workers that they wait for once the sweep is to stop.
/// Meanwhile it trims the heap, so that a worker has more room to grow.
fn watch<T>(sweep: &Sweep, threads: &[ScopedJoinHandle<T>]) {
    let mut last_trim = Instant::now();
    while !threads.iter().all(|thread| thread.is_finished()) {
        if sweep.stop.check().is_err() {
            children::end_all();
        }
        if last_trim.elapsed() >= BETWEEN_TRIMS {
            heap::trim();
            last_trim = Instant::now();
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn search_one<'a>(
    threads: &'a Scope<'a, '_>,
    sweep: &'a Sweep,
    gpu: &'a Gpu,
    earlier: Evidence,
    plan: &TypePlan,
    leaders: &Leaders,
) -> Result<Evidence> {
    let (ty, job) = (plan.ty, sweep.job);
    let mut bench = Live::new(threads, sweep, gpu, ty);
    let mut search = search(sweep, ty, earlier, &mut bench);
    for peer in sweep.peers {
        search.confirm_as(&Evidence::new(peer.observations(ty)))?;
    }
    // The search meets any failure when it asks for this module. Until the harness is built, the GPU idles.
    if sweep.space.tunes_mmvq(ty) {
        threads.spawn(move || drop(sweep.harness().and_then(|_| sweep.mmvq_blocks(ty))));
    }
    if plan.follows { search.follow(|| leaders.wait()) } else { search.run() }?;
    // A budget may end the sweep before the types are settled together.
    if sweep.options.budget.is_some() {
        tune::settle(std::slice::from_mut(&mut search))?;
    }
    let Search { problem, evidence, .. } = search;
    sweep.journal.append(&Record::Done { ty, job: job.digest(ty), gpu_seconds: bench.gpu_time.as_secs_f32() })?;
    sweep.progress.settle(plan.expected, bench.done);
    let skipped = problem
        .points
        .iter()
        .filter_map(|point| Some((point, evidence.points.get(point)?.skipped.as_ref()?)))
        .collect_vec();
    if let Some((point, reason)) = skipped.first() {
        sweep.progress.say(&format!(
            "{ty}: skipped {} points, the first {}: {reason}",
            skipped.len(),
            point.describe()
        ));
    }
    let Work { kernels, timings } = bench.done;
    sweep.progress.say(&format!(
        "{ty}: done, {kernels} kernels, {timings} timings, {:.0} s on the GPU",
        bench.gpu_time.as_secs_f64()
    ));
    Ok(evidence)
}
