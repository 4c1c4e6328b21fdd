//! Reads a table from its file. Every error starts with `file:line:`.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::Regex;

use super::{Entry, Layout, Table, file_name, function_name};
use crate::domain::Setting;
use crate::names::shorten;
use crate::patterns::regex;
use crate::upstream::cpp::{self, Preprocessed, Program, TABLE_FUNCTION};

/// Past any value that compiles, and small enough that no size made from it overflows.
const LARGEST_FIELD: u32 = 4096;
/// Upstream's tables have a few hundred rows.
const MAX_ROWS: usize = 10_000;

/// A function of the file that has the name of a table's.
struct Function {
    name: String,
    /// The offset after its opening brace.
    body: usize,
}

/// The `return` that ends a function.
struct Closing {
    start: usize,
    falls_back_to: Option<String>,
}

struct Reader {
    file: String,
    source: Preprocessed,
    functions: Vec<Function>,
    entries: Vec<Entry>,
    /// The offset of every line feed.
    line_ends: Vec<usize>,
}

/// The table functions that `text` defines, in any build.
pub fn defined_functions(text: &str) -> Vec<String> {
    functions(&cpp::blank_comments(text)).into_iter().map(|function| function.name).collect()
}

/// The table functions that `text` defines or calls.
pub fn mentioned_functions(text: &str) -> Vec<String> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| regex(&format!("{TABLE_FUNCTION}[[:word:]]+")));
    NAME.find_iter(&cpp::blank_comments(text)).map(|found| found.as_str().to_owned()).collect()
}

fn functions(code: &str) -> Vec<Function> {
    static HEAD: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!(r"({TABLE_FUNCTION}[[:word:]]+)\s*\([^)]*\)\s*(?:noexcept\s*)?\{{")));
    HEAD.captures_iter(code).map(|head| Function { name: head[1].to_owned(), body: head.get_match().end() }).collect()
}

impl Table {
    /// The file's main table: the function that is named after the file, or else its first.
    pub fn parse(name: &str, text: &str, program: &Program) -> Result<Table> {
        let reader = Reader::new(name, text, program);
        let named = reader.functions.iter().find(|function| function.name == function_name(name));
        let function = named.or(reader.functions.first()).map(|function| function.name.clone());
        let function = function.with_context(|| format!("{}:1: cannot find the table's function", reader.file))?;
        reader.table(name, text, function)
    }

    /// The table of another function of the file.
    pub fn parse_function(name: &str, text: &str, function: &str, program: &Program) -> Result<Table> {
        Reader::new(name, text, program).table(name, text, function.to_owned())
    }
}

