//! The predicates that `dispatch.patch` has cases in, and the calls of each that a sweep measures.

use crate::domain::Family::{Dense, Moe};
use crate::levers::predicate::{Call, Predicate};
use crate::upstream::callers::{self, MUL_MAT, MUL_MAT_ID, NEEDS_SYNC, SHOULD_FUSE_MMQ};

pub const MMQ: Predicate = Predicate {
    callers: callers::SHOULD_USE_MMQ,
    header: "mmq.cuh",
    source: "mmq.cu",
    measured: &[
        Call::new(MUL_MAT, Dense),
        Call::new(SHOULD_FUSE_MMQ, Dense),
        Call::new(MUL_MAT_ID, Moe),
        Call::new(NEEDS_SYNC, Moe),
    ],
};

pub const MMVQ: Predicate = Predicate {
    callers: callers::SHOULD_USE_MMVQ,
    header: "mmvq.cuh",
    source: "mmvq.cu",
    measured: &[Call::new(MUL_MAT, Dense), Call::new(SHOULD_FUSE_MMQ, Dense)],
};

/// MMVQ and MMQ both run without the host, so the test for that needs no rule.
pub const MMVQ_FOR_EXPERTS: Predicate =
    Predicate { callers: callers::MMVQ_MAX_BATCH_OF_EXPERTS, measured: &[Call::new(MUL_MAT_ID, Moe)], ..MMVQ };

/// A second call there asks about the activations, for a matrix of one row.
pub const MMVF: Predicate = Predicate {
    callers: callers::SHOULD_USE_MMVF,
    header: "mmvf.cuh",
    source: "mmvf.cu",
    measured: &[Call { pattern: "@(src0…)", ..Call::new(MUL_MAT, Dense) }],
};

pub const MMF: Predicate = Predicate {
    callers: callers::SHOULD_USE_MMF,
    header: "mmf.cuh",
    source: "mmf.cu",
    measured: &[Call::new(MUL_MAT, Dense), Call::new(MUL_MAT_ID, Moe), Call::new(NEEDS_SYNC, Moe)],
};

pub const PREDICATES: [Predicate; 5] = [MMQ, MMVQ, MMVQ_FOR_EXPERTS, MMVF, MMF];
