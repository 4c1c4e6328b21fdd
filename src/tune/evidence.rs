//! All that a journal says about one type, arranged for look-up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use super::tuning_key;
use crate::domain::stats::{self, Estimate, median};
use crate::domain::{
    Audit, Batch, Candidate, Check, Draw, Fault, Observation, Pick, Point, Resources, Stage, TypeTuning,
};

/// An interval needs at least this many samples.
const MIN_CONFIRMED: usize = 4;

/// Samples from graph replays or, until there are any, from launches by the host. The two do not compare.
#[derive(Debug, Default)]
struct Samples {
    values: Vec<f64>,
    are_replayed: bool,
}

impl Samples {
    fn add(&mut self, batch: &Batch, samples: &[f64]) {
        if samples.is_empty() || (batch.direct && self.are_replayed) {
            return;
        }
        if !batch.direct && !self.are_replayed {
            *self = Samples { values: Vec::new(), are_replayed: true };
        }
        self.values.reserve_exact(samples.len());
        self.values.extend(samples);
    }

    fn get(&self) -> &[f64] {
        &self.values
    }

    fn replayed(&self) -> &[f64] {
        if self.are_replayed { &self.values } else { &[] }
    }
}

#[derive(Debug, Default)]
struct Stages {
    one_bit_each: u8,
}

impl Stages {
    fn insert(&mut self, stage: Stage) {
        self.one_bit_each |= 1 << stage as u8;
    }

    fn contains(&self, stage: Stage) -> bool {
        self.one_bit_each & (1 << stage as u8) != 0
    }
}

#[derive(Debug, Default)]
struct Confirmed {
    gains: Samples,
    estimate: OnceLock<Estimate>,
}

/// One candidate at one point. A sweep of all types holds a quarter of a million, so its size counts.
#[derive(Debug, Default)]
pub struct Trial {
    /// Its gain in each round.
    screened: Samples,
    /// Boxed like `outliers`, since few trials get that far.
    confirmed: Option<Box<Confirmed>>,
    /// The stages that it has been through, or that a recording has no more of.
    stages: Stages,
    /// No more confirmation samples can be had.
    pub exhausted: bool,
    pub is_unsupported: bool,
    outliers: Option<Box<Check>>,
}

/// What a few screening samples say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Screened {
    pub median: f64,
    /// Outliers can pull a median of three down, but seldom all three.
    pub best: f64,
    pub samples: usize,
}

impl Trial {
    pub fn screened(&self) -> Option<Screened> {
        let gains = self.screened.get();
        Some(Screened { best: gains.iter().copied().reduce(f64::max)?, median: median(gains), samples: gains.len() })
    }

    pub fn confirmed(&self) -> Option<Estimate> {
        let Confirmed { gains, estimate } = self.confirmed.as_deref()?;
        (gains.get().len() >= MIN_CONFIRMED).then(|| *estimate.get_or_init(|| stats::bootstrap(gains.get())))
    }

    pub fn on_outliers(&self) -> Option<Check> {
        self.outliers.as_deref().copied()
    }
}

#[derive(Debug, Default)]
pub struct AtPoint {
    pub pick: Option<Pick>,
    pub skipped: Option<String>,
    /// Stock's time in the first batch that had it. Weights use this, so later samples do not move them.
    pub first_ns: Option<f64>,
    /// Stock's confirmation samples.
    stock_ns: Samples,
    /// Boxed, since most points have a few, and a map takes room for a dozen.
    pub trials: BTreeMap<Candidate, Box<Trial>>,
}

impl AtPoint {
    pub fn stock_ns(&self) -> Option<f64> {
        Some(self.stock_ns.get()).filter(|samples| !samples.is_empty()).map(median)
    }
}

/// Where a candidate was first wrong, crashed or hung.
#[derive(Clone, Debug)]
pub struct Failure {
    pub point: Point,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Evidence {
    /// With the compiler's complaint for those that do not compile.
    pub built: BTreeMap<Candidate, Result<Resources, String>>,
    pub failed: BTreeMap<Candidate, Failure>,
    /// The ways of BLAS that were right on activations with outliers.
    bore_outliers: BTreeSet<Candidate>,
    /// Oldest first.
    pub draws: Vec<Draw>,
    pub points: BTreeMap<Point, AtPoint>,
    audits: BTreeMap<String, Audit>,
    screening_noise: OnceLock<f64>,
}

impl Evidence {
    pub fn new<'a>(observations: impl IntoIterator<Item = &'a Observation>) -> Evidence {
        let mut evidence = Evidence::default();
        evidence.add(observations);
        evidence
    }

