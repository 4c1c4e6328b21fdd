//! The ways to run a point.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{Block, Row, Setting, StreamK};

/// Upstream's matmul paths. The numbers are those of `kernels/abi.h`.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::FromRepr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[repr(i32)]
pub enum Kernel {
    Mmvq = 1,
    #[default]
    Mmq = 2,
    Mmvf = 3,
    Mmf = 4,
    /// Dequantize and multiply with cuBLAS or hipBLAS; for MUL_MAT_ID, one expert at a time.
    Blas = 5,
    /// MMQ's own kernel for a few tokens, which has no table.
    MmqFew = 6,
}

/// What the unchanged tree picks for a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub kernel: Kernel,
    /// MMQ multiplies gate and up in one launch.
    pub fused: bool,
    /// MMVQ's block, where that has been seen.
    pub block: Option<Block>,
}

/// What BLAS computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum BlasType {
    /// Upstream's choice, which for quantized weights is f16 on most GPUs.
    Stock,
    Bf16,
}

/// How BLAS runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Blas {
    pub compute: BlasType,
    /// The blocks of quantized weights that one thread block converts for it.
    pub dequantize_blocks: u32,
}

impl Blas {
    pub const STOCK: Blas = Blas { compute: BlasType::Stock, dequantize_blocks: 1 };
}

/// One way to run a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub enum Candidate {
    /// Whatever the unchanged tree does.
    Stock,
    /// Stock again, timed as if it were another candidate: the noise floor.
    Twin,
    /// MMQ with this row, launched once for each weight tensor.
    Row(Row),
    /// MMQ with this row, launched once for gate and up together. Make one with [`Candidate::fused`].
    Fused(Row),
    Blas(Blas),
    /// MMVQ with this block.
    Mmvq(Block),
    /// Any kernel but MMQ and BLAS, as upstream has it. Make one with [`Candidate::of_kernel`].
    Kernel(Kernel),
}

impl Candidate {
    /// The fused kernel never splits k, so rows that differ only in that are one candidate.
    pub fn fused(row: Row) -> Candidate {
        Candidate::Fused(Row { setting: Setting { stream_k: StreamK::Off, ..row.setting }, ..row })
    }

    pub fn of_kernel(kernel: Kernel) -> Candidate {
        if kernel == Kernel::Blas { Candidate::Blas(Blas::STOCK) } else { Candidate::Kernel(kernel) }
    }

    /// `None` where that is upstream's choice.
    pub fn kernel(self) -> Option<Kernel> {
        match self {
            Candidate::Stock | Candidate::Twin => None,
            Candidate::Row(_) | Candidate::Fused(_) => Some(Kernel::Mmq),
            Candidate::Blas(_) => Some(Kernel::Blas),
            Candidate::Mmvq(_) => Some(Kernel::Mmvq),
            Candidate::Kernel(kernel) => Some(kernel),
        }
    }

    pub fn row(self) -> Option<Row> {
        match self {
            Candidate::Row(row) | Candidate::Fused(row) => Some(row),
            _ => None,
        }
    }

    pub fn block(self) -> Option<Block> {
        if let Candidate::Mmvq(block) = self { Some(block) } else { None }
    }

    pub fn is_fused(self) -> bool {
        matches!(self, Candidate::Fused(_))
    }

    /// With another setting, if it has a row.
    pub fn with_setting(self, setting: Setting) -> Candidate {
        match self {
            Candidate::Row(row) => Candidate::Row(Row { setting, ..row }),
            Candidate::Fused(row) => Candidate::fused(Row { setting, ..row }),
            other => other,
        }
    }

    /// The candidate whose compiled kernel it launches.
    pub fn compiled(self) -> Candidate {
        self.row().map_or(self, |row| self.with_setting(row.setting.in_table()))
    }

    /// In words, for a report.
    pub fn describe(self) -> String {
        match self {
            Candidate::Row(row) => row.describe(),
            Candidate::Fused(row) => format!("fused, {}", row.describe()),
            Candidate::Mmvq(block) => format!("MMVQ with {}", block.describe()),
            other => other.to_string(),
        }
    }
}

/// A row, `fused-` and a row, `mmvq-` and a block, a kernel's name, or `blas` with any of `-bf16` and `-x8` for the
/// blocks dequantized.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Candidate::Stock => f.write_str("stock"),
            Candidate::Twin => f.write_str("twin"),
            Candidate::Row(row) => row.fmt(f),
            Candidate::Fused(row) => write!(f, "fused-{row}"),
            Candidate::Mmvq(block) => write!(f, "mmvq-{block}"),
            Candidate::Kernel(kernel) => kernel.fmt(f),
            Candidate::Blas(Blas { compute, dequantize_blocks }) => {
                f.write_str(if *compute == BlasType::Bf16 { "blas-bf16" } else { "blas" })?;
                if *dequantize_blocks > 1 { write!(f, "-x{dequantize_blocks}") } else { Ok(()) }
            }
        }
    }
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Candidate> {
        if let Some(row) = text.strip_prefix("fused-") {
            return row.parse().map(Candidate::fused);
        }
        if let Some(block) = text.strip_prefix("mmvq-") {
            return block.parse().map(Candidate::Mmvq);
        }
        if let Some(options) = text.strip_prefix("blas") {
            return parse_blas(options).map(Candidate::Blas).with_context(|| format!("`{text}` names no candidate"));
        }
        match text {
            "stock" => Ok(Candidate::Stock),
            "twin" => Ok(Candidate::Twin),
            _ if text.starts_with('t') => text.parse().map(Candidate::Row),
            _ => text.parse().map(Candidate::Kernel).with_context(|| format!("`{text}` names no candidate")),
        }
    }
}

fn parse_blas(options: &str) -> Option<Blas> {
    let (compute, rest) =
        options.strip_prefix("-bf16").map_or((BlasType::Stock, options), |rest| (BlasType::Bf16, rest));
    let dequantize_blocks = if rest.is_empty() { 1 } else { rest.strip_prefix("-x")?.parse().ok()? };
    (1..=32).contains(&dequantize_blocks).then_some(Blas { compute, dequantize_blocks })
}
