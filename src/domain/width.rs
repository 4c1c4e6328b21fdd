//! The *width* of an operation: the number of columns that upstream's selector picks J for.

use super::Point;

/// What MUL_MAT_ID takes as its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Width {
    /// n, as if one expert got every token.
    Tokens,
    /// This share of the mean tokens per expert, and at most n.
    Mean { percent: u32 },
}

impl Width {
    /// 0 stands for n.
    pub fn from_percent(percent: u32) -> Width {
        if percent == 0 { Width::Tokens } else { Width::Mean { percent } }
    }

    pub fn percent(self) -> u32 {
        if let Width::Mean { percent } = self { percent } else { 0 }
    }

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

/// Narrower tiles for a dense matrix whose work would leave SMs idle.
///
/// A unit of *work* is one tile of 128 rows and up to 128 tokens, over 256 weights of k.
#[derive(Clone, Copy, Debug)]
pub struct Narrowing {
    /// The tiles are halved until there is this much work per SM,
    pub work_per_sm: u32,
    /// or until each has been split into this many.
    pub most_splits: u32,
}

impl Narrowing {
    /// No tile is halved to fewer columns. Narrower rows are tuned for experts, and gain little on a dense matrix.
    pub const LEAST_COLUMNS: u32 = 16;

    /// The number of columns that J is picked for.
    pub fn width(self, Point { shape, n, .. }: &Point, sms: u32) -> u32 {
        let column_tiles = n.div_ceil(128);
        let work = u64::from(shape.m.div_ceil(128)) * u64::from(shape.k.div_ceil(256)) * u64::from(column_tiles);
        let most_splits = self.most_splits.min(n / (column_tiles * Self::LEAST_COLUMNS));
        let mut splits = 1;
        while 2 * splits <= most_splits && work * u64::from(splits) < u64::from(self.work_per_sm) * u64::from(sms) {
            splits *= 2;
        }
        if splits == 1 { *n } else { n.div_ceil(column_tiles * splits) }
    }
}
