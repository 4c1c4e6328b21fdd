//! What the patches can say, and what a patched tree then launches.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Serialize;

use super::Target;
use crate::domain::{Kernel, MAX_J, Patch, Point, QuantType, Row, Rows};

/// The number of columns that MUL_MAT_ID sizes J against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Width {
    /// n, as if one expert got every token.
    Tokens,
    /// This share of the mean tokens per expert, and at most n.
    Mean { percent: u32 },
}

impl Width {
    pub const MEANS: [Width; 5] = [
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

    /// 0 stands for n, as in the patch.
    pub fn percent(self) -> u32 {
        match self {
            Width::Tokens => 0,
            Width::Mean { percent } => percent,
        }
    }

    /// The width for a point; dense points are always sized against n.
    pub fn of(self, point: &Point) -> u32 {
        point.moe.map_or(point.n, |moe| self.columns(point.n, moe.used, moe.experts))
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

/// How MUL_MAT_ID runs, within the expert counts, the n and the k that were measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MoeRule {
    pub width: Width,
    /// `None` uses the shared table.
    pub rows: Option<Rows>,
    pub experts: RangeInclusive<u32>,
    pub max_n: u32,
    /// Narrow tiles multiply the empty blocks of the grid, which short rows cannot pay for.
    pub min_k: u32,
}

impl MoeRule {
    pub fn covers(&self, point: &Point) -> bool {
        point.n <= self.max_n
            && point.k >= self.min_k
            && point.moe.is_some_and(|moe| self.experts.contains(&moe.experts))
    }
}

/// Splits a dense operation's columns until there is a tile for every `sms_per_tile` SMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DenseRule {
    pub sms_per_tile: u32,
}

impl DenseRule {
    pub const ALL: [DenseRule; 3] =
        [DenseRule { sms_per_tile: 8 }, DenseRule { sms_per_tile: 4 }, DenseRule { sms_per_tile: 2 }];

    pub fn columns(self, m: u32, n: u32, sms: u32) -> u32 {
        let splits = (sms / (self.sms_per_tile * m.div_ceil(128))).max(1);
        Some(n.div_ceil(splits)).filter(|width| *width < MAX_J).unwrap_or(n)
    }
}

/// Runs `kernel` for weights of these sizes (m·k, per expert) at these n.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DispatchRule {
    pub kernel: Kernel,
    /// `None` for MUL_MAT.
    pub experts: Option<RangeInclusive<u32>>,
    pub size: RangeInclusive<u64>,
    /// Ends at `u32::MAX` if the kernel still won at the largest n measured.
    pub n: RangeInclusive<u32>,
}

impl DispatchRule {
    pub fn covers(&self, point: &Point) -> bool {
        let same_op = match (&self.experts, point.moe) {
            (Some(range), Some(moe)) => range.contains(&moe.experts),
            (range, moe) => range.is_none() && moe.is_none(),
        };
        same_op && self.size.contains(&point.size()) && self.n.contains(&point.n)
    }
}

/// The changes to MMQ for one type and fallback class; `None` is stock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ClassTuning {
    pub table: Option<Rows>,
    pub moe: Option<MoeRule>,
    pub dense: Option<DenseRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TypeTuning {
    /// Without and with fallback.
    pub classes: [ClassTuning; 2],
    /// The first rule that covers an operation decides.
    pub dispatch: Vec<DispatchRule>,
}

pub type Tuning = BTreeMap<QuantType, TypeTuning>;

impl ClassTuning {
    /// The row that MMQ launches for `point`.
    pub fn row(&self, target: &Target, point: &Point) -> Option<Row> {
        let shared = self.table.as_ref().unwrap_or_else(|| target.stock(point.ty, point.fallback()));
        let (rows, width) = match (&self.moe, self.dense) {
            (Some(rule), _) if rule.covers(point) => (rule.rows.as_ref().unwrap_or(shared), rule.width.of(point)),
            (_, Some(rule)) if point.moe.is_none() => (shared, rule.columns(point.m, point.n, target.limits.sms)),
            _ => (shared, target.moe_width.of(point)),
        };
        target.select(point.ty, point.fallback(), rows, width)
    }

    /// What remains with only `patches` applied.
    pub fn only(&self, patches: &[Patch]) -> ClassTuning {
        ClassTuning {
            table: self.table.clone().filter(|_| patches.contains(&Patch::Table)),
            moe: self.moe.clone().filter(|_| patches.contains(&Patch::Moe)),
            dense: self.dense.filter(|_| patches.contains(&Patch::Dense)),
        }
    }

    /// Every way that a subset of the patches can leave this class, stock included.
    /// No operation is both dense and MoE, so those two patches can be taken together.
    pub fn subsets(&self) -> [ClassTuning; 4] {
        [ClassTuning::default(), self.only(&[Patch::Table]), self.only(&[Patch::Moe, Patch::Dense]), self.clone()]
    }
}

impl TypeTuning {
    pub fn class(&self, point: &Point) -> &ClassTuning {
        &self.classes[usize::from(point.fallback())]
    }

    /// Each class, and whether it is the one with fallback.
    pub fn by_fallback(&self) -> impl Iterator<Item = (bool, &ClassTuning)> {
        [false, true].into_iter().zip(&self.classes)
    }

    /// What remains with only `patches` applied.
    pub fn only(&self, patches: &[Patch]) -> TypeTuning {
        let dispatch = if patches.contains(&Patch::Dispatch) { self.dispatch.clone() } else { Vec::new() };
        TypeTuning { classes: self.classes.each_ref().map(|class| class.only(patches)), dispatch }
    }

    pub fn changes_mmq(&self) -> bool {
        self.classes != <[ClassTuning; 2]>::default()
    }

    /// Names the changes to MMQ, so that a journal can say which finished table was checked.
    pub fn mmq_digest(&self) -> String {
        crate::digest::digest(serde_json::to_vec(&self.classes))
    }
}

/// The row that the unchanged tree's MMQ launches for `point`.
pub fn stock_row(target: &Target, point: &Point) -> Option<Row> {
    ClassTuning::default().row(target, point)
}
