//! The knobs that were tuned on whole models.

use itertools::Itertools;

use super::setup;
use crate::domain::{RefinedKnob, Speeds};
use crate::emit::{PatchSet, refined};
use crate::markdown::{details, escape, head, row, within};

pub const HEADING: &str = "## Tuned on whole models";

/// The largest gains first, since the table may be cut.
fn proof(one: &RefinedKnob) -> String {
    let gain = |rounds: &[Speeds]| Speeds::estimate(rounds).gain;
    let steps = one.proof.iter().sorted_by(|a, b| gain(&b.rounds).total_cmp(&gain(&a.rounds)));
    let rows = steps.map(|step| row(refined::cells(step).map(|cell| escape(&cell))));
    let table = within(2200, head(&refined::COLUMNS, 2), rows, "steps are in run.jsonl");
    details(&format!("The steps of {}", escape(&one.knob.name)), &table)
}

pub fn knobs(set: PatchSet) -> String {
    let latest = set.refined();
    if latest.is_empty() {
        return String::new();
    }
    let refinements = latest.iter().map(|one| one.of).dedup().collect_vec();
    let models = refinements.iter().flat_map(|one| &one.models).unique().join("; ");
    let cards = refinements.iter().map(|one| &one.card).unique().join(" and ");
    let builds = refinements.iter().map(|one| if one.on_stock { "on stock" } else { "on top of the sweep's patches" });
    let builds = builds.unique().join(" or ");
    let intro = format!(
        "{HEADING}\n\nEach knob alone, {builds}, in fresh rounds within one process. On {}: {}.\n\n",
        escape(&cards),
        escape(&models)
    );
    let mut lines = Vec::new();
    for one @ RefinedKnob { knob, rules, refusals, .. } in latest.iter().map(|one| one.refined) {
        lines.push(format!("- {}\n", escape(&refined::headline(one))));
        let of_rules = rules.iter().filter(|_| knob.writes_tests()).map(|rule| refined::rule(knob, rule));
        let details = of_rules.chain(refusals.iter().map(|refusal| format!("Refused: {refusal}.")));
        lines.extend(details.map(|line| format!("  - {}\n", escape(&line))));
    }
    let left_out = refinements.iter().flat_map(|one| &one.left_out);
    lines.extend(left_out.map(|what| format!("- Left out: {}.\n", escape(what))));
    let proofs =
        latest.iter().filter(|one| !one.refined.proof.is_empty()).map(|one| format!("\n{}", proof(one.refined)));
    [
        within(5000, intro, lines, "lines are in run.jsonl"),
        within(9000, String::new(), proofs, "knobs are in run.jsonl"),
        setup::commands(refinements.iter().map(|one| &one.arguments)),
    ]
    .concat()
}
