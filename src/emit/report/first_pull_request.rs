//! Which patch to send first. Upstream merges one idea for one architecture, in few lines.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::costs::{Size, new_rows};
use crate::domain::stats::mean;
use crate::domain::{Patch, Point};
use crate::emit::findings::{ModelTime, speedup};
use crate::emit::{Findings, TypeFindings};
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
    /// `None` if the patch does nothing alone.
    fn new(findings: &Findings, patch: Patch, text: &str) -> Option<Ranked> {
        let results = findings.types.iter().flat_map(|of_type| findings.with_only(of_type, &[patch]));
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

fn command(patches: &[Patch]) -> String {
    format!("`mmq-tune emit RUN --only {} --out {}`", patches.iter().join(","), patches.iter().join("-"))
}

/// The first patch beside which `patch` changes what runs somewhere.
fn needed_by(findings: &Findings, patch: Patch) -> Option<Patch> {
    let changes_beside = |of_type: &TypeFindings, other: Patch| {
        let (case, tuning) = (findings.case(of_type), &of_type.decision.tuning);
        let [with, without] = [&[other, patch][..], &[other]].map(|only| case.standing().with_patches_of(tuning, only));
        of_type.problem.points.iter().any(|point| {
            case.space.launch(&with, point, case.pick(point)) != case.space.launch(&without, point, case.pick(point))
        })
    };
    findings.patches.keys().copied().find(|other| findings.types.iter().any(|of_type| changes_beside(of_type, *other)))
}

pub fn first_pull_request(findings: &Findings) -> String {
    if findings.patches.len() < 2 {
        return String::new();
    }
    let (mut ranked, mut dependent) = (Vec::new(), String::new());
    for (&patch, text) in &findings.patches {
        let name = patch.file_name();
        match Ranked::new(findings, patch, text) {
            Some(alone) => ranked.push(alone),
            None => match needed_by(findings, patch) {
                Some(other) => {
                    let both = command(&[other, patch]);
                    dependent += &format!("\n`{name}` does nothing alone. It needs `{}`: {both}.\n", other.file_name());
                }
                None => dependent += &format!("\n`{name}` does nothing alone. It needs several of the others.\n"),
            },
        }
    }
    ranked.sort_by(|a, b| b.gain_for_its_size().total_cmp(&a.gain_for_its_size()));
    let line = |Ranked { patch, prompts, generation, lines, kernels }: &Ranked| {
        let [prompts, generation] = [prompts, generation].map(|gain| gain.map_or("–".into(), speedup));
        row([
            format!("`{}`", patch.file_name()),
            command(&[*patch]),
            prompts,
            generation,
            lines.to_string(),
            kernels.to_string(),
        ])
    };
    format!(
        "## A first pull request\n\nThe patches that stand alone, by what the models' matmuls gain for each line and kernel \
         that is added. Until `mmq-tune cost` has run, a new row counts as one kernel. The command writes one patch with a report \
         of its own; add `--types Q4_K_M` for fewer lines.\n\n{}{}{dependent}",
        head(&["Patch", "Command", "Prompts", "Generation", "Lines", "Kernels"], 2),
        ranked.iter().map(line).collect::<String>()
    )
}
