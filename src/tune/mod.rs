//! The search, the fitting of rules and their proof, for any lever. Nothing here does I/O.
//!
//! Screening samples rank the candidates. Confirmation samples are fresh and can only veto, so the
//! figures that we report are not the best of many noisy ones.

mod challenge;
mod decide;
pub mod evidence;
mod fit;
mod judge;
mod probes;
mod problem;
mod proof;
pub mod refine;
pub mod results;
mod search;

use anyhow::Result;
use itertools::Itertools;

use crate::digest::digest;
use crate::domain::{Candidate, Draw, Observation, Pick, Point, QuantType, Row, Stage, Tuning, TypeTuning};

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

/// What an audit runs for one type.
#[derive(Default)]
pub struct AuditRequest {
    /// Of all types, since they share their patches.
    pub tuning: Tuning,
    /// Points that go through all of upstream's dispatch, each with what stock picks there.
    pub points: Vec<(Point, Pick)>,
}

/// A source of samples for one type: a GPU, a recording, or a test's model.
pub trait Bench: Send {
    /// Compiles the kernels of these candidates.
    fn build(&mut self, kernels: &[Candidate]) -> Result<Vec<Observation>>;
    /// Hardly any compile waits for the samples that follow. The kernels of `last` may compile while those are taken.
    fn scouting_is_over(&mut self, _last: &[Candidate]) {}
    /// Every candidate of every request ends up with samples or a fault, or its point is skipped.
    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>>;
    /// Puts `draw` on record, or a draw for the same changes that this bench can measure. It may have none.
    fn draw(&mut self, draw: Draw) -> Result<Vec<Observation>>;
    /// Runs the type's operations with all patches applied, and holds what they launch against our model.
    fn audit(&mut self, request: &AuditRequest) -> Result<Vec<Observation>>;
}

impl AuditRequest {
    pub fn tuning_of(&self, ty: QuantType) -> &TypeTuning {
        static STOCK: TypeTuning = TypeTuning::STOCK;
        self.tuning.get(&ty).unwrap_or(&STOCK)
    }
}

/// Names one type's changes, so that a journal can say what an audit ran, or what a draw was for.
pub fn tuning_key(TypeTuning { rules, rows }: &TypeTuning) -> String {
    let rows = rows.iter().map(|(set, rows)| {
        let each = rows.iter().map(|(&j, &setting)| Row { fallback: set.fallback, j, setting });
        (set.table, set.fallback, each.collect_vec())
    });
    digest(serde_json::to_vec(&(
        rules.iter().map(|(knob, rules)| (knob.name, rules)).collect_vec(),
        rows.collect_vec(),
    )))
}
