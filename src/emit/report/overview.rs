//! The top of the report: what changed, what it gains, and the worst point.

use itertools::Itertools;

use crate::domain::stats::mean;
use crate::domain::{Model, Patch};
use crate::emit::carried::Outcome;
use crate::emit::findings::{ModelTime, mean_speedup, prompts, speedup, with_interval};
use crate::emit::generation::Generation;
use crate::emit::plots::{self, GENERATION, SPEEDUP, TFLOPS};
use crate::emit::{Findings, TypeFindings};
use crate::levers::LeftOut;
use crate::markdown::{escape, head, row, within};
use crate::tune::results::PointResult;

/// The columns of the table of models, where the sweep has them.
const USUAL_UBATCHES: [u32; 5] = [16, 64, 128, 512, 2048];

fn purpose(patch: Patch) -> &'static str {
    match patch {
        Patch::Table => "changes rows that dense and MoE share",
        Patch::Moe => "gives MUL_MAT_ID its own tile width or rows",
        Patch::Dense => "narrows the tiles of small dense matrices",
        Patch::Fused => "fuses gate and up more often, with rows of their own,",
        Patch::Dequantize => "converts weights for BLAS with faster kernels",
        Patch::Mmvq => "gives MMVQ other thread blocks, for generation and small batches,",
        Patch::Few => "moves the batch sizes at which mmq-few starts and ends,",
        Patch::Dispatch => "changes which kernel runs, and with it the arithmetic,",
        Patch::Attention => "changes the kernels of flash attention, or their rows,",
        Patch::DeltaNet => "changes the kernel of the gated delta net",
        Patch::Prefetch => "has MMVQ prefetch its weights while the kernel before it ends,",
        Patch::Norm => "gives the norm of attention's heads smaller thread blocks,",
        Patch::Knobs => "has the values of the contributor's own knobs",
    }
}

fn tree(Findings { run, job, .. }: &Findings) -> String {
    let sources = &run.header.sources;
    match (&job.commit, &job.tree) {
        (Some(commit), _) => format!("ggml {}, at {commit}.", sources.ggml_version),
        (None, Some(_)) => format!("ggml {}, from a checkout.", sources.ggml_version),
        (None, None) => sources.age_of_bundled(),
    }
}

/// The gain of each model, and the least gain at any of their points.
fn gains(findings: &Findings) -> Vec<String> {
    const MOST_MODELS: usize = 6;
    let changed = findings.results().filter(|result| !result.unchanged());
    let Some(worst) = changed.min_by(|a, b| a.estimate.gain.total_cmp(&b.estimate.gain)) else { return Vec::new() };
    let gain = |(model, times): (&Model, Vec<ModelTime>)| {
        format!("{} **{}**", escape(&findings.title(model)), mean_speedup(times.iter().map(|time| time.estimate.gain)))
    };
    let of_generation =
        |model: Generation| format!("{} **{}**", escape(&model.title), speedup(model.time.estimate.gain));
    let in_prompts = prompts(findings.first_models()).into_iter().take(MOST_MODELS).map(gain).join(", ");
    let generating = Generation::of(findings, findings.first_models());
    let in_generation = generating.into_iter().take(MOST_MODELS).map(of_generation).join(", ");
    let mut lines = Vec::new();
    for (phase, gains) in [("prompts", in_prompts), ("generation", in_generation)] {
        lines.extend((!gains.is_empty()).then(|| format!("- Matmul speedup in {phase}: {gains}.\n")));
    }
    let place = worst.point.describe();
    lines.push(format!("- The models' worst point runs at {}: `{place}`.\n", with_interval(worst.estimate)));
    lines
}

pub fn summary(findings: &Findings) -> String {
    let mut lines = Vec::new();
    for patch in findings.patches.keys() {
        let changed = findings.types.iter().filter(|of_type| of_type.patches.iter().any(|own| patch.holds(*own)));
        let changed = changed.map(|of_type| of_type.problem.ty).collect_vec();
        let types = if changed.len() > 6 { format!("{} types", changed.len()) } else { changed.iter().join(", ") };
        let types = if patch.is_of_sweep() { types } else { "what was measured on whole models".to_owned() };
        lines.push(format!("- `{}` {} for {types}.\n", patch.file_name(), purpose(*patch)));
    }
    if lines.is_empty() {
        lines.push("- **Nothing changes.** No candidate gains enough without a loss elsewhere.\n".into());
    }
    if !findings.target.standing.is_empty() {
        lines.push("- The tree has rules of mmq-tune's for this generation already. They are part of stock, and stay unless they are beaten.\n".into());
    }
    lines.extend(
        findings
            .left_out
            .iter()
            .map(|LeftOut { lever, reason }| format!("- The lever `{lever}` is left out: {}.\n", escape(reason))),
    );
    if let Some(worst) = findings.worst() {
        let changed = findings.results().chain(findings.probes()).filter(|result| !result.unchanged()).count();
        let place = worst.point.describe();
        lines.push(format!(
            "- The worst of {changed} changed operations runs at **{}**: `{place}`.\n",
            with_interval(worst.estimate)
        ));
    }
    [vec![format!("- {}\n", escape(&tree(findings)))], gains(findings), lines].concat().concat()
}

/// A few of these ubatches, to head a table.
pub fn columns(ubatches: impl Iterator<Item = u32>) -> Vec<u32> {
    let all = ubatches.sorted().dedup().collect_vec();
    let usual = USUAL_UBATCHES.into_iter().filter(|n| all.contains(n)).collect_vec();
    if all.len() > 6 && usual.len() > 1 {
        usual
    } else {
        all.iter().copied().step_by(all.len().div_ceil(6).max(1)).collect()
    }
}

