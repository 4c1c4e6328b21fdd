//! How tokens choose their experts.

use itertools::Itertools;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde::{Deserialize, Serialize};

use super::Experts;

/// With this, the busiest of 128 experts gets about six times the mean, as measured on Qwen3-30B-A3B.
const SKEW: f64 = 6.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Routing {
    Uniform,
    /// An expert's weight is exp(−6·rank/experts).
    Skewed,
    /// The counts of an imatrix, named by their hash.
    Recorded(u32),
    /// Half the experts get no token. For correctness checks alone.
    Sparse,
}

impl Routing {
    pub fn name(self) -> &'static str {
        match self {
            Routing::Uniform => "uniform",
            Routing::Skewed => "skewed",
            Routing::Recorded(_) => "recorded",
            Routing::Sparse => "sparse",
        }
    }

    pub(super) fn parse(word: &str) -> Option<Routing> {
        let recorded = || Some(Routing::Recorded(u32::from_str_radix(word.strip_prefix("recorded-")?, 16).ok()?));
        [Routing::Uniform, Routing::Skewed, Routing::Sparse]
            .into_iter()
            .find(|one| one.name() == word)
            .or_else(recorded)
    }
}

impl std::fmt::Display for Routing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Routing::Recorded(hash) => write!(f, "recorded-{hash:08x}"),
            other => f.write_str(other.name()),
        }
    }
}

/// Real routing, from the expert counts of an imatrix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    /// For some layers spread over the model, how often each expert was chosen.
    pub layers: Vec<Vec<f32>>,
}

impl Recorded {
    pub fn experts(&self) -> u32 {
        self.layers.first().map_or(0, |counts| counts.len() as u32)
    }

    pub fn routing(&self) -> Routing {
        let hash = blake3::hash(&self.layers.iter().flatten().flat_map(|count| count.to_le_bytes()).collect_vec());
        Routing::Recorded(u32::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
    }
}

/// The experts of `n` tokens for each of `rotations` launches, `used` distinct ones per token. Seeded.
pub fn draw(experts: Experts, routing: Routing, n: u32, rotations: usize, recorded: Option<&Recorded>) -> Vec<i32> {
    let (experts, used) = (experts.count as usize, experts.used as usize);
    let mut ids = Vec::with_capacity(rotations * n as usize * used);
    for rotation in 0..rotations {
        let mut random = Pcg64Mcg::seed_from_u64(rotation as u64);
        let mut weights = match (routing, recorded) {
            (Routing::Skewed, _) => (0..experts).map(|rank| (-SKEW * rank as f64 / experts as f64).exp()).collect_vec(),
            (Routing::Sparse, _) => (0..experts).map(|rank| f64::from(rank < used.max(experts / 2))).collect(),
            (Routing::Recorded(_), Some(recorded)) => {
                recorded.layers[rotation % recorded.layers.len()].iter().map(|count| f64::from(*count)).collect()
            }
            _ => vec![1.0; experts],
        };
        // Each layer of a model has other favourites.
        if !matches!(routing, Routing::Recorded(_)) {
            weights.shuffle(&mut random);
        }
        let running_total = |total: &mut f64, weight: &f64| Some(*total + weight).inspect(|sum| *total = *sum);
        let totals = weights.iter().scan(0.0, running_total).collect_vec();
        for _ in 0..n {
            let first = ids.len();
            // Past this many repeats the weights have no other expert to give, and any will do.
            for attempt in 0.. {
                let expert = if attempt < 64 * used {
                    let point = random.random::<f64>() * totals[experts - 1];
                    totals.partition_point(|total| *total <= point).min(experts - 1)
                } else {
                    random.random_range(0..experts)
                } as i32;
                if !ids[first..].contains(&expert) {
                    ids.push(expert);
                }
                if ids.len() == first + used {
                    break;
                }
            }
        }
    }
    ids
}
