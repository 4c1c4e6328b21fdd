//! The name of a weight type.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde_with::{DeserializeFromStr, SerializeDisplay};

const FLOATS: [&str; 3] = ["f16", "bf16", "f32"];

/// The quantized types that llama.cpp's cache of keys and values can have.
const OF_CACHE: [&str; 6] = ["q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"];

/// How much people run each type, beside the commonest. These are rough steps by our own judgement: Q4_K_M is the
/// default download, and the next are its other half, the near-lossless type, and gpt-oss's.
const USE: [(&[&str], f64); 3] =
    [(&["q4_K"], 1.0), (&["q6_K", "q8_0", "mxfp4"], 0.5), (&["q5_K", "q4_0", "iq4_xs", "f16", "bf16"], 0.25)];
const USE_OF_OTHERS: f64 = 0.1;

const MAX_BYTES: usize = 16;

/// A weight type's name as ggml spells it: `q4_K`, `f16`.
///
/// It is padded with zeros, so that the fit can compare two as numbers, which it does millions of times.
#[derive(Clone, Copy, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct QuantType([u8; MAX_BYTES]);

impl Ord for QuantType {
    fn cmp(&self, other: &QuantType) -> Ordering {
        u128::from_be_bytes(self.0).cmp(&u128::from_be_bytes(other.0))
    }
}

impl PartialOrd for QuantType {
    fn partial_cmp(&self, other: &QuantType) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl QuantType {
    pub fn name(&self) -> &str {
        str::from_utf8(&self.0).expect("a name is ASCII").trim_end_matches('\0')
    }

    /// The C enumerator: `GGML_TYPE_Q4_K`.
    pub fn enumerator(self) -> String {
        format!("GGML_TYPE_{}", self.name().to_uppercase())
    }

    pub fn floats() -> [QuantType; 3] {
        FLOATS.map(|name| name.parse().expect("these are type names"))
    }

    pub fn relative_use(self) -> f64 {
        USE.iter().find(|(names, _)| names.contains(&self.name())).map_or(USE_OF_OTHERS, |(_, share)| *share)
    }

    pub fn of_cache() -> [QuantType; 6] {
        OF_CACHE.map(|name| name.parse().expect("these are type names"))
    }

    /// Whether a model may give each matrix of this type a scale, which its product is multiplied by.
    pub fn can_have_scale(self) -> bool {
        self.name() == "nvfp4"
    }

    /// Float types have no MMQ rows; only the choice of kernel is tuned for them.
    pub fn is_float(self) -> bool {
        FLOATS.contains(&self.name())
    }
}

impl FromStr for QuantType {
    type Err = Error;

    fn from_str(name: &str) -> Result<QuantType> {
        ensure!(name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "`{name}` is no type name");
        ensure!(name.len() <= MAX_BYTES, "type name `{name}` is too long");
        Ok(QuantType(std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))))
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for QuantType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