/// Each model in one type, within `budget` bytes.
pub fn model_table(findings: &Findings, budget: usize) -> String {
    let models = prompts(findings.first_models());
    let columns = columns(models.iter().flat_map(|(_, times)| times).map(|time| time.n));
    let titles =
        [vec!["Model".to_owned(), "All ubatches".to_owned()], columns.iter().map(u32::to_string).collect()].concat();
    let lines = models.iter().map(|(model, times)| {
        let at = |n: &u32| mean_speedup(times.iter().filter(|time| time.n == *n).map(|time| time.estimate.gain));
        let overall = format!("**{}**", mean_speedup(times.iter().map(|time| time.estimate.gain)));
        row([escape(&findings.title(model)), overall].into_iter().chain(columns.iter().map(at)))
    });
    within(budget, head(&titles, 1), lines, "models follow from the points in the CSV file")
}

/// A row for each type, whatever the number of models.
fn type_table(findings: &Findings) -> String {
    let models = findings.models();
    let line = |of_type: &TypeFindings| {
        let has_only_it = |model: &Model| model.ops.iter().all(|op| op.shape.ty == of_type.problem.ty);
        let own = models.iter().filter(|(model, _)| has_only_it(model) && findings.is_whole(model));
        let own = own.cloned().collect_vec();
        let generation = Generation::of(findings, own.clone()).into_iter().map(|model| model.time.estimate.gain);
        let gains =
            prompts(own.clone()).into_iter().map(|(_, times)| mean(times.iter().map(|time| time.estimate.gain)));
        let gains = gains.collect_vec();
        let [least, most] = [f64::min, f64::max].map(|end| mean_speedup(gains.iter().copied().reduce(end)));
        let speedups = [mean_speedup(gains.iter().copied()), least, most, mean_speedup(generation)];
        let start = [of_type.problem.ty.to_string(), own.len().to_string()];
        (!own.is_empty()).then(|| row(start.into_iter().chain(speedups)))
    };
    let titles = ["Type", "Models", "Prompts, geometric mean", "Least", "Most", "Generation, geometric mean"];
    head(&titles, 1) + &findings.types.iter().filter_map(line).collect::<String>()
}

pub fn models(findings: &Findings) -> String {
    let mut parts = vec![
        "## Matmul speedup per model\n\nThe summed time of each model's matmuls, by ubatch, with gate and up as one operation. These are per-operation timings, \
         not tokens per second: a model also spends time elsewhere, and gains less.\n".to_owned(),
    ];
    if !prompts(findings.models()).is_empty() {
        parts.push(model_table(findings, 3000));
    }
    if findings.models().len() > findings.first_models().len() {
        parts.push(type_table(findings));
    }
    if parts.len() > 1 { parts.join("\n") } else { String::new() }
}

pub fn carried(findings: &Findings) -> String {
    let Some(outcome) = Outcome::of(findings) else { return String::new() };
    let head = format!("## Carried over\n\n{}\n\n", outcome.heading());
    within(
        4000,
        head,
        outcome.lost.iter().map(|lost| format!("- {}.\n", escape(lost))),
        "follow from both runs' policy.json",
    )
}

pub fn plots(findings: &Findings) -> String {
    let [tflops, speedup, generation] = [TFLOPS, SPEEDUP, GENERATION].map(|plot| plot.file_name(findings.name));
    let mut text =
        format!("## Plots\n\n![TFLOPS against ubatch]({tflops})\n\n![Speedup by type and ubatch]({speedup})\n");
    if plots::has_generation(findings) {
        text += &format!("\n![GB/s in generation]({generation})\n");
    }
    text
}

pub fn patches(findings: &Findings) -> String {
    if findings.patches.is_empty() {
        return String::new();
    }
    let routings = findings
        .results()
        .map(|result| result.point.routing_name())
        .unique()
        .sorted_by_key(|name| (*name != "none", *name != "uniform"))
        .collect_vec();
    let line = |name: String, results: &[PointResult]| {
        let of = |routing: &&str| {
            mean_speedup(
                results
                    .iter()
                    .filter(|result| result.point.routing_name() == *routing)
                    .map(|result| result.estimate.gain),
            )
        };
        let changed =
            results.iter().filter(|result| !result.unchanged()).map(|result| result.estimate.gain).collect_vec();
        let worst = changed.iter().copied().reduce(f64::min).map_or("–".into(), speedup);
        row([name].into_iter().chain(routings.iter().map(of)).chain([changed.len().to_string(), worst]))
    };
    let title = |routing: &&str| if *routing == "none" { "Dense".to_owned() } else { format!("MoE, {routing}") };
    let titles = ["Applied".to_owned()]
        .into_iter()
        .chain(routings.iter().map(title))
        .chain(["Points changed".into(), "Worst".into()]);
    let mut text = "## Each patch alone\n\nGeometric means over the models' points.\n\n".to_owned()
        + &head(&titles.collect_vec(), 1);
    for patch in findings.patches.keys().filter(|patch| patch.is_of_sweep()) {
        text += &line(
            format!("`{}`", patch.file_name()),
            &findings.types.iter().flat_map(|of_type| findings.alone(of_type, *patch)).collect_vec(),
        );
    }
    text + &line("all".into(), &findings.results().copied().collect_vec())
}
