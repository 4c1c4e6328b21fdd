//! A tuning: all that the patches change, as rules and rows.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{LeverName, Patch, QuantType, Rows, Rule, Setting};

/// Names a knob: a decision in upstream's code that rules can overrule. `levers::KNOBS` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KnobName {
    pub lever: LeverName,
    pub name: &'static str,
}

impl KnobName {
    pub fn patch(self) -> Patch {
        self.lever.patch()
    }
}

/// A table that MMQ takes its rows from.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, VariantArray, Serialize, Deserialize,
)]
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
    pub fn lever(self) -> LeverName {
        match self {
            RowTable::Shared => LeverName::Table,
            RowTable::Moe => LeverName::MoeRows,
            RowTable::Fused => LeverName::Fused,
        }
    }

    pub fn patch(self) -> Patch {
        self.lever().patch()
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
    /// Of one knob's rules, the first that holds decides. No list is empty.
    pub rules: BTreeMap<KnobName, Vec<Rule>>,
    pub rows: BTreeMap<RowSet, Rows>,
}

pub type Tuning = BTreeMap<QuantType, TypeTuning>;

impl TypeTuning {
    pub const STOCK: TypeTuning = TypeTuning { rules: BTreeMap::new(), rows: BTreeMap::new() };

    pub fn rules_of(&self, knob: KnobName) -> &[Rule] {
        self.rules.get(&knob).map_or(&[], Vec::as_slice)
    }

    pub fn with_rules(&self, knob: KnobName, rules: Vec<Rule>) -> TypeTuning {
        let mut tuning = self.clone();
        tuning.rules.remove(&knob);
        tuning.rules.extend((!rules.is_empty()).then_some((knob, rules)));
        tuning
    }

    pub fn without_rule(&self, knob: KnobName, rule: &Rule) -> TypeTuning {
        self.with_rules(knob, self.rules_of(knob).iter().filter(|own| *own != rule).cloned().collect())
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
        let of_rules = self.rules.keys().map(|knob| knob.patch());
        let mut patches: Vec<Patch> = of_rules.chain(self.rows.keys().map(|set| set.table.patch())).collect();
        patches.sort();
        patches.dedup();
        patches
    }

    /// With what `other` has for `patches` in place of its own.
    pub fn with_patches_of(&self, other: &TypeTuning, patches: &[Patch]) -> TypeTuning {
        let mut tuning = self.of_patches(|own| !patches.iter().any(|patch| patch.holds(own)));
        let TypeTuning { rules, rows } = other.only(patches);
        tuning.rules.extend(rules);
        tuning.rows.extend(rows);
        tuning
    }

    /// The patches in which it differs from `other`, in order.
    pub fn patches_unlike(&self, other: &TypeTuning) -> Vec<Patch> {
        let differs = |patch: &Patch| self.of_patches(|own| own == *patch) != other.of_patches(|own| own == *patch);
        Patch::OF_SWEEP.into_iter().filter(differs).collect()
    }

    /// Its lists of rules and sets of rows that `other` lacks.
    pub fn beyond(&self, other: &TypeTuning) -> TypeTuning {
        let mut new = self.clone();
        new.rules.retain(|knob, rules| other.rules.get(knob) != Some(rules));
        new.rows.retain(|set, rows| other.rows.get(set) != Some(rows));
        new
    }

    /// What remains with only `patches` applied.
    pub fn only(&self, patches: &[Patch]) -> TypeTuning {
        self.of_patches(|own| patches.iter().any(|patch| patch.holds(own)))
    }

    fn of_patches(&self, is_kept: impl Fn(Patch) -> bool) -> TypeTuning {
        let mut kept = self.clone();
        kept.rules.retain(|knob, _| is_kept(knob.patch()));
        kept.rows.retain(|set, _| is_kept(set.table.patch()));
        kept
    }
}

/// One rule, and all the types that have it.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedRule {
    pub rule: Rule,
    pub types: Vec<QuantType>,
}

/// The rules of all types for `knob` as one list, in which each type finds its own in its own order.
/// Where the order is free, a rule of fewer types comes first.
pub fn shared_rules(tuning: &Tuning, knob: KnobName) -> Vec<SharedRule> {
    let mut left: BTreeMap<QuantType, &[Rule]> = tuning.iter().map(|(ty, own)| (*ty, own.rules_of(knob))).collect();
    let mut list = Vec::new();
    loop {
        let heads = left.iter().filter_map(|(ty, rules)| Some((rules.first()?, *ty))).into_group_map();
        let is_awaited = |rule: &Rule| left.values().any(|rules| rules.iter().skip(1).contains(rule));
        let next = heads.into_iter().min_by_key(|(rule, types)| (is_awaited(rule), types.len(), types[0]));
        let Some((rule, types)) = next else { return list };
        for ty in &types {
            left.insert(*ty, &left[ty][1..]);
        }
        list.push(SharedRule { rule: rule.clone(), types });
    }
}