impl Reader {
    fn new(name: &str, text: &str, program: &Program) -> Reader {
        let source = Preprocessed::new(text, program);
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Reader { file: file_name(name), functions: functions(&source.code), source, entries: Vec::new(), line_ends }
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|end| *end < offset)
    }

    fn error_at(&self, offset: usize, reason: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}:{}: {}", self.file, self.line_at(offset), shorten(&format!("{reason:#}")))
    }

    /// The rows of the functions that `function` falls back to within the file count as its own.
    fn table(mut self, name: &str, text: &str, function: String) -> Result<Table> {
        // A patch of such a file would not match its bytes.
        if let Some(at) = text.find(char::REPLACEMENT_CHARACTER) {
            bail!(self.error_at(at, "this line is not UTF-8, which the file must be saved as"));
        }
        let Closing { start: end, mut falls_back_to } = self.rows_of(&function)?;
        let mut visited = vec![function.clone()];
        while let Some(next) = falls_back_to.take_if(|next| self.functions.iter().any(|own| own.name == *next)) {
            ensure!(!visited.contains(&next), self.error_at(end, format!("`{next}` falls back to itself")));
            falls_back_to = self.rows_of(&next)?.falls_back_to;
            visited.push(next);
        }
        Ok(Table { name: name.to_owned(), function, falls_back_to, entries: self.entries, text: text.to_owned(), end })
    }

    fn rows_of(&mut self, function: &str) -> Result<Closing> {
        static RETURN: LazyLock<Regex> = LazyLock::new(|| regex(r"^return\s+([[:word:]]+)\s*[({][^;#]*;[\s;]*\}"));
        let mut bodies = self.functions.iter().filter(|own| own.name == function).map(|own| own.body);
        let mut at = bodies.next().ok_or_else(|| self.error_at(0, format!("no build defines `{function}`")))?;
        if let Some(second) = bodies.next() {
            bail!(self.error_at(second, format!("`{function}` is defined twice, and the build decides which counts")));
        }
        loop {
            let code = self.source.code[at..].trim_start_matches(|c: char| c.is_whitespace() || c == ';');
            let start = self.source.code.len() - code.len();
            if let Some(found) = RETURN.captures(code) {
                let finds_rows = found[1].starts_with(TABLE_FUNCTION) && !found[0].contains("GGML_TYPE_COUNT");
                return Ok(Closing { start, falls_back_to: finds_rows.then(|| found[1].to_owned()) });
            }
            let entry = self.entry(start).map_err(|error| self.error_at(start, error))?;
            at = entry.span.end;
            self.entries.push(entry);
        }
    }

    /// The row that starts at this offset.
    fn entry(&self, start: usize) -> Result<Entry> {
        static CASE: LazyLock<Regex> = LazyLock::new(|| regex(r"^CASE\s*\("));
        static SEMICOLONS: LazyLock<Regex> = LazyLock::new(|| regex(r"^(?:[ \t]*;)*"));
        static HIDING: LazyLock<Regex> = LazyLock::new(|| {
            regex(
                r"(?x)^if \s* \( \s* type \s*==\s* (?<type>[[:word:]]+) \s*&&\s* J \s*==\s* (?<j>[[:word:]]+) \s*&&\s* (?<not>!?) \s* fallback \s* \)
                  \s* \{ \s* return \s+ [[:word:]]+ \s* \( \s* GGML_TYPE_COUNT [^;]* ; \s* \}",
            )
        });
        ensure!(self.entries.len() < MAX_ROWS, "the table is past the limit of {MAX_ROWS} rows");
        let (code, line) = (&self.source.code[start..], self.line_at(start));
        if let Some(opening) = CASE.find(code) {
            let (fields, length) = split_fields(&code[opening.end()..]).context("the CASE row does not end")?;
            let closed = opening.end() + length;
            let end = closed + SEMICOLONS.find(&code[closed..]).map_or(0, |found| found.len());
            return self.case(&fields, line, start..start + end);
        }
        let Some(found) = HIDING.captures(code) else {
            let words = shorten(code.lines().next().unwrap_or("the end of the file").trim());
            bail!("expected a CASE row or the closing return, found `{words}`");
        };
        Ok(Entry {
            enumerator: found["type"].to_owned(),
            j: self.number("J", &found["j"])?,
            fallback: found["not"].is_empty(),
            case: None,
            line,
            span: start..start + found[0].len(),
        })
    }

    fn case(&self, fields: &[&str], line: usize, span: Range<usize>) -> Result<Entry> {
        let [enumerator, nthreads, occupancy, i, j, sram, k_vram, stream_k, fallback] = fields[..] else {
            bail!("a CASE row has 9 fields, this one has {}", fields.len());
        };
        let setting = Setting {
            nthreads: self.number("nthreads", nthreads)?,
            occupancy: self.number("occupancy", occupancy)?,
            i: self.number("I", i)?,
            stream_k: self.flag("stream_k", stream_k)?.into(),
        };
        Ok(Entry {
            enumerator: enumerator.to_owned(),
            j: self.number("J", j)?,
            fallback: self.flag("fallback", fallback)?,
            case: Some((setting, Layout { sram: sram.to_owned(), k_vram: k_vram.to_owned() })),
            line,
            span,
        })
    }

    fn number(&self, name: &str, text: &str) -> Result<u32> {
        let wrong = || format!("{name} is `{}`, not a number from 1 to {LARGEST_FIELD}", shorten(text));
        let value = self.source.program.number(text).with_context(wrong)?;
        ensure!((1..=LARGEST_FIELD).contains(&value), wrong());
        Ok(value)
    }

    fn flag(&self, name: &str, text: &str) -> Result<bool> {
        match text.parse().map(|flag: bool| u32::from(flag)).or_else(|_| self.source.program.number(text)) {
            Ok(value @ (0 | 1)) => Ok(value == 1),
            _ => bail!("{name} is `{}`, not true or false", shorten(text)),
        }
    }
}

/// The arguments of a call, given the code after its opening parenthesis, and their length with the closing one.
fn split_fields(code: &str) -> Option<(Vec<&str>, usize)> {
    let (mut fields, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, mark) in code.match_indices(['(', ')', ',']) {
        match (mark, depth) {
            ("(", _) => depth += 1,
            (")", 1..) => depth -= 1,
            (_, 1..) => {}
            _ => {
                fields.push(code[start..at].trim());
                start = at + 1;
                if mark == ")" {
                    return Some((fields, start));
                }
            }
        }
    }
    None
}
