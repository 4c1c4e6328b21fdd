//! The lines of a journal. `docs/formats.md` describes them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Shard;
use super::verification::Verification;
use crate::compile::Resources;
use crate::digest::digest;
use crate::gpu::Reading;
use crate::tune::{Policy, Strategy};
use crate::upstream::{Arch, Candidate, Kernel, Limits, QuantType, Row, Sources};
use crate::workload::{Point, Workload};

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Correctness alone, at a ragged n and with empty experts.
    Gate,
    /// Correctness alone, on activations with outliers.
    Outliers,
    /// A few short samples, which rank candidates.
    #[default]
    Screen,
    /// Fresh, longer samples, which alone are reported.
    Confirm,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// The kernel cannot run the point, or is the one that stock runs.
    Unsupported,
    /// Wrong output, a crash or a hang.
    Failed(String),
    /// A replay asked for more than its recording has.
    NotRecorded,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub nmse: f32,
    /// The memory that the operation takes from ggml's pool.
    pub scratch_bytes: u64,
}

/// Stock and some candidates at one point, interleaved: the i-th samples of all belong to one round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    #[serde(rename = "at")]
    pub point: Point,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: Stage,
    /// The kernel that upstream picks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kernel: Kernel,
    /// Launched from the host, not replayed as graphs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub direct: bool,
    /// Nanoseconds per operation, for each candidate that passed its checks.
    pub ns: BTreeMap<Candidate, Vec<u32>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checks: BTreeMap<Candidate, Check>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub faults: BTreeMap<Candidate, Fault>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsettled: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reading: Option<Reading>,
}

impl Batch {
    pub fn new(point: Point, stage: Stage, kernel: Kernel) -> Batch {
        let (ns, checks, faults) = Default::default();
        Batch { point, stage, kernel, direct: false, ns, checks, faults, unsettled: None, reading: None }
    }
}

/// A type's whole table, run through upstream's selector in one module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    #[serde(rename = "type")]
    pub ty: QuantType,
    /// [`crate::upstream::tuning::TypeTuning::mmq_digest`]
    pub tuning: String,
    pub launches: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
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

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
