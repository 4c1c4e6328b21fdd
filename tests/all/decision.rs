//! The search and the decision for the shared table, on invented samples. `rules.rs` has those for the rules.

use std::collections::BTreeSet;

use itertools::Itertools;
use mmq_tune::domain::{
    Candidate, Family, Kernel, Observation, Point, Resources, Row, RowSet, RowTable, Rows, Stage, TypeTuning,
};
use mmq_tune::journal::Job;
use mmq_tune::tune::Decision;
use mmq_tune::upstream::Target;

use crate::support::model_gpu::{ModelGpu, TREE, job, target};

pub const TWO_MODELS: &str = "--types q4_K --model Llama-3-8B --model Qwen3-30B-A3B --ubatch 16,64,512 --no-grid";

fn table_job(target: &Target) -> Job {
    job(target, &format!("{TWO_MODELS} --levers table"))
}

/// 128 threads without stream-k.
pub fn is_small(row: Row) -> bool {
    row.setting.nthreads == 128 && !row.setting.splits_k()
}

/// Stock's J takes 100 µs, times `factor`. Any other J takes twice that, and BLAS ten times.
pub fn with_factor(
    target: &Target,
    factor: impl Fn(&Point, Row, Stage) -> Option<f64> + Sync,
) -> impl Fn(&Point, Candidate, Stage) -> Option<f64> + Sync {
    move |point, launch, stage| match launch.row() {
        Some(row) => Some(factor(point, row, stage)? * if target.stock_row(point)?.j == row.j { 100.0 } else { 200.0 }),
        None => Some(if launch == Candidate::of_kernel(Kernel::Mmvq) { 10.0 } else { 1000.0 }),
    }
}

pub fn shared_rows(tuning: &TypeTuning) -> Option<&Rows> {
    tuning.rows.get(&RowSet { table: RowTable::Shared, fallback: false })
}

fn changed_rows(target: &Target, decision: &Decision) -> Vec<u32> {
    let stock = target.stock("q4_K".parse().unwrap(), false);
    let rows = shared_rows(&decision.tuning).into_iter().flatten();
    rows.filter(|(j, setting)| stock.get(j) != Some(setting)).map(|(j, _)| *j).collect()
}

/// Each candidate in a log that has samples, with its point and stage.
pub fn timed(log: &[Observation]) -> Vec<(Point, Stage, Candidate)> {
    let batches = log.iter().filter_map(Observation::batch);
    batches.flat_map(|batch| batch.ns.keys().map(|candidate| (batch.point, batch.stage, *candidate))).collect()
}

/// Scouting gets the GPU ahead of earlier types, which pays only if it is short and every compile follows from it.
#[test]
fn scouting_asks_for_every_row_with_a_small_share_of_the_timings() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let gpu = ModelGpu {
        registers: &|_| Resources { registers: 200, spills: 0, code: None },
        ..ModelGpu::new(&target, &time)
    };
    let swept = gpu.resume(&job(&target, "--types q4_K"), &[]).remove(0);
    let (scouting, rest) = swept.log.split_at(swept.scouted);
    let timings = |log: &[Observation]| timed(log).iter().filter(|(_, _, one)| *one != Candidate::Stock).count();
    assert!(2 * timings(scouting) < timings(rest), "{} and {}", timings(scouting), timings(rest));
    let builds = rest.iter().positions(|observation| matches!(observation, Observation::Built { .. })).collect_vec();
    assert!(4 * timings(&rest[..builds[0]]) > timings(rest), "the GPU works while the last rows compile");
}

#[test]
fn a_gain_everywhere_changes_only_the_rows_that_points_reach() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(changed_rows(&target, &decision), [16, 64, 128]);
    assert_eq!(decision.tuning.rows.len(), 1);
}

#[test]
fn ties_and_gains_below_the_minimum_keep_stock() {
    let target = target(&TREE, "sm_90");
    for (factor, flags, changes) in
        [(1.0, "--min-gain 0", false), (0.99, "--min-gain 2", false), (0.99, "--min-gain 0.5", true)]
    {
        let time = with_factor(&target, |_, row, _| Some(if is_small(row) { factor } else { 1.0 }));
        let decision =
            ModelGpu::new(&target, &time).sweep(&job(&target, &format!("{TWO_MODELS} --levers table {flags}")));
        assert_eq!(decision.tuning != TypeTuning::STOCK, changes, "{factor} {flags}");
    }
}

#[test]
fn a_row_that_helps_dense_and_hurts_moe_is_refused_with_the_point_that_refused_it() {
    let target = target(&TREE, "sm_90");
    let is_hurt = |point: &Point| point.family() == Family::Moe && point.n == 64;
    let time = with_factor(&target, |point, row, _| match (is_small(row), is_hurt(point)) {
        (false, _) => Some(1.0),
        (true, true) => Some(1.05),
        (true, false) => Some(0.7),
    });
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(changed_rows(&target, &decision), [16, 128]);
    let refusal = decision.refusals.iter().find(|refusal| refusal.change.starts_with("J = 64")).unwrap();
    assert!(refusal.point.is_some_and(|point| is_hurt(&point)) && refusal.reason.contains("0.95x"), "{refusal:?}");

    let lenient =
        ModelGpu::new(&target, &time).sweep(&job(&target, &format!("{TWO_MODELS} --levers table --max-regression 8")));
    assert_eq!(changed_rows(&target, &lenient), [16, 64, 128]);
}

