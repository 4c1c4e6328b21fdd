//! What some source files cost a build.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildCost {
    pub kernels: u32,
    /// Of the compiler, on one core.
    pub seconds: f32,
    /// With each file linked into a stripped library of its own.
    pub bytes: u64,
}

impl std::iter::Sum for BuildCost {
    fn sum<I: Iterator<Item = BuildCost>>(costs: I) -> BuildCost {
        costs.fold(BuildCost::default(), |sum, cost| BuildCost {
            kernels: sum.kernels + cost.kernels,
            seconds: sum.seconds + cost.seconds,
            bytes: sum.bytes + cost.bytes,
        })
    }
}
