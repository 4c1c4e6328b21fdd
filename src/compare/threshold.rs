//! The lowest speedup that a change may have.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::comparison::{Comparison, describe, worst};

/// A larger number is more likely a percentage without its sign.
const LARGEST_RATIO: f64 = 10.0;

/// A smaller percentage is more likely the loss that is allowed, and as a ratio it would let every change pass.
const SMALLEST_PERCENTAGE: f64 = 50.0;

/// A speedup that equals the threshold on paper passes, however the division rounds.
const ROUNDING: f64 = 1e-12;

#[derive(Clone, Copy)]
pub struct Threshold {
    ratio: f64,
}

impl FromStr for Threshold {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "it is the ratio of the new speed to the old, such as 0.98 or 98%";
        let ratio = match text.trim().strip_suffix('%').map(str::trim) {
            Some(percentage) => {
                // Parsing with an exponent rounds once, so that 99.9% is exactly what 0.999 is.
                let ratio: f64 = format!("{percentage}e-2").parse().ok().context(FORMS)?;
                ensure!(ratio * 100.0 >= SMALLEST_PERCENTAGE, "{FORMS}; to allow a loss of 2%, write 98%");
                ratio
            }
            None => text.trim().parse().ok().context(FORMS)?,
        };
        ensure!(ratio > 0.0 && ratio < LARGEST_RATIO, FORMS);
        Ok(Threshold { ratio })
    }
}

impl Threshold {
    /// Fails if a row is too slow, or if the new run lacks a row, which then cannot be shown to be fast enough.
    pub fn check(self, comparison: &Comparison) -> Result<()> {
        let mut faults = Vec::new();
        if let Some(pair) = worst(comparison.pairs()).filter(|pair| pair.speedup() < self.ratio - ROUNDING) {
            faults.push(format!("{} runs at {:.3}x, below {}", describe(&pair.key), pair.speedup(), self.ratio));
        }
        let mut lost = comparison.sections.iter().flat_map(|section| &section.only_base);
        if let Some(first) = lost.next() {
            faults.push(format!(
                "the new run lacks {} of the base's rows, starting with `{}`; run them again, or delete them from the base",
                1 + lost.count(),
                describe(first)
            ));
        }
        ensure!(faults.is_empty(), faults.join("; and "));
        Ok(())
    }
}
