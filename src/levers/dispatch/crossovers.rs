//! The thresholds between kernels that a rule can move. Each is a case in one of upstream's own predicates.
//!
//! None hands MUL_MAT_ID to BLAS. That path waits for the host and turns off graphs for the whole batch, which the time
//! of one operation does not show. And none hands work to a kernel that accumulates in 16 bits.

use crate::domain::{Choice, Family, Kernel, MAX_EXTRA_MEBIBYTES, MAX_SMALL_N, Point, QuantType, Quantity};
use crate::levers::Bound;
use crate::upstream::small_batches::{FEW_MAX_N, Thresholds};
use crate::upstream::{Target, Vendor};

pub struct Crossover {
    pub choice: Choice,
    pub family: Family,
    /// Where the rule holds and one of these would run, `to` runs.
    pub from: &'static [Kernel],
    pub to: Kernel,
    /// Past this n, one of the kernels cannot run.
    pub max_n: u32,
    bounds: &'static [Bound],
    pub(super) extra_n: &'static [u32],
    pub(super) most_rules: usize,
}

pub(super) const FEW_TOKENS: &[u32] = &[2, 3, 4, 5, 6, 7, 8];
const MMVQ_ENDS: &[Bound] = &[Bound::at_least(Quantity::N, &[8, 7, 6, 5, 4, 3, 2]).required()];
const MANY_TOKENS: &[u32] = &[64, 128, 256, 384, 512, 768, 1024, 2048];
const UP_TO_MANY_TOKENS: Bound = Bound::at_most(Quantity::N, &[64, 128, 192, 256, 384, 512, 768, 1024, 2048]);
const FEW_ROWS: Bound = Bound::at_most(Quantity::M, &[512, 1024, 2048, 4096, 8192]);
/// For F32 precision, BLAS would convert the weights to floats, at twice the memory.
const NO_F32_PRECISION: Bound = Bound::at_most(Quantity::F32Precision, &[0]).required();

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
        Bound::at_least(Quantity::N, &[17, 9]).required(),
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
        bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).required()],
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
            Bound::at_least(Quantity::N, &[17, 9]).required(),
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
                .required(),
            // The weights are converted once for n tokens, and the output once for k weights, so a short k needs a larger n.
            Bound::at_least(Quantity::KibiActivations, &[4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256]),
            Bound::at_least(Quantity::K, &[4096, 2048, 1024, 768]),
            Bound::at_least(Quantity::MebiWeights, &[8, 4, 2]),
            Bound::at_most(Quantity::M, &[32768]),
            NO_F32_PRECISION,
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
        bounds: &[Bound::at_most(Quantity::N, FEW_TOKENS).required(), FEW_ROWS],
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
        bounds: &[Bound::at_least(Quantity::N, &[16, 12, 9]).required(), FEW_ROWS, NO_F32_PRECISION],
        extra_n: &[9, 12, 16],
        most_rules: 1,
    },
    Crossover {
        choice: Choice::MoeBlasToMmf,
        family: Family::Moe,
        from: &[Kernel::Blas],
        to: Kernel::Mmf,
        max_n: u32::MAX,
        // MMF saves a launch for each expert, and is slower at the work itself. So it must lose on enough of that.
        bounds: &[
            Bound::at_most(Quantity::MebiProductsPerExpert, &[32, 64, 128, 192, 256]).required(),
            Bound::at_most(Quantity::MebiWeights, &[1, 2, 4]).required(),
            UP_TO_MANY_TOKENS,
            Bound::at_least(Quantity::Experts, &[128, 64, 32, 16]),
        ],
        extra_n: &[],
        most_rules: 2,
    },
];

impl Crossover {
    /// Whether its rule, where it holds, changes what runs at a point that has come to `kernel`.
    ///
    /// `mmvq_fuses_experts` is the tree's. Such launches may also have biases, a scale or a shared expert, and stay.
    pub fn moves(&self, point: &Point, kernel: Kernel, mmvq_fuses_experts: bool) -> bool {
        let stays = self.choice == Choice::MoeMmvqToMmq && mmvq_fuses_experts && point.shape.op.is_gated();
        self.from.contains(&kernel) && point.family() == self.family && point.n <= self.max_n && !stays
    }

    pub(super) fn bounds(&self, target: &Target) -> Vec<Bound> {
        // On NVIDIA, BLAS writes floats straight to the output.
        let memory = match target.arch.vendor() {
            Vendor::Nvidia => Quantity::BlasMebibytes,
            Vendor::Amd => Quantity::BlasMebibytesWithOutput,
        };
        let limit =
            (self.choice == Choice::MmqToBlas).then(|| Bound::at_most(memory, &[MAX_EXTRA_MEBIBYTES]).required());
        self.bounds.iter().copied().chain(limit).collect()
    }

    /// The types for which `to` accumulates in 32 bits. With f16 weights, BLAS and MMVF do not.
    pub(super) fn types(&self, target: &Target) -> Vec<QuantType> {
        if self.is_for_floats() {
            return QuantType::floats().into_iter().filter(|ty| self.to == Kernel::Mmf || ty.name() != "f16").collect();
        }
        target.types.keys().copied().filter(|_| self.to != Kernel::Blas || target.has_bf16).collect()
    }

    /// Whether one for few tokens can move any point of a type with these thresholds.
    pub(super) fn has_points(&self, thresholds: &Thresholds) -> bool {
        match self.from {
            [Kernel::MmqFew] => thresholds.few.is_some(),
            [Kernel::Mmq] => thresholds.mmvq_max_n.of(self.family) < MAX_SMALL_N,
            _ => true,
        }
    }

    fn is_for_floats(&self) -> bool {
        self.from.iter().chain([&self.to]).any(|kernel| matches!(kernel, Kernel::Mmvf | Kernel::Mmf))
    }

    /// Whether it lies between MMVQ, `mmq-few` and MMQ, and so must wait until each of those is tuned.
    pub(super) fn is_for_few_tokens(&self) -> bool {
        self.max_n <= FEW_MAX_N && !self.is_for_floats()
    }
}
