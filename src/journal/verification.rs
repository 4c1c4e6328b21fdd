//! What `verify` measured of one model in llama.cpp itself.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::uses::TriedUse;
use crate::digest::digest;
use crate::domain::stats::{self, Estimate};
use crate::domain::{Patch, QuantType};

/// A test is slower if its whole interval lies below this speedup.
pub const SLOWER_THAN: f64 = 0.99;

/// A ubatch this close to the fastest is as good.
pub const NEARLY_PERCENT: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// The arguments that ask for it again.
    pub arguments: Vec<String>,
    pub model: String,
    /// A hash of the sizes and times of the user's model files, which tells a newer model under the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model_stamp: Option<String>,
    /// The user's settings of llama.cpp, as typed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settings: Vec<String>,
    pub card: String,
    /// [`crate::upstream::Sources::fingerprint`] of the stock side.
    pub sources: String,
    /// A hash of the stock side's whole tree, the files outside ggml included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree: Option<String>,
    /// A hash of all that was run: both builds, the card and the environment. Without it, nothing is reused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_stamp: Option<String>,
    /// A hash of what was asked of those builds: the settings, the tests and the tolerance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test_stamp: Option<String>,
    /// The hash of each patch that the patched side had.
    pub patches: BTreeMap<Patch, String>,
    /// The timings are llama-bench's, and not our driver's.
    pub llama_bench: bool,
    /// They are llama-server's, and neither's.
    #[serde(default, skip_serializing_if = "crate::domain::is_default")]
    pub server: bool,
    pub logits: Logits,
    /// Empty if the logits differ.
    pub tests: Vec<Test>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_ops: Option<BackendOps>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<Perplexity>,
    /// Empty if they were not tried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uses: Vec<TriedUse>,
}

/// The patched build in the tree's `test-backend-ops`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendOps {
    /// Of the matmuls.
    pub types: Vec<QuantType>,
    /// Beside those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<String>,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deep: Option<Deep>,
    /// If several of a server's generate at once. The speeds are then their sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slots: Option<u32>,
    pub stock: Vec<f32>,
    pub patched: Vec<f32>,
}

/// What is in the context before a test, where that differs from the other tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Deep {
    pub depth: u32,
    /// The types of its keys and its values.
    pub cache: [QuantType; 2],
}

/// How fast a prompt is computed at one ubatch.
#[derive(Clone, Copy, Debug)]
pub struct PromptSpeed {
    pub ubatch: u32,
    pub tokens_per_second: f64,
}

/// The smallest ubatch that is nearly as fast as any. A larger one only takes more memory.
pub fn best_ubatch(speeds: &[PromptSpeed]) -> Option<u32> {
    let fastest = speeds.iter().map(|speed| speed.tokens_per_second).max_by(f64::total_cmp)?;
    let nearly = fastest * (1.0 - f64::from(NEARLY_PERCENT) / 100.0);
    speeds.iter().filter(|speed| speed.tokens_per_second >= nearly).map(|speed| speed.ubatch).min()
}

impl Verification {
    pub fn patched_prompt_speeds(&self) -> Vec<PromptSpeed> {
        let speed = |test: &Test| {
            let [_, patched] = test.speeds();
            Some(PromptSpeed { ubatch: test.ubatch?, tokens_per_second: patched })
        };
        self.tests.iter().filter(|test| test.deep.is_none()).filter_map(speed).collect()
    }

    /// Whether it measured some or all of these patch files.
    pub fn is_of(&self, patches: &BTreeMap<Patch, String>) -> bool {
        self.patches.iter().all(|(patch, hash)| patches.get(patch).is_some_and(|text| digest([text]) == *hash))
    }

    /// What speaks against the patches, in plain words.
    pub fn faults(&self) -> Vec<String> {
        let slower = self.tests.iter().filter(|test| test.is_slower());
        let slower = slower.map(|test| format!("it is slower at {test}: {:.2}x", test.estimate().gain.exp()));
        let failing = self.backend_ops.iter().filter(|ops| ops.passed < ops.total).map(|ops| {
            let example = ops.failed.first().map_or(String::new(), |test| format!(", such as {test}"));
            format!("{} of {} tests of test-backend-ops fail{example}", ops.total - ops.passed, ops.total)
        });
        let of_uses = self.uses.iter().filter_map(TriedUse::fault);
        failing.chain(self.logits.fault()).chain(of_uses).chain(slower).collect()
    }
}

impl Logits {
    pub fn fault(self) -> Option<String> {
        let Logits { error, ubatch, tolerance, .. } = self;
        (error > tolerance).then(|| {
            format!("its logits differ from stock's at ubatch {ubatch}: NMSE {error:.1e}, above {tolerance:.1e}")
        })
    }
}

impl Test {
    pub fn estimate(&self) -> Estimate {
        let gain = |(stock, patched): (&f32, &f32)| f64::from(patched / stock).ln();
        stats::student(&self.stock.iter().zip(&self.patched).map(gain).collect::<Vec<_>>())
    }

    /// By its whole interval.
    pub fn is_slower(&self) -> bool {
        self.estimate().high.exp() < SLOWER_THAN
    }

    /// The geometric means of stock and patched.
    pub fn speeds(&self) -> [f64; 2] {
        [&self.stock, &self.patched].map(|side| stats::mean(side.iter().map(|speed| f64::from(*speed).ln())).exp())
    }

    /// As llama-bench calls it: `pp2048`, `tg64 @ d32768`.
    pub fn name(&self) -> String {
        let deep = |deep: Deep| format!(" {deep}");
        let slots = self.slots.map_or(String::new(), |slots| format!(" in {slots} slots"));
        format!(
            "{}{}{slots}{}",
            if self.ubatch.is_some() { "pp" } else { "tg" },
            self.tokens,
            self.deep.map_or(String::new(), deep)
        )
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.name(), self.ubatch.map_or(String::new(), |ubatch| format!(", ubatch {ubatch}")))
    }
}

impl std::fmt::Display for Deep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "@ d{}, {} cache", self.depth, self.cache.iter().dedup().join(" and "))
    }
}
