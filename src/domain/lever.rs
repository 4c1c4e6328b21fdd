//! What a sweep may change, and the patch file that each change goes into.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A kind of change that a sweep may make.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Lever {
    /// The rows that dense and MoE share, and which J exist.
    Table,
    /// The width that MUL_MAT_ID sizes J against.
    MoeWidth,
    /// A set of rows for MUL_MAT_ID alone.
    MoeRows,
    /// Narrower tiles for dense matrices with too few tiles to fill the GPU.
    DenseWidth,
    /// Which kernel runs.
    Dispatch,
}

pub type Levers = BTreeSet<Lever>;

/// One patch file. Any subset applies, in this order.
#[derive(
    Clone,
    Copy,
    Debug,
    Hash,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Patch {
    Table,
    Moe,
    Dense,
    Dispatch,
}

impl Patch {
    pub fn file_name(self) -> String {
        format!("{self}.patch")
    }

    /// Those of `present` that `--only` names, or with no names all.
    pub fn chosen<'a>(present: impl IntoIterator<Item = &'a Patch>, only: &[Patch]) -> BTreeSet<Patch> {
        present.into_iter().copied().filter(|patch| only.is_empty() || only.contains(patch)).collect()
    }
}

impl Lever {
    pub fn patch(self) -> Patch {
        match self {
            Lever::Table => Patch::Table,
            Lever::MoeWidth | Lever::MoeRows => Patch::Moe,
            Lever::DenseWidth => Patch::Dense,
            Lever::Dispatch => Patch::Dispatch,
        }
    }
}
