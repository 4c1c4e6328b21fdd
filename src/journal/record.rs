//! The lines of a journal. `docs/formats.md` describes them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Shard;
use super::verification::Verification;
use crate::digest::digest;
use crate::domain::{Audit, Batch, Point, Policy, QuantType, Resources, Row, Strategy, Workload, is_default};
use crate::upstream::{Arch, Limits, Sources};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub arch: Arch,
    pub driver: String,
    pub limits: Limits,
    /// The silicon's architecture, if `HSA_OVERRIDE_GFX_VERSION` hid it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overridden_from: Option<String>,
}

impl Card {
    /// What tells one kind of card from another.
    pub fn title(&self) -> String {
        format!("{} ({}, {} SMs)", self.name, self.arch, self.limits.sms)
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
            ("of other sources", self.sources.fingerprint.clone(), now.sources.fingerprint.clone()),
        ];
        facts.iter().find(|(_, then, now)| then != now).map(|(what, then, now)| format!("{what}: {then}, not {now}"))
    }
}

/// What a sweep was asked for. A journal may have several; the last one counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The arguments that ask for it again.
    pub arguments: Vec<String>,
    /// `None` for the bundled sources.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    pub policy: Policy,
    pub strategy: Strategy,
    pub workload: Workload,
}

impl Job {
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
    Built {
        #[serde(rename = "type")]
        ty: QuantType,
        rows: BTreeMap<Row, Resources>,
        /// The compiler's complaint.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        failed: BTreeMap<Row, String>,
    },
    /// Nearly all lines are batches, so these go without a tag.
    #[serde(skip)]
    Batch(Batch),
    Skipped {
        point: Point,
        reason: String,
    },
    Audit(Audit),
    /// A type's search has ended.
    Done {
        #[serde(rename = "type")]
        ty: QuantType,
        /// [`Job::digest`]
        job: String,
        gpu_seconds: f32,
    },
    Verified(Verification),
    /// In a merged journal: the jobs and samples that follow are this card's.
    OtherCard(Header),
}

impl Record {
    pub fn from_line(line: &[u8]) -> serde_json::Result<Record> {
        serde_json::from_slice(line)
            .map(Record::Batch)
            .or_else(|error| if line.starts_with(b"{\"at\"") { Err(error) } else { serde_json::from_slice(line) })
    }

    /// With its newline.
    pub fn to_line(&self) -> serde_json::Result<String> {
        let text =
            if let Record::Batch(batch) = self { serde_json::to_string(batch) } else { serde_json::to_string(self) };
        Ok(text? + "\n")
    }

    /// The type that it is about, if it is about one.
    pub fn ty(&self) -> Option<QuantType> {
        match self {
            Record::Header(_) | Record::Job(_) | Record::Verified(_) | Record::OtherCard(_) => None,
            Record::Built { ty, .. } | Record::Done { ty, .. } | Record::Audit(Audit { ty, .. }) => Some(*ty),
            Record::Batch(Batch { point, .. }) | Record::Skipped { point, .. } => Some(point.ty),
        }
    }
}
