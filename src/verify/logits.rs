//! Whether patched llama.cpp computes what stock does.
//!
//! Other kernels round otherwise, and a model amplifies that by an amount of its own: one flipped choice of
//! expert changes all that follows. So the tolerance follows from how far stock is from itself on other kernels.

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::builds::Sides;
use super::programs::{Answer, Job, Programs};
use crate::domain::MAX_SMALL_N;
use crate::journal::verification::Logits;

/// Stock runs this prompt with MMQ, and in ubatches so small that it takes MMVQ.
const YARDSTICK: [Job; 2] = [Job { ubatch: Some(128), tokens: 128 }, Job { ubatch: Some(4), tokens: 128 }];

/// The tolerance is this many times stock's own error, within these bounds. Both of stock's kernels round the
/// activations to 8 bits and BLAS does not, which the yardstick of a shallow model does not show. The lower bound
/// leaves room for that.
const TIMES_STOCK: f32 = 5.0;
const TOLERANCE: [f32; 2] = [5e-3, 0.1];

/// Logits that are not finite, or not as many, are as far off as can be.
pub fn nmse(expected: &[f32], found: &[f32]) -> f32 {
    let error: f64 = expected.iter().zip(found).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let nmse = (error / expected.iter().map(|a| f64::from(*a).powi(2)).sum::<f64>()) as f32;
    if nmse.is_finite() && expected.len() == found.len() { nmse } else { f32::MAX }
}

/// The prompts whose logits are compared. One token is generation's ubatch, and at 8, MMVQ ends.
pub fn prompts(ubatches: &[u32]) -> Vec<Job> {
    let prompt = |ubatch: &u32| Job { ubatch: Some(*ubatch), tokens: (16 * ubatch).min(128).max(*ubatch) };
    [1, MAX_SMALL_N].iter().chain(ubatches).unique().map(prompt).collect()
}

/// What stock gives for some prompts, and how far it is from itself.
pub struct Expected<'a> {
    prompts: &'a [Job],
    pub answers: Vec<Answer>,
    stock_error: f32,
}

impl<'a> Expected<'a> {
    pub fn new(stock: &Programs, model: &Path, prompts: &'a [Job]) -> Result<Expected<'a>> {
        // The yardstick comes last, so that the prompts meet the same memory on both sides.
        let mut answers = stock.logits(model, &[prompts, &YARDSTICK].concat())?;
        let yardstick = answers.split_off(prompts.len());
        let stock_error = nmse(&yardstick[0].logits, &yardstick[1].logits);
        ensure!(
            stock_error < f32::MAX,
            "stock llama.cpp gives logits that are not finite; take another model, or another release of the compiler, which may have miscompiled it"
        );
        Ok(Expected { prompts, answers, stock_error })
    }

    fn tolerance(&self, least: f32) -> f32 {
        (TIMES_STOCK * self.stock_error).clamp(least, TOLERANCE[1])
    }

    pub fn compare(&self, found: &[Answer], tolerance: Option<f32>) -> Logits {
        let errors = self.answers.iter().zip(found).map(|(expected, found)| nmse(&expected.logits, &found.logits));
        let ubatches = self.prompts.iter().filter_map(|prompt| prompt.ubatch);
        let (error, ubatch) = errors.zip(ubatches).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        let tolerance = tolerance.unwrap_or(self.tolerance(TOLERANCE[0]));
        Logits { error, ubatch, stock_error: self.stock_error, tolerance }
    }
}

/// The tolerance for a model in one build, with another lower bound.
pub fn tolerance(build: &Programs, model: &Path, least: f32) -> Result<f32> {
    Ok(Expected::new(build, model, &[])?.tolerance(least))
}

pub(super) fn compare(
    sides: &Sides<Programs>,
    model: &Path,
    ubatches: &[u32],
    tolerance: Option<f32>,
) -> Result<Logits> {
    let prompts = prompts(ubatches);
    let expected = Expected::new(&sides.stock, model, &prompts)?;
    Ok(expected.compare(&sides.patched.logits(model, &prompts)?, tolerance))
}
