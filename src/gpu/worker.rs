//! The worker process. A kernel that faults takes the GPU context with it, so kernels run here and not in the tuner.

use std::fs::File;
use std::io::{BufRead, Write};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::abi::{Choice, Comparison};
use super::harness::{Harness, Loaded};
use super::protocol::{CandidateResult, Launch, Outcome, Purpose, Reply, Setup, Task};
use super::runtime::{self, Stream};
use super::timer::{Issue, Timer};
use super::visibility::ONLY_DEVICE;
use crate::domain::{Candidate, Kernel, Point, Shape, routing};

/// No single value may be off by more than this many times the RMS error that the NMSE limit allows.
/// NMSE alone would miss a few wrong values among millions.
const LARGEST_ERROR: f64 = 12.0;

/// Routings are drawn for about this many tokens in all, and for at least `MIN_ROUTINGS` launches.
const ROUTED_TOKENS: u32 = 2048;
const MIN_ROUTINGS: u32 = 4;
const MAX_ROUTINGS: u32 = 32;

struct Worker {
    setup: Setup,
    harness: Harness,
    timer: Timer,
    replies: File,
    /// The shape whose weights are on the device.
    weights: Option<Shape>,
}

/// Serves tasks from standard input until it closes.
pub fn serve() -> Result<()> {
    // ggml and device code print to standard output, so the replies get a descriptor of their own.
    let replies = File::from(rustix::io::dup(rustix::stdio::stdout())?);
    rustix::stdio::dup2_stdout(rustix::stdio::stderr())?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;

    let mut lines = std::io::stdin().lock().lines();
    let cannot_start = |error: &anyhow::Error| _ = send(&replies, &Reply::CannotStart(format!("{error:#}")));
    let setup = match serde_json::from_str(&lines.next().context("no purpose was sent")??)? {
        Purpose::Measure(setup) => setup,
        Purpose::SelfTest(test) => {
            super::self_test::run(&test).inspect_err(cannot_start)?;
            return send(&replies, &Reply::Ready);
        }
    };
    let start = || -> Result<(Harness, Timer)> {
        let runtime = runtime::open(setup.runtime)?;
        runtime.select(ONLY_DEVICE)?;
        let (harness, stream) = Harness::open(&setup)?;
        Ok((harness, Timer::new(Stream::new(runtime, stream), &setup.pci)))
    };
    let (harness, timer) = start().inspect_err(cannot_start)?;
    let mut worker = Worker { setup, harness, timer, replies, weights: None };
    send(&worker.replies, &Reply::Ready)?;
    for line in lines {
        let reply = worker.run(&serde_json::from_str(&line?)?)?;
        send(&worker.replies, &reply)?;
    }
    Ok(())
}

fn send(mut replies: &File, reply: &Reply) -> Result<()> {
    Ok(replies.write_all((serde_json::to_string(reply)? + "\n").as_bytes())?)
}

