//! What a run tells the user on the terminal when it ends.

use std::path::Path;

use itertools::Itertools;

use super::carried::Outcome;
use super::findings::{mean_speedup, prompts, speedup, with_interval};
use super::generation::{Generation, of_the_card};
use super::{Conclusion, Findings};
use crate::levers::LeftOut;

const MAX_MODELS: usize = 10;
const MAX_LOST: usize = 10;

/// `heading` over the first `most` of `lines`; nothing if there are none.
fn section(heading: String, lines: Vec<String>, most: usize) -> Vec<String> {
    let more = (lines.len() > most).then(|| format!("and {} more in the report", lines.len() - most));
    let heading = (!lines.is_empty()).then_some(heading);
    heading.into_iter().chain(lines.into_iter().take(most).chain(more).map(|line| format!("  {line}"))).collect()
}

fn prompt_lines(findings: &Findings) -> Vec<String> {
    let lines = prompts(findings.models()).into_iter().map(|(model, times)| {
        format!("{}  {}", mean_speedup(times.iter().map(|time| time.estimate.gain)), findings.title(model))
    });
    let heading =
        "Speedup of each model's matmuls in a prompt, geometric mean over the ubatches (not tokens per second):";
    section(heading.into(), lines.collect(), MAX_MODELS)
}

fn generation_lines(findings: &Findings) -> Vec<String> {
    let lines = Generation::of(findings, findings.models()).into_iter().map(|model| {
        let rates =
            model.bandwidth().map_or(String::new(), |own| format!(": {:.0} to {:.0} GB/s", own.stock, own.tuned));
        format!("{}  {}{rates}", speedup(model.time.estimate.gain), model.title)
    });
    let heading = format!("In generation, with the weights read in GB/s{}:", of_the_card(findings));
    section(heading, lines.collect(), MAX_MODELS)
}

pub fn summary(conclusion: &Conclusion, folder: &Path, files: &[String]) -> String {
    let wrote = format!("Wrote {}: {}", folder.display(), files.join(", "));
    conclusion.generations.iter().flat_map(lines_of).chain([wrote]).join("\n")
}

fn lines_of(findings: &Findings) -> Vec<String> {
    let card = &findings.run.header.card;
    let source = if findings.run.header.replay { "Replay of a recording of" } else { "Measured on" };
    let mut lines = vec![format!("{source} {} ({})", card.name, card.arch)];
    if findings.patches.is_empty() {
        lines.push("Nothing changes: no candidate gains enough without a loss elsewhere.".into());
    } else {
        lines.extend(prompt_lines(findings));
        lines.extend(generation_lines(findings));
    }
    lines.extend(
        findings
            .worst()
            .map(|worst| format!("Worst point: {} at {}", with_interval(worst.estimate), worst.point.describe())),
    );
    if let Some(outcome) = Outcome::of(findings) {
        lines.push(outcome.heading());
        lines.extend(outcome.lost.iter().take(MAX_LOST).map(|lost| format!("  {lost}")));
        lines.extend((outcome.lost.len() > MAX_LOST).then(|| "  and more in the report".into()));
    }
    for other in &findings.others {
        let worst = other.worst().map_or("nothing changes".into(), |worst| with_interval(worst.estimate));
        lines.push(format!("Worst point on {}: {worst}", other.run.header.card.name));
    }
    if !findings.others.is_empty() {
        lines.push(
            "Only changes that every card confirmed are kept; `sweep --confirm RUN` tries another card's.".into(),
        );
    }
    lines.extend(findings.left_to_measure());
    lines.extend(findings.job.shard.map(|shard| format!("This is shard {shard}; `mmq-tune merge` joins them.")));
    lines.extend(
        findings.left_out.iter().map(|LeftOut { lever, reason }| format!("Left out the lever {lever}: {reason}")),
    );
    let missing = findings.unfinished().iter().join(", ");
    lines.extend((!missing.is_empty()).then(|| format!("Not done: {missing}. The same command resumes.")));
    lines
}
