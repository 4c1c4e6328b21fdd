//! All that a journal says about one type, arranged for look-up.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use crate::domain::stats::{self, Estimate, median};
use crate::domain::{Audit, Batch, Candidate, Check, Fault, Kernel, Point, Resources, Row, Stage};
use crate::journal::Record;

/// An interval needs at least this many samples.
const MIN_CONFIRMED: usize = 4;

/// One candidate at one point.
#[derive(Debug, Default)]
pub struct Trial {
    /// Per-round gains, from graphs and from direct launches.
    screened: [Vec<f64>; 2],
    confirmed: [Vec<f64>; 2],
    estimates: [OnceLock<Estimate>; 2],
    /// The stages and timing modes that it has been through, or that a recording has no more of.
    asked: Vec<(Stage, bool)>,
    exhausted: bool,
    pub fault: Option<Fault>,
    pub outliers: Option<Check>,
}

impl Trial {
    fn mode(samples: &[Vec<f64>; 2], direct: bool) -> usize {
        usize::from(direct || samples[0].is_empty())
    }

    /// The median gain in screening, and the number of samples behind it.
    pub fn screened(&self) -> Option<(f64, usize)> {
        let gains = &self.screened[Trial::mode(&self.screened, false)];
        (!gains.is_empty()).then(|| (median(gains), gains.len()))
    }

    /// The highest gain in screening. Outliers can pull a median of three down, but seldom all three.
    pub fn best_screened(&self) -> Option<f64> {
        self.screened[Trial::mode(&self.screened, false)].iter().copied().reduce(f64::max)
    }

    /// From direct launches if `direct`, or if there are no graph replays.
    pub fn confirmed(&self, direct: bool) -> Option<Estimate> {
        let mode = Trial::mode(&self.confirmed, direct);
        let gains = &self.confirmed[mode];
        (gains.len() >= MIN_CONFIRMED).then(|| *self.estimates[mode].get_or_init(|| stats::bootstrap(gains)))
    }

    /// No more confirmation samples can be had.
    pub fn exhausted(&self) -> bool {
        self.exhausted
    }
}

#[derive(Debug, Default)]
pub struct AtPoint {
    /// The kernel that upstream picks.
    pub kernel: Option<Kernel>,
    pub skipped: Option<String>,
    /// Stock's time in the first batch that had it. Weights use this, so later samples do not move them.
    pub first_ns: Option<f64>,
    /// Stock's confirmation samples, from graphs and from direct launches.
    stock_ns: [Vec<f64>; 2],
    pub trials: BTreeMap<Candidate, Trial>,
}

impl AtPoint {
    pub fn stock_ns(&self) -> Option<f64> {
        let samples = &self.stock_ns[Trial::mode(&self.stock_ns, false)];
        (!samples.is_empty()).then(|| median(samples))
    }
}

#[derive(Debug, Default)]
pub struct Evidence {
    pub built: BTreeMap<Row, Result<Resources, String>>,
    /// Rows that were wrong, crashed or hung anywhere.
    pub failed: BTreeMap<Row, (Point, String)>,
    pub points: BTreeMap<Point, AtPoint>,
    /// By the digest of the tuning.
    pub audits: HashMap<String, Audit>,
}

impl Evidence {
    pub fn new(records: &[Record]) -> Evidence {
        let mut evidence = Evidence::default();
        evidence.add(records);
        evidence
    }

    pub fn add(&mut self, records: &[Record]) {
        for record in records {
            match record {
                Record::Built { rows, failed, .. } => {
                    self.built.extend(failed.iter().map(|(row, complaint)| (*row, Err(complaint.clone()))));
                    self.built.extend(rows.iter().map(|(row, resources)| (*row, Ok(resources.clone()))));
                }
                Record::Batch(batch) => self.add_batch(batch),
                Record::Skipped { point, reason } => {
                    self.points.entry(*point).or_default().skipped = Some(reason.clone())
                }
                Record::Audit(audit) => _ = self.audits.insert(audit.tuning.clone(), audit.clone()),
                _ => {}
            }
        }
    }

    fn add_batch(&mut self, batch: &Batch) {
        let at = self.points.entry(batch.point).or_default();
        let mode = usize::from(batch.direct);
        let stock: Vec<f64> =
            batch.ns.get(&Candidate::Stock).into_iter().flatten().map(|ns| f64::from((*ns).max(1))).collect();
        (at.kernel, at.skipped) = (Some(batch.kernel), None);
        if !stock.is_empty() {
            at.first_ns.get_or_insert_with(|| median(&stock));
            at.stock_ns[mode].extend(stock.iter().filter(|_| batch.stage == Stage::Confirm));
        }
        for (candidate, ns) in &batch.ns {
            let trial = at.trials.entry(*candidate).or_default();
            trial.asked.push((batch.stage, batch.direct));
            let gains = stock.iter().zip(ns).map(|(stock, own)| (stock / f64::from((*own).max(1))).ln());
            match batch.stage {
                Stage::Outliers => trial.outliers = batch.checks.get(candidate).copied(),
                Stage::Screen if *candidate != Candidate::Stock => trial.screened[mode].extend(gains),
                Stage::Confirm if *candidate != Candidate::Stock => {
                    trial.confirmed[mode].extend(gains);
                    trial.estimates[mode].take();
                }
                _ => {}
            }
        }
        for (candidate, fault) in &batch.faults {
            let trial = at.trials.entry(*candidate).or_default();
            trial.asked.push((batch.stage, batch.direct));
            match (fault, candidate) {
                (Fault::NotRecorded, _) => trial.exhausted |= batch.stage == Stage::Confirm,
                (Fault::Failed(reason), Candidate::Row(row)) => {
                    _ = self.failed.entry(*row).or_insert((batch.point, reason.clone()))
                }
                _ => trial.fault = Some(fault.clone()),
            }
        }
    }

    pub fn trial(&self, point: &Point, candidate: Candidate) -> Option<&Trial> {
        self.points.get(point)?.trials.get(&candidate)
    }

    pub fn kernel(&self, point: &Point) -> Option<Kernel> {
        self.points.get(point)?.kernel
    }

    pub fn is_skipped(&self, point: &Point) -> bool {
        self.points.get(point).is_some_and(|at| at.skipped.is_some())
    }

    /// Whether `candidate` has been through `stage` at `point`, in any timing mode.
    pub fn has(&self, point: &Point, stage: Stage, candidate: Candidate) -> bool {
        self.trial(point, candidate).is_some_and(|trial| trial.asked.iter().any(|(asked, _)| *asked == stage))
    }

    /// Stock against itself is a gain of exactly nothing.
    pub fn confirmed(&self, point: &Point, candidate: Candidate, direct: bool) -> Option<Estimate> {
        if candidate == Candidate::Stock {
            Some(Estimate::default())
        } else {
            self.trial(point, candidate)?.confirmed(direct)
        }
    }

    /// The standard deviation of one screening sample, from the gaps between a trial's first two.
    pub fn screening_noise(&self) -> f64 {
        /// The median gap between two normal samples, in standard deviations.
        const MEDIAN_GAP: f64 = 0.954;
        let trials = self.points.values().flat_map(|at| at.trials.values());
        let gaps: Vec<f64> =
            trials.filter_map(|trial| trial.screened[0].first_chunk().map(|[a, b]| (a - b).abs())).collect();
        if gaps.is_empty() { 0.0 } else { median(&gaps) / MEDIAN_GAP }
    }
}
