//! What the evidence says of one candidate at one point, and what is still to be measured.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Evidence, Problem};
use crate::domain::stats::{Estimate, gain_of};
use crate::domain::{Candidate, Point, Policy, Row, TableScope};
use crate::upstream::tuning::ClassTuning;
use crate::upstream::{Vendor, rules};

/// Upstream's AMD CI fails a kernel whose vector registers and spills add up to more.
const VGPR_BUDGET: u32 = 256;

/// A close call gets more confirmation samples until it has this many.
const MAX_SAMPLES: usize = 32;

/// Screening rules a candidate out only if it is this many standard errors past the allowed loss.
const SCREENING_ERRORS: f64 = 3.0;

/// A change must clear half the minimum gain by this many standard errors. A sweep makes hundreds of
/// such tests, and all of them together should pass a change of no effect less than once in a hundred sweeps.
const GAIN_ERRORS: f64 = 3.5;

/// A change that was not made, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub change: String,
    pub reason: String,
    pub point: Option<Point>,
}

/// Confirmation samples that a decision is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    pub point: Point,
    pub direct: bool,
    pub candidate: Candidate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objection {
    Unmeasured,
    /// With this gain, which is negative.
    Slower(f64),
}

/// A point that has a say on rows. Guards and probes have no weight, only a veto.
#[derive(Clone, Copy, Debug)]
pub struct Voter {
    pub point: Point,
    pub weight: f64,
    /// It is no point of the workload, so what has not been measured there can still be.
    pub probe: bool,
}

pub struct Judge<'a> {
    pub problem: &'a Problem<'a>,
    pub policy: &'a Policy,
    pub evidence: &'a Evidence,
    /// More can be measured: what is unconfirmed is taken on trust, and noted in `needs`.
    pub exploring: bool,
    /// The other cards of a merged run, on each of which a change must hold too.
    pub peers: Vec<Judge<'a>>,
    pub needs: BTreeSet<Need>,
    pub refusals: Vec<Refusal>,
    weights: BTreeMap<Point, f64>,
    noise: f64,
}

/// Why `row` may not be used, whatever its speed.
pub fn row_objection(problem: &Problem, policy: &Policy, evidence: &Evidence, row: Row) -> Option<Refusal> {
    let Problem { target, ty, .. } = *problem;
    let refusal = |reason: String, point: Option<Point>| Some(Refusal { change: row.describe(), reason, point });
    let stock = target.stock(ty, row.fallback).get(&row.j).map(|setting| Row { setting: *setting, ..row });
    let over_budget = |row: Option<Row>| {
        let resources = evidence.built.get(&row?)?.as_ref().ok()?;
        Some(resources.registers + resources.spills).filter(|used| *used > VGPR_BUDGET)
    };
    if let Some(Err(complaint)) = evidence.built.get(&row) {
        return refusal(format!("does not compile: {complaint}"), None);
    }
    if let Some((point, reason)) = evidence.failed.get(&row) {
        return refusal(reason.clone(), Some(*point));
    }
    match over_budget(Some(row)) {
        Some(used)
            if target.arch.vendor() == Vendor::Amd && !policy.allow_vgpr_overrun && over_budget(stock).is_none() =>
        {
            refusal(
                format!(
                    "needs {used} VGPRs with its spills, past upstream's budget of {VGPR_BUDGET}; see --allow-vgpr-overrun"
                ),
                None,
            )
        }
        _ => None,
    }
}

impl<'a> Judge<'a> {
    pub fn new(problem: &'a Problem, policy: &'a Policy, evidence: &'a Evidence, exploring: bool) -> Judge<'a> {
        let (weights, noise) = (problem.weights(evidence), evidence.screening_noise());
        Judge {
            problem,
            policy,
            evidence,
            exploring,
            peers: Vec::new(),
            needs: BTreeSet::new(),
            refusals: Vec::new(),
            weights,
            noise,
        }
    }

    pub fn min_gain(&self) -> f64 {
        gain_of(self.policy.min_gain)
    }

    /// The lowest gain that a point may have.
    pub fn loss_limit(&self) -> f64 {
        gain_of(-self.policy.max_regression)
    }

    pub fn refuse(&mut self, change: String, reason: String, point: Option<Point>) {
        self.refusals.push(Refusal { change, reason, point });
    }

    /// The MMQ points of a class: the workload's, and the probes that have been measured.
    pub fn voters(&self, fallback: bool) -> Vec<Voter> {
        let is_known = |point: &Point| self.problem.series.contains(&point.with_n(1));
        let measured = self.evidence.points.keys().filter(|point| point.fallback() == fallback && is_known(point));
        let voter = |point: &Point| Voter {
            point: *point,
            weight: self.weights.get(point).copied().unwrap_or(0.0),
            probe: self.problem.points.binary_search(point).is_err(),
        };
        measured.filter(|point| self.problem.runs_mmq(self.evidence, point)).map(voter).collect()
    }

    /// The rows of a class that may be used, by J. `shared` rows go into a table that other GPUs may read.
    pub fn usable_rows(&self, fallback: bool, shared: bool) -> BTreeMap<u32, Vec<Row>> {
        let Problem { target, ty, .. } = *self.problem;
        let in_family = shared && self.policy.scope == TableScope::Family;
        let usable = |row: &Row| {
            row.fallback == fallback
                && rules::is_legal(target, ty, *row)
                && (!in_family || rules::is_legal_in_family(target, ty, *row))
                && self.cards().all(|card| row_objection(card.problem, card.policy, card.evidence, *row).is_none())
        };
        self.evidence.built.keys().copied().filter(usable).into_group_map_by(|row| row.j).into_iter().collect()
    }

    /// What runs at an MMQ point under `class`.
    pub fn candidate(&self, class: &ClassTuning, point: &Point) -> Candidate {
        class
            .row(self.problem.target, point)
            .map_or(Candidate::Stock, |row| self.problem.candidate(self.evidence, point, row))
    }

    /// Whether more samples of a candidate can and should settle a close call.
    pub fn may_sample(&self, need: Need, have: usize) -> bool {
        self.exploring
            && have < MAX_SAMPLES
            && !self.evidence.trial(&need.point, need.candidate).is_some_and(|trial| trial.exhausted())
    }

    /// The gain to rank by, which is screening's, unless something speaks against the candidate here.
    /// With `trusting`, one that can still be measured counts as equal to stock.
    pub fn expect(&self, point: &Point, candidate: Candidate, trusting: bool) -> Result<f64, Objection> {
        let gains = self.cards().map(|card| card.expect_here(point, candidate, trusting));
        Ok(gains.sum::<Result<f64, _>>()? / (1 + self.peers.len()) as f64)
    }

    /// This judge and its peers.
    pub fn cards(&self) -> impl Iterator<Item = &Judge<'a>> {
        [self].into_iter().chain(&self.peers)
    }

