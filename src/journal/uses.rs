//! What `verify` found in llama.cpp's unusual uses.

use serde::{Deserialize, Serialize};

use super::verification::Logits;
use crate::domain::MAX_EXTRA_MEBIBYTES;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TriedUse {
    /// Reads on from "with": `all logits`.
    pub name: String,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// So there is nothing to hold the patches to. It has the cause.
    StockFails(String),
    PatchedFails(String),
    /// With the most of the GPU's memory that each side took.
    Ran {
        logits: Logits,
        stock_mebibytes: u64,
        patched_mebibytes: u64,
    },
}

impl Outcome {
    pub fn extra_mebibytes_past_the_bound(&self) -> Option<u64> {
        let Outcome::Ran { stock_mebibytes, patched_mebibytes, .. } = self else { return None };
        Some(patched_mebibytes.saturating_sub(*stock_mebibytes)).filter(|extra| *extra > MAX_EXTRA_MEBIBYTES.into())
    }
}

impl TriedUse {
    /// What speaks against the patches, in plain words.
    pub fn fault(&self) -> Option<String> {
        let of_memory = |extra: u64| format!("it takes {extra} MiB more than stock, above {MAX_EXTRA_MEBIBYTES} MiB");
        let fault = match &self.outcome {
            Outcome::StockFails(_) => None,
            Outcome::PatchedFails(cause) => Some(format!("it fails where stock does not: {cause}")),
            Outcome::Ran { logits, .. } => {
                logits.fault().or(self.outcome.extra_mebibytes_past_the_bound().map(of_memory))
            }
        };
        fault.map(|fault| format!("with {}, {fault}", self.name))
    }
}
