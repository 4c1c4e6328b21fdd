//! A row of MMQ's tables.
//!
//! A tile of the output is I weight rows by J tokens. *Fallback* rows serve weights whose row count
//! is no multiple of 128. *Stream-k* splits the k dimension over the SMs instead of giving each tile a block.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, Error, Result};
use itertools::Itertools;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// The widest tile that upstream's selector tries.
pub const MAX_J: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "bool", into = "bool")]
pub enum StreamK {
    Off,
    /// With as many blocks as upstream launches: on NVIDIA, one per SM.
    On,
    /// With as many blocks per SM as the row's occupancy. Only the lever `stream-k` makes such rows.
    Filled,
}

impl From<bool> for StreamK {
    fn from(on: bool) -> StreamK {
        if on { StreamK::On } else { StreamK::Off }
    }
}

impl From<StreamK> for bool {
    fn from(stream_k: StreamK) -> bool {
        stream_k != StreamK::Off
    }
}

/// The tunable fields of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Setting {
    pub nthreads: u32,
    pub occupancy: u32,
    pub i: u32,
    pub stream_k: StreamK,
}

impl Setting {
    /// The row's `stream_k` field.
    pub fn splits_k(self) -> bool {
        self.stream_k.into()
    }

    /// As a table has it, and so as it is compiled. How many blocks stream-k launches is up to the host.
    pub fn in_table(self) -> Setting {
        Setting { stream_k: self.splits_k().into(), ..self }
    }

    /// What `stream-k` multiplies upstream's number of blocks by.
    pub fn stream_k_blocks(self) -> u32 {
        if self.stream_k == StreamK::Filled { self.occupancy } else { 1 }
    }

    /// Its threads, I and stream-k, at occupancy 1.
    pub fn geometry(self) -> Setting {
        Setting { occupancy: 1, ..self.in_table() }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stream_k = match self.stream_k {
            StreamK::Off => "no stream-k".into(),
            StreamK::On => "stream-k".into(),
            StreamK::Filled => format!("stream-k with {} blocks per SM", self.occupancy),
        };
        write!(f, "{} threads, occupancy {}, I = {}, {stream_k}", self.nthreads, self.occupancy, self.i)
    }
}

/// One compiled kernel of a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Row {
    pub fallback: bool,
    pub j: u32,
    pub setting: Setting,
}

/// The rows of one type that have fallback, or those that have not, by J.
pub type Rows = BTreeMap<u32, Setting>;

/// Upstream's selector: the smallest J that covers `width` columns in the fewest tiles.
pub fn select(widths: impl IntoIterator<Item = u32>, width: u32) -> Option<u32> {
    widths.into_iter().min_by_key(|j| (width.div_ceil(*j), *j))
}

/// The J whose row differs between the two, or is in only one.
pub fn changed_widths<'a>(stock: &'a Rows, tuned: &'a Rows) -> impl Iterator<Item = u32> {
    stock.keys().merge(tuned.keys()).dedup().copied().filter(|j| stock.get(j) != tuned.get(j))
}

impl Row {
    /// The row in words, for a report.
    pub fn describe(&self) -> String {
        format!("J = {}{}: {}", self.j, if self.fallback { " (fallback)" } else { "" }, self.setting)
    }
}

/// `t128o4i64j64`, then `s` for stream-k (`s4` with that many blocks per SM), and `f` for fallback.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setting { nthreads, occupancy, i, stream_k } = self.setting;
        write!(f, "t{nthreads}o{occupancy}i{i}j{}", self.j)?;
        match stream_k {
            StreamK::Off => {}
            StreamK::On => f.write_str("s")?,
            StreamK::Filled => write!(f, "s{occupancy}")?,
        }
        f.write_str(if self.fallback { "f" } else { "" })
    }
}

impl FromStr for Row {
    type Err = Error;

    fn from_str(text: &str) -> Result<Row> {
        const PATTERN: &str = "^t([1-9][0-9]{0,3})o([1-9][0-9]?)i([1-9][0-9]{0,3})j([1-9][0-9]{0,2})(s[0-9]*|)(f?)$";
        static ROW: LazyLock<Regex> = LazyLock::new(|| Regex::new(PATTERN).expect("the pattern is valid"));
        let (_, [nthreads, occupancy, i, j, s, f]) =
            ROW.captures(text).with_context(|| format!("`{text}` names no row"))?.extract();
        let stream_k = match s {
            "" => StreamK::Off,
            "s" => StreamK::On,
            _ => StreamK::Filled,
        };
        let setting = Setting { nthreads: nthreads.parse()?, occupancy: occupancy.parse()?, i: i.parse()?, stream_k };
        Ok(Row { fallback: f == "f", j: j.parse()?, setting })
    }
}
