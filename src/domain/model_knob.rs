//! What `refine` tunes: knobs that are edits to upstream's text, timed on whole models. `docs/knobs.md` describes them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{MAX_SMALL_N, Patch, QuantType, is_default};

/// Pieces of C++, by name.
pub type Snippets = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelKnob {
    pub name: String,
    pub patch: Patch,
    /// Within the folder of GPU kernels.
    pub file: String,
    pub places: Vec<Place>,
    pub values: Vec<Snippets>,
    /// A rule holds for those values of them that it names.
    pub kinds: Vec<Feature>,
    /// A rule holds between two values of each.
    pub sizes: Vec<Size>,
    /// A source file that tells the features, where the first place cannot.
    pub probe: Option<String>,
    /// What is compiled in front of the file in a variant or a probe, and is in no patch.
    pub prelude: Option<String>,
    /// For a header: the line that compiles what one call runs.
    pub instance: Option<String>,
    /// As `test-backend-ops` names it.
    pub operation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub function: Option<String>,
    pub pattern: String,
    pub position: Position,
    /// What is written there, around the rules.
    pub frame: String,
    /// What is written for each rule.
    pub rule: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Position {
    Instead,
    Above,
    Below,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    pub expression: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size {
    #[serde(flatten)]
    pub feature: Feature,
    /// A rule that reaches the end of what was measured goes on past it.
    pub is_open: bool,
}

/// The values of a knob's kinds, as C++ has them.
pub type Kind = Vec<String>;

/// The features with which a model comes to a knob's place.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    pub kind: Kind,
    pub sizes: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    #[serde(default, skip_serializing_if = "is_default")]
    pub least: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub most: Option<u64>,
}

/// One of a knob's values, and the calls that get it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallRule {
    pub value: usize,
    pub kinds: BTreeSet<Kind>,
    /// One for each of the knob's sizes.
    pub spans: Vec<Span>,
}

/// A model's step of so many tokens, after `depth` others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Step {
    /// The types of its keys and its values.
    pub cache: [QuantType; 2],
    pub depth: u32,
    pub tokens: u32,
}

impl ModelKnob {
    pub fn has_features(&self) -> bool {
        !self.kinds.is_empty() || !self.sizes.is_empty()
    }

    /// Otherwise each rule is for one kind at any size, as a table's row is.
    pub fn writes_tests(&self) -> bool {
        self.places.iter().any(|place| place.frame.contains("@RULES@") && place.rule.contains("@TEST@"))
    }

    /// The rules that give `value` to all of `kinds`.
    pub fn everywhere(&self, value: usize, kinds: BTreeSet<Kind>) -> Vec<CallRule> {
        let rule = |kinds: BTreeSet<Kind>| CallRule { value, kinds, spans: vec![Span::default(); self.sizes.len()] };
        if self.writes_tests() {
            vec![rule(kinds)]
        } else {
            kinds.into_iter().map(|kind| rule([kind].into())).collect()
        }
    }

    pub fn describe_value(&self, value: usize) -> String {
        let snippet = |(name, text): (&String, &String)| match name.as_str() {
            "code" => text.clone(),
            _ => format!("{name}: {}", text.replace('@', "")),
        };
        self.values[value].iter().filter(|(_, text)| !text.is_empty()).map(snippet).join(", ")
    }
}

impl Span {
    pub fn has(self, size: u64) -> bool {
        self.least.is_none_or(|least| size >= least) && self.most.is_none_or(|most| size <= most)
    }
}

impl CallRule {
    pub fn holds(&self, call: &Call) -> bool {
        self.kinds.contains(&call.kind) && self.spans.iter().zip(&call.sizes).all(|(span, size)| span.has(*size))
    }
}

impl Step {
    pub fn is_prompt(self) -> bool {
        self.tokens > MAX_SMALL_N
    }

    pub fn describe_cache(self) -> String {
        self.cache.iter().dedup().join(" and ")
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "n = {} at depth {} with a cache of {}", self.tokens, self.depth, self.describe_cache())
    }
}
