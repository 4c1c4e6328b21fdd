//! What llama.cpp's own sources say of a model's tensors. A checkout's word counts first, then the bundled sources'.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use regex::Regex;

use crate::domain::QuantType;
use crate::files;
use crate::patterns::regex;
use crate::upstream::tree::MAX_SOURCE_MIB;
use crate::upstream::{Tree, blank_comments, bundled};

/// What llama.cpp does with a tensor's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    MulMat,
    MulMatId,
    /// A matmul after the last layer, which sees only the tokens whose logits are wanted.
    Output,
    LookedUp,
    /// Added, convolved, scaled by, or not used at all.
    Other,
}

/// The [`Usage`] of each tensor that llama.cpp knows.
pub struct TensorTable(HashMap<String, Usage>);

/// The type that llama-quantize takes where a row is no whole number of another type's blocks.
#[derive(Default)]
pub struct Fallbacks(HashMap<QuantType, QuantType>);

/// The entries that `parse` finds in the bundled file at `path`, then in the checkout's, if it has that file.
/// These files are no part of the [`Tree`], whose fingerprint is in every journal.
fn entries<T>(tree: &Tree, path: &str, parse: impl Fn(&str) -> Vec<T>) -> Result<Vec<T>> {
    let mut found = parse(&blank_comments(&bundled::llama_source(path)?));
    ensure!(!found.is_empty(), "cannot find the table in the bundled {path}");
    if let Some(own) = tree.root.as_ref().map(|root| root.join(path)).filter(|own| own.is_file()) {
        let text = files::read_text(&own, MAX_SOURCE_MIB).with_context(|| format!("cannot read {}", own.display()))?;
        found.extend(parse(&blank_comments(&text)));
    }
    Ok(found)
}

/// A tensor's name as the table has it: `blk.%d.attn_q` for `blk.7.attn_q`.
pub fn pattern(name: &str) -> String {
    name.split('.').map(|part| if part.parse::<u32>().is_ok() { "%d" } else { part }).join(".")
}

impl TensorTable {
    pub fn read(tree: &Tree) -> Result<TensorTable> {
        Ok(TensorTable(entries(tree, "src/llama-arch.cpp", usages)?.into_iter().collect()))
    }

    /// `None` for a tensor that llama.cpp does not know.
    pub fn usage(&self, name: &str) -> Option<Usage> {
        let name = pattern(name);
        let (stem, suffix) = name.rsplit_once('.').unwrap_or((&name, ""));
        match (self.0.get(&name), self.0.get(stem)) {
            (_, Some(usage)) if suffix == "weight" => Some(*usage),
            (Some(usage), _) => Some(*usage),
            // A matrix's bias or scale.
            (None, of_matrix) => of_matrix.map(|_| Usage::Other),
        }
    }
}

/// Joins `LLM_TENSOR_NAMES` and `LLM_TENSOR_INFOS`. Of two tensors with one name, the multiplied one comes last.
fn usages(code: &str) -> Vec<(String, Usage)> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| regex(r#"\{\s*(LLM_TENSOR_[A-Z0-9_]+)\s*,\s*"([^"]+)""#));
    static INFO: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"\{\s*(LLM_TENSOR_[A-Z0-9_]+)\s*,\s*\{\s*LLM_TENSOR_LAYER_([A-Z_]+)\s*,\s*GGML_OP_([A-Z0-9_]+)")
    });
    let mut by_enumerator = HashMap::new();
    for (_, [enumerator, layer, op]) in INFO.captures_iter(code).map(|found| found.extract()) {
        let usage = match (op, layer) {
            ("MUL_MAT", "OUTPUT") => Usage::Output,
            ("MUL_MAT", _) => Usage::MulMat,
            ("MUL_MAT_ID", _) => Usage::MulMatId,
            ("GET_ROWS", _) => Usage::LookedUp,
            _ => Usage::Other,
        };
        by_enumerator.insert(enumerator, usage);
    }
    let names = NAME.captures_iter(code).map(|found| found.extract().1);
    let usages = names.filter_map(|[enumerator, name]| Some((pattern(name), *by_enumerator.get(enumerator)?)));
    usages.sorted_by_key(|(_, usage)| std::cmp::Reverse(*usage)).collect()
}

impl Fallbacks {
    pub fn read(tree: &Tree) -> Result<Fallbacks> {
        let pairs = entries(tree, "src/llama-quant.cpp", fallback_cases)?;
        Ok(Fallbacks(
            pairs.iter().filter_map(|(from, to)| Some((tree.type_named(from)?, tree.type_named(to)?))).collect(),
        ))
    }

    pub fn of(&self, ty: QuantType) -> Option<QuantType> {
        self.0.get(&ty).copied()
    }
}

/// The cases of the `switch` in `tensor_type_fallback`, as pairs of enumerators.
fn fallback_cases(code: &str) -> Vec<(String, String)> {
    static FUNCTION: LazyLock<Regex> = LazyLock::new(|| regex(r"(?s)ggml_type\s+tensor_type_fallback\s*\(.*?\n\}"));
    static CASES: LazyLock<Regex> =
        LazyLock::new(|| regex(r"((?:case\s+[A-Z0-9_]+\s*:\s*)+)(?:return|[a-z_]+\s*=)\s*(GGML_TYPE_[A-Z0-9_]+)"));
    let function = FUNCTION.find(code).map_or("", |found| found.as_str());
    let mut pairs = Vec::new();
    for (_, [labels, to]) in CASES.captures_iter(function).map(|found| found.extract()) {
        let from = labels.split(':').filter_map(|label| label.split_whitespace().nth(1));
        pairs.extend(from.map(|from| (from.to_owned(), to.to_owned())));
    }
    pairs
}
