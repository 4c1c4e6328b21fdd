//! The ways to run a point.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{Block, Numbers, Row, Setting, StreamK};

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
    /// A kernel, with the numbers that knobs give it. MMQ takes its rows from the table.
    Kernel(Kernel, Numbers),
}

impl Candidate {
    /// The fused kernel never splits k, so rows that differ only in that are one candidate.
    pub fn fused(row: Row) -> Candidate {
        Candidate::Fused(Row { setting: Setting { stream_k: StreamK::Off, ..row.setting }, ..row })
    }

    /// As upstream has it.
    pub const fn of_kernel(kernel: Kernel) -> Candidate {
        Candidate::Kernel(kernel, Numbers::NONE)
    }

    /// `None` where that is upstream's choice.
    pub fn kernel(self) -> Option<Kernel> {
        match self {
            Candidate::Stock | Candidate::Twin => None,
            Candidate::Row(_) | Candidate::Fused(_) => Some(Kernel::Mmq),
            Candidate::Kernel(kernel, _) => Some(kernel),
        }
    }

    pub fn row(self) -> Option<Row> {
        match self {
            Candidate::Row(row) | Candidate::Fused(row) => Some(row),
            _ => None,
        }
    }

    pub fn numbers(self) -> Numbers {
        if let Candidate::Kernel(_, numbers) = self { numbers } else { Numbers::NONE }
    }

    /// MMVQ's, in place of upstream's.
    pub fn block(self) -> Option<Block> {
        Block::among(self.numbers())
    }

    pub fn is_blas(self) -> bool {
        self.kernel() == Some(Kernel::Blas)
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
            other => other.block().map_or(other.to_string(), |block| format!("MMVQ with {}", block.describe())),
        }
    }
}

/// A row, `fused-` and a row, or a kernel with any numbers: `mmvq-w4r2`, `blas-bf16-x16`.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Candidate::Stock => f.write_str("stock"),
            Candidate::Twin => f.write_str("twin"),
            Candidate::Row(row) => row.fmt(f),
            Candidate::Fused(row) => write!(f, "fused-{row}"),
            Candidate::Kernel(kernel, Numbers::NONE) => kernel.fmt(f),
            Candidate::Kernel(kernel, numbers) => write!(f, "{kernel}-{numbers}"),
        }
    }
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Candidate> {
        if let Some(row) = text.strip_prefix("fused-") {
            return row.parse().map(Candidate::fused);
        }
        match text {
            "stock" => Ok(Candidate::Stock),
            "twin" => Ok(Candidate::Twin),
            _ if text.starts_with('t') => text.parse().map(Candidate::Row),
            _ => parse_kernel(text).with_context(|| format!("`{text}` names no candidate")),
        }
    }
}

fn parse_kernel(text: &str) -> Option<Candidate> {
    let with_numbers =
        |(at, _): (usize, &str)| Some(Candidate::Kernel(text[..at].parse().ok()?, text[at + 1..].parse().ok()?));
    text.parse().ok().map(Candidate::of_kernel).or_else(|| text.match_indices('-').find_map(with_numbers))
}