impl Worker {
    fn run(&mut self, task: &Task) -> Result<Reply> {
        let choices: Vec<Choice> =
            task.runnables.iter().map(|runnable| self.harness.choice(task, runnable)).collect::<Result<_>>()?;
        let (shape, ids) = (task.point.shape, self.expert_ids(&task.point));
        let weights =
            if self.weights.take() == Some(shape) { Ok(()) } else { self.harness.set_weights(task.type_id, &shape) };
        let loaded = match weights.and_then(|()| self.harness.set_batch(task, &ids)) {
            Ok(loaded) => loaded,
            Err(missing_bytes) => return Ok(Reply::OutOfMemory { missing_bytes }),
        };
        self.weights = Some(shape);

        let mut outcome = Outcome::default();
        for (index, (runnable, choice)) in task.runnables.iter().zip(&choices).enumerate() {
            send(&self.replies, &Reply::Running(Some(index)))?;
            let can_run = !repeats_baseline(runnable.candidate, &outcome)
                && (runnable.candidate.row().is_some() || loaded.supports(*choice));
            // Beside candidates, the baseline is only seen to work.
            let checks = if index == 0 && task.runnables.len() > 1 { 1 } else { task.checks };
            outcome.results.push(match can_run.then(|| check(loaded, *choice, task, checks)) {
                Some(CandidateResult::Passed { launch, .. }) if !obeyed(runnable.candidate, launch) => {
                    CandidateResult::Unsupported
                }
                result => result.unwrap_or(CandidateResult::Unsupported),
            });
        }
        send(&self.replies, &Reply::Running(None))?;

        let (Some(timing), Some(CandidateResult::Passed { .. })) = (task.timing, outcome.results.first()) else {
            return Ok(Reply::Done(outcome));
        };
        let (mut passed, mut slots, mut direct) = (Vec::new(), Vec::new(), false);
        for (result, choice) in outcome.results.iter_mut().zip(choices) {
            if let CandidateResult::Passed { launch, ns, .. } = result {
                direct |= launch.synchronizes;
                passed.push(choice);
                slots.push(ns);
            }
        }
        let issue = if direct { Issue::FromTheHost } else { Issue::AsAGraph };
        let samples = self.timer.time(loaded, &passed, timing, task.point, issue)?;
        slots.into_iter().zip(samples.ns).for_each(|(slot, ns)| *slot = ns);
        Ok(Reply::Done(Outcome {
            direct,
            unsettled: samples.unsettled.map(str::to_owned),
            reading: samples.reading,
            ..outcome
        }))
    }

    /// Empty for a dense point.
    fn expert_ids(&self, point: &Point) -> Vec<i32> {
        let Some((experts, routing)) = point.shape.op.experts().zip(point.routing) else { return Vec::new() };
        let launches = (ROUTED_TOKENS / point.n).clamp(MIN_ROUTINGS, MAX_ROUTINGS) as usize;
        routing::draw(experts, routing, point.n, launches, self.setup.recorded.as_ref())
    }
}

/// Whether `candidate` only names the kernel that the first candidate has turned out to run.
fn repeats_baseline(candidate: Candidate, outcome: &Outcome) -> bool {
    let Some(CandidateResult::Passed { launch, .. }) = outcome.results.first() else { return false };
    launch.kernel != Kernel::Mmq && candidate == Candidate::of_kernel(launch.kernel)
}

/// Upstream's code has conditions of its own, and can take another way than the candidate asks for.
fn obeyed(candidate: Candidate, launch: Launch) -> bool {
    let has_form =
        launch.has_numbers_of(candidate) && (candidate.row().is_none() || launch.fused == candidate.is_fused());
    has_form && candidate.kernel().is_none_or(|kernel| kernel == launch.kernel)
}

/// Each check takes another copy of the weights and another routing.
fn check(loaded: Loaded, choice: Choice, task: &Task, checks: u32) -> CandidateResult {
    let mut result = CandidateResult::Unsupported;
    for rotation in 0..checks {
        let (Some(launch), comparison) = loaded.check(choice, rotation) else { return CandidateResult::UnknownKernel };
        match judge(comparison, task) {
            Ok(nmse) => result = CandidateResult::Passed { launch, nmse, ns: Vec::new() },
            Err(reason) => return CandidateResult::Wrong(reason),
        }
    }
    result
}

fn judge(comparison: Comparison, task: &Task) -> Result<f64, String> {
    let Comparison { squared_error, squared_reference, largest_error, not_finite, stray_writes } = comparison;
    let Point { shape, n, .. } = task.point;
    let values = u64::from(shape.m) * u64::from(n) * u64::from(shape.matrices_per_token());
    let nmse = squared_error / squared_reference;
    let largest_allowed = LARGEST_ERROR * (task.max_nmse * squared_reference / values as f64).sqrt();
    if stray_writes > 0 {
        Err(format!("wrote {stray_writes} values outside its output"))
    } else if not_finite > 0 {
        Err(format!("left {not_finite} of {values} values unwritten or not finite"))
    } else if nmse.is_nan() || nmse > task.max_nmse {
        Err(format!("has an NMSE of {nmse:.1e}, above {:.0e}", task.max_nmse))
    } else if largest_error > largest_allowed && !task.outliers {
        Err(format!("has a value off by {largest_error:.2e}, above {largest_allowed:.2e}"))
    } else {
        Ok(nmse)
    }
}
