//! What was measured with, and how to run it again.

use itertools::Itertools;

use crate::domain::stats::quantile;
use crate::domain::{Batch, LeverName, Observation, Policy};
use crate::emit::{Findings, PatchSet};
use crate::journal::Card;
use crate::markdown::{self, escape, within};
use crate::tune::results;

const MAX_COMMAND_BYTES: usize = 3000;

fn batches<'a>(findings: &'a Findings) -> impl Iterator<Item = &'a Batch> {
    findings
        .types
        .iter()
        .flat_map(|of_type| findings.run.observations(of_type.problem.ty))
        .filter_map(Observation::batch)
}

fn card(card: &Card) -> String {
    let silicon = card.overridden_from.as_deref().map(escape);
    let overridden = silicon.map_or(String::new(), |silicon| format!(", a {silicon} under HSA_OVERRIDE_GFX_VERSION"));
    format!("{} ({}{overridden})", escape(&card.name), card.arch)
}

fn noise_floor(findings: &Findings) -> String {
    let noise = findings.types.iter().flat_map(|of_type| results::noise(&of_type.evidence)).collect_vec();
    match noise.len() {
        0 => "not measured".into(),
        count => format!(
            "stock against itself at {count} points: median {:.1}%, 95th percentile {:.1}%",
            100.0 * quantile(&noise, 0.5),
            100.0 * quantile(&noise, 0.95)
        ),
    }
}

fn clock(findings: &Findings) -> Option<String> {
    let readings = batches(findings).filter_map(|batch| batch.reading).collect_vec();
    let (slowest, fastest) = readings.iter().map(|reading| reading.mhz).minmax().into_option()?;
    let hottest = readings.iter().map(|reading| reading.celsius).max()?;
    Some(format!("{slowest} to {fastest} MHz, at up to {hottest} °C"))
}

fn unsettled(findings: &Findings) -> Option<String> {
    let by_reason = batches(findings).filter_map(|batch| batch.unsettled.as_ref()).counts();
    let counts = by_reason.iter().sorted().map(|(reason, count)| format!("in {count}, {}", escape(reason))).join("; ");
    (!counts.is_empty()).then(|| format!("of {} batches: {counts}", batches(findings).count()))
}

fn audited(findings: &Findings) -> Option<String> {
    let audits = findings.types.iter().filter_map(|of_type| of_type.evidence.audit(&of_type.decision.tuning));
    let launches: u32 = audits.map(|audit| audit.launches).sum();
    (launches > 0)
        .then(|| format!("{launches} launches with all patches applied matched the reference and the expected kernel"))
}

fn decision(Policy { levers, min_gain, max_regression, blas_margin, .. }: &Policy) -> String {
    let blas =
        if levers.contains(&LeverName::Dispatch) { format!(", BLAS margin {blas_margin}%") } else { String::new() };
    format!("levers {}; minimum gain {min_gain}%, largest loss {max_regression}%{blas}", levers.iter().join(", "))
}

pub fn setup(findings: &Findings) -> String {
    let header = &findings.run.header;
    let (version, fingerprint) = (escape(&header.sources.ggml_version), escape(&header.sources.fingerprint));
    let facts = [
        ("Card", Some(card(&header.card))),
        ("Driver", Some(escape(&header.card.driver))),
        ("Compiler", Some(escape(&header.compiler))),
        ("Sources", Some(format!("ggml {version}, fingerprint {fingerprint}"))),
        ("Noise floor", Some(noise_floor(findings))),
        ("Clock", clock(findings)),
        ("Did not settle", unsettled(findings)),
        ("Audit", audited(findings)),
        ("Decision", Some(decision(&findings.policy))),
        ("Tool", Some(format!("mmq-tune {}", escape(&header.tool)))),
    ];
    let rows: String = facts.into_iter().filter_map(|(name, fact)| Some(markdown::row([name, &fact?]))).collect();
    let method = "Each candidate runs through llama.cpp's own launch code, and must match a plain matmul of the dequantized weights \
                  before it is timed. Times cover the whole operation, with the weights out of the cache. Stock and candidates are \
                  interleaved. Every figure comes from samples taken after the choice was made; intervals are 95% paired bootstraps.";
    format!("## Setup and method\n\n{}{rows}\n{method}\n", markdown::head(&["", ""], 2))
}

fn command(arguments: &[String]) -> String {
    let command = markdown::command(["mmq-tune"].into_iter().chain(arguments.iter().map(String::as_str)));
    if command.len() <= MAX_COMMAND_BYTES {
        command
    } else {
        "The command is too long to show; run.jsonl has it.\n".into()
    }
}

pub fn verify_commands(set: PatchSet) -> String {
    commands(set.verified().into_iter().map(|verification| &verification.arguments))
}

pub fn commands<'a>(all: impl Iterator<Item = &'a Vec<String>>) -> String {
    let commands = all.unique().map(|arguments| format!("\n{}", command(arguments)));
    within(MAX_COMMAND_BYTES + 100, String::new(), commands, "commands are in run.jsonl")
}

pub fn reproduce(findings: &Findings) -> String {
    let Findings { job, asked: policy, .. } = findings;
    let mut text = "## Reproduce\n\n".to_owned();
    text += &command(&job.arguments);
    if !findings.whole.others.is_empty() {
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
        if !policy.only.is_empty() {
            flags += &format!(" --only {}", policy.only.iter().join(","));
        }
        text += &format!("\nThen, on its output folder:\n\n{}", markdown::command(flags.split(' ')));
    }
    text += &verify_commands(findings.patch_set());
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
