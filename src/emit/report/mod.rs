//! `report.md`: data and method for a pull request. Each section has a budget, so the whole fits a GitHub comment.

mod changes;
mod operations;
mod overview;
mod setup;

use super::Findings;
use super::markdown::escape;

/// GitHub takes 65,536 characters. This is in bytes, and leaves room for the user's own words.
const MAX_BYTES: usize = 62_000;

pub fn render(findings: &Findings) -> String {
    let card = &findings.run.header.card;
    let mut top = vec![format!("# MMQ tuning: {} ({})\n", escape(&card.name), card.arch)];
    if findings.run.header.replay {
        top.push("> **This is a replay.** The search and the decision ran on the samples of a recorded run. Nothing was measured for this report, and only what the recording confirmed can be proven here.\n".into());
    }
    top.extend([
        overview::summary(findings),
        overview::models(findings),
        overview::patches(findings),
        setup::not_measured(findings),
        changes::changes(findings),
        changes::refused(findings),
        overview::best_ubatch(findings),
        setup::setup(findings),
    ]);
    top.retain(|section| !section.is_empty());
    let (top, end) = (top.join("\n"), setup::reproduce(findings));
    let operations = operations::tables(findings, MAX_BYTES.saturating_sub(top.len() + end.len()));
    [top, operations, end].join("\n")
}
