//! Tries a frozen tuning on *unseen* shapes: ones drawn at random, which have had no say in it.
//!
//! The grid's checks steer the fit around their losses, so they cannot tell how the rules do elsewhere. These can.

use anyhow::Result;
use itertools::Itertools;
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64Mcg;

use super::Search;
use crate::digest::random_for;
use crate::domain::{Candidate, Draw, Experts, MAX_SMALL_N, Point, Role, Routing, Shape, Stage, TypeTuning};
use crate::tune::judge::Need;
use crate::tune::tuning_key;

/// The types share their rules, and so share a draw: each gets its part of it, within the bounds.
const POINTS_PER_DRAW: usize = 130;
const POINTS_PER_TYPE: [usize; 2] = [5, 20];
/// Few points are changed by a tuning of one narrow rule.
const MOST_TRIES: usize = 2000;

/// The ranges of real models, and of the grid.
const DENSE_SIDES: [u32; 2] = [512, 32768];
const EXPERT_SIDES: [u32; 2] = [512, 8192];
const EXPERTS: [u32; 2] = [8, 512];
const USED: [u32; 5] = [2, 4, 6, 8, 10];
const MOST_TOKENS: u32 = 4096;
/// As in the largest matrix and the largest experts of the grid, so that a draw fits any card that the grid fits.
const MOST_DENSE_WEIGHTS: u64 = 170 << 20;
const MOST_EXPERT_WEIGHTS: u64 = 800 << 20;

impl Search<'_> {
    /// Says whether it has measured anything. It has not if `tuning` changes nothing, or has had its draw.
    /// So many `types` draw together.
    pub(super) fn try_unseen_shapes(&mut self, tuning: &TypeTuning, types: usize) -> Result<bool> {
        let has_grid = self.problem.workload.with_role(Role::Check).next().is_some();
        if !has_grid || tuning == self.case().standing() {
            return Ok(false);
        }
        if self.evidence.unseen_by(tuning).is_none() {
            let points =
                self.draw_points(tuning, (POINTS_PER_DRAW / types).clamp(POINTS_PER_TYPE[0], POINTS_PER_TYPE[1]));
            let draw = Draw { ty: self.problem.ty, tuning: tuning_key(tuning), points };
            self.evidence.add(&self.bench.draw(draw)?);
        }
        let points = self.evidence.unseen_by(tuning).map_or(Vec::new(), |draw| draw.points.clone());

        // What upstream picks is known only once stock has run.
        self.once(Stage::Confirm, points.iter().map(|&point| Need { point, candidate: Candidate::Stock }).collect())?;
        let case = self.case();
        let sides = points.iter().cartesian_product([case.standing(), tuning]);
        let needs = sides
            .map(|(&point, side)| Need { point, candidate: self.space.candidate(side, &point, case.pick(&point)) });
        let new = needs
            .filter(|need| self.is_new(Stage::Confirm, need) && case.objection(need.candidate).is_none())
            .collect_vec();
        let has_new = !new.is_empty();
        self.sample_more(new)?;
        Ok(has_new)
    }

    /// Points at which `tuning` changes something, of the kinds that the workload has. A type's first draw is the same
    /// in every run, and so is its second.
    fn draw_points(&self, tuning: &TypeTuning, count: usize) -> Vec<Point> {
        let mut random = random_for(&format!("draw {} of {}", self.evidence.draws.len(), self.problem.ty));
        let (case, examples) = (self.case(), self.problem.fitted.iter().copied().collect_vec());
        let is_changed = |point: &Point| {
            let launch = |side: &TypeTuning| self.space.launch(side, point, case.pick(point));
            launch(tuning) != launch(case.standing())
        };
        let is_fresh = |point: &Point| !self.problem.shapes.contains(&point.shape) && !self.evidence.is_drawn(point);
        let tries = (0..MOST_TRIES).filter_map(|_| point_like(*examples.choose(&mut random)?, &mut random));
        tries.filter(|point| is_fresh(point) && is_changed(point)).unique().take(count).collect()
    }
}

/// A point with the kind and the sort of batch of `example`, and other sizes. `None` if those came out too large.
fn point_like(example: Point, random: &mut Pcg64Mcg) -> Option<Point> {
    let mut op = example.shape.op;
    let (sides, most_weights) = match op.experts() {
        Some(experts) => {
            op =
                op.with_experts(Experts { count: between(EXPERTS, 8, random), used: *USED.choose(random)?, ..experts });
            (EXPERT_SIDES, MOST_EXPERT_WEIGHTS)
        }
        None => (DENSE_SIDES, MOST_DENSE_WEIGHTS),
    };
    let m = between(sides, 128, random) + if example.shape.fallback() { 64 } else { 0 };
    let shape = Shape { ty: example.shape.ty, m, k: between(sides, 256, random), op };
    let n = match example.n {
        1 => 1,
        2..=MAX_SMALL_N => random.random_range(2..=MAX_SMALL_N),
        // A ubatch is a round number, and the rest of a prompt is not.
        _ => between([2 * MAX_SMALL_N, MOST_TOKENS], if random.random_bool(0.5) { 16 } else { 1 }, random),
    };
    let weights = u64::from(shape.m) * u64::from(shape.k) * u64::from(shape.experts().max(1) * op.tensors());
    let point = shape.at(n).with_routing(*[Routing::Uniform, Routing::Skewed].choose(random)?);
    (weights <= most_weights && point.validate().is_ok()).then_some(point)
}

/// A multiple of `step`, with every factor between the two ends equally likely.
fn between([least, most]: [u32; 2], step: u32, random: &mut Pcg64Mcg) -> u32 {
    let value = f64::from(least) * (f64::from(most) / f64::from(least)).powf(random.random());
    (value / f64::from(step)).round() as u32 * step
}
