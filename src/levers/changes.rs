//! Between a tuning, which belongs to one tree and GPU, and the list of its changes, which can be carried to another.

use super::{Part, RowSpace, RuleForm, Space};
use crate::domain::{Change, QuantType, Row, RowSet, RowTable, Rule, Setting, TypeTuning, changed_widths};

impl Space<'_> {
    pub fn changes(&self, ty: QuantType, tuning: &TypeTuning) -> Vec<Change> {
        let mut changes = Vec::new();
        for (knob, rules) in &tuning.rules {
            changes.extend(rules.iter().map(|rule| Change::Rule { knob: knob.name.to_owned(), rule: rule.clone() }));
        }
        for (&set @ RowSet { table, fallback }, rows) in &tuning.rows {
            for j in changed_widths(&RowSpace::new(*self, ty, set).stock(), rows) {
                changes.push(match rows.get(&j) {
                    Some(&setting) => Change::Row { table, row: Row { fallback, j, setting } },
                    None => Change::NoRow { fallback, j },
                });
            }
        }
        changes
    }

    /// `base` with those of `changes` that are `part`'s to make, and that are legal here.
    pub fn with_changes(&self, ty: QuantType, part: &Part, base: &TypeTuning, changes: &[Change]) -> TypeTuning {
        let mut tuning = base.clone();
        for change in changes {
            match *change {
                Change::Rule { ref knob, ref rule } => {
                    let form = part.forms_of(ty).find(|form| form.knob.name.name == knob);
                    if let Some(form) = form.filter(|form| form.values.contains(&rule.value)) {
                        tuning.rules.entry(form.knob.name).or_default().push(form.with_required_bounds(rule));
                    }
                }
                Change::Row { table, row } if part.rows == Some(table) => {
                    let rows = RowSpace::new(*self, ty, RowSet { table, fallback: row.fallback });
                    if rows.may_hold(rows.kernel(row.j, row.setting)) {
                        rows.set_if_legal(&mut tuning, row.j, Some(row.setting));
                    }
                }
                Change::NoRow { fallback, j } if part.rows == Some(RowTable::Shared) => {
                    let rows = RowSpace::new(*self, ty, RowSet { table: RowTable::Shared, fallback });
                    rows.set_if_legal(&mut tuning, j, None);
                }
                Change::Row { .. } | Change::NoRow { .. } => {}
            }
        }
        tuning
    }
}

impl RuleForm {
    /// An earlier release may not have had all of them.
    fn with_required_bounds(&self, rule: &Rule) -> Rule {
        let lacking =
            self.widest(rule.value).when.into_iter().filter(|one| rule.bound(one.quantity, one.comparison).is_none());
        lacking.fold(rule.clone(), |rule, one| rule.with_bound(one.quantity, one.comparison, Some(one.bound)))
    }
}

impl RowSpace<'_> {
    fn set_if_legal(&self, tuning: &mut TypeTuning, j: u32, setting: Option<Setting>) {
        let changed = tuning.with_row(self.set, &self.stock(), j, setting);
        if self.is_legal(&changed) {
            *tuning = changed;
        }
    }
}
