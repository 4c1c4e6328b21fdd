//! JSON objects, whether in an array or one to a line.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;
use serde_json::Value;

use super::{MAX_RECORD_BYTES, line_at};
use crate::compare::field;
use crate::compare::results::Benchmark;
use crate::patterns::regex;

/// An object's text up to its next brace that is not in a string.
static OBJECT_START: LazyLock<Regex> = LazyLock::new(|| regex(r#"\{\s*(?:"(?:[^"\\\n]|\\.)*"[^"{}]*)+"#));

/// The tools' first keys and their speeds. An object with none of them is some other program's, whole or not.
static KNOWN_KEY: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?i)"(?:build_commit|avg_ts|n_kv_max|speed_pp|flops)""#));

type Object = BTreeMap<String, Value>;

pub fn read(text: &str) -> Result<Benchmark> {
    let mut benchmark = Benchmark::default();
    let mut position = 0;
    while let Some(found) = OBJECT_START.find_at(text, position) {
        position = found.end();
        if KNOWN_KEY.is_match(found.as_str()) {
            let start = found.start();
            let length = read_object(&text.as_bytes()[start..], &mut benchmark)
                .with_context(|| format!("in the JSON object at line {}", line_at(text, start)))?;
            position = start + length;
        }
    }
    Ok(benchmark)
}

/// Reads the object that `bytes` start with, and returns its length.
fn read_object(bytes: &[u8], benchmark: &mut Benchmark) -> Result<usize> {
    let bounded = &bytes[..bytes.len().min(MAX_RECORD_BYTES)];
    let mut objects = serde_json::Deserializer::from_slice(bounded).into_iter::<Object>();
    let object = objects
        .next()
        .and_then(Result::ok)
        .context("it is cut short, has a log line in it or is not valid JSON; mend or delete it")?;
    let texts: BTreeMap<String, String> =
        object.into_iter().map(|(key, value)| (field::name_of(&key), text_of(value))).collect();
    benchmark.add(&texts.iter().map(|(name, text)| (name.as_str(), text.trim())).collect())?;
    Ok(objects.byte_offset())
}

fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
