//! A knob: one decision in upstream's code, written down as data.
//!
//! The search, the fit, the patch, the report and the Rust table all go by this description, and know no knob by name.

use super::Route;
use super::site::Site;
use crate::domain::{Comparison, Condition, Kernel, KnobName, Numbers, Point, QuantType, Quantity, Rule, Value};
use crate::upstream::{Target, Vendor};

pub const DENSE: Condition = Condition::at_most(Quantity::Experts, 0);
pub const EXPERTS: Condition = Condition::at_least(Quantity::Experts, 1);

pub type TypesOf = fn(&Target) -> Vec<QuantType>;

pub struct Knob {
    pub name: KnobName,
    /// What a value does, for a report.
    pub words: fn(Value) -> String,
    /// Of two that gain about the same, the fit takes the earlier.
    pub values: &'static [Value],
    /// The types that may have a rule.
    pub types: TypesOf,
    /// What holds wherever its site is reached. No rule needs to say it.
    pub scope: &'static [Condition],
    /// The conditions that a rule may have.
    pub bounds: &'static [Bound],
    /// A threshold lies between the user's ubatches, so it is also measured at these n.
    pub extra_n: &'static [u32],
    /// Whether a value can have its say at a point in scope. If not, the next rule is asked.
    pub applies: fn(&Target, &Point, Value) -> bool,
    pub effect: Effect,
    pub site: Site,
    /// Its `Effect` in the Rust table.
    pub in_rust: fn(&Knob, Value) -> String,
}

/// What a value does to an operation's way through upstream's dispatch.
pub enum Effect {
    /// Where one of `from` would run, `to` runs with these numbers.
    Runs {
        from: &'static [Kernel],
        to: Kernel,
        numbers: fn(Value) -> Numbers,
    },
    Steers(fn(&mut Route, &Target, &Point, Value)),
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
    /// If it is not for all GPUs.
    pub vendor: Option<Vendor>,
}

impl Knob {
    pub fn in_scope(&self, point: &Point, sms: u32) -> bool {
        self.scope.iter().all(|condition| condition.holds(point, sms))
    }

    /// What the first of `rules` that holds at `point` answers.
    pub fn value(&self, rules: &[Rule], target: &Target, point: &Point) -> Option<Value> {
        let sms = target.limits.sms;
        let holds = |rule: &&Rule| rule.holds(point, sms) && (self.applies)(target, point, rule.value);
        rules.iter().filter(|_| self.in_scope(point, sms)).find(holds).map(|rule| rule.value)
    }

    /// A rule in words, for a report.
    pub fn describe(&self, rule: &Rule) -> String {
        format!("{} ({})", (self.words)(rule.value), rule.describe_conditions())
    }
}

impl Bound {
    pub const fn at_least(quantity: Quantity, values: &'static [u32]) -> Bound {
        Bound { quantity, comparison: Comparison::AtLeast, values, is_required: false, vendor: None }
    }

    pub const fn at_most(quantity: Quantity, values: &'static [u32]) -> Bound {
        Bound { comparison: Comparison::AtMost, ..Bound::at_least(quantity, values) }
    }

    pub const fn required(self) -> Bound {
        Bound { is_required: true, ..self }
    }

    pub const fn on(self, vendor: Vendor) -> Bound {
        Bound { vendor: Some(vendor), ..self }
    }

    pub fn at(&self, bound: u32) -> Condition {
        Condition { quantity: self.quantity, comparison: self.comparison, bound }
    }

    /// Whether it is the n from which, or up to which, another kernel runs.
    pub fn is_threshold(&self) -> bool {
        self.is_required && self.quantity == Quantity::N
    }
}

pub fn anywhere(_: &Target, _: &Point, _: Value) -> bool {
    true
}

pub fn mmq_types(target: &Target) -> Vec<QuantType> {
    target.types.keys().copied().collect()
}

/// All that the back end multiplies.
pub fn quantized_types(target: &Target) -> Vec<QuantType> {
    target.small_batches.types.clone()
}
