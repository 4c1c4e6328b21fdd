//! One part of a sweep that is split by type, so that stock and its candidates always share a GPU.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde_with::{DeserializeFromStr, SerializeDisplay};

const MAX_SHARDS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Shard {
    /// From 1.
    pub index: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Shard> {
        let parse = || {
            let (index, count) = text.split_once('/')?;
            Some(Shard { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
        };
        let shard = parse().filter(|shard| (1..=shard.count).contains(&shard.index) && shard.count <= MAX_SHARDS);
        shard.with_context(|| format!("a shard is I/N, such as 2/4, with I from 1 to N and N at most {MAX_SHARDS}"))
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}
