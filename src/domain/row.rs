//! The ways to run an operation: a row of a table, or another kernel.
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

/// The tunable fields of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Setting {
    pub nthreads: u32,
    pub occupancy: u32,
    pub i: u32,
    pub stream_k: bool,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stream_k = if self.stream_k { "stream-k" } else { "no stream-k" };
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

/// The rows of one type and fallback class, by J.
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

/// `t128o4i64j64`, then `s` for stream-k and `f` for fallback.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setting { nthreads, occupancy, i, stream_k } = self.setting;
        let (s, fallback) = (if stream_k { "s" } else { "" }, if self.fallback { "f" } else { "" });
        write!(f, "t{nthreads}o{occupancy}i{i}j{}{s}{fallback}", self.j)
    }
}

impl FromStr for Row {
    type Err = Error;

    fn from_str(text: &str) -> Result<Row> {
        static ROW: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new("^t([1-9][0-9]{0,3})o([1-9][0-9]?)i([1-9][0-9]{0,3})j([1-9][0-9]{0,2})(s?)(f?)$")
                .expect("it is valid")
        });
        let (_, [nthreads, occupancy, i, j, s, f]) =
            ROW.captures(text).with_context(|| format!("`{text}` names no row"))?.extract();
        let setting =
            Setting { nthreads: nthreads.parse()?, occupancy: occupancy.parse()?, i: i.parse()?, stream_k: s == "s" };
        Ok(Row { fallback: f == "f", j: j.parse()?, setting })
    }
}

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
    /// MMQ's own kernel for a few tokens, which has no table. Only stock picks it.
    MmqFew = 6,
}

/// One way to run a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub enum Candidate {
    /// Whatever the unchanged tree does.
    Stock,
    /// Stock again, timed as if it were another candidate: the noise floor.
    Twin,
    Row(Row),
    /// A kernel other than MMQ.
    Kernel(Kernel),
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Candidate::Stock => f.write_str("stock"),
            Candidate::Twin => f.write_str("twin"),
            Candidate::Row(row) => row.fmt(f),
            Candidate::Kernel(kernel) => kernel.fmt(f),
        }
    }
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Candidate> {
        match text {
            "stock" => Ok(Candidate::Stock),
            "twin" => Ok(Candidate::Twin),
            _ => text.parse().map(Candidate::Kernel).or_else(|_| text.parse().map(Candidate::Row)),
        }
    }
}
