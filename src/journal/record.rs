//! The lines of a journal. `docs/formats.md` describes them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Shard;
use super::cost::PatchCost;
use super::refinement::Refinement;
use super::verification::Verification;
use crate::digest::digest;
use crate::domain::{Batch, ModelObservation, Observation, Policy, QuantType, Strategy, Workload, is_default};
use crate::shareable;
use crate::upstream::{Arch, Commit, Limits, Sources};

pub const FORMAT: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub arch: Arch,
    pub driver: String,
    pub limits: Limits,
    /// Of its memory, in GB/s, if the driver tells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<u32>,
    /// The silicon's architecture, if `HSA_OVERRIDE_GFX_VERSION` hid it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overridden_from: Option<String>,
}

impl Card {
    /// What tells one kind of card from another.
    pub fn title(&self) -> String {
        format!("{} ({}, {})", self.name, self.arch, self.arch.describe_sms(self.limits.sms))
    }
}

/// The first line: what every sample of the journal was measured with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub tool: String,
    pub card: Card,
    pub compiler: String,
    pub sources: Sources,
    /// The samples were copied from a recording, not measured by this run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replay: bool,
}

impl Header {
    /// How this journal's run differs from one that would have the header `now`, if samples of the two cannot be mixed.
    pub fn difference(&self, now: &Header) -> Option<String> {
        let facts = [
            ("of another card", self.card.title(), now.card.title()),
            ("with another driver", self.card.driver.clone(), now.card.driver.clone()),
            ("with another compiler", self.compiler.clone(), now.compiler.clone()),
        ];
        let other_fact = facts.iter().find(|(_, then, now)| then != now);
        let changed = self.sources.changed_files(&now.sources).join(", ");
        other_fact
            .map(|(what, then, now)| format!("{what}: {then}, not {now}"))
            .or((!changed.is_empty()).then(|| format!("of other sources, which differ in {changed}")))
    }
}

/// What a sweep was asked for. A journal may have several, and [`super::Run::job`] says which counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The arguments that ask for it again.
    pub arguments: Vec<String>,
    /// `None` for the bundled sources. It may start with `~`: see [`Job::tree_folder`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree: Option<PathBuf>,
    /// Where `tree` was fetched from, if it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<Commit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    pub policy: Policy,
    pub strategy: Strategy,
    pub workload: Workload,
}

impl Job {
    /// Where this user has `tree`.
    pub fn tree_folder(&self) -> Option<PathBuf> {
        self.tree.as_ref().map(|tree| shareable::restored(&tree.to_string_lossy()).into())
    }

    /// The workload's types that are this shard's.
    pub fn own_types(&self) -> Vec<QuantType> {
        let Shard { index, count } = self.shard.unwrap_or(Shard { index: 1, count: 1 });
        self.workload.types.iter().copied().skip(index - 1).step_by(count).collect()
    }

    /// Names all that decides the search of one type.
    pub fn digest(&self, ty: QuantType) -> String {
        digest(serde_json::to_vec(&(&self.policy, &self.strategy, self.workload.of_type(ty))))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Record {
    Header(Header),
    Job(Job),
    /// Its line is the observation's own, with no tag of this enum.
    #[serde(skip)]
    Observed(Observation),
    /// A type's search has ended.
    Done {
        #[serde(rename = "type")]
        ty: QuantType,
        /// [`Job::digest`]
        job: String,
        gpu_seconds: f32,
    },
    OfModel(ModelObservation),
    Refined(Refinement),
    Verified(Verification),
    Cost(PatchCost),
    /// In a merged journal: the jobs and samples that follow are this card's.
    OtherCard(Header),
}

impl Record {
    pub fn from_line(line: &[u8]) -> serde_json::Result<Record> {
        let starts_with = |tags: &[&str]| tags.iter().any(|tag| line.starts_with(format!("{{\"{tag}\"").as_bytes()));
        let batch = serde_json::from_slice::<Batch>(line).and_then(with_times).map(Observation::Batch);
        let observation = if batch.is_ok() || starts_with(&["at"]) { batch } else { serde_json::from_slice(line) };
        if observation.is_ok() || starts_with(&["at", "built", "skipped", "audit", "draw"]) {
            return observation.map(Record::Observed);
        }
        serde_json::from_slice(line)
    }

    /// With its newline, and fit to be shared.
    pub fn to_line(&self) -> serde_json::Result<String> {
        let text = match self {
            Record::Observed(Observation::Batch(batch)) => serde_json::to_string(batch),
            Record::Observed(observation) => serde_json::to_string(observation),
            other => serde_json::to_string(other),
        };
        let text = text?;
        // Most lines are samples, which have no path or URL to look at.
        Ok(if text.contains('/') { shareable::restorable(&text) } else { text } + "\n")
    }

    /// The type that it is about, if it is about one.
    pub fn ty(&self) -> Option<QuantType> {
        match self {
            Record::Done { ty, .. } => Some(*ty),
            Record::Observed(observation) => Some(observation.ty()),
            _ => None,
        }
    }
}

/// No operation takes no time, and a gain over such a sample would be infinite.
fn with_times(batch: Batch) -> serde_json::Result<Batch> {
    if batch.ns.values().flatten().any(|ns| *ns == 0) {
        Err(serde::de::Error::custom("a sample is 0 ns"))
    } else {
        Ok(batch)
    }
}
