//! What one run of `refine` has concluded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::domain::RefinedKnob;
use crate::upstream::Arch;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refinement {
    /// The arguments that ask for it again.
    pub arguments: Vec<String>,
    pub arch: Arch,
    pub card: String,
    pub models: Vec<String>,
    /// Whether its knobs were timed without the sweep's patches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_stock: bool,
    /// The hash of each file that its rules edit, by path below ggml's root.
    pub files: BTreeMap<String, String>,
    pub knobs: Vec<RefinedKnob>,
    /// A sentence for each knob and each step that could not be tried.
    pub left_out: Vec<String>,
}

/// A knob as it was last refined for one generation.
#[derive(Clone, Copy)]
pub struct Latest<'a> {
    pub of: &'a Refinement,
    pub refined: &'a RefinedKnob,
}

/// A later refinement takes the place of an earlier one's levers, and leaves its others.
pub fn latest(refinements: &[Refinement]) -> Vec<Latest<'_>> {
    let mut all: Vec<Latest> = Vec::new();
    for of in refinements {
        all.retain(|earlier| {
            earlier.of.arch.generation() != of.arch.generation()
                || of.knobs.iter().all(|later| later.knob.patch != earlier.refined.knob.patch)
        });
        all.extend(of.knobs.iter().map(|refined| Latest { of, refined }));
    }
    all
}
