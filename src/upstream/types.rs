//! ggml's weight types, as a tree declares them.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, Error, Result, ensure};
use arrayvec::ArrayString;
use regex::Regex;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::cpp::{self, Program};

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

    /// Float types have no MMQ rows; only the choice of kernel is tuned for them.
    pub fn is_float(self) -> bool {
        matches!(self.name(), "f16" | "bf16" | "f32")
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

#[derive(Clone, Copy, Debug)]
pub struct TypeInfo {
    pub ty: QuantType,
    /// The value of `enum ggml_type`, which GGUF files store.
    pub id: u32,
    /// Weights per block: k must be a multiple of it.
    pub block: u32,
}

/// Reads the types from the text of `ggml.h` and `ggml.c`.
pub(super) fn read(ggml_h: &str, ggml_c: &str, program: &Program) -> Result<Vec<TypeInfo>> {
    static ID: LazyLock<Regex> = LazyLock::new(|| cpp::regex(r"(GGML_TYPE_[A-Z0-9_]+)\s*=\s*([0-9]+)"));
    static TRAITS: LazyLock<Regex> = LazyLock::new(|| {
        cpp::regex(r#"\[(GGML_TYPE_[A-Z0-9_]+)\]\s*=\s*\{\s*\.type_name\s*=\s*"([^"]+)",\s*\.blck_size\s*=\s*([^,]+),"#)
    });
    let header = cpp::blank_comments(ggml_h);
    let ids: Vec<_> = ID.captures_iter(&header).map(|found| found.extract().1).collect();
    let mut types = Vec::new();
    for (_, [enumerator, name, block]) in TRAITS.captures_iter(ggml_c).map(|found| found.extract()) {
        if let Some([_, id]) = ids.iter().find(|[other, _]| *other == enumerator) {
            let block = program.number(block).with_context(|| format!("the block size of {name} in ggml.c"))?;
            types.push(TypeInfo { ty: name.parse()?, id: id.parse()?, block });
        }
    }
    ensure!(!types.is_empty(), "cannot find the table of type traits in ggml.c");
    Ok(types)
}
