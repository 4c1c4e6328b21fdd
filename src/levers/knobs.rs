//! Every knob of a sweep, in the two orders that matter.

use super::dispatch::thresholds as kernels;
use super::{Knob, dense, dequantize, dispatch, few, fused, mmvq, moe, table};
use crate::domain::{Change, KnobName, RowTable};

/// In the order in which they apply to an operation.
pub static KNOBS: [&Knob; 32] = [
    &table::STREAM_K,
    &moe::WIDTH,
    &dense::WIDTH,
    &fused::OF_DENSE,
    &fused::OF_EXPERTS,
    &few::START,
    &kernels::MMQ_TO_MMVQ,
    &kernels::MMVQ_TO_MMQ,
    &kernels::MOE_MMVQ_TO_MMQ,
    &few::END,
    &few::MOE_END,
    &kernels::BLAS_TO_MMQ,
    &kernels::MOE_BLAS_TO_MMQ,
    &kernels::MMQ_TO_BLAS,
    &few::CHANNELS,
    &kernels::TO_MMVF,
    &kernels::MMF_TO_BLAS,
    &kernels::MOE_BLAS_TO_MMF,
    &dispatch::BLAS_TYPE,
    &dequantize::WIDE,
    &dequantize::GATHERED,
    &mmvq::BLOCKS[0],
    &mmvq::BLOCKS[1],
    &mmvq::BLOCKS[2],
    &mmvq::BLOCKS[3],
    &mmvq::BLOCKS[4],
    &mmvq::BLOCKS[5],
    &mmvq::BLOCKS[6],
    &mmvq::BLOCKS[7],
    &mmvq::BLOCKS[8],
    &mmvq::BLOCKS[9],
    &mmvq::BLOCKS[10],
];

/// Knobs that interact, and any table that they steer. They are tried and fitted together.
pub(super) struct Group {
    pub knobs: Vec<&'static Knob>,
    pub rows: Option<RowTable>,
}

/// In the order in which they are decided, each on top of those before it. A threshold weighs two kernels against each
/// other, so it follows both. BLAS comes twice: the fused rows are chosen for the batches that it leaves to MMQ, and
/// then its threshold is fitted again against those rows. The dense width comes again for the batches that are left to it.
pub(super) fn groups() -> Vec<Group> {
    let with_rows = |rows: RowTable, knobs: &[&'static Knob]| Group { knobs: knobs.to_vec(), rows: Some(rows) };
    let alone = |knob: &'static Knob| Group { knobs: vec![knob], rows: None };
    let blas = || Group { knobs: vec![&dequantize::GATHERED, &dequantize::WIDE, &kernels::MMQ_TO_BLAS], rows: None };

    let mut groups = vec![with_rows(RowTable::Shared, &[&table::STREAM_K]), with_rows(RowTable::Moe, &[&moe::WIDTH])];
    groups.extend([&dense::WIDTH, &dispatch::BLAS_TYPE, &kernels::BLAS_TO_MMQ, &kernels::MOE_BLAS_TO_MMQ].map(alone));
    groups.extend([blas(), with_rows(RowTable::Fused, &[&fused::OF_DENSE, &fused::OF_EXPERTS]), blas()]);
    groups.extend([&kernels::TO_MMVF, &kernels::MMF_TO_BLAS, &kernels::MOE_BLAS_TO_MMF].map(alone));
    groups.extend(mmvq::BLOCKS.iter().map(alone));
    groups.extend([&few::START, &few::END, &few::MOE_END, &few::CHANNELS].map(alone));
    groups.extend([&kernels::MMQ_TO_MMVQ, &kernels::MMVQ_TO_MMQ, &kernels::MOE_MMVQ_TO_MMQ, &dense::WIDTH].map(alone));
    groups
}

pub fn knob(name: KnobName) -> &'static Knob {
    knob_named(name.name).expect("a tuning has rules for listed knobs alone")
}

pub fn knob_named(name: &str) -> Option<&'static Knob> {
    KNOBS.into_iter().find(|knob| knob.name.name == name)
}

/// In words, for a report.
pub fn describe(change: &Change) -> String {
    match change {
        Change::Rule { knob, rule } => {
            knob_named(knob).map_or("a rule of another release".into(), |knob| knob.describe(rule))
        }
        Change::Row { table, row } => format!("the {table} row {}", row.describe()),
        Change::NoRow { fallback, j } => format!("doing without J = {j}{}", if *fallback { " (fallback)" } else { "" }),
    }
}
