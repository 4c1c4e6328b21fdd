//! The thresholds between kernels that a rule can move. Each is a case in one of upstream's own predicates.
//!
//! None hands MUL_MAT_ID to BLAS. That path waits for the host and turns off graphs for the whole batch, which the time
//! of one operation does not show.

use crate::domain::{Choice, Family, Kernel, MAX_SMALL_N, Point, Quantity};
use crate::levers::Bound;
use crate::upstream::Target;
use crate::upstream::small_batches::{FEW_MAX_N, Thresholds};

pub struct Crossover {
    pub choice: Choice,
    pub family: Family,
    /// Where the rule holds and one of these would run, `to` runs.
    pub from: &'static [Kernel],
    pub to: Kernel,
    /// Past this n, one of the kernels cannot run.
    pub max_n: u32,
    pub(super) bounds: &'static [Bound],
    pub(super) extra_n: &'static [u32],
    pub(super) most_rules: usize,
}

pub(super) const FEW_TOKENS: &[u32] = &[2, 3, 4, 5, 6, 7, 8];
const MMVQ_ENDS: &[Bound] = &[Bound::at_least(Quantity::N, &[8, 7, 6, 5, 4, 3, 2]).threshold()];
const MANY_TOKENS: &[u32] = &[64, 128, 256, 384, 512, 768, 1024, 2048];
const UP_TO_MANY_TOKENS: Bound = Bound::at_most(Quantity::N, &[64, 128, 192, 256, 384, 512, 768, 1024, 2048]);
const FEW_ROWS: Bound = Bound::at_most(Quantity::M, &[512, 1024, 2048, 4096, 8192]);

const MMVQ_TO_MMQ: Crossover = Crossover {
    choice: Choice::MmvqToMmq,
    family: Family::Dense,
    from: &[Kernel::Mmvq],
    to: Kernel::Mmq,
    max_n: MAX_SMALL_N,
    bounds: MMVQ_ENDS,
    extra_n: FEW_TOKENS,
    most_rules: 2,
};

/// `mmq-few` takes its tokens in groups of eight, so it is slowest per token where a group begins.
const FEW_TO_MMQ: Crossover = Crossover {
    choice: Choice::FewToMmq,
    family: Family::Dense,
    from: &[Kernel::MmqFew],
    to: Kernel::Mmq,
    max_n: FEW_MAX_N,
    bounds: &[
        Bound::at_least(Quantity::N, &[17, 9]).threshold(),
        Bound::at_least(Quantity::M, &[16384, 8192, 4096, 2048]),
        Bound::at_least(Quantity::K, &[8192, 4096]),
        FEW_ROWS,
    ],
    extra_n: &[9, 17],
    most_rules: 1,
};

const BLAS_TO_MMQ: Crossover = Crossover {
    choice: Choice::BlasToMmq,
    family: Family::Dense,
    from: &[Kernel::Blas],
    to: Kernel::Mmq,
    max_n: u32::MAX,
    bounds: &[UP_TO_MANY_TOKENS],
    extra_n: MANY_TOKENS,
    most_rules: 2,
};

