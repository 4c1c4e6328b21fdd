//! ggml's weight types, as a tree declares them.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::cpp::{self, Program};
use crate::domain::QuantType;
use crate::patterns::regex;

#[derive(Clone, Copy, Debug)]
pub struct TypeInfo {
    pub ty: QuantType,
    /// The value of `enum ggml_type`, which GGUF files store.
    pub id: u32,
    /// Weights per block: k must be a multiple of it.
    pub block: u32,
    /// The size of one block, if the tree states it.
    pub block_bytes: Option<u32>,
}

impl TypeInfo {
    pub fn bytes_per_weight(&self) -> Option<f64> {
        Some(f64::from(self.block_bytes?) / f64::from(self.block))
    }
}

/// `ggml-common.h` asserts the size of each quantized type's block.
fn block_bytes(name: &str, common_h: &str, program: &Program) -> Option<u32> {
    let size = match name {
        "f32" => "4",
        "f16" | "bf16" => "2",
        _ => common_h.split_once(&format!("static_assert(sizeof(block_{name}) =="))?.1.split_once(',')?.0,
    };
    let scalars = [("uint8_t", "1"), ("ggml_half", "2"), ("uint16_t", "2"), ("uint32_t", "4")];
    let sum = scalars.iter().fold(size.to_owned(), |sum, (name, bytes)| sum.replace(&format!("sizeof({name})"), bytes));
    program.number(&sum).ok()
}

/// Reads the types from the text of `ggml.h`, `ggml.c` and `ggml-common.h`.
pub(super) fn read(ggml_h: &str, ggml_c: &str, common_h: &str, program: &Program) -> Result<Vec<TypeInfo>> {
    static ID: LazyLock<Regex> = LazyLock::new(|| regex(r"(GGML_TYPE_[A-Z0-9_]+)\s*=\s*([0-9]+)"));
    static TRAITS: LazyLock<Regex> = LazyLock::new(|| {
        regex(r#"\[(GGML_TYPE_[A-Z0-9_]+)\]\s*=\s*\{\s*\.type_name\s*=\s*"([^"]+)",\s*\.blck_size\s*=\s*([^,]+),"#)
    });
    let header = cpp::blank_comments(ggml_h);
    let ids: Vec<_> = ID.captures_iter(&header).map(|found| found.extract().1).collect();
    let mut types = Vec::new();
    for (_, [enumerator, name, block]) in TRAITS.captures_iter(ggml_c).map(|found| found.extract()) {
        if let Some([_, id]) = ids.iter().find(|[other, _]| *other == enumerator) {
            let block = program.number(block).with_context(|| format!("the block size of {name} in ggml.c"))?;
            types.push(TypeInfo {
                ty: name.parse()?,
                id: id.parse()?,
                block,
                block_bytes: block_bytes(name, common_h, program),
            });
        }
    }
    ensure!(!types.is_empty(), "cannot find the table of type traits in ggml.c");
    Ok(types)
}