#[test]
fn a_wrong_row_is_never_timed_however_fast() {
    let target = target(&TREE, "sm_90");
    let time =
        with_factor(&target, |point, row, _| if is_small(row) { (point.n != 139).then_some(0.5) } else { Some(1.0) });
    let swept = ModelGpu::new(&target, &time).resume(&table_job(&target), &[]).remove(0);
    assert_eq!(swept.decision.tuning, TypeTuning::STOCK);
    assert!(swept.decision.refusals.iter().any(|refusal| refusal.reason.contains("unwritten")));
    assert!(
        !timed(&swept.log).iter().any(|(_, stage, one)| *stage != Stage::FirstCheck && one.row().is_some_and(is_small))
    );
}

#[test]
fn a_gain_that_fresh_samples_do_not_repeat_is_dropped() {
    let target = target(&TREE, "sm_90");
    let time =
        with_factor(&target, |_, row, stage| Some(if is_small(row) && stage == Stage::Screen { 0.8 } else { 1.0 }));
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(decision.tuning, TypeTuning::STOCK);
    assert!(decision.refusals.iter().any(|refusal| refusal.reason.contains("no clear gain")));
}

#[test]
fn a_finished_table_that_fails_as_a_whole_is_dropped() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let decision = ModelGpu { audit_fault: Some("crashed: invalid argument"), ..ModelGpu::new(&target, &time) }
        .sweep(&table_job(&target));
    assert_eq!(decision.tuning, TypeTuning::STOCK);
    assert!(decision.refusals.iter().any(|refusal| refusal.reason.contains("the patched tree crashed")));
}

#[test]
fn dropping_wide_rows_is_judged_at_the_n_between_the_ubatches_too() {
    let target = target(&TREE, "sm_90");
    for (loses_at_80, widest) in [(false, Some(64)), (true, None)] {
        let time = |point: &Point, launch: Candidate, _| match launch.row() {
            Some(row) if row.j > 64 => Some(100.0),
            Some(_) if loses_at_80 && (65..=80).contains(&point.n) => Some(120.0),
            _ => Some(80.0),
        };
        let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
        let last = shared_rows(&decision.tuning).and_then(|rows| rows.keys().last().copied());
        assert_eq!(last.filter(|j| *j < 80), widest);
    }
}

#[test]
fn a_row_is_added_where_it_fits_a_ubatch_but_never_past_the_padding() {
    let time = |point: &Point, launch: Candidate, _| {
        Some(launch.row().map_or(1.0, |row| f64::from(point.n.div_ceil(row.j) * (row.j + 64))))
    };
    let flags = "--types q4_K --model Llama-3-8B --levers table --no-grid --ubatch";
    let hopper = target(&TREE, "sm_90");
    let decision = ModelGpu::new(&hopper, &time).sweep(&job(&hopper, &format!("{flags} 56")));
    assert_eq!(changed_rows(&hopper, &decision), [56]);

    // RDNA2 ends at J = 64. A wider row would be launched at n = 65, with padding for 64.
    let rdna2 = target(&TREE, "gfx1030");
    let decision = ModelGpu::new(&rdna2, &time).sweep(&job(&rdna2, &format!("{flags} 128,512")));
    assert_eq!(decision.tuning, TypeTuning::STOCK);
}

#[test]
fn amd_rows_past_the_vgpr_budget_are_refused_and_equal_code_is_timed_once() {
    let target = target(&TREE, "gfx1100");
    let time = with_factor(&target, |_, row, _| Some(if row.setting.nthreads == 256 { 0.8 } else { 1.0 }));
    let registers = |row: Row| Resources {
        registers: 250,
        spills: if row.setting.nthreads == 256 { 10 } else { 0 },
        code: Some("same".into()),
    };
    let sweep = |flags: &str| {
        let job =
            job(&target, &format!("--types q4_K --model Llama-3-8B --ubatch 64 --levers table --no-grid {flags}"));
        ModelGpu { registers: &registers, ..ModelGpu::new(&target, &time) }.resume(&job, &[]).remove(0)
    };
    let swept = sweep("--exhaustive");
    assert_eq!(swept.decision.tuning, TypeTuning::STOCK);
    assert!(swept.decision.refusals.iter().any(|refusal| refusal.reason.contains("260 VGPRs")));
    let has_capped_row = |kernel: &Candidate| kernel.row().is_some_and(|row| row.setting.occupancy > 1);
    let built = |observation: &Observation| matches!(observation, Observation::Built { rows, .. } if rows.keys().any(has_capped_row));
    assert!(swept.log.iter().any(built));
    let occupancies = timed(&swept.log).into_iter().filter_map(|(_, _, one)| Some(one.row()?.setting.occupancy));
    assert_eq!(BTreeSet::from_iter(occupancies), BTreeSet::from([1]));
    assert_eq!(changed_rows(&target, &sweep("--allow-vgpr-overrun").decision), [64]);
}

/// In how many of 100 seeded sweeps on a noisy card any row changes, and all rows that gain do.
fn noisy_sweeps(factor: f64) -> (usize, usize) {
    let target = target(&TREE, "sm_90");
    let (job, time) =
        (table_job(&target), with_factor(&target, |_, row, _| Some(if is_small(row) { factor } else { 1.0 })));
    let sweep = |seed| ModelGpu { noise: 0.05, seed, ..ModelGpu::new(&target, &time) }.sweep(&job);
    let changed: Vec<usize> = (0..100).map(|seed| changed_rows(&target, &sweep(seed)).len()).collect();
    (changed.iter().filter(|rows| **rows > 0).count(), changed.iter().filter(|rows| **rows == 3).count())
}

#[test]
fn on_a_noisy_card_equal_candidates_change_nothing() {
    let (any, _) = noisy_sweeps(1.0);
    assert!(any <= 1, "{any} of 100 sweeps changed a row");
}

#[test]
fn on_a_noisy_card_a_true_gain_of_8_percent_is_found() {
    let (_, all) = noisy_sweeps(1.0 / 1.08);
    assert!(all >= 95, "{all} of 100 sweeps found it");
}
