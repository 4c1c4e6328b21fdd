//! The name of a weight type.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use arrayvec::ArrayString;
use serde_with::{DeserializeFromStr, SerializeDisplay};

const FLOATS: [&str; 3] = ["f16", "bf16", "f32"];

/// A weight type's name as ggml spells it: `q4_K`, `f16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct QuantType(ArrayString<16>);

impl QuantType {
    pub fn name(&self) -> &str {
        &self.0
    }

    /// The C enumerator: `GGML_TYPE_Q4_K`.
    pub fn enumerator(self) -> String {
        format!("GGML_TYPE_{}", self.0.to_uppercase())
    }

    pub fn floats() -> [QuantType; 3] {
        FLOATS.map(|name| name.parse().expect("these are type names"))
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
        ArrayString::from(name).ok().map(QuantType).with_context(|| format!("type name `{name}` is too long"))
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
