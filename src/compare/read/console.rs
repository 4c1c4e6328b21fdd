//! The console output of `test-backend-ops perf`.
//!
//! The tool flushes an operation's name before it prints the timing, so the backend's log lines can land between the
//! two. The text is therefore read as a series of pieces, not of lines.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use regex::{Captures, Regex};

use super::line_at;
use crate::compare::measurement::Record;
use crate::compare::results::Benchmark;
use crate::compare::{field, number};
use crate::patterns::regex;

static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(?x)
          Backend\ [0-9]+/[0-9]+:\ (?<backend>[[:graph:]]{1,64})
        # The parameters stop before another `NAME(`, so that a line of unclosed ones is not scanned once for each.
        | (?<operation>[A-Z][A-Z_0-9]{0,63})\((?<parameters>[a-zA-Z_0-9]+=(?:[^\n(]|[a-z\ ]\()*?)\):
        | FLOP/run\ -\ +(?<flops>[0-9.,]+)\ (?<prefix>[kMGT])FLOPS
        # The ways in which a row ends without FLOPS.
        | kB/run\ -\ +[0-9.,]+\ GB/s | not\ supported | SUPPORTED | OK | FAIL",
    )
});

/// An operation whose timing has not been seen.
struct Operation<'a> {
    name: &'a str,
    parameters: &'a str,
    offset: usize,
    /// Something said that it has no FLOPS. That may have been a log line, so a timing can still follow.
    may_be_untimed: bool,
}

#[derive(Default)]
struct Reader<'a> {
    text: &'a str,
    backend: &'a str,
    waiting: Option<Operation<'a>>,
    benchmark: Benchmark,
}

pub fn read(text: &str) -> Result<Benchmark> {
    if !text.contains("us/run") {
        return Ok(Benchmark::default());
    }
    let mut reader = Reader { text, ..Reader::default() };
    for piece in PIECE.captures_iter(text) {
        reader.read_piece(&piece)?;
    }
    reader.end_row()?;
    Ok(reader.benchmark)
}

impl<'a> Reader<'a> {
    fn read_piece(&mut self, piece: &Captures<'a>) -> Result<()> {
        let offset = piece.get_match().start();
        if let Some(backend) = piece.name("backend") {
            self.end_row()?;
            self.backend = backend.as_str();
        } else if let (Some(name), Some(parameters)) = (piece.name("operation"), piece.name("parameters")) {
            self.end_row()?;
            self.waiting =
                Some(Operation { name: name.as_str(), parameters: parameters.as_str(), offset, may_be_untimed: false });
        } else if let Some(flops) = piece.name("flops") {
            self.add_timing(flops.as_str(), &piece["prefix"])
                .with_context(|| format!("in line {}", line_at(self.text, offset)))?;
        } else if let Some(operation) = &mut self.waiting {
            operation.may_be_untimed = true;
        }
        Ok(())
    }

    fn add_timing(&mut self, figure: &str, prefix: &str) -> Result<()> {
        let operation = self.waiting.take().context("a timing has no operation before it; complete or delete it")?;
        let exponent = match prefix {
            "k" => 3,
            "M" => 6,
            "G" => 9,
            _ => 12,
        };
        let flops = format!("{}e{exponent}", number::parse(figure)?);
        self.benchmark.add(&Record::from([
            (field::BACKEND, self.backend),
            (field::OPERATION, operation.name),
            (field::OPERATION_PARAMETERS, operation.parameters),
            ("flops", &flops),
        ]))
    }

    fn end_row(&mut self) -> Result<()> {
        if let Some(operation) = self.waiting.take().filter(|operation| !operation.may_be_untimed) {
            bail!(
                "the timing of {:.80} in line {} is cut short or has a log line in it; complete or delete the row",
                operation.name,
                line_at(self.text, operation.offset)
            );
        }
        Ok(())
    }
}
