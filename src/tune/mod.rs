//! The search, the statistics and the decision, one type at a time. Nothing here does I/O.
//!
//! Screening samples rank the candidates. Confirmation samples are fresh and can only veto, so the
//! figures that we report are not the best of many noisy ones.

pub mod decide;
mod dense;
mod dispatch;
pub mod evidence;
mod judge;
mod moe;
mod problem;
mod proof;
mod rectangle;
pub mod results;
mod search;
pub mod space;
mod table;

use anyhow::Result;

use crate::domain::{Candidate, Point, Row, Stage};
use crate::journal::Record;
use crate::upstream::tuning::TypeTuning;

pub use decide::{Decision, decide, decide_for_all};
pub use evidence::Evidence;
pub use judge::Refusal;
pub use problem::Problem;
pub use search::{confirm_as, search};

/// Candidates to run against stock at one point.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub point: Point,
    pub stage: Stage,
    /// Launch from the host, to compare with a path that cannot be captured in a graph.
    pub direct: bool,
    pub candidates: Vec<Candidate>,
}

/// A source of samples for one type: a GPU, a recording, or a test's model.
pub trait Bench {
    fn build(&mut self, rows: &[Row]) -> Result<Vec<Record>>;

    /// No more rows will be asked for, so no compile of one waits for the samples that follow.
    fn scouting_is_over(&mut self) {}

    /// Every candidate of every request ends up with samples or a fault, or its point is skipped.
    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Record>>;

    /// Runs the type's whole table, as `tuning` leaves it, through upstream's own selector.
    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Record>>;
}
