//! Between a tuning, which belongs to one tree and GPU, and the list of its changes, which can be carried to another.

use super::{Part, RowSpace, RuleForm, Space};
use crate::domain::{Change, QuantType, Row, RowSet, RowTable, Rule, Setting, TypeTuning, changed_widths};

impl Space<'_> {
    pub fn changes(&self, ty: QuantType, tuning: &TypeTuning) -> Vec<Change> {
        let rules = tuning.rules.iter().map(|(&choice, rule)| Change::Rule { choice, rule: rule.clone() });
        let mut changes: Vec<Change> = rules.collect();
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
                Change::Rule { choice, ref rule } => {
                    let form = part.rules.iter().find(|form| form.choice == choice);
                    tuning.rules.extend(form.and_then(|form| form.narrowed(rule)).map(|rule| (choice, rule)));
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
    /// `rule` with any required condition that it lacks. `None` if no fit could have come to it: one that was edited
    /// by hand may not be writable as C++.
    fn narrowed(&self, rule: &Rule) -> Option<Rule> {
        let mut rebuilt = self.widest(rule.value);
        for bound in &self.bounds {
            let value = rule.bound(bound.quantity, bound.comparison).filter(|value| bound.values.contains(value));
            if value.is_some() {
                rebuilt = rebuilt.with_bound(bound.quantity, bound.comparison, value);
            }
        }
        (self.values.contains(&rule.value) && rebuilt.lies_within(rule)).then_some(rebuilt)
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
