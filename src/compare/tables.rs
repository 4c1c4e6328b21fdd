//! Finds the records in a benchmark's output, whatever log lines stand around them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde_json::Value;

use crate::upstream::regex;

/// A row's values by their lower-case column names.
pub type Record = BTreeMap<String, String>;

/// A header has one of these.
const SPEED_COLUMNS: [&str; 3] = ["t/s", "avg_ts", "flops"];

/// What a spreadsheet's last row is called.
const TOTALS: [&str; 5] = ["total", "totals", "sum", "average", "mean"];

pub fn records(text: &str) -> Result<Vec<Record>> {
    static COLOUR: LazyLock<Regex> = LazyLock::new(|| regex(r"\x1b\[[0-9;]*m|\x{feff}"));
    let text = COLOUR.replace_all(text, "").replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    for reader in [console, sql, json, delimited] {
        let records = reader(&text)?;
        if !records.is_empty() {
            return Ok(records);
        }
    }
    Ok(Vec::new())
}

fn record<K: AsRef<str>, V: AsRef<str>>(
    names: impl IntoIterator<Item = K>,
    values: impl IntoIterator<Item = V>,
) -> Record {
    names
        .into_iter()
        .zip(values)
        .map(|(name, value)| (name.as_ref().trim().to_lowercase(), value.as_ref().trim().to_owned()))
        .collect()
}

fn cells(line: &str, delimiter: u8, quote: u8) -> Vec<String> {
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(delimiter).quote(quote).from_reader(line.as_bytes());
    reader.records().flatten().next().map_or(Vec::new(), |row| row.iter().map(str::to_owned).collect())
}

/// test-backend-ops on the console. Operations that it times in bytes per second have no FLOPS, and are left out.
fn console(text: &str) -> Result<Vec<Record>> {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        regex(
            r"(?m)^Backend [0-9]+/[0-9]+: (?<backend>\S+)|^\s*(?<op>[A-Z_0-9]+)\((?<params>.*)\):\s+[0-9]+ runs.* - +(?<value>[0-9.]+) (?<prefix>[kMGT])FLOPS",
        )
    });
    let (mut backend, mut records) = ("", Vec::new());
    for found in LINE.captures_iter(text) {
        if let Some(name) = found.name("backend") {
            backend = name.as_str();
            continue;
        }
        let flops = format!("{}e{}", &found["value"], 3 * ("kMGT".find(&found["prefix"]).unwrap_or(0) + 1));
        records.push(record(
            ["backend_name", "op_name", "op_params", "flops"],
            [backend, &found["op"], &found["params"], &flops],
        ));
    }
    Ok(records)
}

fn sql(text: &str) -> Result<Vec<Record>> {
    static INSERT: LazyLock<Regex> = LazyLock::new(|| regex(r"(?im)^\s*INSERT INTO \S+ \(([^)]*)\) VALUES \((.*)\);"));
    let row = |(_, [names, values]): (&str, [&str; 2])| {
        record(names.split(','), cells(&values.replace("', '", "','"), b',', b'\''))
    };
    Ok(INSERT.captures_iter(text).map(|found| row(found.extract())).collect())
}

/// Each object that starts a line: those of an array, or JSON lines.
fn json(text: &str) -> Result<Vec<Record>> {
    static OBJECT: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?m)(?:^[ \t\[]*|\}\s*,\s*)(\{)\s*""#));
    let mut records = Vec::new();
    for start in OBJECT.captures_iter(text).filter_map(|found| found.get(1)).map(|brace| brace.start()) {
        let object = serde_json::Deserializer::from_str(&text[start..]).into_iter::<BTreeMap<String, Value>>().next();
        let line = || text[..start].lines().count() + 1;
        let object = object
            .transpose()
            .with_context(|| format!("the JSON object near line {} is cut short or has a log line in it", line()))?
            .unwrap_or_default();
        records.push(record(
            object.keys(),
            object.values().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)),
        ));
    }
    Ok(records)
}

/// Markdown, CSV, and tables as they paste from a web page or a spreadsheet.
fn delimited(text: &str) -> Result<Vec<Record>> {
    let (mut header, mut records): (Option<(u8, Vec<String>)>, _) = (None, Vec::new());
    for (index, line) in text.lines().enumerate() {
        let split = |delimiter: u8| {
            cells(if delimiter == b'|' { line.trim().trim_matches('|') } else { line }, delimiter, b'"')
        };
        let is_header = |(_, names): &(u8, Vec<String>)| {
            names.len() > 1 && names.iter().any(|name| SPEED_COLUMNS.contains(&name.trim().to_lowercase().as_str()))
        };
        // Most lines need not be split four ways.
        let lower = line.to_lowercase();
        let delimiters = b"|\t,;".iter().filter(|_| SPEED_COLUMNS.iter().any(|name| lower.contains(name)));
        if let Some(found) = delimiters.map(|delimiter| (*delimiter, split(*delimiter))).find(is_header) {
            header = Some(found);
        } else if let Some((delimiter, names)) = &header {
            let values = split(*delimiter);
            let is_total = values.first().is_some_and(|cell| TOTALS.contains(&cell.trim().to_lowercase().as_str()));
            // Rules and log lines have no digits, or far fewer cells.
            if !is_total && 2 * values.len() > names.len() && line.contains(|c: char| c.is_ascii_digit()) {
                ensure!(
                    values.len() == names.len(),
                    "line {} has {} cells and its header {}; complete or delete it",
                    index + 1,
                    values.len(),
                    names.len()
                );
                records.push(record(names, values));
            }
        }
    }
    Ok(records)
}
