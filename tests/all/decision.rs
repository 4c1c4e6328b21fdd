//! The search and the decision, on invented samples.

use std::collections::BTreeSet;

use mmq_tune::domain::{Candidate, Kernel, Point, Resources, Row, Stage};
use mmq_tune::journal::Record;
use mmq_tune::tune::{Decision, Evidence};
use mmq_tune::upstream::Target;
use mmq_tune::upstream::tuning::{TypeTuning, Width, stock_row};
use proptest::prelude::*;
use rand::SeedableRng;

use crate::support::model_gpu::{Code, ModelGpu, TREE, job, target};

const TWO_MODELS: &str = "--types q4_K --model Llama-3-8B --model Qwen3-30B-A3B --ubatch 16,64,512";

fn table_job(target: &Target) -> mmq_tune::journal::Job {
    job(target, &format!("{TWO_MODELS} --levers table"))
}

/// 128 threads without stream-k.
fn is_small(row: Row) -> bool {
    row.setting.nthreads == 128 && !row.setting.stream_k
}

/// Stock's J takes 100 µs, times `factor`. Any other J, and any other kernel, takes twice that.
fn with_factor(
    target: &Target,
    factor: impl Fn(&Point, Row, Stage) -> Option<f64>,
) -> impl Fn(&Point, Code, Stage) -> Option<f64> {
    move |point, code, stage| match code {
        Code::Row(row) => {
            Some(factor(point, row, stage)? * if stock_row(target, point)?.j == row.j { 100.0 } else { 200.0 })
        }
        Code::Kernel(Kernel::Mmvq) => Some(10.0),
        Code::Kernel(_) => Some(1000.0),
    }
}

fn changed_rows(target: &Target, decision: &Decision) -> Vec<u32> {
    let stock = target.stock("q4_K".parse().unwrap(), false);
    decision.tuning.classes[0]
        .table
        .iter()
        .flatten()
        .filter(|(j, setting)| stock.get(j) != Some(setting))
        .map(|(j, _)| *j)
        .collect()
}

/// Scouting gets the GPU ahead of earlier types, which pays only if it is short and every compile follows from it.
#[test]
fn scouting_asks_for_every_row_with_a_small_share_of_the_timings() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let mut gpu = ModelGpu::new(&target, &time);
    gpu.sweep(&job(&target, "--types q4_K"));
    let (scouting, rest) = gpu.log.split_at(gpu.scouted.unwrap());
    let timings = |log: &[Record]| -> usize {
        log.iter().map(|record| if let Record::Batch(batch) = record { batch.ns.len() } else { 0 }).sum()
    };
    assert!(3 * timings(scouting) < timings(rest), "{} and {}", timings(scouting), timings(rest));
    assert!(!rest.iter().any(|record| matches!(record, Record::Built { .. })));
}

#[test]
fn a_gain_everywhere_changes_only_the_rows_that_points_reach() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(changed_rows(&target, &decision), [16, 64, 128]);
    assert_eq!(decision.tuning.classes[1].table, None);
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
        assert_eq!(decision.tuning != TypeTuning::default(), changes, "{factor} {flags}");
    }
}

#[test]
fn a_row_that_helps_dense_and_hurts_moe_is_refused_with_the_point_that_refused_it() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |point, row, _| {
        Some(if !is_small(row) {
            1.0
        } else if point.moe.is_some() && point.n == 64 {
            1.05
        } else {
            0.7
        })
    });
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(changed_rows(&target, &decision), [16, 128]);
    let refusal = decision.refusals.iter().find(|refusal| refusal.change.starts_with("J = 64")).unwrap();
    assert!(
        refusal.point.is_some_and(|point| point.moe.is_some() && point.n == 64) && refusal.reason.contains("0.95x"),
        "{refusal:?}"
    );

    let lenient =
        ModelGpu::new(&target, &time).sweep(&job(&target, &format!("{TWO_MODELS} --levers table --max-regression 8")));
    assert_eq!(changed_rows(&target, &lenient), [16, 64, 128]);
}

#[test]
fn a_wrong_row_is_never_timed_however_fast() {
    let target = target(&TREE, "sm_90");
    let time =
        with_factor(&target, |point, row, _| if is_small(row) { (point.n != 139).then_some(0.5) } else { Some(1.0) });
    let mut gpu = ModelGpu::new(&target, &time);
    let decision = gpu.sweep(&table_job(&target));
    assert_eq!(decision.tuning, TypeTuning::default());
    assert!(decision.refusals.iter().any(|refusal| refusal.reason.contains("unwritten")));
    let timed = |record: &Record| matches!(record, Record::Batch(batch) if batch.stage != Stage::Gate && batch.ns.keys().any(|c| matches!(c, Candidate::Row(row) if is_small(*row))));
    assert!(!gpu.log.iter().any(timed));
}

#[test]
fn a_gain_that_fresh_samples_do_not_repeat_is_dropped() {
    let target = target(&TREE, "sm_90");
    let time =
        with_factor(&target, |_, row, stage| Some(if is_small(row) && stage == Stage::Screen { 0.8 } else { 1.0 }));
    let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
    assert_eq!(decision.tuning, TypeTuning::default());
    assert!(decision.refusals.iter().any(|refusal| refusal.reason.contains("no clear gain")));
}