/// In the order in which they apply to a point.
pub static CROSSOVERS: [Crossover; 11] = [
    Crossover {
        choice: Choice::MmqToMmvq,
        from: &[Kernel::Mmq],
        to: Kernel::Mmvq,
        bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).threshold()],
        most_rules: 1,
        ..MMVQ_TO_MMQ
    },
    MMVQ_TO_MMQ,
    Crossover { choice: Choice::MoeMmvqToMmq, family: Family::Moe, most_rules: 1, ..MMVQ_TO_MMQ },
    FEW_TO_MMQ,
    Crossover {
        choice: Choice::MoeFewToMmq,
        family: Family::Moe,
        bounds: &[
            Bound::at_least(Quantity::N, &[17, 9]).threshold(),
            Bound::at_least(Quantity::Experts, &[128, 64, 32]),
            Bound::at_most(Quantity::K, &[512, 1024, 2048]),
        ],
        ..FEW_TO_MMQ
    },
    BLAS_TO_MMQ,
    Crossover {
        choice: Choice::MoeBlasToMmq,
        family: Family::Moe,
        bounds: &[UP_TO_MANY_TOKENS, Bound::at_least(Quantity::Experts, &[64, 32, 16])],
        most_rules: 1,
        ..BLAS_TO_MMQ
    },
    Crossover {
        choice: Choice::MmqToBlas,
        family: Family::Dense,
        from: &[Kernel::Mmq],
        to: Kernel::Blas,
        max_n: u32::MAX,
        bounds: &[
            Bound::at_least(Quantity::N, &[2048, 1536, 1280, 1024, 768, 640, 512, 448, 384, 320, 256, 192, 128, 64])
                .threshold(),
            // The weights are converted once for n tokens, and the output once for k weights, so a short k needs a larger n.
            Bound::at_least(Quantity::KibiActivations, &[4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256]),
            Bound::at_least(Quantity::K, &[4096, 2048, 1024, 768]),
            Bound::at_least(Quantity::MebiWeights, &[8, 4, 2]),
            Bound::at_most(Quantity::M, &[32768]),
            Bound::at_most(Quantity::F32Precision, &[0]),
        ],
        extra_n: MANY_TOKENS,
        most_rules: 4,
    },
    Crossover {
        choice: Choice::ToMmvf,
        family: Family::Dense,
        from: &[Kernel::Mmf, Kernel::Blas],
        to: Kernel::Mmvf,
        max_n: MAX_SMALL_N,
        bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).threshold(), FEW_ROWS],
        extra_n: FEW_TOKENS,
        most_rules: 1,
    },
    // Up to n = 8, ggml 1.0 gives MMVF what MMF declines.
    Crossover {
        choice: Choice::MmfToBlas,
        family: Family::Dense,
        from: &[Kernel::Mmf],
        to: Kernel::Blas,
        max_n: 2 * MAX_SMALL_N,
        bounds: &[Bound::at_least(Quantity::N, &[16, 12, 9]).threshold(), FEW_ROWS],
        extra_n: &[9, 12, 16],
        most_rules: 1,
    },
    Crossover {
        choice: Choice::MoeBlasToMmf,
        family: Family::Moe,
        from: &[Kernel::Blas],
        to: Kernel::Mmf,
        max_n: u32::MAX,
        bounds: &[
            UP_TO_MANY_TOKENS,
            Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
            Bound::at_most(Quantity::MebiWeights, &[1, 2, 4, 8]),
        ],
        extra_n: &[],
        most_rules: 2,
    },
];

impl Crossover {
    /// Whether its rule, where it holds, changes what runs at a point that has come to `kernel`.
    pub fn moves(&self, point: &Point, kernel: Kernel) -> bool {
        self.from.contains(&kernel) && point.family() == self.family && point.n <= self.max_n
    }

    /// Whether one for few tokens can move any point of a type with these thresholds.
    pub(super) fn has_points(&self, thresholds: &Thresholds) -> bool {
        match self.from {
            [Kernel::MmqFew] => thresholds.few.is_some(),
            [Kernel::Mmq] => thresholds.mmvq_max_n.of(self.family) < MAX_SMALL_N,
            _ => true,
        }
    }

    pub(super) fn is_for_floats(&self) -> bool {
        self.from.iter().chain([&self.to]).any(|kernel| matches!(kernel, Kernel::Mmvf | Kernel::Mmf))
    }

    /// What runs at a point that it moves.
    pub fn destination(&self, point: &Point, target: &Target) -> Kernel {
        let thresholds = target.small_batches.thresholds.get(&point.shape.ty);
        let few_follows = || thresholds.is_some_and(|own| own.few_follows_mmvq() && own.few_can_run(point));
        if self.choice == Choice::MoeMmvqToMmq && few_follows() { Kernel::MmqFew } else { self.to }
    }

    /// Whether it lies between MMVQ, `mmq-few` and MMQ, and so must wait until each of those is tuned.
    pub(super) fn is_for_few_tokens(&self) -> bool {
        self.max_n <= FEW_MAX_N && !self.is_for_floats()
    }
}
