//! Adds what `verify` and `cost` have measured to a report that today's decision would not write: that of another
//! release, or of patches that were edited. Its other sections stay as they are.

use itertools::Itertools;

use super::{MAX_BYTES, refined, setup, title, verified};
use crate::emit::{PatchSet, costs};
use crate::journal::cost::PatchCost;
use crate::markdown::{escape, head, row};

const COSTS: &str = "## Cost of each patch";
/// The longest section, all of which is in `results.csv` too.
const OPERATIONS: &str = "## Per-operation TFLOPS";
const NOT_MEASURED: &str = "## Not measured";

const OF_THE_FILES: &str = "Measured with the patch files in this folder. They are not those that today's mmq-tune \
                            decides from its journal, so the other sections were not written again.\n";

/// `stored` is the folder's report, if it has one.
pub fn amended(stored: Option<&str>, set: PatchSet) -> String {
    let stored = stored.map_or_else(|| title(set.run), |text| text.replace("\r\n", "\n"));
    let (top, mut sections) = split(&stored);
    let (tokens, cost_table) = (tokens(set), cost_table(set));
    // A section gives way only to a newer one, since it is true of the patches that the rest describes.
    let is_replaced = |section: &str, heading: &str, newer: &str| section.starts_with(heading) && !newer.is_empty();
    sections.retain(|old| !is_replaced(old, verified::HEADING, &tokens) && !is_replaced(old, COSTS, &cost_table));
    sections.retain(|old| !old.starts_with(refined::HEADING));
    let top = if tokens.is_empty() { top } else { with_warnings(&top, set) };
    for section in sections.iter_mut().filter(|section| section.starts_with(NOT_MEASURED)) {
        *section = without_the_measured(section, set);
    }
    let mut parts = [vec![top, tokens, refined::knobs(set), cost_table], sections].concat();
    parts.retain(|part| !part.is_empty());
    if parts.iter().map(String::len).sum::<usize>() > MAX_BYTES {
        for part in parts.iter_mut().filter(|part| part.starts_with(OPERATIONS)) {
            *part = format!("{OPERATIONS}\n\nLeft out for length; results.csv has every point.");
        }
    }
    crate::shareable::text(&parts.iter().map(|part| format!("{}\n", part.trim_end())).join("\n"))
}

/// What stands above the first heading, and each section with its heading.
fn split(report: &str) -> (String, Vec<String>) {
    let mut parts = report.split("\n## ");
    let top = parts.next().unwrap_or_default().to_owned();
    (top, parts.map(|part| format!("## {part}")).collect())
}

/// The top of the report, with today's warnings in place of its own.
fn with_warnings(top: &str, set: PatchSet) -> String {
    let (title, rest) = top.split_once('\n').unwrap_or((top, ""));
    let rest = rest.lines().filter(|line| !line.starts_with(verified::WARNING) && *line != ">").join("\n");
    let warnings = verified::warnings(set);
    [title, warnings.trim(), rest.trim()].into_iter().filter(|part| !part.is_empty()).join("\n\n")
}

/// The list of what was not measured, less the lines that a verification has made untrue.
fn without_the_measured(section: &str, set: PatchSet) -> String {
    let verified = set.verified();
    let has_backend_ops = verified.iter().any(|one| one.backend_ops.is_some());
    let mut lines = Vec::new();
    for line in section.lines() {
        if line.starts_with("- Tokens per second") && !verified.is_empty() {
            lines.push("- Tokens per second of other models and types than those in the first table.");
        } else if !(line.starts_with("- llama.cpp's test-backend-ops") && has_backend_ops) {
            lines.push(line);
        }
    }
    lines.join("\n")
}

fn tokens(set: PatchSet) -> String {
    if set.verified().is_empty() {
        return String::new();
    }
    format!("{}\n{OF_THE_FILES}{}", verified::models(set), setup::verify_commands(set))
}

fn cost_table(set: PatchSet) -> String {
    let measured = set.costs();
    if measured.is_empty() {
        return String::new();
    }
    let line = |cost: &&PatchCost| row([format!("`{}`", cost.patch.file_name())].into_iter().chain(costs::cells(cost)));
    format!(
        "{COSTS}\n\nWhat each patch alone adds to a build for {} by {}; the time is that of one core. {OF_THE_FILES}\n{}{}",
        set.run.header.card.arch,
        escape(&measured.iter().map(|cost| &cost.compiler).unique().join(" and ")),
        head(&[&["Patch"], &costs::COLUMNS[..]].concat(), 1),
        measured.iter().map(line).collect::<String>()
    )
}
