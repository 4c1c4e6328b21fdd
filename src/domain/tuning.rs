//! A tuning: all that the patches change, as rules and rows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{MmvqKernel, Patch, Point, QuantType, Rows, Rule, Setting, Value};

/// A decision in upstream's code that a rule can overrule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Choice {
    /// Where it holds, MUL_MAT_ID also takes its own rows, if it has any.
    #[strum(to_string = "MoE's tiles")]
    MoeWidth,
    #[strum(to_string = "dense tiles")]
    DenseWidth,
    /// Where these hold, gate and up always fuse, and take the fused kernel's own rows.
    #[strum(to_string = "fuse dense gate and up")]
    FuseDense,
    #[strum(to_string = "fuse experts' gate and up")]
    FuseMoe,
    #[strum(to_string = "where mmq-few starts")]
    FewStart,
    #[strum(to_string = "MMVQ in place of MMQ")]
    MmqToMmvq,
    #[strum(to_string = "MMQ in place of MMVQ")]
    MmvqToMmq,
    /// Or `mmq-few`, where that follows MMVQ.
    #[strum(to_string = "MMVQ ends earlier for MoE")]
    MoeMmvqToMmq,
    #[strum(to_string = "MMQ in place of mmq-few")]
    FewToMmq,
    #[strum(to_string = "MMQ in place of mmq-few for MoE")]
    MoeFewToMmq,
    #[strum(to_string = "MMQ in place of BLAS")]
    BlasToMmq,
    #[strum(to_string = "MMQ in place of BLAS for MoE")]
    MoeBlasToMmq,
    #[strum(to_string = "BLAS in place of MMQ")]
    MmqToBlas,
    #[strum(to_string = "MMVF in place of MMF or BLAS")]
    ToMmvf,
    #[strum(to_string = "BLAS in place of MMF")]
    MmfToBlas,
    #[strum(to_string = "MMF in place of BLAS for MoE")]
    MoeBlasToMmf,
    #[strum(to_string = "BLAS computes in bf16")]
    BlasType,
    #[strum(to_string = "dequantizing for BLAS")]
    Dequantize,
    #[strum(to_string = "MMVQ for {0}")]
    MmvqBlock(MmvqKernel),
    /// Where it holds, it goes before [`Choice::MmvqBlock`].
    #[strum(to_string = "MMVQ for {0}, on short rows")]
    MmvqShortRows(MmvqKernel),
}

impl Choice {
    pub fn patch(self) -> Patch {
        match self {
            Choice::MoeWidth => Patch::Moe,
            Choice::DenseWidth => Patch::Dense,
            Choice::FuseDense | Choice::FuseMoe => Patch::Fused,
            Choice::Dequantize => Patch::Dequantize,
            Choice::MmvqBlock(_) | Choice::MmvqShortRows(_) => Patch::Mmvq,
            Choice::FewStart | Choice::FewToMmq | Choice::MoeFewToMmq => Patch::Few,
            Choice::MmqToMmvq
            | Choice::MmvqToMmq
            | Choice::MoeMmvqToMmq
            | Choice::BlasToMmq
            | Choice::MoeBlasToMmq
            | Choice::MmqToBlas
            | Choice::ToMmvf
            | Choice::MmfToBlas
            | Choice::MoeBlasToMmf
            | Choice::BlasType => Patch::Dispatch,
        }
    }

    pub fn mmvq_kernel(self) -> Option<MmvqKernel> {
        if let Choice::MmvqBlock(kernel) | Choice::MmvqShortRows(kernel) = self { Some(kernel) } else { None }
    }

    /// A rule for this choice in words, for a report.
    pub fn describe(self, rule: &Rule) -> String {
        let value = rule.describe_value().map_or(String::new(), |value| format!(": {value}"));
        format!("{self}{value} ({})", rule.describe_conditions())
    }
}

