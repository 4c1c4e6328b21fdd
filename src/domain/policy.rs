//! What a sweep may change and on what proof, and which candidates it tries.

use serde::{Deserialize, Serialize};

use super::{Changes, LeverName, Levers, Patch, QuantType, Setting};

/// Which GPUs a change to a shared table reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TableScope {
    /// The measured generation, through a table of its own.
    #[default]
    Generation,
    /// Every GPU that shares the table.
    Family,
}

/// What may change, and on what proof. The thresholds are in percent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub levers: Levers,
    /// What a change must gain over the points that it touches.
    pub min_gain: f64,
    /// What any one point may lose.
    pub max_regression: f64,
    /// What BLAS must gain over the points that it takes from another kernel, for its memory and its coarser arithmetic.
    pub blas_margin: f64,
    pub scope: TableScope,
    /// Accept AMD kernels past 256 vector registers where stock stays within them.
    pub allow_vgpr_overrun: bool,
    /// If there are any, the outputs are for these of the run's types alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub types: Vec<QuantType>,
    /// If there are any, the outputs have these of the decided patches alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub only: Vec<Patch>,
}

impl Policy {
    pub fn writes(&self, ty: QuantType) -> bool {
        self.types.is_empty() || self.types.contains(&ty)
    }
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            levers: <LeverName as strum::VariantArray>::VARIANTS.iter().copied().collect(),
            min_gain: 2.0,
            max_regression: 2.0,
            blas_margin: 10.0,
            scope: TableScope::default(),
            allow_vgpr_overrun: false,
            types: Vec::new(),
            only: Vec::new(),
        }
    }
}

/// Which candidates are tried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Strategy {
    /// Every candidate at every point that can reach it.
    pub exhaustive: bool,
    /// The only candidate for each row is stock under another name.
    pub null_test: bool,
    /// If there are any, these settings alone are tried, legal or not.
    pub settings: Vec<Setting>,
    /// Another run's changes. If there are any, they alone are tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carried: Option<Changes>,
}
