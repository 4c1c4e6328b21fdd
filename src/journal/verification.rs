//! What `verify` measured of one model in llama.cpp itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::digest::digest;
use crate::domain::stats::{self, Estimate};
use crate::domain::{Patch, QuantType};

/// A test is slower if its whole interval lies below this speedup.
pub const SLOWER_THAN: f64 = 0.99;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// The arguments that ask for it again.
    pub arguments: Vec<String>,
    pub model: String,
    pub card: String,
    /// [`crate::upstream::Sources::fingerprint`] of the stock side.
    pub sources: String,
    /// The hash of each patch that the patched side had.
    pub patches: BTreeMap<Patch, String>,
    /// The timings are llama-bench's, and not our driver's.
    pub llama_bench: bool,
    pub logits: Logits,
    /// Empty if the logits differ.
    pub tests: Vec<Test>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_ops: Option<BackendOps>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<Perplexity>,
}

/// The patched build in the tree's `test-backend-ops`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendOps {
    pub types: Vec<QuantType>,
    pub passed: u32,
    pub total: u32,
    /// The first of those that failed.
    pub failed: Vec<String>,
}

/// Both sides' predictions of a text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Perplexity {
    /// The file's name.
    pub text: String,
    pub ubatch: u32,
    pub stock: f32,
    pub patched: f32,
    /// The mean, of the patched side from stock.
    pub kl_divergence: f32,
    /// How often both give the same token the highest probability.
    pub same_top_percent: f32,
}

/// Errors are normalized mean squared errors (NMSE).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logits {
    /// Patched against stock, at the ubatch where that is largest.
    pub error: f32,
    pub ubatch: u32,
    /// Stock against itself at two ubatches.
    pub stock_error: f32,
    pub tolerance: f32,
}

/// Tokens per second on each side, by round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    /// `None` for generation.
    pub ubatch: Option<u32>,
    pub tokens: u32,
    pub stock: Vec<f32>,
    pub patched: Vec<f32>,
}

impl Verification {
    /// Whether it measured some or all of these patch files.
    pub fn is_of(&self, patches: &BTreeMap<Patch, String>) -> bool {
        self.patches.iter().all(|(patch, hash)| patches.get(patch).is_some_and(|text| digest([text]) == *hash))
    }

    /// What speaks against the patches, in plain words.
    pub fn faults(&self) -> Vec<String> {
        let Logits { error, ubatch, tolerance, .. } = self.logits;
        let logits = (error > tolerance).then(|| {
            format!("its logits differ from stock's at ubatch {ubatch}: NMSE {error:.1e}, above {tolerance:.1e}")
        });
        let slower = self.tests.iter().filter(|test| test.estimate().high.exp() < SLOWER_THAN);
        let slower = slower.map(|test| format!("it is slower at {test}: {:.2}x", test.estimate().gain.exp()));
        let failing = self.backend_ops.iter().filter(|ops| ops.passed < ops.total).map(|ops| {
            let example = ops.failed.first().map_or(String::new(), |test| format!(", such as {test}"));
            format!("{} of {} tests of test-backend-ops fail{example}", ops.total - ops.passed, ops.total)
        });
        failing.chain(logits).chain(slower).collect()
    }
}

impl Test {
    pub fn estimate(&self) -> Estimate {
        let gain = |(stock, patched): (&f32, &f32)| f64::from(patched / stock).ln();
        stats::student(&self.stock.iter().zip(&self.patched).map(gain).collect::<Vec<_>>())
    }

    /// The geometric means of stock and patched.
    pub fn speeds(&self) -> [f64; 2] {
        [&self.stock, &self.patched].map(|side| stats::mean(side.iter().map(|speed| f64::from(*speed).ln())).exp())
    }

    /// As llama-bench calls it: `pp2048`, `tg64`.
    pub fn name(&self) -> String {
        format!("{}{}", if self.ubatch.is_some() { "pp" } else { "tg" }, self.tokens)
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.name(), self.ubatch.map_or(String::new(), |ubatch| format!(", ubatch {ubatch}")))
    }
}
