//! What the search is handed: the knobs and the table that are decided together, as far as this GPU and policy allow.

use itertools::{Itertools, iproduct};

use super::{Bound, Knob, reach};
use crate::domain::{Family, Kernel, Patch, Pick, Point, QuantType, RowTable, Rule, TypeTuning, Value};
use crate::upstream::Target;

pub struct Part {
    pub forms: Vec<RuleForm>,
    pub rows: Option<RowTable>,
    /// The types that it can change.
    pub types: Vec<QuantType>,
}

/// The rules that may be written for one knob.
pub struct RuleForm {
    pub knob: &'static Knob,
    pub types: Vec<QuantType>,
    pub values: Vec<Value>,
    pub bounds: Vec<Bound>,
}

impl Part {
    /// Its own first: the one that holds any other.
    pub fn patches(&self) -> Vec<Patch> {
        let of_knobs = self.forms.iter().map(|form| form.knob.name.patch());
        of_knobs.chain(self.rows.map(RowTable::patch)).sorted().dedup().collect()
    }

    /// Whether it may change what runs at `point`, given what upstream picks there.
    pub fn reaches(&self, target: &Target, point: &Point, stock: Pick) -> bool {
        let by_rules = || self.forms.iter().any(|form| form.knob.in_scope(point, target.limits.sms));
        let is_in_reach = match self.rows {
            None => by_rules(),
            Some(RowTable::Shared) => stock.kernel == Kernel::Mmq,
            Some(RowTable::Moe) => point.family() == Family::Moe && stock.kernel == Kernel::Mmq && !stock.fused,
            Some(RowTable::Fused) => super::route::asks_fusion(stock.kernel, point) && target.can_fuse(&point.shape),
        };
        is_in_reach && reach::reaches_kind(self.patches()[0], point, stock)
    }

    pub fn extra_n(&self) -> Vec<u32> {
        self.forms.iter().flat_map(|form| form.knob.extra_n).copied().sorted().dedup().collect()
    }

    pub fn forms_of(&self, ty: QuantType) -> impl Iterator<Item = &RuleForm> {
        self.forms.iter().filter(move |form| form.types.contains(&ty))
    }

    /// `base` alone, and with each combination of the values that `is_wanted`, wherever those can hold.
    pub fn with_every_value(
        &self,
        ty: QuantType,
        base: &TypeTuning,
        is_wanted: impl Fn(&Knob, Value) -> bool,
    ) -> Vec<TypeTuning> {
        let mut tunings = vec![base.clone()];
        for form in self.forms_of(ty) {
            let values = form.values.iter().filter(|value| is_wanted(form.knob, **value));
            let with_rule = iproduct!(&tunings, values.collect_vec())
                .map(|(tuning, value)| tuning.with_rules(form.knob.name, vec![form.widest(*value)]));
            tunings.extend(with_rule.collect_vec());
        }
        tunings
    }

    /// `tuning` with what `other` has for this part, in place of its own.
    pub fn copied(&self, other: &TypeTuning, tuning: &TypeTuning) -> TypeTuning {
        let mut tuning = tuning.clone();
        for name in self.forms.iter().map(|form| form.knob.name) {
            tuning = tuning.with_rules(name, other.rules_of(name).to_vec());
        }
        for set in self.rows.into_iter().flat_map(RowTable::sets) {
            tuning.rows.remove(&set);
            tuning.rows.extend(other.rows.get(&set).map(|rows| (set, rows.clone())));
        }
        tuning
    }

    /// `tuning` without anything of this part.
    pub fn removed_from(&self, tuning: &TypeTuning) -> TypeTuning {
        self.copied(&TypeTuning::STOCK, tuning)
    }
}

impl RuleForm {
    pub(super) fn new(knob: &'static Knob, target: &Target) -> RuleForm {
        let is_for_gpu = |bound: &&Bound| bound.vendor.is_none_or(|vendor| vendor == target.arch.vendor());
        let bounds = knob.bounds.iter().filter(is_for_gpu).copied().collect();
        RuleForm { knob, types: (knob.types)(target), values: knob.values.to_vec(), bounds }
    }

    /// The rule with `value` that holds at the most points.
    pub fn widest(&self, value: Value) -> Rule {
        let required = self.bounds.iter().filter(|bound| bound.is_required);
        required.fold(Rule::always(value), |rule, bound| {
            rule.with_bound(bound.quantity, bound.comparison, bound.values.last().copied())
        })
    }
}
