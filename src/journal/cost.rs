//! What `cost` measured of one patch.

use serde::{Deserialize, Serialize};

use crate::digest::digest;
use crate::domain::{BuildCost, Patch};

/// Both sides are of the source files whose kernels the patch may change, and not of all of llama.cpp.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PatchCost {
    pub patch: Patch,
    /// Of the patch's text.
    pub hash: String,
    pub compiler: String,
    pub stock: BuildCost,
    pub patched: BuildCost,
}

impl PatchCost {
    pub fn is_of(&self, patch: Patch, text: &str) -> bool {
        self.patch == patch && self.hash == digest([text])
    }
}