#[test]
fn a_finished_table_that_fails_as_a_whole_is_dropped() {
    let target = target(&TREE, "sm_90");
    let time = with_factor(&target, |_, row, _| Some(if is_small(row) { 0.9 } else { 1.0 }));
    let decision = ModelGpu { audit_fault: Some("crashed: invalid argument"), ..ModelGpu::new(&target, &time) }
        .sweep(&table_job(&target));
    assert_eq!(decision.tuning, TypeTuning::default());
    assert!(decision.refusals.iter().any(|refusal| refusal.reason.contains("the finished table crashed")));
}

#[test]
fn dropping_wide_rows_is_judged_at_the_n_between_the_ubatches_too() {
    let target = target(&TREE, "sm_90");
    for (loses_at_80, widest) in [(false, Some(64)), (true, None)] {
        let time = |point: &Point, code: Code, _| match code {
            Code::Row(row) if row.j > 64 => Some(100.0),
            Code::Row(_) if loses_at_80 && (65..=80).contains(&point.n) => Some(120.0),
            _ => Some(80.0),
        };
        let decision = ModelGpu::new(&target, &time).sweep(&table_job(&target));
        assert_eq!(
            decision.tuning.classes[0].table.as_ref().and_then(|rows| rows.keys().last().copied()).filter(|j| *j < 80),
            widest
        );
    }
}

#[test]
fn a_row_is_added_where_it_fits_a_ubatch_but_never_past_the_padding() {
    let time = |point: &Point, code: Code, _| match code {
        Code::Row(row) => Some(f64::from(point.n.div_ceil(row.j) * (row.j + 64))),
        Code::Kernel(_) => Some(1.0),
    };
    let hopper = target(&TREE, "sm_90");
    let decision = ModelGpu::new(&hopper, &time)
        .sweep(&job(&hopper, "--types q4_K --model Llama-3-8B --ubatch 56 --levers table"));
    assert_eq!(changed_rows(&hopper, &decision), [56]);

    // RDNA2 ends at J = 64. A wider row would be launched at n = 65, with padding for 64.
    let rdna2 = target(&TREE, "gfx1030");
    let decision = ModelGpu::new(&rdna2, &time)
        .sweep(&job(&rdna2, "--types q4_K --model Llama-3-8B --ubatch 128,512 --levers table"));
    assert_eq!(decision.tuning, TypeTuning::default());
}

/// Tiles cost by their width, and the busiest expert of a skewed routing gets three times the mean.
fn moe_time(point: &Point, code: Code, _: Stage) -> Option<f64> {
    let Code::Row(row) = code else { return Some(if point.n <= 8 { 1.0 } else { 1e4 }) };
    let busiest = Width::Mean { percent: if point.routing_name() == "skewed" { 300 } else { 100 } }.of(point);
    let setting = if !is_small(row) {
        1.0
    } else if point.moe.is_some() {
        0.7
    } else {
        1.2
    };
    Some(f64::from(busiest.div_ceil(row.j) * (row.j + 64)) * setting)
}

#[test]
fn the_moe_width_must_hold_under_skewed_routing_and_own_rows_come_only_with_their_lever() {
    let target = target(&TREE, "sm_90");
    let rule = |levers: &str| {
        ModelGpu::new(&target, &moe_time)
            .sweep(&job(&target, &format!("{TWO_MODELS} --levers {levers}")))
            .tuning
            .classes[0]
            .clone()
    };
    let width_only = rule("moe-width").moe.unwrap();
    assert_eq!((width_only.width, width_only.rows), (Width::Mean { percent: 300 }, None));

    let all = rule("all");
    let moe = all.moe.unwrap();
    assert!(
        all.table.is_none() && moe.rows.unwrap().values().all(|setting| setting.nthreads == 128 && !setting.stream_k)
    );
    assert_eq!((moe.experts, moe.max_n), (128..=128, 512));
}

