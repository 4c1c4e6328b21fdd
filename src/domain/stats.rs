//! Estimates from paired samples. A *gain* is the natural log of stock's time over a candidate's.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde::Serialize;

const RESAMPLES: usize = 400;

/// The 95% interval's half-width in standard errors.
const Z95: f64 = 1.96;

/// The two-sided 95% points of Student's t, by degrees of freedom from 1.
const T95: [f64; 20] = [
    12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10, 2.09,
    2.09,
];

/// A gain with its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub gain: f64,
    pub low: f64,
    pub high: f64,
    pub samples: usize,
}

impl Estimate {
    pub fn standard_error(self) -> f64 {
        (self.high - self.low) / (2.0 * Z95)
    }

    /// From a gain and its standard error.
    pub fn normal(gain: f64, error: f64, samples: usize) -> Estimate {
        Estimate { gain, low: gain - Z95 * error, high: gain + Z95 * error, samples }
    }
}

/// The gain of being `percent` faster.
pub fn gain_of(percent: f64) -> f64 {
    (percent / 100.0).ln_1p()
}

/// The value that `share` of `values` are not above; NaN if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = share * sorted.len().saturating_sub(1) as f64;
    let at = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
    at(position.floor()) + position.fract() * (at(position.ceil()) - at(position.floor()))
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The mean without the highest and lowest quarter, which outliers cannot move.
fn trimmed_mean(values: &mut [f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    let cut = values.len() / 4;
    mean(values[cut..values.len() - cut].iter().copied())
}

/// A seeded percentile bootstrap of per-round gains, of which there must be at least two.
///
/// With few samples such an interval is too narrow, so it is widened as Student's t widens a normal one.
pub fn bootstrap(gains: &[f64]) -> Estimate {
    let mut resample = gains.to_vec();
    let gain = trimmed_mean(&mut resample);
    let mut random = Pcg64Mcg::seed_from_u64(0);
    let draw = |_| {
        resample.fill_with(|| gains[random.random_range(0..gains.len())]);
        trimmed_mean(&mut resample)
    };
    let estimates: Vec<f64> = (0..RESAMPLES).map(draw).collect();
    let freedom = (gains.len() - 1) as f64;
    let widening = (1.0 + 1.0 / freedom).sqrt() * (1.0 + 1.4 / freedom);
    let bound = |share: f64| gain + widening * (quantile(&estimates, share) - gain);
    Estimate { gain, low: bound(0.025).min(gain), high: bound(0.975).max(gain), samples: gains.len() }
}

/// The half-width of a 95% interval in standard errors.
pub fn t95(freedom: f64) -> f64 {
    T95[((freedom + 1e-9) as usize).clamp(1, T95.len()) - 1]
}

/// The mean of at least two per-round gains, with Student's interval.
pub fn student(gains: &[f64]) -> Estimate {
    let (gain, count) = (mean(gains.iter().copied()), gains.len() as f64);
    let variance = gains.iter().map(|one| (one - gain).powi(2)).sum::<f64>() / (count - 1.0);
    let half = t95(count - 1.0) * (variance / count).sqrt();
    Estimate { gain, low: gain - half, high: gain + half, samples: gains.len() }
}

/// One of several times that add up.
#[derive(Clone, Copy)]
pub struct Term {
    /// Stock's.
    pub time: f64,
    /// The gain over stock before a change, and after it.
    pub before: Estimate,
    pub after: Estimate,
}

/// What the change gains on the sum of the times.
pub fn combined(terms: &[Term]) -> Estimate {
    let (before, before_variance) = total_time(terms.iter().map(|term| (term.time, term.before)));
    let (after, after_variance) = total_time(terms.iter().map(|term| (term.time, term.after)));
    let samples = terms.iter().map(|term| term.after.samples).filter(|samples| *samples > 0).min().unwrap_or(0);
    Estimate::normal((before / after).ln(), (before_variance + after_variance).sqrt(), samples)
}

/// The gain of one candidate over another, given each one's over stock.
pub fn between(before: Estimate, after: Estimate) -> Estimate {
    combined(&[Term { time: 1.0, before, after }])
}

/// The sum of stock's times after their gains, and the variance of its logarithm.
fn total_time(parts: impl Iterator<Item = (f64, Estimate)> + Clone) -> (f64, f64) {
    let times = parts.map(|(time, estimate)| (time * (-estimate.gain).exp(), estimate.standard_error()));
    let total: f64 = times.clone().map(|(time, _)| time).sum();
    (total, times.map(|(time, error)| (time * error / total).powi(2)).sum())
}

/// An interval must clear 1 by this much to count as faster or slower: graphs of the same code differ by about that.
const CLEAR: f64 = 0.005;

/// An interval within this of 1 on both sides is no difference that matters.
const NEGLIGIBLE: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Faster,
    Slower,
    Same,
    Unclear,
}

impl Verdict {
    pub fn of(estimate: Estimate) -> Verdict {
        if estimate.low > CLEAR {
            Verdict::Faster
        } else if estimate.high < -CLEAR {
            Verdict::Slower
        } else if estimate.low > -NEGLIGIBLE && estimate.high < NEGLIGIBLE {
            Verdict::Same
        } else {
            Verdict::Unclear
        }
    }
}
