//! The kernels and blocks of MMVQ, which multiplies quantized weights with up to eight tokens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{Family, Numbers, Point, Tag};

/// Up to this n, a batch is *small*: one token in generation, or a few in speculative decoding and parallel slots.
/// MMVQ ends here.
pub const MAX_SMALL_N: u32 = 8;

/// Whether MMVQ runs `point` with a *fused* kernel, on a GPU where it may: one that also multiplies a gate or adds a
/// vector. That takes more registers, and so other blocks suit it.
pub fn mmvq_can_fuse(point: &Point) -> bool {
    (point.shape.op.is_gated() || point.shape.op.has_sum()) && (point.n == 1 || point.family() == Family::Moe)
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
    pub fn among(numbers: Numbers) -> Option<Block> {
        Some(Block { warps: numbers.get(Tag::WARPS)?, rows: numbers.get(Tag::ROWS)? })
    }

    pub fn numbers(self) -> Numbers {
        Numbers::NONE.with(Tag::WARPS, self.warps).with(Tag::ROWS, self.rows)
    }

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
        self.numbers().fmt(f)
    }
}

impl FromStr for Block {
    type Err = Error;

    fn from_str(text: &str) -> Result<Block> {
        text.parse().ok().and_then(Block::among).with_context(|| format!("`{text}` names no block of MMVQ"))
    }
}
