//! Times the candidates of a task against each other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::abi::Choice;
use super::harness::Loaded;
use super::protocol::Timing;
use super::runtime::Stream;
use super::sensors::Sensors;
use crate::domain::stats::median;
use crate::domain::{Family, Reading};

/// The harness keeps no more copies of the weights than this.
const MAX_LAUNCHES: u32 = 64;

/// Clocks fall when the GPU idles this long, and need about as long under load to come back.
const IDLE: Duration = Duration::from_millis(250);

/// A candidate this much slower than the baseline in its first sample cannot win.
const CLEAR_LOSS: f64 = 1.3;

/// The baseline has drifted if the two halves of its samples differ by this factor.
const DRIFT: f64 = 1.06;

/// The card is quiet if the baseline's first two samples were this close in most of the last tasks.
const QUIET_GAP: f64 = 1.008;
const REMEMBERED_GAPS: usize = 15;

/// On a quiet card, a task stops early only if all of the baseline's samples are this close.
const QUIET_RANGE: f64 = 1.02;

/// A sample this long, in nanoseconds, hides the upload of its graph, and needs no second one on a quiet card.
const LONG_SAMPLE: f64 = 250e3;

const RETRIES: u32 = 2;

/// After this many tasks in a row that waiting did not settle, we stop waiting until one settles by itself.
const PATIENCE: u32 = 3;

const SENSOR_INTERVAL: Duration = Duration::from_secs(1);

pub struct Timer {
    stream: Stream,
    sensors: Sensors,
    last_busy: Option<Instant>,
    last_read: Option<Instant>,
    disturbance: Option<&'static str>,
    unsettled_in_a_row: u32,
    gaps: VecDeque<f64>,
}

/// How the operations of a sample reach the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Issue {
    AsAGraph,
    /// A path that waits for the GPU cannot be captured.
    FromTheHost,
}

pub struct Samples {
    /// Nanoseconds per operation, by candidate and round.
    pub ns: Vec<Vec<u32>>,
    pub unsettled: Option<&'static str>,
    pub reading: Option<Reading>,
}

/// What takes one sample of a candidate: a graph to replay, or launches from the host.
#[derive(Clone, Copy)]
struct Sampler {
    choice: Choice,
    graph: Option<usize>,
    launches: u32,
}

impl Timer {
    pub fn new(stream: Stream, pci: &str) -> Timer {
        Timer {
            stream,
            sensors: Sensors::new(pci),
            last_busy: None,
            last_read: None,
            disturbance: None,
            unsettled_in_a_row: 0,
            gaps: VecDeque::new(),
        }
    }

    /// `choices` have each run once, so their kernels are loaded. The first is the baseline.
    pub fn time(
        &mut self,
        loaded: Loaded,
        choices: &[Choice],
        timing: Timing,
        family: Family,
        issue: Issue,
    ) -> Result<Samples> {
        let single = Sampler { choice: choices[0], graph: None, launches: 1 };
        self.warm_up(loaded, single)?;
        let once_ns = self.sample(loaded, &[single])?[0];
        let in_a_span = 1e3 * timing.span_us / once_ns;
        let routings = if family == Family::Moe { timing.routings.min((4.0 * in_a_span) as u32) } else { 1 };
        let launches = (in_a_span.ceil() as u32).max(routings).clamp(1, MAX_LAUNCHES);
        let brief = timing.race && once_ns * f64::from(launches) >= LONG_SAMPLE;

        let mut samplers = Vec::new();
        for &choice in choices {
            let capture = || (0..launches).for_each(|rotation| _ = loaded.run(choice, rotation));
            let graph = if issue == Issue::FromTheHost { None } else { Some(self.stream.capture(capture)?) };
            samplers.push(Sampler { choice, graph, launches });
        }
        let mut retries = if self.unsettled_in_a_row < PATIENCE { RETRIES } else { 0 };
        let samples = loop {
            let ns = self.rounds(loaded, &samplers, timing, brief)?;
            let reading = self.poll();
            let unsettled = self.disturbance.or(drifted(&ns[0]).then_some("stock's time kept drifting"));
            if unsettled.is_none() || retries == 0 {
                break Samples {
                    ns: ns.iter().map(|own| own.iter().map(|ns| rounded(*ns)).collect()).collect(),
                    unsettled,
                    reading,
                };
            }
            retries -= 1;
            if self.disturbance.is_some() {
                std::thread::sleep(SENSOR_INTERVAL);
                self.warm_up(loaded, single)?;
            }
        };
        self.unsettled_in_a_row = if samples.unsettled.is_some() { self.unsettled_in_a_row + 1 } else { 0 };
        self.stream.drop_graphs()?;
        Ok(samples)
    }

