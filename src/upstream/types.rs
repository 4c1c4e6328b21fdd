//! ggml's weight types, as a tree declares them.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::cpp::{self, Program};
use crate::domain::QuantType;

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