/// A table that MMQ takes its rows from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "lowercase")]
pub enum RowTable {
    /// Upstream's, which serves every launch that has no other.
    Shared,
    /// For MUL_MAT_ID alone.
    Moe,
    /// For the fused kernel alone.
    Fused,
}

impl RowTable {
    pub fn patch(self) -> Patch {
        match self {
            RowTable::Shared => Patch::Table,
            RowTable::Moe => Patch::Moe,
            RowTable::Fused => Patch::Fused,
        }
    }

    pub fn sets(self) -> [RowSet; 2] {
        [false, true].map(|fallback| RowSet { table: self, fallback })
    }
}

/// The rows that the selector picks one from: those of a table with fallback, or those without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowSet {
    pub table: RowTable,
    pub fallback: bool,
}

/// The changes for one weight type. What is absent stays as upstream has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TypeTuning {
    pub rules: BTreeMap<Choice, Rule>,
    pub rows: BTreeMap<RowSet, Rows>,
}

pub type Tuning = BTreeMap<QuantType, TypeTuning>;

impl TypeTuning {
    pub const STOCK: TypeTuning = TypeTuning { rules: BTreeMap::new(), rows: BTreeMap::new() };

    /// What the rule for `choice` answers at `point`, if there is one that holds there.
    pub fn value(&self, choice: Choice, point: &Point, sms: u32) -> Option<Value> {
        self.rules.get(&choice).filter(|rule| rule.holds(point, sms)).map(|rule| rule.value)
    }

    /// With these rows in `set`, which has `stock` when no patch is applied.
    pub fn with_rows(&self, set: RowSet, stock: &Rows, rows: Rows) -> TypeTuning {
        let mut tuning = self.clone();
        tuning.rows.remove(&set);
        tuning.rows.extend((rows != *stock).then_some((set, rows)));
        tuning
    }

    /// The same for one row: with this setting for `j`, or with `None` without a row for it.
    pub fn with_row(&self, set: RowSet, stock: &Rows, j: u32, setting: Option<Setting>) -> TypeTuning {
        let mut rows = self.rows.get(&set).unwrap_or(stock).clone();
        rows.remove(&j);
        rows.extend(setting.map(|setting| (j, setting)));
        self.with_rows(set, stock, rows)
    }

    /// The patches that it needs, in order.
    pub fn patches(&self) -> Vec<Patch> {
        let of_rules = self.rules.keys().map(|choice| choice.patch());
        let mut patches: Vec<Patch> = of_rules.chain(self.rows.keys().map(|set| set.table.patch())).collect();
        patches.sort();
        patches.dedup();
        patches
    }

    /// With what `other` has for `patches` in place of its own.
    pub fn with_patches_of(&self, other: &TypeTuning, patches: &[Patch]) -> TypeTuning {
        let (mut tuning, TypeTuning { rules, rows }) = (self.clone(), other.only(patches));
        tuning.rules.retain(|choice, _| !patches.contains(&choice.patch()));
        tuning.rows.retain(|set, _| !patches.contains(&set.table.patch()));
        tuning.rules.extend(rules);
        tuning.rows.extend(rows);
        tuning
    }

    /// The patches in which it differs from `other`, in order.
    pub fn patches_unlike(&self, other: &TypeTuning) -> Vec<Patch> {
        Patch::VARIANTS.iter().copied().filter(|patch| self.only(&[*patch]) != other.only(&[*patch])).collect()
    }

    /// Its rules and sets of rows that `other` lacks.
    pub fn beyond(&self, other: &TypeTuning) -> TypeTuning {
        let mut new = self.clone();
        new.rules.retain(|choice, rule| other.rules.get(choice) != Some(rule));
        new.rows.retain(|set, rows| other.rows.get(set) != Some(rows));
        new
    }

    /// What remains with only `patches` applied.
    pub fn only(&self, patches: &[Patch]) -> TypeTuning {
        let mut kept = self.clone();
        kept.rules.retain(|choice, _| patches.contains(&choice.patch()));
        kept.rows.retain(|set, _| patches.contains(&set.table.patch()));
        kept
    }
}
