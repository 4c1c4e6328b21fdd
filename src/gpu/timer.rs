//! Times the candidates of a task against each other.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::abi::Choice;
use super::harness::Loaded;
use super::protocol::Timing;
use super::runtime::Stream;
use super::sensors::Sensors;
use crate::domain::stats::median;
use crate::domain::{Family, Point, Reading};

/// The harness keeps no more copies of the weights than this.
const MAX_LAUNCHES: u32 = 64;

/// Clocks fall when the GPU idles this long, and need about as long under load to come back.
const IDLE: Duration = Duration::from_millis(250);

/// No noise makes up for this factor between two times.
const CLEAR_GAP: f64 = 1.3;

/// The baseline has drifted if the two halves of its samples differ by this factor.
const DRIFT: f64 = 1.06;

/// The card is quiet if the baseline's first two samples were this close in most of the last tasks.
const QUIET_GAP: f64 = 1.008;
const REMEMBERED_GAPS: usize = 15;

/// On a quiet card, a task stops early only if all of the baseline's samples are this close.
const QUIET_RANGE: f64 = 1.02;

/// A sample this long, in nanoseconds, hides the upload of its graph, and needs no second one on a quiet card.
const LONG_SAMPLE: f64 = 250e3;

/// The same for a sample that is reported. A shorter one is replayed once before it is timed.
const LONG_CONFIRMATION: f64 = 1e6;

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
    /// The baseline's time for one launch, which says how many fill a sample.
    once_ns: HashMap<Point, f64>,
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
            once_ns: HashMap::new(),
        }
    }

    /// `choices` have each run once, so their kernels are loaded. The first is the baseline.
    pub fn time(
        &mut self,
        loaded: Loaded,
        choices: &[Choice],
        timing: Timing,
        point: Point,
        issue: Issue,
    ) -> Result<Samples> {
        let single = Sampler { choice: choices[0], graph: None, launches: 1 };
        self.warm_up(loaded, single)?;
        let once_ns = match self.once_ns.get(&point) {
            Some(known) => *known,
            None => self.sample(loaded, &[single])?[0],
        };
        self.once_ns.insert(point, once_ns);
        let in_a_span = 1e3 * timing.span_us / once_ns;
        let routings = if point.family() == Family::Moe { timing.routings.min((4.0 * in_a_span) as u32) } else { 1 };
        let launches = (in_a_span.ceil() as u32).max(routings).clamp(1, MAX_LAUNCHES);
        let is_long = once_ns * f64::from(launches) >= if timing.race { LONG_SAMPLE } else { LONG_CONFIRMATION };

        let mut samplers = Vec::new();
        for &choice in choices {
            let capture = || (0..launches).for_each(|rotation| _ = loaded.run(choice, rotation));
            let graph = if issue == Issue::FromTheHost { None } else { Some(self.stream.capture(capture)?) };
            samplers.push(Sampler { choice, graph, launches });
        }
        // A graph's first replay also uploads it.
        for graph in samplers.iter().filter_map(|sampler| sampler.graph).filter(|_| !is_long) {
            self.stream.launch(graph)?;
        }
        let mut retries = if self.unsettled_in_a_row < PATIENCE { RETRIES } else { 0 };
        let samples = loop {
            let ns = self.rounds(loaded, &samplers, timing, is_long)?;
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
    /// It takes fewer rounds on a quiet card, or if long samples show a clear gain. A race of long samples then has
    /// just one, with the baseline before and after.
    fn rounds(&mut self, loaded: Loaded, samplers: &[Sampler], timing: Timing, is_long: bool) -> Result<Vec<Vec<f64>>> {
        let brief = timing.race && is_long;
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
                running.retain(|sampler| ns[*sampler][0] <= CLEAR_GAP * ns[0][0]);
            }
            if end == quiet_rounds && (self.is_quiet(&ns[0]) || (is_long && all_clearly_gain(&ns))) {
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

/// Whether each sampler but the baseline, which is the first, is far faster than it in every round.
fn all_clearly_gain(ns: &[Vec<f64>]) -> bool {
    ns[1..].iter().all(|own| own.iter().zip(&ns[0]).all(|(own, baseline)| CLEAR_GAP * own < *baseline))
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
