//! What was measured with, and how to run it again.

use itertools::Itertools;

use crate::domain::stats::quantile;
use crate::domain::{Batch, LeverName, Observation};
use crate::emit::Findings;
use crate::emit::markdown::{self, escape, within};
use crate::tune::results;

const MAX_COMMAND_BYTES: usize = 3000;

fn batches<'a>(findings: &'a Findings) -> impl Iterator<Item = &'a Batch> {
    findings
        .types
        .iter()
        .flat_map(|of_type| findings.run.observations(of_type.problem.ty))
        .filter_map(Observation::batch)
}

pub fn setup(findings: &Findings) -> String {
    let (header, policy) = (&findings.run.header, &findings.policy);
    let noise = findings.types.iter().flat_map(|of_type| results::noise(&of_type.evidence)).collect_vec();
    let noise = match noise.len() {
        0 => "not measured".into(),
        count => format!(
            "stock against itself at {count} points: median {:.1}%, 95th percentile {:.1}%",
            100.0 * quantile(&noise, 0.5),
            100.0 * quantile(&noise, 0.95)
        ),
    };
    let overridden = header
        .card
        .overridden_from
        .as_ref()
        .map_or(String::new(), |silicon| format!(", a {} under HSA_OVERRIDE_GFX_VERSION", escape(silicon)));
    let mut rows = vec![
        ["Card".into(), format!("{} ({}{overridden})", escape(&header.card.name), header.card.arch)],
        ["Driver".into(), escape(&header.card.driver)],
        ["Compiler".into(), escape(&header.compiler)],
        [
            "Sources".into(),
            format!(
                "ggml {}, fingerprint {}",
                escape(&header.sources.ggml_version),
                escape(&header.sources.fingerprint)
            ),
        ],
        ["Noise floor".into(), noise],
    ];
    let readings = batches(findings).filter_map(|batch| batch.reading).collect_vec();
    if let (Some((slow, fast)), Some(hot)) =
        (readings.iter().map(|r| r.mhz).minmax().into_option(), readings.iter().map(|r| r.celsius).max())
    {
        rows.push(["Clock".into(), format!("{slow} to {fast} MHz, at up to {hot} °C")]);
    }
    let unsettled = batches(findings).filter_map(|batch| batch.unsettled.as_ref()).counts();
    if !unsettled.is_empty() {
        let counts =
            unsettled.iter().sorted().map(|(reason, count)| format!("in {count}, {}", escape(reason))).join("; ");
        rows.push(["Did not settle".into(), format!("of {} batches: {counts}", batches(findings).count())]);
    }
    let launches: u32 = findings
        .types
        .iter()
        .filter_map(|of_type| of_type.evidence.audit(&of_type.decision.tuning))
        .map(|audit| audit.launches)
        .sum();
    let blas = if policy.levers.contains(&LeverName::Dispatch) {
        format!(", BLAS margin {}%", policy.blas_margin)
    } else {
        String::new()
    };
    if launches > 0 {
        rows.push([
            "Finished tables".into(),
            format!("{launches} launches through upstream's selector matched the reference and the expected row"),
        ]);
    }
    rows.extend([
        [
            "Decision".into(),
            format!(
                "levers {}; minimum gain {}%, largest loss {}%{blas}",
                policy.levers.iter().join(", "),
                policy.min_gain,
                policy.max_regression
            ),
        ],
        ["Tool".into(), format!("mmq-tune {}", escape(&header.tool))],
    ]);
    let method = "Each candidate runs through llama.cpp's own launch code, and must match a plain matmul of the dequantized weights \
                  before it is timed. Times cover the whole operation, with the weights out of the cache. Stock and candidates are \
                  interleaved. Every figure comes from samples taken after the choice was made; intervals are 95% paired bootstraps.";
    format!(
        "## Setup and method\n\n{}{}\n{method}\n",
        markdown::head(&["", ""], 2),
        rows.into_iter().map(markdown::row).collect::<String>()
    )
}

pub fn reproduce(findings: &Findings) -> String {
    let Findings { job, asked: policy, .. } = findings;
    let mut text = "## Reproduce\n\n".to_owned();
    let command = |arguments: &Vec<String>| {
        let command = markdown::command(["mmq-tune"].into_iter().chain(arguments.iter().map(String::as_str)));
        if command.len() <= MAX_COMMAND_BYTES {
            command
        } else {
            "The command is too long to show; run.jsonl has it.\n".into()
        }
    };
    text += &command(&job.arguments);
    if !findings.others.is_empty() {
        text += "\nRun it on each card, then `mmq-tune merge` the output folders.\n";
    }
    if *policy != job.policy {
        let mut flags = format!(
            "mmq-tune emit RUN --levers {} --min-gain {} --max-regression {} --blas-margin {} --scope {}",
            policy.levers.iter().join(","),
            policy.min_gain,
            policy.max_regression,
            policy.blas_margin,
            policy.scope
        );
        flags += if policy.allow_vgpr_overrun { " --allow-vgpr-overrun" } else { "" };
        if !policy.types.is_empty() {
            flags += &format!(" --types {}", policy.types.iter().join(","));
        }
        text += &format!("\nThen, on its output folder:\n\n{}", markdown::command(flags.split(' ')));
    }
    let verified = findings.verified();
    let commands = verified.iter().map(|verification| &verification.arguments).unique().map(command);
    text += &within(
        MAX_COMMAND_BYTES + 100,
        String::new(),
        commands.map(|command| format!("\n{command}")),
        "commands are in run.jsonl",
    );
    if !findings.patches.is_empty() {
        text += &check_elsewhere(findings);
    }
    text
}

fn check_elsewhere(Findings { job, .. }: &Findings) -> String {
    let fetched = job.commit.as_ref().map(|commit| format!("{}@{}", commit.repository.url, commit.id));
    let tree = fetched.or(job.tree.as_ref().map(|_| "DIR".into()));
    let mut words = vec!["mmq-tune", "sweep", "--from", "RUN", "--out", "checked"];
    words.extend(tree.iter().flat_map(|tree| ["--llama-cpp", tree]));
    format!(
        "\nTo check these changes on your own card or a newer tree, with this run's folder as RUN:\n\n{}",
        markdown::command(words)
    )
}
