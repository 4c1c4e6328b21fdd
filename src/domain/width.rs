//! The *width* of an operation: the number of columns that upstream's selector picks J for.

use serde::{Deserialize, Serialize};

use super::Point;

/// What MUL_MAT_ID takes as its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Width {
    /// n, as if one expert got every token.
    Tokens,
    /// This share of the mean tokens per expert, and at most n.
    Mean { percent: u32 },
}

impl Width {
    pub const ALL: [Width; 6] = [
        Width::Tokens,
        Width::Mean { percent: 100 },
        Width::Mean { percent: 150 },
        Width::Mean { percent: 200 },
        Width::Mean { percent: 300 },
        Width::Mean { percent: 400 },
    ];

    pub fn columns(self, n: u32, used: u32, experts: u32) -> u32 {
        match self {
            Width::Tokens => n,
            Width::Mean { percent } => {
                let mean = (u64::from(n) * u64::from(used) * u64::from(percent)).div_ceil(100 * u64::from(experts));
                mean.min(n.into()) as u32
            }
        }
    }

    /// The width of a point. That of a dense one is always n.
    pub fn of(self, point: &Point) -> u32 {
        point.shape.op.experts().map_or(point.n, |experts| self.columns(point.n, experts.used, experts.count))
    }
}

impl std::fmt::Display for Width {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Width::Tokens => f.write_str("n"),
            Width::Mean { percent } => write!(f, "{} × the mean tokens per expert", f64::from(*percent) / 100.0),
        }
    }
}
