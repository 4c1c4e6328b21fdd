//! What a compiler or a GPU says about a candidate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Candidate, Kernel, Point, QuantType};

/// What a kernel takes of the GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Registers per thread; on AMD, vector registers.
    pub registers: u32,
    /// Registers spilled to memory.
    pub spills: u32,
    /// A hash of the machine code, where the compiler's output gives us that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub mhz: u32,
    pub celsius: u32,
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

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
