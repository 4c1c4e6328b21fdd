//! What a compiler or a GPU says about a candidate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Block, Candidate, Kernel, Pick, Point, QuantType};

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
    /// Correctness alone, at ragged sizes and with empty experts.
    #[serde(rename = "gate")]
    FirstCheck,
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
    /// The kernel cannot run the point, takes too much memory there, or is the one that stock runs.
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
    /// Upstream has MMQ multiply gate and up in one launch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fused: bool,
    /// The block that upstream gives MMVQ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block: Option<Block>,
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
    pub fn new(point: Point, stage: Stage, Pick { kernel, fused, block }: Pick) -> Batch {
        let (ns, checks, faults) = Default::default();
        Batch { point, stage, kernel, fused, block, direct: false, ns, checks, faults, unsettled: None, reading: None }
    }

    pub fn pick(&self) -> Pick {
        Pick { kernel: self.kernel, fused: self.fused, block: self.block }
    }
}

/// A type's operations, run through upstream's own dispatch with all patches applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    #[serde(rename = "type")]
    pub ty: QuantType,
    /// A hash of the type's changes.
    pub tuning: String,
    pub launches: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// Points of fresh shapes, which were drawn once a type's changes were frozen. Their samples follow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    #[serde(rename = "type")]
    pub ty: QuantType,
    /// A hash of those changes.
    pub tuning: String,
    pub points: Vec<Point>,
}

/// One answer of a compiler or a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Observation {
    Built {
        #[serde(rename = "type")]
        ty: QuantType,
        rows: BTreeMap<Candidate, Resources>,
        /// The compiler's complaint.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        failed: BTreeMap<Candidate, String>,
    },
    /// Nearly all lines of a journal are batches, so these go without a tag.
    #[serde(skip)]
    Batch(Batch),
    Skipped {
        point: Point,
        reason: String,
    },
    Audit(Audit),
    Draw(Draw),
}

impl Observation {
    pub fn ty(&self) -> QuantType {
        match self {
            Observation::Built { ty, .. } | Observation::Audit(Audit { ty, .. }) => *ty,
            Observation::Draw(draw) => draw.ty,
            Observation::Batch(Batch { point, .. }) | Observation::Skipped { point, .. } => point.shape.ty,
        }
    }

    pub fn batch(&self) -> Option<&Batch> {
        if let Observation::Batch(batch) = self { Some(batch) } else { None }
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