    /// [`Judge::expect`] on this card alone.
    pub fn expect_here(&self, point: &Point, candidate: Candidate, trusting: bool) -> Result<f64, Objection> {
        if candidate == Candidate::Stock {
            return Ok(0.0);
        }
        let trial = self.evidence.trial(point, candidate);
        let failed = matches!(candidate, Candidate::Row(row) if self.evidence.failed.contains_key(&row));
        if failed || trial.is_some_and(|trial| trial.fault.is_some()) {
            return Err(Objection::Unmeasured);
        }
        let need = Need { point: *point, direct: false, candidate };
        let clearly_loses = |gain: f64, samples: usize| {
            let bar = self.loss_limit() - SCREENING_ERRORS * self.noise / (samples as f64).sqrt();
            gain < bar
                && trial
                    .and_then(|trial| trial.best_screened())
                    .is_some_and(|best| best < self.loss_limit() - self.noise)
        };
        match (trial.and_then(|trial| trial.screened()), trial.and_then(|trial| trial.confirmed(false))) {
            (screened, Some(confirmed)) => {
                let undecided = confirmed.high >= self.loss_limit() && self.may_sample(need, confirmed.samples);
                if confirmed.gain < self.loss_limit() && !undecided {
                    return Err(Objection::Slower(confirmed.gain));
                }
                Ok(screened.map_or(confirmed.gain, |(gain, _)| gain))
            }
            (Some((gain, samples)), None) if clearly_loses(gain, samples) => Err(Objection::Slower(gain)),
            _ if !self.may_sample(need, 0) => Err(Objection::Unmeasured),
            (Some((gain, _)), None) => Ok(gain),
            (None, None) if trusting => Ok(0.0),
            (None, None) => Err(Objection::Unmeasured),
        }
    }

    /// A voter's weighted time under `candidate`; infinite if something speaks against it.
    pub fn cost(&self, voter: &Voter, candidate: Candidate) -> f64 {
        match self.expect(&voter.point, candidate, voter.probe) {
            Ok(gain) => voter.weight * (-gain).exp(),
            // Which probes a change needs is for its proof to say.
            Err(Objection::Unmeasured) if voter.probe && !self.exploring => 0.0,
            Err(_) => f64::INFINITY,
        }
    }

    /// The confirmed estimate. Asks for samples if there are none, or if they leave a loss open.
    pub fn confirm(&mut self, need: Need) -> Option<Estimate> {
        let estimate = self.evidence.confirmed(&need.point, need.candidate, need.direct);
        let open =
            estimate.is_none_or(|estimate| estimate.low < self.loss_limit() && self.loss_limit() <= estimate.high);
        if open
            && need.candidate != Candidate::Stock
            && self.may_sample(need, estimate.map_or(0, |estimate| estimate.samples))
        {
            self.needs.insert(need);
        }
        estimate
    }

    /// Whether a change's confirmed `gain` is enough. If more samples of `parts` could tell, asks for them and says yes.
    pub fn gains_enough(&mut self, gain: Estimate, parts: &[Need]) -> bool {
        let error = gain.standard_error();
        if gain.gain >= self.min_gain() && gain.gain - GAIN_ERRORS * error > self.min_gain() / 2.0 {
            return true;
        }
        let have = |need: &Need| {
            self.evidence.confirmed(&need.point, need.candidate, need.direct).map_or(0, |estimate| estimate.samples)
        };
        let more = parts
            .iter()
            .filter(|need| need.candidate != Candidate::Stock && self.may_sample(**need, have(need)))
            .copied()
            .collect_vec();
        let hopeful = gain.gain + error >= self.min_gain() && !more.is_empty();
        if hopeful {
            self.needs.extend(more);
        }
        hopeful
    }
}

/// A gain as a speedup: `0.93x`.
pub fn times(gain: f64) -> String {
    format!("{:.2}x", gain.exp())
}