#[test]
fn blas_needs_its_margin_over_the_tuned_mmq_and_must_survive_outliers() {
    let target = target(&TREE, "sm_90");
    let threshold = |tuned: f64, flags: &str, overflows: bool| {
        let time = |point: &Point, code: Code, stage: Stage| match code {
            Code::Row(row) => Some(if stock_row(&target, point)?.j != row.j {
                200.0
            } else if is_small(row) {
                tuned
            } else {
                100.0
            }),
            Code::Kernel(Kernel::Blas) => {
                (!overflows || stage != Stage::Outliers).then_some(100.0 * 300.0 / f64::from(point.n))
            }
            Code::Kernel(_) => Some(1.0),
        };
        let flags = format!("--types q4_K --model Llama-3-8B --ubatch 512 --levers table,dispatch {flags}");
        let rules = ModelGpu::new(&target, &time).sweep(&job(&target, &flags)).tuning.dispatch;
        rules.iter().map(|rule| (rule.kernel, *rule.n.start(), *rule.n.end(), *rule.size.end())).collect::<Vec<_>>()
    };
    let from = |n: u32| vec![(Kernel::Blas, n, u32::MAX, 4096 * 14336)];
    assert_eq!(threshold(100.0, "--blas-margin 10", false), from(384));
    assert_eq!(threshold(100.0, "--blas-margin 5", false), from(320));
    assert_eq!(threshold(70.0, "--blas-margin 10", false), from(448));
    assert_eq!(threshold(100.0, "--blas-margin 10", true), []);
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
        let mut gpu = ModelGpu { registers: &registers, ..ModelGpu::new(&target, &time) };
        (
            gpu.sweep(&job(&target, &format!("--types q4_K --model Llama-3-8B --ubatch 64 --levers table {flags}"))),
            gpu.log,
        )
    };
    let (decision, log) = sweep("--exhaustive");
    assert!(
        decision.tuning == TypeTuning::default()
            && decision.refusals.iter().any(|refusal| refusal.reason.contains("260 VGPRs"))
    );
    let occupancies = |of: &dyn Fn(&Record) -> Vec<Row>| {
        log.iter().flat_map(of).map(|row| row.setting.occupancy).collect::<BTreeSet<_>>()
    };
    assert!(
        occupancies(&|record| if let Record::Built { rows, .. } = record {
            rows.keys().copied().collect()
        } else {
            Vec::new()
        })
        .len()
            > 1
    );
    let timed = |record: &Record| match record {
        Record::Batch(batch) => {
            batch.ns.keys().filter_map(|c| if let Candidate::Row(row) = c { Some(*row) } else { None }).collect()
        }
        _ => Vec::new(),
    };
    assert_eq!(occupancies(&timed), BTreeSet::from([1]));
    assert_eq!(changed_rows(&target, &sweep("--allow-vgpr-overrun").0), [64]);
}

#[test]
fn a_search_that_resumes_anywhere_repeats_no_sample_and_decides_the_same() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, TWO_MODELS);
    let mut whole = ModelGpu::new(&target, &moe_time);
    let expected = whole.sweep(&job).tuning;
    let trials = |log: &[Record]| -> Vec<_> {
        let batches =
            log.iter().filter_map(|record| if let Record::Batch(batch) = record { Some(batch) } else { None });
        batches
            .flat_map(|batch| {
                batch
                    .ns
                    .keys()
                    .filter(|c| **c != Candidate::Stock)
                    .map(|c| (batch.point, batch.stage, batch.direct, *c))
            })
            .collect()
    };
    for kept in (0..=8).map(|eighth| &whole.log[..whole.log.len() * eighth / 8]) {
        let mut gpu = ModelGpu::new(&target, &moe_time);
        assert_eq!(gpu.resume(&job, &mut Evidence::new(kept)).tuning, expected);
        let before = BTreeSet::from_iter(trials(kept));
        assert!(trials(&gpu.log).iter().all(|trial| !before.contains(trial)));
    }
}

/// In how many of 100 seeded sweeps on a noisy card any row changes, and all rows that gain do.
fn noisy_sweeps(factor: f64) -> (usize, usize) {
    let target = target(&TREE, "sm_90");
    let (job, time) =
        (table_job(&target), with_factor(&target, |_, row, _| Some(if is_small(row) { factor } else { 1.0 })));
    let sweep = |seed| {
        ModelGpu { noise: 0.05, random: rand_pcg::Pcg64Mcg::seed_from_u64(seed), ..ModelGpu::new(&target, &time) }
            .sweep(&job)
    };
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

proptest! {
    #![proptest_config(crate::parsers::seeded(12))]

    /// Times are arbitrary but smooth in n: each shape, routing and row has a speed of its own.
    #[test]
    fn no_subset_of_the_patches_slows_a_point_past_the_limit(seed: u64, arch in prop::sample::select(vec!["sm_90", "gfx1100", "sm_61"])) {
        let target = target(&TREE, arch);
        let time = |point: &Point, code: Code, stage| {
            let luck = |words: String| f64::from(blake3::hash(format!("{seed} {words}").as_bytes()).as_bytes()[0]) / 255.0;
            let Code::Row(row) = code else { return moe_time(point, code, stage) };
            Some(moe_time(point, code, stage)? * (0.7 + 0.5 * luck(row.to_string())) * (0.95 + 0.1 * luck(format!("{} {row}", point.with_n(1)))))
        };
        let job = job(&target, TWO_MODELS);
        let tuning = ModelGpu::new(&target, &time).sweep(&job).tuning;
        for point in job.workload.all_points() {
            let us = |class: &mmq_tune::upstream::tuning::ClassTuning| time(&point, Code::Row(class.row(&target, &point).unwrap()), Stage::Confirm).unwrap();
            let [stock, others @ ..] = tuning.class(&point).subsets();
            prop_assert!(others.iter().all(|class| us(&stock) / us(class) >= 0.9799), "{point}");
        }
        if let Some(rows) = &tuning.classes[0].table {
            prop_assert_eq!(target.widens_padding_gap("q4_K".parse().unwrap(), false, rows), None);
        }
    }
}
