//! What a lever hands to the search: the forms that its rules may take, and the table that it may fill.

use crate::domain::{Choice, Comparison, Patch, Pick, Point, QuantType, Quantity, RowTable, Rule, TypeTuning, Value};

/// Whether a part can change what runs at a point, given what upstream picks there.
type Reaches = Box<dyn Fn(&Point, Pick) -> bool + Sync>;

/// Rules and rows that only make sense together, and so are fitted together.
pub struct Part {
    pub patch: Patch,
    /// The types that it can change.
    pub types: Vec<QuantType>,
    pub rules: Vec<RuleForm>,
    pub rows: Option<RowTable>,
    pub reaches: Reaches,
    /// A threshold lies between the user's ubatches, so it is also measured at these n.
    pub extra_n: &'static [u32],
    /// All types together may have this many different rules, which keeps the patch short.
    /// `None` where each type has its own rows of a table, so that sharing would save no line.
    pub most_rules: Option<usize>,
}

/// The rules that may be written for one choice.
pub struct RuleForm {
    pub choice: Choice,
    pub values: Vec<Value>,
    pub bounds: Vec<Bound>,
}

/// A condition that a rule may have.
#[derive(Clone, Copy)]
pub struct Bound {
    pub quantity: Quantity,
    pub comparison: Comparison,
    /// Round numbers, from the one that holds at the fewest points to the one that holds at the most.
    pub values: &'static [u32],
    /// Every rule has this condition: it is the rule's threshold, or a limit past which the rule does harm.
    pub is_required: bool,
}

impl Part {
    /// Gives `tuning` what `other` has for this part, in place of its own.
    pub fn copy(&self, other: &TypeTuning, tuning: &mut TypeTuning) {
        for RuleForm { choice, .. } in &self.rules {
            tuning.rules.remove(choice);
            tuning.rules.extend(other.rules.get(choice).map(|rule| (*choice, rule.clone())));
        }
        for set in self.rows.into_iter().flat_map(RowTable::sets) {
            tuning.rows.remove(&set);
            tuning.rows.extend(other.rows.get(&set).map(|rows| (set, rows.clone())));
        }
    }
}

impl Bound {
    pub const fn at_least(quantity: Quantity, values: &'static [u32]) -> Bound {
        Bound { quantity, comparison: Comparison::AtLeast, values, is_required: false }
    }

    pub const fn at_most(quantity: Quantity, values: &'static [u32]) -> Bound {
        Bound { comparison: Comparison::AtMost, ..Bound::at_least(quantity, values) }
    }

    pub const fn required(self) -> Bound {
        Bound { is_required: true, ..self }
    }
}

impl RuleForm {
    /// The rule with `value` that holds at the most points.
    pub fn widest(&self, value: Value) -> Rule {
        let required = self.bounds.iter().filter(|bound| bound.is_required);
        required.fold(Rule::always(value), |rule, bound| {
            rule.with_bound(bound.quantity, bound.comparison, bound.values.last().copied())
        })
    }
}
