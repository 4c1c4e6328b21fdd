//! A row's speed, and how sure a difference between two speeds is.

use crate::domain::stats::{Estimate, mean, t95};

/// Higher is faster.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub mean: f64,
    /// `None` if there was one sample.
    pub spread: Option<Spread>,
}

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// The samples' standard deviation.
    pub deviation: f64,
    /// `None` if the format does not say how many there were.
    pub samples: Option<u32>,
}

/// The uncertainty of the log of one side's mean.
struct Uncertainty {
    variance: f64,
    samples: f64,
}

impl Speed {
    /// The speed of one or more runs of a test, each of which counts as one sample.
    pub fn of_runs(runs: &[Speed]) -> Speed {
        let first = runs[0];
        // Runs that agree to the last digit are copies of one run, and say nothing about the noise.
        if runs.iter().all(|run| run.mean == first.mean) {
            return first;
        }
        let centre = mean(runs.iter().map(|run| run.mean));
        let squares: f64 = runs.iter().map(|run| (run.mean - centre).powi(2)).sum();
        let deviation = (squares / (runs.len() - 1) as f64).sqrt();
        Speed { mean: centre, spread: Some(Spread { deviation, samples: Some(runs.len() as u32) }) }
    }

    /// Whether it has a deviation, but not the number of samples behind it.
    pub fn needs_repetitions(self) -> bool {
        self.spread.is_some_and(|spread| spread.samples.is_none())
    }

    fn uncertainty(self, repetitions: u32) -> Option<Uncertainty> {
        let spread = self.spread?;
        let samples = f64::from(spread.samples.unwrap_or(repetitions));
        (samples > 1.0).then(|| Uncertainty { variance: (spread.deviation / self.mean).powi(2) / samples, samples })
    }
}

/// Welch's 95% interval of the log of `new / base`. There is none if a side has one sample.
pub fn interval(base: Speed, new: Speed, repetitions: u32) -> Option<Estimate> {
    let sides = [base.uncertainty(repetitions)?, new.uncertainty(repetitions)?];
    let variance: f64 = sides.iter().map(|side| side.variance).sum();
    let freedom = variance.powi(2) / sides.iter().map(|side| side.variance.powi(2) / (side.samples - 1.0)).sum::<f64>();
    let samples = sides.iter().map(|side| side.samples as usize).min()?;
    let gain = (new.mean / base.mean).ln();
    let half_width = t95(freedom) * variance.sqrt();
    Some(Estimate { gain, low: gain - half_width, high: gain + half_width, samples })
}
