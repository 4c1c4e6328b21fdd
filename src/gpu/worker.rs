//! The worker process. A kernel that faults takes the GPU context with it, so kernels run here and not in the tuner.

use std::fs::File;
use std::io::{BufRead, Write};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::harness::{Comparison, Entry, Harness, Loaded};
use super::protocol::{ArmResult, Outcome, Reply, Setup, Task, Timing};
use super::rig::Rig;
use super::runtime::{self, Stream};
use crate::domain::{Kernel, Point, routing};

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
    rig: Rig,
    replies: File,
    /// The shape whose weights are on the device.
    weights: Option<Point>,
}

/// Serves tasks from standard input until it closes.
pub fn serve() -> Result<()> {
    // ggml and device code print to standard output, so the replies get a descriptor of their own.
    let replies = File::from(rustix::io::dup(rustix::stdio::stdout())?);
    rustix::stdio::dup2_stdout(rustix::stdio::stderr())?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;

    let mut lines = std::io::stdin().lock().lines();
    let setup: Setup = serde_json::from_str(&lines.next().context("no setup was sent")??)?;
    let start = || -> Result<(Harness, Rig)> {
        let runtime = runtime::open(setup.runtime)?;
        runtime.select(setup.ordinal)?;
        let (harness, stream) = Harness::open(&setup)?;
        Ok((harness, Rig::new(Stream::new(runtime, stream), &setup.pci)))
    };
    let (harness, rig) = start().inspect_err(|error| _ = send(&replies, &Reply::CannotStart(format!("{error:#}"))))?;
    let mut worker = Worker { setup, harness, rig, replies, weights: None };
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
        let entries: Vec<Entry> = task.arms.iter().map(|arm| self.harness.entry(task, arm)).collect::<Result<_>>()?;
        let point = &task.point;
        let shape = point.with_n(1).with_routing(crate::domain::Routing::Uniform);
        let turns = (ROUTED_TOKENS / point.n).clamp(MIN_ROUTINGS, MAX_ROUTINGS) as usize;
        let ids = point.moe.map_or(Vec::new(), |moe| routing::draw(moe, point.n, turns, self.setup.recorded.as_ref()));
        let weights =
            if self.weights.take() == Some(shape) { Ok(()) } else { self.harness.set_weights(task.type_id, point) };
        let loaded = match weights.and_then(|()| self.harness.set_batch(task, &ids)) {
            Ok(loaded) => loaded,
            Err(missing_bytes) => return Ok(Reply::OutOfMemory { missing_bytes }),
        };
        self.weights = Some(shape);

        let mut outcome = Outcome::default();
        for (index, (arm, entry)) in task.arms.iter().zip(&entries).enumerate() {
            send(&self.replies, &Reply::Running(Some(index)))?;
            let is_baseline_again = matches!(outcome.arms.first(), Some(ArmResult::Passed { launch, .. })
                if arm.kernel == Some(launch.kernel) && launch.kernel != Kernel::Mmq);
            let runs = !is_baseline_again && (arm.row.is_some() || loaded.supports(*entry));
            outcome.arms.push(match runs.then(|| check(loaded, *entry, task)) {
                Some(ArmResult::Passed { launch, .. }) if arm.kernel.is_some_and(|kernel| kernel != launch.kernel) => {
                    ArmResult::Unsupported
                }
                result => result.unwrap_or(ArmResult::Unsupported),
            });
        }
        send(&self.replies, &Reply::Running(None))?;

        let (Some(timing), Some(ArmResult::Passed { .. })) = (task.timing, outcome.arms.first()) else {
            return Ok(Reply::Done(outcome));
        };
        let (mut passed, mut slots, mut direct) = (Vec::new(), Vec::new(), timing.direct);
        for (result, entry) in outcome.arms.iter_mut().zip(entries) {
            if let ArmResult::Passed { launch, ns, .. } = result {
                direct |= launch.synchronizes;
                passed.push(entry);
                slots.push(ns);
            }
        }
        let samples = self.rig.time(loaded, &passed, Timing { direct, ..timing }, point.moe.is_some())?;
        slots.into_iter().zip(samples.ns).for_each(|(slot, ns)| *slot = ns);
        Ok(Reply::Done(Outcome {
            direct,
            unsettled: samples.unsettled.map(str::to_owned),
            reading: samples.reading,
            ..outcome
        }))
    }
}

/// Each check takes another copy of the weights and another routing.
fn check(loaded: Loaded, entry: Entry, task: &Task) -> ArmResult {
    let mut result = ArmResult::Unsupported;
    for turn in 0..task.checks {
        let (launch, comparison) = loaded.check(entry, turn);
        match judge(comparison, task) {
            Ok(nmse) => result = ArmResult::Passed { launch, nmse, ns: Vec::new() },
            Err(reason) => return ArmResult::Wrong(reason),
        }
    }
    result
}

fn judge(comparison: Comparison, task: &Task) -> Result<f64, String> {
    let Comparison { squared_error, squared_reference, largest_error, not_finite, guards_hit } = comparison;
    let values = u64::from(task.point.m) * u64::from(task.point.n) * u64::from(task.point.used().max(1));
    let nmse = squared_error / squared_reference;
    let largest_allowed = LARGEST_ERROR * (task.max_nmse * squared_reference / values as f64).sqrt();
    if guards_hit > 0 {
        Err(format!("wrote {guards_hit} values outside its output"))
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
