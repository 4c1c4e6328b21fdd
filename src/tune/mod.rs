//! The search, the fitting of rules and their proof, for any lever. Nothing here does I/O.
//!
//! Screening samples rank the candidates. Confirmation samples are fresh and can only veto, so the
//! figures that we report are not the best of many noisy ones.

mod decide;
pub mod evidence;
mod fit;
mod judge;
mod pool;
mod probes;
mod problem;
mod proof;
pub mod results;
mod search;

use anyhow::Result;

use crate::digest::digest;
use crate::domain::{Candidate, Observation, Point, Stage, TypeTuning};

pub use decide::{Decision, decide};
pub use evidence::Evidence;
pub use judge::{Case, Refusal};
pub use problem::Problem;
pub use search::{Leads, Lineup, Race, Search, carried_kernels, races, run_in_turn, settle};

/// Candidates to run against stock at one point.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub point: Point,
    pub stage: Stage,
    pub candidates: Vec<Candidate>,
}

/// A source of samples for one type: a GPU, a recording, or a test's model.
pub trait Bench: Send {
    /// Compiles the kernels of these candidates.
    fn build(&mut self, kernels: &[Candidate]) -> Result<Vec<Observation>>;
    /// The rows' races are over, so hardly any compile waits for the samples that follow.
    fn scouting_is_over(&mut self) {}
    /// Every candidate of every request ends up with samples or a fault, or its point is skipped.
    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>>;
    /// Runs the type's whole MMQ, as `tuning` leaves it, through upstream's own selector.
    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Observation>>;
}

/// Names a tuning's changes to MMQ, so that a journal can say what an audit ran.
pub fn audit_key(tuning: &TypeTuning) -> String {
    let TypeTuning { rules, rows } = tuning.of_mmq();
    digest([format!("{rules:?} {rows:?}")])
}
