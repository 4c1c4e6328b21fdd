//! Tokens per second in llama.cpp itself. No per-operation figure stands here.

use itertools::Itertools;

use crate::emit::findings::{speedup, with_interval};
use crate::emit::{Findings, plots, tokens};
use crate::journal::verification::{NEARLY_PERCENT, Verification, best_ubatch};
use crate::markdown::{details, escape, head, row, within};
use crate::names;

/// The model's name, and what else sets this verification apart.
fn title(findings: &Findings, verification: &Verification) -> String {
    let mut parts = vec![escape(&verification.model)];
    if !verification.settings.is_empty() {
        parts.push(format!("with {}", escape(&names::shorten(&verification.settings.join(" ")))));
    }
    if verification.patches.len() < findings.patches.len() {
        parts.push(format!("only {}", verification.patches.keys().join(" and ")));
    }
    if !findings.others.is_empty() || verification.card != findings.run.header.card.name {
        parts.push(format!("on {}", escape(&verification.card)));
    }
    if verification.sources != findings.run.header.sources.fingerprint {
        parts.push(format!("sources {}", escape(&verification.sources)));
    }
    parts.join(", ")
}

pub fn warnings(findings: &Findings) -> String {
    let warning = |verification: &Verification| {
        let faults = verification.faults();
        let shown = escape(&faults.iter().take(3).join("; "));
        (!faults.is_empty()).then(|| format!("> **Warning: {}: {shown}.**\n>\n", title(findings, verification)))
    };
    within(2500, String::new(), findings.verified().into_iter().filter_map(warning), "warnings are in run.jsonl")
}

/// What speaks for the patches' results, beside the logits.
fn evidence(findings: &Findings, verified: &[&Verification]) -> String {
    let latest = verified.iter().rev().filter(|one| one.patches.len() == findings.patches.len());
    let ops = latest.filter_map(|one| one.backend_ops.as_ref()).take(1).map(tokens::backend_ops);
    let perplexities = verified.iter().filter_map(|one| {
        let found = one.perplexity.as_ref()?;
        Some(format!("{}: {}", title(findings, one), tokens::perplexity(found, &escape(&found.text))))
    });
    within(2000, String::new(), ops.chain(perplexities).map(|line| format!("- {line}.\n")), "models are in run.jsonl")
}

pub fn models(findings: &Findings) -> String {
    let verified = findings.verified();
    if verified.is_empty() {
        return String::new();
    }
    let tests = verified.iter().flat_map(|verification| &verification.tests);
    let columns = super::overview::columns(tests.filter_map(|test| test.ubatch));
    let ubatches = columns.iter().map(|n| format!("ub\u{a0}{n}"));
    let titles = ["Model".to_owned()]
        .into_iter()
        .chain(ubatches)
        .chain(["Generation", "Worst", "Best ubatch"].map(String::from));
    let line = |verification: &&Verification| {
        let at = |ubatch: Option<u32>| {
            let test = verification.tests.iter().find(|test| test.ubatch == ubatch);
            test.map_or("–".into(), |test| speedup(test.estimate().gain))
        };
        let estimates = verification.tests.iter().map(|test| test.estimate());
        let worst = estimates.min_by(|a, b| a.gain.total_cmp(&b.gain)).map_or("–".into(), with_interval);
        let cells = columns.iter().copied().map(Some).chain([None]).map(at);
        let best = best_ubatch(&verification.patched_speeds()).map_or("–".into(), |ubatch| ubatch.to_string());
        row([title(findings, verification)].into_iter().chain(cells).chain([worst, best]))
    };
    let table = |verification: &&Verification| {
        let rounds = verification.tests.first().map_or(0, |test| test.stock.len());
        let tool = if verification.llama_bench { "llama-bench" } else { "mmq-tune's driver on llama.h" };
        let start = format!("**{}**: {}.", title(findings, verification), tokens::logits(verification.logits));
        let rows: String = verification.tests.iter().map(|test| row(tokens::cells(test))).collect();
        match rounds {
            0 => format!("{start} It was not timed.\n\n"),
            _ => format!(
                "{start} Timed by {tool} in {rounds} alternating rounds.\n\n{}{rows}\n",
                head(&tokens::COLUMNS, 1)
            ),
        }
    };
    let rest = "models are in run.jsonl";
    [
        format!(
            "## Tokens per second\n\nWhole models in llama.cpp, patched against stock: prompt processing by ubatch, and generation. \
             The best ubatch is the smallest within {NEARLY_PERCENT}% of the fastest.\n"
        ),
        within(2500, head(&titles.collect_vec(), 1), verified.iter().map(line), rest),
        evidence(findings, &verified),
        if plots::has_tokens(findings) { format!("![Tokens per second against ubatch]({})\n", plots::TOKENS) } else { String::new() },
        details("Every test, with its interval", &within(7000, String::new(), verified.iter().map(table), rest)),
    ]
    .join("\n")
}
