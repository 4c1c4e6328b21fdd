//! A merged run's results, card by card.

use crate::domain::Family;
use crate::emit::Findings;
use crate::emit::findings::{mean_speedup, with_interval};
use crate::markdown::{details, escape, head, row};

pub fn cards(findings: &Findings) -> String {
    if findings.others.is_empty() {
        return String::new();
    }
    let line = |card: &Findings| {
        let header = &card.run.header;
        let mean = |family: Family| {
            let results = card.results().filter(|result| result.point.family() == family);
            mean_speedup(results.map(|result| result.estimate.gain))
        };
        row([
            format!("{} ({})", escape(&header.card.name), header.card.arch),
            format!("{}; {}", escape(&header.card.driver), escape(&header.compiler)),
            crate::emit::csv::file_name("results", card.card_index),
            mean(Family::Dense),
            mean(Family::Moe),
            card.worst().map_or("–".into(), |worst| with_interval(worst.estimate)),
        ])
    };
    let models = |card: &Findings| {
        let name = escape(&card.run.header.card.name);
        details(&format!("Matmul speedup per model on {name}"), &super::overview::model_table(card, 1500))
    };
    format!(
        "## Per card\n\nEvery change was confirmed on each card, and loses on none. These are geometric means over the models' \
         operations. The sections below are the first card's.\n\n{}{}\n{}",
        head(&["Card", "Driver; compiler", "Points", "Dense", "MoE", "Worst point"], 3),
        findings.cards().map(line).collect::<String>(),
        findings.others.iter().map(models).collect::<String>()
    )
}
