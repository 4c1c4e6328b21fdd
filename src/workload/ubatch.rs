//! Lists of ubatch sizes, in llama-bench's syntax.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::domain::MAX_TOKENS;

/// More than this many sizes would take hours to sweep.
const MAX_UBATCHES: usize = 256;

/// A list that is cut to this many sizes is still refused by [`distinct`], so no more are ever kept in memory.
pub const ENOUGH_TO_REFUSE: usize = MAX_UBATCHES + 1;

/// Each size once, in order.
pub fn distinct(sizes: &[u32]) -> Result<Vec<u32>> {
    let sizes = sizes.iter().copied().sorted().dedup().collect_vec();
    ensure!(
        sizes.len() <= MAX_UBATCHES,
        "the ubatch sizes are past the limit of {MAX_UBATCHES} different ones; name fewer"
    );
    Ok(sizes)
}

/// One item of a list: `512`, `16-64+16`, `16-2048*2`, or `1-8` for every number between.
pub fn parse(text: &str) -> Result<Vec<u32>> {
    let number = |part: &str| {
        let value = part.trim().parse().ok().filter(|value| (1..=MAX_TOKENS).contains(value));
        value.with_context(|| {
            format!("`{}` is not a number from 1 to {MAX_TOKENS}; write sizes as 16,64,512 or 16-2048*2", part.trim())
        })
    };
    let Some((first, rest)) = text.split_once('-') else { return Ok(vec![number(text)?]) };
    let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
    let (first, last, step, multiply) = (number(first)?, number(last)?, number(step)?, rest.contains('*'));
    ensure!(first <= last, "the range `{text}` runs backwards");
    ensure!(!multiply || step > 1, "the range `{text}` never advances; multiply by 2 or more");
    let next = |n: &u32| Some(if multiply { n * step } else { n + step }).filter(|next| *next <= last);
    Ok(std::iter::successors(Some(first), next).take(ENOUGH_TO_REFUSE).collect())
}
