//! What the tuner and its worker say to each other, a JSON line at a time.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Visibility;
use crate::domain::{Block, Candidate, Kernel, Numbers, Pick, Point, Reading, Recorded, Row};
use crate::upstream::Vendor;

/// The first line to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// Tasks follow.
    Measure(Setup),
    /// The worker is ready once the test has passed, and then ends.
    SelfTest(SelfTest),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelfTest {
    pub runtime: Vendor,
    /// Built from `kernels/self_test.cu`.
    pub library: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub runtime: Vendor,
    pub visibility: Visibility,
    pub pci: String,
    pub cache_bytes: u64,
    pub memory_limit: u64,
    pub harness: PathBuf,
    pub recorded: Option<Recorded>,
    /// The types that will be asked for, in that order.
    pub type_ids: Vec<u32>,
    /// A folder in which a worker leaves its quantized weights for the next.
    pub samples: PathBuf,
}

/// A candidate, with the code that it needs to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Runnable {
    /// MMQ as a bare kernel runs the task's table.
    pub candidate: Candidate,
    /// The module of its row if it has one, and else any that runs MMVQ in place of the harness.
    pub module: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    /// Samples of each candidate.
    pub rounds: u32,
    /// As many are enough while the card is quiet.
    pub quiet_rounds: u32,
    /// How long one sample of the first candidate should last.
    pub span_us: f64,
    /// The routings that a MoE sample averages over, as far as they fit into four spans.
    pub routings: u32,
    /// Clear losers get one sample.
    pub race: bool,
}

/// Check every candidate at a point, then time those that pass. The first candidate is the baseline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub point: Point,
    pub type_id: u32,
    /// The module of the type's whole table; for a float type, the float kernels. A type that only MMVQ runs has none.
    pub table: Option<PathBuf>,
    pub runnables: Vec<Runnable>,
    pub checks: u32,
    pub outliers: bool,
    pub max_nmse: f64,
    pub timing: Option<Timing>,
}

/// What upstream's code did.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub kernel: Kernel,
    /// MMQ multiplied gate and up in one launch.
    pub fused: bool,
    pub synchronizes: bool,
    /// MMQ's row, and its shared memory.
    pub row: Option<Row>,
    pub shared_bytes: u32,
    pub numbers: Numbers,
    pub scratch_bytes: u64,
}

impl Launch {
    pub fn pick(&self) -> Pick {
        Pick {
            kernel: self.kernel,
            fused: self.fused,
            block: Block::among(self.numbers).filter(|_| self.kernel == Kernel::Mmvq),
        }
    }

    /// What ran, as far as the harness can tell.
    pub fn candidate(&self) -> Candidate {
        self.mmq_kernel().unwrap_or(Candidate::Kernel(self.kernel, self.numbers))
    }

    /// Whether it has all the numbers of `candidate`. One matmul for each expert need not reach BLAS at all.
    pub fn has_numbers_of(&self, candidate: Candidate) -> bool {
        self.synchronizes || candidate.numbers().iter().all(|(tag, value)| self.numbers.get(tag) == Some(value))
    }

    /// The compiled kernel that ran, if it was MMQ.
    pub fn mmq_kernel(&self) -> Option<Candidate> {
        self.row.map(if self.fused { Candidate::fused } else { Candidate::Row })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CandidateResult {
    /// The kernel cannot run this point, or is the one that the baseline runs.
    Unsupported,
    Wrong(String),
    /// Upstream's code took none of the kernels that the harness knows.
    UnknownKernel,
    Passed {
        launch: Launch,
        nmse: f64,
        ns: Vec<u32>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub results: Vec<CandidateResult>,
    pub direct: bool,
    /// Why the samples may be off, if waiting did not help.
    pub unsettled: Option<String>,
    pub reading: Option<Reading>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Ready,
    CannotStart(String),
    /// Sent before a candidate's first launch, so that a crash has a suspect; `None` once all have run.
    Running(Option<usize>),
    OutOfMemory {
        missing_bytes: u64,
    },
    Done(Outcome),
}
