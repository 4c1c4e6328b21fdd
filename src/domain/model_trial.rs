//! What the model bench has measured, and what `refine` has concluded from that.

use serde::{Deserialize, Serialize};

use super::stats::{self, Estimate};
use super::{Call, CallRule, ModelKnob, Step};

/// `model` is a stamp of the model, the build, the card and the user's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModelObservation {
    /// How often one step makes each call of a knob, which is named by its hash.
    Calls { model: String, step: Step, knob: String, calls: Vec<(Call, u32)> },
    /// One round of a candidate, which is named by its hash.
    Trial { model: String, step: Step, candidate: String, outcome: Result<Speeds, String> },
}

/// Tokens per second, in one round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    pub before: f32,
    pub after: f32,
}

/// What became of one knob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefinedKnob {
    pub knob: ModelKnob,
    /// The first that holds decides.
    pub rules: Vec<CallRule>,
    /// Of each step that the rules change.
    pub proof: Vec<ProvenStep>,
    /// A sentence for each value that cannot be used.
    pub refusals: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProvenStep {
    pub model: String,
    pub step: Step,
    pub rounds: Vec<Speeds>,
}

impl Speeds {
    pub fn gain(self) -> f64 {
        f64::from(self.after / self.before).ln()
    }

    /// Of at least two rounds.
    pub fn estimate(rounds: &[Speeds]) -> Estimate {
        stats::student(&rounds.iter().map(|round| round.gain()).collect::<Vec<f64>>())
    }
}