    fn poll(&mut self) -> Option<Reading> {
        if self.last_read.is_some_and(|at| at.elapsed() < SENSOR_INTERVAL) {
            return None;
        }
        self.last_read = Some(Instant::now());
        self.disturbance = self.sensors.disturbance();
        self.sensors.read()
    }

    fn warm_up(&mut self, loaded: Loaded, sampler: Sampler) -> Result<()> {
        let start = Instant::now();
        let cold = self.last_busy.is_none_or(|at| at.elapsed() > IDLE);
        while cold && start.elapsed() < IDLE {
            self.sample(loaded, &[sampler; 8])?;
        }
        Ok(())
    }

    /// Interleaves the samplers, each round starting one further on, so that drift and order hit all alike.
    /// On a quiet card it takes fewer rounds, and if `brief` just one, with the baseline before and after.
    fn rounds(&mut self, loaded: Loaded, samplers: &[Sampler], timing: Timing, brief: bool) -> Result<Vec<Vec<f64>>> {
        // A graph's first replay also uploads it.
        for graph in samplers.iter().filter_map(|sampler| sampler.graph).filter(|_| !brief) {
            self.stream.launch(graph)?;
        }
        let (quiet_rounds, mut ns) =
            (if brief { 1 } else { timing.quiet_rounds as usize }, vec![Vec::new(); samplers.len()]);
        let mut running = (0..samplers.len()).collect_vec();
        let ends = [0, usize::from(timing.race), quiet_rounds, timing.rounds as usize];
        for (first, end) in ends.into_iter().dedup().tuple_windows() {
            let round = |round: usize| running.iter().copied().cycle().skip(round).take(running.len());
            let order = (first..end).flat_map(round).chain((brief && first == 0).then_some(0)).collect_vec();
            let samples = self.sample(loaded, &order.iter().map(|sampler| samplers[*sampler]).collect_vec())?;
            order.iter().zip(samples).for_each(|(sampler, sample)| ns[*sampler].push(sample));
            if timing.race {
                running.retain(|sampler| ns[*sampler][0] <= CLEAR_LOSS * ns[0][0]);
            }
            if end == quiet_rounds && self.is_quiet(&ns[0]) {
                break;
            }
        }
        Ok(ns)
    }

    fn is_quiet(&mut self, baseline: &[f64]) -> bool {
        self.gaps.push_front(range(&baseline[..2]));
        self.gaps.truncate(REMEMBERED_GAPS);
        let is_calm = self.gaps.len() == REMEMBERED_GAPS && median(self.gaps.make_contiguous()) < QUIET_GAP;
        is_calm && range(baseline) < QUIET_RANGE
    }

    /// One sample of each sampler, in nanoseconds per operation, with the weights out of the cache as in a model.
    fn sample(&mut self, loaded: Loaded, samplers: &[Sampler]) -> Result<Vec<f64>> {
        // The GPU is busy with this while the host queues the samples, so that none waits for the host.
        loaded.evict();
        for sampler in samplers {
            loaded.evict();
            self.stream.timed(|stream| {
                if let Some(graph) = sampler.graph {
                    return stream.launch(graph);
                }
                (0..sampler.launches).for_each(|rotation| _ = loaded.run(sampler.choice, rotation));
                Ok(())
            })?;
        }
        let totals = self.stream.collect()?;
        self.last_busy = Some(Instant::now());
        Ok(totals.iter().zip(samplers).map(|(total, sampler)| total / f64::from(sampler.launches)).collect())
    }
}

/// The largest sample over the smallest.
fn range(samples: &[f64]) -> f64 {
    samples.iter().minmax().into_option().map_or(1.0, |(least, most)| most / least)
}

fn drifted(baseline: &[f64]) -> bool {
    let half = baseline.len().div_ceil(2);
    let ratio = median(&baseline[..half]) / median(&baseline[baseline.len() - half..]);
    ratio.max(1.0 / ratio) > DRIFT
}

/// To four digits: more is noise, and makes the journal larger.
fn rounded(ns: f64) -> u32 {
    let unit = 10f64.powf((ns.log10().floor() - 3.0).max(0.0));
    (((ns / unit).round() * unit) as u32).max(1)
}
