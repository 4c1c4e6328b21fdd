//! Tokens per second in llama.cpp itself. No per-operation figure stands here.

use itertools::Itertools;

use crate::domain::MAX_EXTRA_MEBIBYTES;
use crate::emit::findings::{speedup, with_interval};
use crate::emit::{PatchSet, plots, tokens};
use crate::journal::verification::{Deep, NEARLY_PERCENT, Test, Verification, best_ubatch};
use crate::markdown::{details, escape, head, row, within};
use crate::names;

/// The same test of several models.
struct Column {
    ubatch: Option<u32>,
    deep: Option<Deep>,
}

impl Column {
    fn title(&self) -> String {
        match (self.ubatch, self.deep) {
            (Some(ubatch), _) => format!("ub\u{a0}{ubatch}"),
            (None, None) => "Generation".into(),
            (None, Some(deep)) => format!("Generation {deep}"),
        }
    }

    fn test_of<'a>(&self, verification: &'a Verification) -> Option<&'a Test> {
        verification.tests.iter().find(|test| (test.ubatch, test.deep) == (self.ubatch, self.deep))
    }
}

fn is_of_other_tree(one: &Verification, other: &Verification) -> bool {
    one.tree.as_ref().zip(other.tree.as_ref()).is_some_and(|(one, other)| one != other)
}

/// The model's name, and what else sets this verification apart.
fn title(set: PatchSet, verification: &Verification) -> String {
    let mut parts = vec![escape(&verification.model)];
    if !verification.settings.is_empty() {
        parts.push(format!("with {}", escape(&names::shorten(&verification.settings.join(" ")))));
    }
    if verification.patches.len() < set.patches.len() {
        parts.push(format!("only {}", verification.patches.keys().join(" and ")));
    }
    if !set.run.others.is_empty() || verification.card != set.run.header.card.name {
        parts.push(format!("on {}", escape(&verification.card)));
    }
    if verification.sources != set.run.header.sources.fingerprint {
        parts.push(format!("sources {}", escape(&verification.sources)));
    } else if set.run.verifications.last().is_some_and(|latest| is_of_other_tree(latest, verification)) {
        parts.push("on an earlier tree".into());
    }
    parts.join(", ")
}

/// How each line of [`warnings`] starts.
pub const WARNING: &str = "> **Warning: ";
pub const HEADING: &str = "## Tokens per second";

pub fn warnings(set: PatchSet) -> String {
    let warning = |verification: &Verification| {
        let faults = verification.faults();
        let shown = escape(&faults.iter().take(3).join("; "));
        (!faults.is_empty()).then(|| format!("{WARNING}{}: {shown}.**\n>\n", title(set, verification)))
    };
    within(2500, String::new(), set.verified().into_iter().filter_map(warning), "warnings are in run.jsonl")
}

/// What speaks for the patches' results, beside the logits.
fn evidence(set: PatchSet, verified: &[&Verification]) -> String {
    let latest = verified.iter().rev().filter(|one| one.patches.len() == set.patches.len());
    let ops = latest.filter_map(|one| one.backend_ops.as_ref()).take(1).map(tokens::backend_ops);
    let perplexities = verified.iter().filter_map(|one| {
        let found = one.perplexity.as_ref()?;
        Some(format!("{}: {}", title(set, one), tokens::perplexity(found, &escape(&found.text))))
    });
    within(2000, String::new(), ops.chain(perplexities).map(|line| format!("- {line}.\n")), "models are in run.jsonl")
}

/// The latest results of the unusual uses with all patches.
fn uses(set: PatchSet, verified: &[&Verification]) -> String {
    let mut whole = verified.iter().rev().filter(|one| one.patches.len() == set.patches.len());
    let Some(Verification { uses, .. }) = whole.find(|one| !one.uses.is_empty()) else { return String::new() };
    let intro = format!(
        "Small models with random weights. A use fails on an abort, on other logits than stock's, or on more than \
         {MAX_EXTRA_MEBIBYTES} MiB of GPU memory over stock's peak.\n\n{}",
        head(&tokens::USE_COLUMNS, 2)
    );
    let rows = uses.iter().map(|one| row(tokens::use_cells(one).map(|cell| escape(&cell))));
    format!("\n{}", details(&tokens::uses(uses), &within(3000, intro, rows, "uses are in run.jsonl")))
}

/// The table that upstream's reviewers ask for: a row for each model and type, and a column for each test.
fn speeds(set: PatchSet, verified: &[&Verification], columns: &[Column]) -> String {
    let titles = ["Tokens per second, stock → patched".to_owned()].into_iter().chain(columns.iter().map(Column::title));
    let line = |verification: &&Verification| {
        let cell = |column: &Column| {
            let test = column.test_of(verification);
            test.map_or("–".into(), |test| test.speeds().map(tokens::speed).join("\u{a0}→\u{a0}"))
        };
        row([title(set, verification)].into_iter().chain(columns.iter().map(cell)))
    };
    within(6500, head(&titles.collect_vec(), 1), verified.iter().map(line), "models are in run.jsonl")
}

pub fn models(set: PatchSet) -> String {
    let verified = set.verified();
    if verified.is_empty() {
        return String::new();
    }
    let tests = verified.iter().flat_map(|verification| &verification.tests);
    let ubatches =
        super::overview::columns(tests.clone().filter(|test| test.deep.is_none()).filter_map(|test| test.ubatch));
    let prompts = ubatches.into_iter().map(|ubatch| Column { ubatch: Some(ubatch), deep: None });
    let depths = [None].into_iter().chain(tests.map(|test| test.deep)).unique();
    let columns = prompts.chain(depths.map(|deep| Column { ubatch: None, deep })).collect_vec();
    let titles = ["Model".to_owned()]
        .into_iter()
        .chain(columns.iter().map(Column::title))
        .chain(["Worst", "Best ubatch"].map(String::from));
    let line = |verification: &&Verification| {
        let at =
            |column: &Column| column.test_of(verification).map_or("–".into(), |test| speedup(test.estimate().gain));
        let estimates = verification.tests.iter().map(|test| test.estimate());
        let worst = estimates.min_by(|a, b| a.gain.total_cmp(&b.gain)).map_or("–".into(), with_interval);
        let cells = columns.iter().map(at);
        let best = best_ubatch(&verification.patched_prompt_speeds()).map_or("–".into(), |ubatch| ubatch.to_string());
        row([title(set, verification)].into_iter().chain(cells).chain([worst, best]))
    };
    let table = |verification: &&Verification| {
        let rounds = verification.tests.first().map_or(0, |test| test.stock.len());
        let tool = match (verification.server, verification.llama_bench) {
            (true, _) => "llama-server",
            (_, true) => "llama-bench",
            _ => "mmq-tune's driver on llama.h",
        };
        let start = format!("**{}**: {}.", title(set, verification), tokens::logits(verification.logits));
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
            "{HEADING}\n\nWhole models in llama.cpp, patched against stock: prompt processing by ubatch, and generation. \
             The best ubatch is the smallest within {NEARLY_PERCENT}% of the fastest.\n"
        ),
        within(4500, head(&titles.collect_vec(), 1), verified.iter().map(line), rest),
        speeds(set, &verified, &columns),
        evidence(set, &verified) + &uses(set, &verified),
        if plots::has_tokens(set) { format!("![Tokens per second against ubatch]({})\n", plots::TOKENS.file_name(set.generation)) } else { String::new() },
        details("Every test, with its interval", &within(5000, String::new(), verified.iter().map(table), rest)),
    ]
    .join("\n")
}
