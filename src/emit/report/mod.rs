//! `report.md`: data and method for a pull request. Each section has a budget, so the whole fits a GitHub comment.

pub mod amend;
mod cards;
mod changes;
mod costs;
mod generality;
mod generation;
mod operations;
mod overview;
mod refused;
mod setup;
mod unmeasured;
mod verified;

use super::Findings;
use crate::journal::Run;
use crate::markdown::escape;

/// GitHub takes 65,536 characters. This is in bytes, and leaves room for the user's own words.
const MAX_BYTES: usize = 62_000;

/// Room for about 70 points. `results.csv` has the others.
const OPERATIONS_BYTES_PER_TYPE: usize = 8000;

pub const TITLE: &str = "# MMQ tuning: ";

fn title(run: &Run) -> String {
    let names = run.cards().map(|run| format!("{} ({})", escape(&run.header.card.name), run.header.card.arch));
    format!("{TITLE}{}\n", itertools::join(names, ", "))
}

pub fn render(findings: &Findings) -> String {
    let mut top = vec![title(findings.run), verified::warnings(findings.patch_set())];
    if findings.run.header.replay {
        top.push("> **This is a replay.** The search and the decision ran on the samples of a recorded run. No operation was measured for this report, and only what the recording confirmed can be proven here.\n".into());
    }
    top.extend([
        overview::summary(findings),
        verified::models(findings.patch_set()),
        cards::cards(findings),
        overview::models(findings),
        generation::generation(findings),
        overview::carried(findings),
        generality::generality(findings),
        unmeasured::not_measured(findings),
        overview::plots(findings),
        overview::patches(findings),
        costs::costs(findings),
    ]);
    let (setup, end) = (setup::setup(findings), setup::reproduce(findings));
    // With many cards and verified models, these give way.
    for section in [changes::changes(findings), refused::refused(findings)] {
        if top.iter().chain([&section, &setup, &end]).map(String::len).sum::<usize>() < MAX_BYTES {
            top.push(section);
        } else if !section.is_empty() {
            top.push(format!("{}\n\nLeft out for length.\n", section.lines().next().unwrap_or_default()));
        }
    }
    top.push(setup);
    top.retain(|section| !section.is_empty());
    let top = top.join("\n");
    let room = MAX_BYTES.saturating_sub(top.len() + end.len());
    let operations = operations::tables(findings, room.min(findings.types.len() * OPERATIONS_BYTES_PER_TYPE));
    crate::shareable::text(&[top, operations, end].join("\n"))
}
