//! Numbers as the tools print them, and as terminals and spreadsheets pass them on.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::patterns::regex;

/// Nothing that the tools count is larger, and below it no sum of squares overflows.
const LARGEST: f64 = 1e30;

/// What stands between two numbers that are not a mean and its deviation.
const NOT_PLUS_MINUS: [&str; 5] = ["-", "/", "->", "→", "to"];

/// A cell such as `1200.00 ± 1.50`.
pub struct MeanAndDeviation {
    pub mean: f64,
    pub deviation: Option<f64>,
}

pub fn parse(text: &str) -> Result<f64> {
    ensure!(!text.is_empty(), "a number is missing; complete or delete the row");
    let value = text.parse().ok().filter(|value| (0.0..=LARGEST).contains(value));
    value.with_context(|| format!("`{text:.80}` is not a number; write it with a decimal point and no grouping"))
}

impl MeanAndDeviation {
    pub fn parse(cell: &str) -> Result<Self> {
        let cell = cell.replace(['*', '`'], "");
        if let Some(both) = Self::around_any_sign(&cell) {
            return Ok(both);
        }
        // Either there is no deviation, or the error should name the half that is no number.
        Ok(match cell.split_once('±') {
            Some((mean, deviation)) => Self { mean: parse(mean.trim())?, deviation: Some(parse(deviation.trim())?) },
            None => Self { mean: parse(cell.trim())?, deviation: None },
        })
    }

    /// Each wrong code page turns `±` into something else, so the sign is whatever stands between the numbers.
    fn around_any_sign(cell: &str) -> Option<Self> {
        static PARTS: LazyLock<Regex> =
            LazyLock::new(|| regex(r"^([0-9.]+)( +[^ ]*[^ 0-9.,][^ ]* +|[^0-9.,eE]+)([0-9.]+)$"));
        let (_, [mean, sign, deviation]) = PARTS.captures(cell)?.extract();
        // The mark in 1'200 or 1 200 groups digits.
        let groups_digits = !mean.contains('.') && sign.chars().count() == 1;
        if groups_digits || NOT_PLUS_MINUS.contains(&sign.trim()) {
            return None;
        }
        Some(Self { mean: parse(mean).ok()?, deviation: Some(parse(deviation).ok()?) })
    }
}
