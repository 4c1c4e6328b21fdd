//! The block of MMVQ, the kernel that multiplies quantized weights with up to eight tokens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// Up to this n, a batch is *small*: one token in generation, or a few in speculative decoding and parallel slots.
/// MMVQ ends here.
pub const MAX_SMALL_N: u32 = 8;

/// One thread block of MMVQ. Its warps share the work on `rows` rows of the weights.
///
/// The kernel for several tokens of experts gives each token one warp, so there `warps` is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Block {
    pub warps: u32,
    pub rows: u32,
}

impl Block {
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
