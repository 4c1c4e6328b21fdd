//! Rules as Rust. In C++, the function that a rule stands in implies some of its conditions; here all are spelled out.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::domain::{Comparison, Quantity, SharedRule};
use crate::levers::{KNOBS, Knob, Patcher};

/// Inclusive.
struct Range {
    low: u32,
    high: u32,
}

/// The entries of `RULES`, in the order in which they apply.
pub fn lines(patcher: &Patcher) -> String {
    KNOBS.iter().flat_map(|knob| patcher.rules(knob).into_iter().map(|shared| line(knob, &shared))).collect()
}

fn line(knob: &Knob, SharedRule { rule, types }: &SharedRule) -> String {
    let mut ranges: BTreeMap<Quantity, Range> = BTreeMap::new();
    // A `Shape` has no precision, and stands for the default.
    for condition in rule.when.iter().chain(knob.scope).filter(|one| one.quantity != Quantity::F32Precision) {
        let range = ranges.entry(condition.quantity).or_insert(Range { low: 0, high: u32::MAX });
        match condition.comparison {
            Comparison::AtLeast => range.low = range.low.max(condition.bound),
            Comparison::AtMost => range.high = range.high.min(condition.bound),
        }
    }
    let mut when = ranges
        .iter()
        .map(|(quantity, Range { low, high })| format!("(Quantity::{quantity:?}, {low}, {})", number(*high)));
    format!(
        "            Rule {{ types: &[{}], when: &[{}], effect: Effect::{} }},\n",
        super::quoted(types),
        when.join(", "),
        (knob.in_rust)(knob, rule.value)
    )
}

pub fn number(value: u32) -> String {
    if value == u32::MAX { "u32::MAX".into() } else { value.to_string() }
}