    pub fn add<'a>(&mut self, observations: impl IntoIterator<Item = &'a Observation>) {
        self.screening_noise.take();
        for observation in observations {
            match observation {
                Observation::Built { rows, failed, .. } => {
                    self.built.extend(failed.iter().map(|(kernel, complaint)| (*kernel, Err(complaint.clone()))));
                    self.built.extend(rows.iter().map(|(kernel, resources)| (*kernel, Ok(resources.clone()))));
                }
                Observation::Batch(batch) => {
                    self.add_samples(batch);
                    self.add_faults(batch);
                }
                Observation::Skipped { point, reason } => {
                    self.points.entry(*point).or_default().skipped = Some(reason.clone())
                }
                Observation::Draw(draw) => self.draws.push(draw.clone()),
                Observation::Audit(audit) => _ = self.audits.insert(audit.tuning.clone(), audit.clone()),
            }
        }
    }

    fn add_samples(&mut self, batch: &Batch) {
        let at = self.points.entry(batch.point).or_default();
        let stock: Vec<f64> = batch.ns.get(&Candidate::Stock).into_iter().flatten().map(|ns| f64::from(*ns)).collect();
        (at.pick, at.skipped) = (Some(batch.pick()), None);
        if !stock.is_empty() {
            at.first_ns.get_or_insert_with(|| median(&stock));
        }
        if batch.stage == Stage::Confirm {
            at.stock_ns.add(batch, &stock);
        }
        for (candidate, ns) in &batch.ns {
            let trial = at.trials.entry(*candidate).or_default();
            trial.stages.insert(batch.stage);
            let gains: Vec<f64> = stock.iter().zip(ns).map(|(stock, own)| (stock / f64::from(*own)).ln()).collect();
            match batch.stage {
                Stage::Outliers => {
                    trial.outliers = batch.checks.get(candidate).copied().map(Box::new);
                    self.bore_outliers.extend(Some(*candidate).filter(|candidate| candidate.is_blas()));
                }
                Stage::Screen if *candidate != Candidate::Stock => trial.screened.add(batch, &gains),
                Stage::Confirm if *candidate != Candidate::Stock => {
                    let confirmed = trial.confirmed.get_or_insert_default();
                    confirmed.gains.add(batch, &gains);
                    confirmed.estimate.take();
                }
                _ => {}
            }
        }
    }

    fn add_faults(&mut self, batch: &Batch) {
        for (candidate, fault) in &batch.faults {
            let trial = self.points.entry(batch.point).or_default().trials.entry(*candidate).or_default();
            trial.stages.insert(batch.stage);
            match fault {
                Fault::NotRecorded => trial.exhausted |= batch.stage == Stage::Confirm,
                Fault::Unsupported => trial.is_unsupported = true,
                Fault::Failed(reason) => {
                    self.failed.entry(*candidate).or_insert(Failure { point: batch.point, reason: reason.clone() });
                }
            }
        }
    }

    pub fn trial(&self, point: &Point, candidate: Candidate) -> Option<&Trial> {
        self.points.get(point)?.trials.get(&candidate).map(Box::as_ref)
    }

    /// What upstream picks, if stock has run at `point`.
    pub fn pick(&self, point: &Point) -> Option<Pick> {
        self.points.get(point).filter(|at| at.first_ns.is_some())?.pick
    }

    /// Whether BLAS has, when it computed in the same type as `blas` does.
    pub fn has_borne_outliers(&self, blas: Candidate) -> bool {
        self.bore_outliers.iter().any(|other| other.numbers().is_bf16() == blas.numbers().is_bf16())
    }

    pub fn is_drawn(&self, point: &Point) -> bool {
        self.draws.iter().any(|draw| draw.points.contains(point))
    }

    /// The last draw, if it was made for `tuning`. Its points are then *unseen*: they have had no say in it.
    pub fn unseen_by(&self, tuning: &TypeTuning) -> Option<&Draw> {
        self.draws.last().filter(|draw| draw.tuning == tuning_key(tuning))
    }

    pub fn is_skipped(&self, point: &Point) -> bool {
        self.points.get(point).is_some_and(|at| at.skipped.is_some())
    }

    /// Whether `candidate` has been through `stage` at `point`.
    pub fn has(&self, point: &Point, stage: Stage, candidate: Candidate) -> bool {
        self.trial(point, candidate).is_some_and(|trial| trial.stages.contains(stage))
    }

    /// Stock against itself is a gain of exactly nothing, here and in [`Evidence::confirmed`].
    pub fn screened(&self, point: &Point, candidate: Candidate) -> Option<Screened> {
        if candidate == Candidate::Stock { Some(Screened::default()) } else { self.trial(point, candidate)?.screened() }
    }

    pub fn confirmed(&self, point: &Point, candidate: Candidate) -> Option<Estimate> {
        if candidate == Candidate::Stock {
            Some(Estimate::default())
        } else {
            self.trial(point, candidate)?.confirmed()
        }
    }

    /// The latest audit of `tuning`.
    pub fn audit(&self, tuning: &TypeTuning) -> Option<&Audit> {
        self.audits.get(&tuning_key(tuning))
    }

    /// The fault of an audit of any tuning.
    pub fn any_audit_fault(&self) -> Option<&String> {
        self.audits.values().find_map(|audit| audit.fault.as_ref())
    }

    /// The standard deviation of one screening sample, from the gaps between a trial's first two.
    pub fn screening_noise(&self) -> f64 {
        *self.screening_noise.get_or_init(|| self.noise_from_gaps())
    }

    /// What screening alone says, with the interval that its noise gives.
    pub fn screened_estimate(&self, point: &Point, candidate: Candidate) -> Option<Estimate> {
        let Screened { median, samples, .. } = self.screened(point, candidate)?;
        Some(Estimate::normal(median, self.screening_noise() / (samples as f64).sqrt(), samples))
    }

    fn noise_from_gaps(&self) -> f64 {
        /// The median gap between two normal samples, in standard deviations.
        const MEDIAN_GAP: f64 = 0.954;
        let trials = self.points.values().flat_map(|at| at.trials.values());
        let gaps: Vec<f64> =
            trials.filter_map(|trial| trial.screened.replayed().first_chunk().map(|[a, b]| (a - b).abs())).collect();
        if gaps.is_empty() { 0.0 } else { median(&gaps) / MEDIAN_GAP }
    }
}
