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
pub mod stats;
mod table;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::journal::{Record, Stage};
use crate::upstream::patch::TableScope;
use crate::upstream::tuning::TypeTuning;
use crate::upstream::{Candidate, Levers, Row, Setting};
use crate::workload::Point;

pub use decide::{Decision, decide, decide_for_all};
pub use evidence::Evidence;
pub use judge::Refusal;
pub use problem::Problem;
pub use search::{confirm_as, search};

/// What may change, and on what proof. The thresholds are in percent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub levers: Levers,
    /// What a change must gain over the points that it touches.
    pub min_gain: f64,
    /// What any one point may lose.
    pub max_regression: f64,
    /// What BLAS must gain at every point, for its memory and its coarser arithmetic.
    pub blas_margin: f64,
    pub scope: TableScope,
    /// Accept AMD kernels past 256 vector registers where stock stays within them.
    pub allow_vgpr_overrun: bool,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            levers: <crate::upstream::Lever as strum::VariantArray>::VARIANTS.iter().copied().collect(),
            min_gain: 2.0,
            max_regression: 2.0,
            blas_margin: 10.0,
            scope: TableScope::default(),
            allow_vgpr_overrun: false,
        }
    }
}

/// Which candidates are tried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Strategy {
    /// Every candidate at every point that can reach it.
    pub exhaustive: bool,
    /// The only candidate for each row is stock under another name.
    pub null_test: bool,
    /// If there are any, these settings alone are tried, legal or not.
    pub settings: Vec<Setting>,
}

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
