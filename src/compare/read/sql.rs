//! The INSERT statements of llama-bench and test-backend-ops, one to a line.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use regex::Regex;

use super::cells::{QuotedSplitter, record};
use super::{MAX_RECORD_BYTES, line_at};
use crate::compare::field;
use crate::compare::results::Benchmark;
use crate::patterns::regex;

/// A statement, whole or not, that fills one of the tools' tables or has one of their speeds.
pub static INSERT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)INSERT INTO (?:(?:llama_bench|test|test_backend_ops) |.*(?:avg_ts|flops)).*"));

pub fn read(text: &str) -> Result<Benchmark> {
    let mut benchmark = Benchmark::default();
    let mut splitter = QuotedSplitter::new(b',', b'\'');
    for statement in INSERT.find_iter(text) {
        read_statement(statement.as_str(), &mut splitter, &mut benchmark)
            .with_context(|| format!("in line {}", line_at(text, statement.start())))?;
    }
    Ok(benchmark)
}

fn read_statement(statement: &str, splitter: &mut QuotedSplitter, benchmark: &mut Benchmark) -> Result<()> {
    static LISTS: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i)\(([^)]*)\) VALUES \("));
    ensure!(statement.len() <= MAX_RECORD_BYTES, "the INSERT is over {MAX_RECORD_BYTES} bytes; put each on a line");
    let lists = LISTS.captures(statement);
    let values = lists.as_ref().and_then(|lists| statement[lists.get_match().end()..].rsplit_once(");"));
    let (lists, (values, _)) =
        lists.zip(values).context("the INSERT is cut short or has a log line in it; complete or delete it")?;

    let names = lists[1].split(',').map(field::name_of).collect_vec();
    // A quote opens a value only directly after the comma.
    let values = splitter.split(&values.replace("', '", "','"))?;
    ensure!(
        names.len() == values.len(),
        "the INSERT has {} values for {} columns; complete or delete it",
        values.len(),
        names.len()
    );
    benchmark.add(&record(&names, &values))
}
