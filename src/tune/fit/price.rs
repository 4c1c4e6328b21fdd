//! What a patch's lines cost, in the unit of the fit: the weighted time that the commonest type takes under stock.

use crate::domain::Condition;
use crate::levers::{MOST_NAMED_TYPES, RuleForm};

/// What each must save to be worth a maintainer's reading.
const RULE: f64 = 0.004;
const CONDITION: f64 = 0.001;
pub const TYPE_NAME: f64 = 0.0002;
pub const ROW: f64 = 0.001;
/// A table of our own brings new files, about a hundred lines.
pub const OWN_TABLE: f64 = 0.005;

/// Of two rows that time alike, this makes the one with the lower occupancy win in every run.
pub const OCCUPANCY_STEP: f64 = 0.00005;

/// The price of a point that objects. No gain makes up for it.
pub const FORBIDDEN: f64 = 100.0;

/// The conditions of a rule beside those that every rule of its form has.
pub fn free_conditions(form: &RuleForm, when: &[Condition]) -> usize {
    when.len().saturating_sub(form.bounds.iter().filter(|bound| bound.is_required).count())
}

/// The types that a rule names if `own` of the `seen` types at its site have it.
pub fn named_types(own: usize, seen: usize) -> usize {
    let others = seen.saturating_sub(own);
    if own > MOST_NAMED_TYPES.max(others) { others } else { own }
}

pub fn of_rule(free_conditions: usize, named_types: usize) -> f64 {
    RULE + CONDITION * free_conditions as f64 + TYPE_NAME * named_types as f64
}
