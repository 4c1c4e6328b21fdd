//! What a run tells the user on the terminal when it ends.

use std::path::Path;

use itertools::Itertools;

use super::Findings;
use super::carried::Outcome;
use super::findings::{mean_speedup, with_interval};
use crate::levers::LeftOut;

const MAX_MODELS: usize = 15;
const MAX_LOST: usize = 10;

pub fn summary(findings: &Findings, folder: &Path, files: &[String]) -> String {
    let card = &findings.run.header.card;
    let source = if findings.run.header.replay { "Replay of a recording of" } else { "Measured on" };
    let mut lines = vec![format!("{source} {} ({})", card.name, card.arch)];
    if findings.patches.is_empty() {
        lines.push("Nothing changes: no candidate gains enough without a loss elsewhere.".into());
    } else {
        lines.push("Speedup of each model's matmuls, geometric mean over the ubatches (not tokens per second):".into());
        let models = findings.models();
        for (model, times) in models.iter().take(MAX_MODELS) {
            lines.push(format!(
                "  {}  {}",
                mean_speedup(times.iter().map(|time| time.estimate.gain)),
                findings.title(model)
            ));
        }
        lines.extend(
            (models.len() > MAX_MODELS).then(|| format!("  and {} more in the report", models.len() - MAX_MODELS)),
        );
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
    lines.extend(findings.job.shard.map(|shard| format!("This is shard {shard}; `mmq-tune merge` joins them.")));
    lines.extend(
        findings.left_out.iter().map(|LeftOut { lever, reason }| format!("Left out the lever {lever}: {reason}")),
    );
    let missing = findings.unfinished().iter().join(", ");
    lines.extend((!missing.is_empty()).then(|| format!("Not done: {missing}. The same command resumes.")));
    lines.push(format!("Wrote {}: {}", folder.display(), files.join(", ")));
    lines.join("\n")
}
