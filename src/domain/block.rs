//! The kernels and blocks of MMVQ, which multiplies quantized weights with up to eight tokens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{Family, Op, Point};

/// Up to this n, a batch is *small*: one token in generation, or a few in speculative decoding and parallel slots.
/// MMVQ ends here.
pub const MAX_SMALL_N: u32 = 8;

/// The batch that one of MMVQ's kernels is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tokens {
    /// Of a dense matrix. The kernel for one token serves experts too.
    Exactly(u32),
    /// Any number from 2 on.
    OfExperts,
}

/// One of the kernels that MMVQ has for each type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MmvqKernel {
    pub tokens: Tokens,
    /// It also multiplies a gate or adds a vector. That takes more registers, and so other blocks suit it.
    pub fused: bool,
}

impl MmvqKernel {
    pub fn all() -> impl Iterator<Item = MmvqKernel> {
        let every_batch = (1..=MAX_SMALL_N).map(Tokens::Exactly).chain([Tokens::OfExperts]);
        let kernels = every_batch.flat_map(|tokens| [false, true].map(|fused| MmvqKernel { tokens, fused }));
        kernels.filter(|kernel| !kernel.fused || kernel.tokens.can_fuse())
    }

    /// The one that runs `point` if MMVQ does. `fuses` is whether upstream lets MMVQ fuse on the GPU.
    pub fn at(point: &Point, fuses: bool) -> MmvqKernel {
        let is_of_experts = point.n > 1 && point.family() == Family::Moe;
        let tokens = if is_of_experts { Tokens::OfExperts } else { Tokens::Exactly(point.n) };
        let has_more_to_do = point.shape.op.is_gated() || point.shape.op == Op::MulMatAdd;
        MmvqKernel { tokens, fused: fuses && has_more_to_do && tokens.can_fuse() }
    }
}

impl Tokens {
    fn can_fuse(self) -> bool {
        matches!(self, Tokens::Exactly(1) | Tokens::OfExperts)
    }
}

/// `n = 1, fused`
impl fmt::Display for MmvqKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tokens {
            Tokens::Exactly(n) => write!(f, "n = {n}")?,
            Tokens::OfExperts => f.write_str("experts from n = 2")?,
        }
        f.write_str(if self.fused { ", fused" } else { "" })
    }
}

/// One thread block of MMVQ. Its warps share the work on `rows` rows of the weights.
///
/// The kernel for several tokens of experts gives each token one warp, so there `warps` is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Block {
    pub warps: u32,
    pub rows: u32,
}

impl Block {
    /// A tuned block runs only where this holds, so that it never reaches past the last row.
    pub fn divides(self, m: u32) -> bool {
        m.is_multiple_of(self.rows)
    }

    pub fn describe(self) -> String {
        let plural = |count: u32| if count == 1 { "" } else { "s" };
        format!("{} warp{} on {} row{}", self.warps, plural(self.warps), self.rows, plural(self.rows))
    }
}

/// `w4r2`
impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "w{}r{}", self.warps, self.rows)
    }
}

impl FromStr for Block {
    type Err = Error;

    fn from_str(text: &str) -> Result<Block> {
        let count = |digits: &str| digits.parse().ok().filter(|count| (1..=64).contains(count));
        let parse = || {
            let (warps, rows) = text.strip_prefix('w')?.split_once('r')?;
            Some(Block { warps: count(warps)?, rows: count(rows)? })
        };
        parse().with_context(|| format!("`{text}` names no block of MMVQ"))
    }
}
