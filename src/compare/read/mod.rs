//! Finds the records in a benchmark's output, whatever log lines stand around and between them.

mod batched;
mod cells;
mod console;
mod header;
mod json;
mod sql;
mod table;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::results::Benchmark;
use cells::Delimiter;

use crate::patterns::regex;

/// A full test-backend-ops run prints under a megabyte.
const MAX_MIB: usize = 64;

/// No row or JSON object of the tools is this long, and splitting a longer one could take many times its size.
const MAX_RECORD_BYTES: usize = 1 << 20;

pub fn read(path: &Path) -> Result<Benchmark> {
    read_text(path).and_then(parse).with_context(|| format!("cannot read {}", path.display()))
}

/// Counts the bytes as they come, since a pipe or a device has no size to ask for.
fn read_text(path: &Path) -> Result<String> {
    let limit = MAX_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= limit, "it is larger than {MAX_MIB} MiB; pass only the benchmark's output");
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

pub fn parse(text: String) -> Result<Benchmark> {
    let text = plain(text);
    // The formats that say most come first, because a row that is printed in two is taken from the first.
    let mut benchmark = json::read(&text)?;
    benchmark.add_format(sql::read(&text)?)?;
    for delimiter in [Delimiter::Comma, Delimiter::Semicolon, Delimiter::Tab, Delimiter::Bar] {
        benchmark.add_format(table::read(&text, delimiter)?)?;
    }
    benchmark.add_format(console::read(&text)?)?;
    benchmark.number_batched_runs();
    ensure!(
        benchmark.tools().next().is_some(),
        "it has no timings; pass the whole output of llama-bench, llama-batched-bench, llama-sweep-bench or `test-backend-ops perf` \
         (console or sql), as UTF-8 or as UTF-16 with a byte order mark"
    );
    Ok(benchmark)
}

/// `text` with one kind of line end and of space, and without colours or the byte order marks of joined files.
fn plain(mut text: String) -> String {
    static INVISIBLE: LazyLock<Regex> = LazyLock::new(|| regex(r"\x1b\[[0-9;]*[mK]|\x{feff}"));
    text = INVISIBLE.replace_all(&text, "").into_owned();
    for (found, wanted) in [("\r\n", "\n"), ("\r", "\n"), ("\u{a0}", " ")] {
        text = text.replace(found, wanted);
    }
    text
}

/// The line, counted from 1, of a byte of `text`. It reads all that comes before, so it is for errors only.
fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}
