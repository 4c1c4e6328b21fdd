//! `report.md`: data and method for a pull request. Each section has a budget, so the whole fits a GitHub comment.

pub mod amend;
mod cards;
mod changes;
mod costs;
mod first_pull_request;
mod generality;
mod generation;
mod operations;
mod overview;
mod refined;
mod refused;
mod setup;
mod unmeasured;
mod verified;

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Conclusion, Findings};
use crate::journal::Run;
use crate::markdown::escape;

/// GitHub takes 65,536 characters. This is in bytes, and leaves room for the user's own words.
const MAX_BYTES: usize = 62_000;

/// Room for about 70 points. `results.csv` has the others.
const OPERATIONS_BYTES_PER_TYPE: usize = 8000;

pub const TITLE: &str = "# MMQ tuning: ";

/// What a section gives way to when there is too little room. The first in this order goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Refused,
    Changes,
    Detail,
    Result,
    Always,
}

fn card_names<'a>(cards: impl Iterator<Item = &'a Run>) -> String {
    cards.map(|run| format!("{} ({})", escape(&run.header.card.name), run.header.card.arch)).join(", ")
}

fn title(run: &Run) -> String {
    format!("{TITLE}{}\n", card_names(run.cards()))
}

pub fn render(conclusion: &Conclusion) -> String {
    let mut parts = vec![title(conclusion.run), verified::warnings(conclusion.patch_set())];
    if conclusion.run.header.replay {
        parts.push("> **This is a replay.** The search and the decision ran on the samples of a recorded run. No operation was measured for this report, and only what the recording confirmed can be proven here.\n".into());
    }
    let room = |parts: &[String]| MAX_BYTES.saturating_sub(parts.iter().map(|part| part.len() + 1).sum());
    match &conclusion.generations[..] {
        [only] => parts.push(sections(only, room(&parts))),
        several => {
            parts.extend(of_all_generations(conclusion));
            let each = room(&parts) / several.len();
            parts.extend(several.iter().map(|findings| of_one_generation(findings, each)));
        }
    }
    parts.retain(|part| !part.is_empty());
    crate::shareable::text(&parts.join("\n"))
}

fn of_all_generations(conclusion: &Conclusion) -> [String; 2] {
    let intro = "One set of patches serves these generations. Each was decided by itself, and its section shows the \
                 patches as they would be for it alone.";
    let set = conclusion.patch_set();
    [format!("{intro}\n\n{}", costs::sizes(set)), verified::models(set) + &setup::verify_commands(set)]
}

/// Its sections, one level down.
fn of_one_generation(findings: &Findings, budget: usize) -> String {
    /// For the longer headings.
    const MARGIN: usize = 100;
    let cards = card_names(findings.cards().map(|card| card.run));
    let top =
        format!("## {}: {cards}\n\n{}", findings.target.arch.generation(), verified::warnings(findings.patch_set()));
    let body = sections(findings, budget.saturating_sub(top.len() + MARGIN));
    format!("{top}{}", body.replace("\n##", "\n###"))
}

/// All below the title, within `budget` bytes.
fn sections(findings: &Findings, budget: usize) -> String {
    let mut sections = vec![
        (Rank::Always, overview::summary(findings)),
        (Rank::Result, verified::models(findings.patch_set())),
        (Rank::Result, refined::knobs(findings.patch_set())),
        (Rank::Result, cards::cards(findings)),
        (Rank::Result, overview::models(findings)),
        (Rank::Detail, generation::generation(findings)),
        (Rank::Result, first_pull_request::first_pull_request(findings)),
        (Rank::Detail, overview::carried(findings)),
        (Rank::Detail, generality::generality(findings)),
        (Rank::Result, unmeasured::not_measured(findings)),
        (Rank::Always, overview::plots(findings)),
        (Rank::Detail, overview::patches(findings)),
        (Rank::Detail, costs::costs(findings)),
        (Rank::Changes, changes::changes(findings)),
        (Rank::Refused, refused::refused(findings)),
        (Rank::Result, setup::setup(findings)),
        (Rank::Result, setup::reproduce(findings)),
    ];
    sections.retain(|(_, text)| !text.is_empty());
    let length = |sections: &[(Rank, String)]| sections.iter().map(|(_, text)| text.len() + 1).sum::<usize>();
    while length(&sections) > budget {
        let giving_way = sections.iter_mut().filter(|(rank, _)| *rank != Rank::Always);
        let Some((rank, text)) = giving_way.min_by_key(|(rank, text)| (*rank, Reverse(text.len()))) else { break };
        *text = format!("{}\n\nLeft out for length.\n", text.lines().next().unwrap_or_default());
        *rank = Rank::Always;
    }
    let room = budget.saturating_sub(length(&sections)).min(findings.types.len() * OPERATIONS_BYTES_PER_TYPE);
    let mut texts = sections.into_iter().map(|(_, text)| text).collect_vec();
    texts.insert(texts.len() - 1, operations::tables(findings, room));
    texts.join("\n")
}
