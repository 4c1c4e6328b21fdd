//! Which patch to send first. Upstream merges one idea for one architecture, in few lines.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::costs::{Size, new_rows};
use crate::domain::stats::mean;
use crate::domain::{Patch, Point};
use crate::emit::Findings;
use crate::emit::findings::{ModelTime, speedup};
use crate::markdown::{head, row};
use crate::tune::results::PointResult;

/// A patch that changes something with no other applied.
struct Ranked {
    patch: Patch,
    /// The gains of the models' matmuls, where the run has such batches.
    prompts: Option<f64>,
    generation: Option<f64>,
    lines: usize,
    kernels: usize,
}

impl Ranked {
    /// `None` if the patch alone changes none of the models' points.
    fn new(findings: &Findings, patch: Patch, text: &str) -> Option<Ranked> {
        let results = findings.types.iter().flat_map(|of_type| findings.with_only(of_type, patch));
        let results: BTreeMap<Point, PointResult> = results.map(|result| (result.point, result)).collect();
        if results.values().all(PointResult::unchanged) {
            return None;
        }
        let models = findings.first_of(findings.models_by(|point| results.get(point).copied()));
        let gain = |is_wanted: fn(&&ModelTime) -> bool| {
            let times = models.iter().flat_map(|(_, times)| times).filter(is_wanted);
            Some(mean(times.map(|time| time.estimate.gain))).filter(|gain| gain.is_finite())
        };
        let measured = findings.patch_set().costs().into_iter().find(|cost| cost.patch == patch);
        let kernels = measured.map(|cost| cost.patched.kernels.saturating_sub(cost.stock.kernels) as usize);
        Some(Ranked {
            patch,
            prompts: gain(|time| time.is_prompt()),
            generation: gain(|time| time.n == 1),
            lines: Size::of(text).added,
            kernels: kernels.unwrap_or_else(|| new_rows(findings, patch)),
        })
    }

    fn gain_for_its_size(&self) -> f64 {
        self.prompts.into_iter().chain(self.generation).sum::<f64>() / (self.lines + self.kernels).max(1) as f64
    }
}

pub fn first_pull_request(findings: &Findings) -> String {
    if findings.patches.len() < 2 {
        return String::new();
    }
    let mut ranked =
        findings.patches.iter().filter_map(|(patch, text)| Ranked::new(findings, *patch, text)).collect_vec();
    ranked.sort_by(|a, b| b.gain_for_its_size().total_cmp(&a.gain_for_its_size()));
    let line = |Ranked { patch, prompts, generation, lines, kernels }: &Ranked| {
        let [prompts, generation] = [prompts, generation].map(|gain| gain.map_or("–".into(), speedup));
        row([
            format!("`{}`", patch.file_name()),
            format!("`mmq-tune emit RUN --only {patch} --out {patch}`"),
            prompts,
            generation,
            lines.to_string(),
            kernels.to_string(),
        ])
    };
    format!(
        "## A first pull request\n\nEach patch alone, by what the models' matmuls gain for each line and kernel \
         that is added. Until `mmq-tune cost` has run, a new row counts as one kernel. The command writes one patch with a report \
         of its own; add `--types Q4_K_M` for fewer lines.\n\n{}{}",
        head(&["Patch", "Command", "Prompts", "Generation", "Lines", "Kernels"], 2),
        ranked.iter().map(line).collect::<String>()
    )
}
