//! What a sweep may change, and the patch file that each change goes into.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A kind of change that a sweep may make.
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
pub enum LeverName {
    /// The rows that dense and MoE share, and which J exist.
    Table,
    /// As many stream-k blocks per SM as a row's occupancy, where there is enough work.
    StreamK,
    /// The width that MUL_MAT_ID sizes J against.
    MoeWidth,
    /// A set of rows for MUL_MAT_ID alone.
    MoeRows,
    /// Narrower tiles for dense matrices with too little work to fill the GPU.
    DenseWidth,
    /// When gate and up fuse, and a set of rows for the fused kernel alone.
    Fused,
    /// Which kernel runs.
    Dispatch,
    /// What BLAS computes in.
    BlasType,
    /// Which kernel dequantizes the weights for BLAS.
    Dequantize,
    /// The warps and rows of MMVQ's block.
    Mmvq,
    /// Where `mmq-few` starts and ends, also past the tokens that it has kernels for.
    Few,
}

pub type Levers = BTreeSet<LeverName>;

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
    Fused,
    Dispatch,
    Dequantize,
    Mmvq,
    Few,
    Attention,
    DeltaNet,
    Prefetch,
    Norm,
    /// The user's own.
    Knobs,
}

impl Patch {
    pub const OF_SWEEP: [Patch; 8] = [
        Patch::Table,
        Patch::Moe,
        Patch::Dense,
        Patch::Fused,
        Patch::Dispatch,
        Patch::Dequantize,
        Patch::Mmvq,
        Patch::Few,
    ];

    /// Those that change what MMQ itself launches.
    pub const OF_MMQ: [Patch; 4] = [Patch::Table, Patch::Moe, Patch::Dense, Patch::Fused];

    pub fn is_of_sweep(self) -> bool {
        Patch::OF_SWEEP.contains(&self)
    }

    pub fn of_refine() -> impl Iterator<Item = Patch> {
        <Patch as strum::VariantArray>::VARIANTS.iter().copied().filter(|patch| !patch.is_of_sweep())
    }

    pub fn file_name(self) -> String {
        format!("{self}.patch")
    }

    /// Whether its file has the changes of `other`, if both have any. The thresholds for BLAS are measured with the
    /// tuned conversion and would lose without it, so the two come as one.
    pub fn holds(self, other: Patch) -> bool {
        self == other || (self, other) == (Patch::Dispatch, Patch::Dequantize)
    }

    /// Those of `present` that `--only` names, or with no names all.
    pub fn chosen<'a>(present: impl IntoIterator<Item = &'a Patch>, only: &[Patch]) -> BTreeSet<Patch> {
        present.into_iter().copied().filter(|patch| only.is_empty() || only.contains(patch)).collect()
    }
}

impl LeverName {
    pub fn patch(self) -> Patch {
        match self {
            LeverName::Table | LeverName::StreamK => Patch::Table,
            LeverName::MoeWidth | LeverName::MoeRows => Patch::Moe,
            LeverName::DenseWidth => Patch::Dense,
            LeverName::Fused => Patch::Fused,
            LeverName::Dispatch | LeverName::BlasType => Patch::Dispatch,
            LeverName::Dequantize => Patch::Dequantize,
            LeverName::Mmvq => Patch::Mmvq,
            LeverName::Few => Patch::Few,
        }
    }
}
