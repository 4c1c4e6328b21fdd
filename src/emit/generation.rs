//! Token generation. Its matmuls read every weight once, so their limit is the memory's bandwidth and not TFLOPS.

use super::Findings;
use super::findings::ModelTime;
use crate::domain::Model;

/// One model's matmuls at n = 1.
pub struct Generation {
    pub title: String,
    pub time: ModelTime,
    /// The same model in its other small batches.
    pub small_batches: Vec<ModelTime>,
}

/// The weights that are read per second, in GB.
#[derive(Clone, Copy)]
pub struct Bandwidth {
    pub stock: f64,
    pub tuned: f64,
}

impl Generation {
    /// Those of `models` that were measured at n = 1.
    pub fn of(findings: &Findings, models: Vec<(&Model, Vec<ModelTime>)>) -> Vec<Generation> {
        let of_model = |(model, times): (&Model, Vec<ModelTime>)| {
            Some(Generation {
                title: findings.title(model),
                time: *times.iter().find(|time| time.n == 1)?,
                small_batches: times.into_iter().filter(|time| time.n > 1 && !time.is_prompt()).collect(),
            })
        };
        models.into_iter().filter_map(of_model).collect()
    }

    pub fn bandwidth(&self) -> Option<Bandwidth> {
        let bytes = self.time.bytes?;
        Some(Bandwidth { stock: bytes / self.time.base_us / 1e3, tuned: bytes / self.time.tuned_us() / 1e3 })
    }
}

/// ` of the card's 3352`, or nothing if its driver does not tell.
pub fn of_the_card(findings: &Findings) -> String {
    findings.run.header.card.bandwidth.map_or(String::new(), |peak| format!(" of the card's {peak}"))
}
