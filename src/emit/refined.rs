//! What `refine` concluded, in the words that the terminal and the report share.

use itertools::Itertools;

use super::findings::{speedup, with_interval};
use super::tokens;
use crate::domain::stats::mean;
use crate::domain::{CallRule, ModelKnob, ProvenStep, RefinedKnob, Speeds};
use crate::levers::model_knobs::conditions;

pub const COLUMNS: [&str; 7] =
    ["Model", "Cache", "Depth", "Tokens", "t/s before", "t/s after", "Speedup (95% interval)"];

pub fn cells(ProvenStep { model, step, rounds }: &ProvenStep) -> [String; COLUMNS.len()] {
    let speed =
        |of: fn(&Speeds) -> f32| tokens::speed(mean(rounds.iter().map(|round| f64::from(of(round)).ln())).exp());
    [
        model.clone(),
        step.describe_cache(),
        step.depth.to_string(),
        step.tokens.to_string(),
        speed(|round| round.before),
        speed(|round| round.after),
        with_interval(Speeds::estimate(rounds)),
    ]
}

pub fn headline(RefinedKnob { knob, rules, proof, .. }: &RefinedKnob) -> String {
    let gains = proof.iter().map(|step| Speeds::estimate(&step.rounds).gain);
    let Some((least, most)) = gains.minmax_by(f64::total_cmp).into_option() else {
        return format!("{}: no value is shown to gain, so it keeps stock.", knob.name);
    };
    format!(
        "{}: {} rule(s) in {}. The {} steps that they change run at {} to {}.",
        knob.name,
        rules.len(),
        knob.patch.file_name(),
        proof.len(),
        speedup(least),
        speedup(most)
    )
}

pub fn rule(knob: &ModelKnob, rule: &CallRule) -> String {
    let (value, tests) = (knob.describe_value(rule.value), conditions(knob, rule).join(" && "));
    if tests.is_empty() { value } else { format!("where {tests}: {value}") }
}
