//! The fitting of rules, on invented samples.

use std::collections::BTreeSet;

use itertools::Itertools;
use mmq_tune::domain::{
    Candidate, Family, Kernel, Point, Routing, RowSet, RowTable, Stage, Tag, TypeTuning, Value, Width,
};
use mmq_tune::levers::Space;
use proptest::prelude::*;

use crate::decision::{TWO_MODELS, is_small, shared_rows, timed};
use crate::support::model_gpu::{ModelGpu, TREE, conditions, job, rules, target, values};

const LLAMA: &str = "--model Llama-3-8B --ubatch 512";

/// Tiles cost by their width, and the busiest expert of a skewed routing gets three times the mean.
pub fn moe_time(point: &Point, launch: Candidate, _: Stage) -> Option<f64> {
    let Some(row) = launch.row() else { return Some(if point.n <= 8 { 1.0 } else { 1e4 }) };
    let busiest = Width::Mean { percent: if point.routing == Some(Routing::Skewed) { 300 } else { 100 } }.of(point);
    let setting = match (is_small(row), point.family()) {
        (false, _) => 1.0,
        (true, Family::Moe) => 0.7,
        (true, Family::Dense) => 1.2,
    };
    Some(f64::from(busiest.div_ceil(row.j) * (row.j + 64)) * setting)
}

/// MMQ takes 100 µs, and BLAS as much at `break_even` tokens and less above.
pub fn blas_time(break_even: impl Fn(&Point) -> f64 + Sync) -> impl Fn(&Point, Candidate, Stage) -> Option<f64> + Sync {
    move |point, launch, _| match launch {
        _ if launch.is_blas() => Some(100.0 * break_even(point) / f64::from(point.n)),
        Candidate::Kernel(..) => Some(1.0),
        _ => Some(100.0),
    }
}

pub fn has_wide_conversion(launch: Candidate) -> bool {
    launch.numbers().get(Tag::letter('v')).is_some()
}

/// The conditions that the fit chose, for each rule. A rule must have two more, whatever was measured.
pub fn blas_rule(tuning: &TypeTuning) -> Option<String> {
    let chosen = |all: String| all.strip_suffix(", no F32 precision, extra memory ≤ 480 MiB").unwrap().to_owned();
    Some(conditions(tuning, "mmq-to-blas").into_iter().map(chosen).join("; ")).filter(|text| !text.is_empty())
}

#[test]
fn the_moe_width_must_hold_under_skewed_routing_and_own_rows_come_only_with_their_lever() {
    let target = target(&TREE, "sm_90");
    let tuning = |levers: &str| {
        ModelGpu::new(&target, &moe_time).sweep(&job(&target, &format!("{TWO_MODELS} --levers {levers}"))).tuning
    };
    let width_only = tuning("moe-width");
    assert_eq!(values(&width_only, "moe-width"), [Value(300, 0)]);
    assert!(width_only.rows.is_empty());

    let all = tuning("all");
    let own = &all.rows[&RowSet { table: RowTable::Moe, fallback: false }];
    assert!(shared_rows(&all).is_none() && own.values().all(|setting| setting.nthreads == 128 && !setting.splits_k()));
    assert_eq!(conditions(&all, "moe-width"), ["always"]);
}

#[test]
fn a_threshold_takes_sizes_that_were_never_measured_in_bf16_as_far_as_the_memory_is_bounded() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, &format!("--types q4_K {LLAMA} --levers dispatch"));
    let tuning = ModelGpu::new(&target, &blas_time(|_| 300.0)).sweep(&job).tuning;
    assert_eq!(blas_rule(&tuning).unwrap(), "n ≥ 384");
    let space = Space { target: &target, policy: &job.policy };
    let launch = |point: &str| {
        let point: Point = point.parse().unwrap();
        space.launch(&tuning, &point, space.usual_pick(&point))
    };
    assert_eq!(launch("q4_K 20480x5120 n16384").to_string(), "blas-bf16");
    for past_the_bound in ["q4_K 248320x5120 n512", "q4_K 8192x16384 n16384"] {
        assert!(!launch(past_the_bound).is_blas(), "{past_the_bound}");
    }
}

#[test]
fn blas_needs_its_margin_and_must_survive_outliers() {
    let target = target(&TREE, "sm_90");
    let rule = |flags: &str, overflows: bool| {
        let sound = blas_time(|_| 200.0);
        let time = |point: &Point, launch: Candidate, stage: Stage| {
            let is_wrong = overflows && stage == Stage::Outliers && launch.is_blas();
            sound(point, launch, stage).filter(|_| !is_wrong)
        };
        let job = job(&target, &format!("--types q4_K {LLAMA} --levers dispatch --no-grid {flags}"));
        blas_rule(&ModelGpu::new(&target, &time).sweep(&job).tuning)
    };
    assert_eq!(rule("--blas-margin 5", false).unwrap(), "n ≥ 256");
    assert_eq!(rule("--blas-margin 30", false).unwrap(), "n ≥ 384");
    assert_eq!(rule("--blas-margin 10", true), None);
}

#[test]
fn a_loss_on_shapes_that_the_user_did_not_name_adds_a_condition() {
    let target = target(&TREE, "sm_90");
    let time = blas_time(|point| if point.shape.k < 768 { 1e5 } else { 300.0 });
    let rule = |flags: &str| {
        let job = job(&target, &format!("--types q4_K {LLAMA} --levers dispatch {flags}"));
        blas_rule(&ModelGpu::new(&target, &time).sweep(&job).tuning).unwrap()
    };
    assert_eq!(rule("--no-grid"), "n ≥ 384");
    // Only the checks have so short a k.
    assert_eq!(rule(""), "n ≥ 384, k ≥ 768");
}

#[test]
fn a_gain_at_one_n_alone_gives_no_rule_for_that_n() {
    let target = target(&TREE, "sm_90");
    let rule = |gains_at: &[u32]| {
        let time = |point: &Point, launch: Candidate, _: Stage| {
            let is_narrowed = launch.row().is_some_and(|row| Some(row.j) != target.stock_row(point).map(|row| row.j));
            let factor = if gains_at.contains(&point.n) { 0.5 } else { 2.0 };
            Some(if is_narrowed { 100.0 * factor } else { 100.0 })
        };
        let job =
            job(&target, "--types q4_K --shape m=512,k=2048 --ubatch 48,64,128,256 --levers dense-width --no-grid");
        conditions(&ModelGpu::new(&target, &time).sweep(&job).tuning, "dense-width")
    };
    assert_eq!(rule(&(64..=128).collect_vec()), ["n ≥ 64, n ≤ 128"]);
    assert!(rule(&[64]).is_empty());
}

#[test]
fn types_share_a_rule_unless_one_of_their_own_pays() {
    let target = target(&TREE, "sm_90");
    let time = blas_time(|point| match point.shape.ty.name() {
        "q4_K" => 300.0,
        "q5_K" => 230.0,
        _ => 1300.0,
    });
    let job = job(&target, "--types q4_K,q5_K,q8_0 --model Llama-3-8B --ubatch 512,2048 --levers dispatch --no-grid");
    let rules = ModelGpu::new(&target, &time).resume(&job, &[]).into_iter().map(|one| blas_rule(&one.decision.tuning));
    assert_eq!(rules.flatten().collect_vec(), ["n ≥ 384", "n ≥ 384", "n ≥ 2048"]);
}

#[test]
fn bf16_and_a_faster_conversion_come_where_they_gain() {
    // Here stock gives large batches to BLAS itself, and in f16.
    let target = target(&TREE, "gfx1100");
    let job = job(&target, &format!("--types q6_K {LLAMA} --levers blas-type,dequantize"));
    for factor in [0.8, 1.1] {
        let plain = blas_time(|_| 200.0);
        let time = |point: &Point, launch: Candidate, stage: Stage| {
            let changes = i32::from(launch.numbers().is_bf16()) + i32::from(has_wide_conversion(launch));
            Some(plain(point, launch, stage)? * f64::powi(factor, changes))
        };
        let tuning = ModelGpu { blas_from: 256, ..ModelGpu::new(&target, &time) }.sweep(&job).tuning;
        for knob in ["blas-type", "dequantize-wide"] {
            assert_eq!(rules(&tuning, knob).len(), usize::from(factor < 1.0), "{knob}");
        }
    }
}

#[test]
fn a_change_on_top_of_another_needs_confirmation_samples_of_both() {
    let target = target(&TREE, "gfx1100");
    let job = job(&target, &format!("--types q6_K {LLAMA} --levers blas-type,dequantize"));
    let plain = blas_time(|_| 200.0);
    let time = |point: &Point, launch: Candidate, stage: Stage| {
        let by_type = if launch.numbers().is_bf16() { 0.7 } else { 1.0 };
        let by_conversion = if has_wide_conversion(launch) && stage == Stage::Screen { 0.7 } else { 1.0 };
        Some(plain(point, launch, stage)? * by_type * by_conversion)
    };
    let rules = ModelGpu { blas_from: 256, ..ModelGpu::new(&target, &time) }.sweep(&job).tuning.rules;
    assert_eq!(rules.keys().map(|knob| knob.name).collect_vec(), ["blas-type"]);
}

#[test]
fn the_rule_for_float_experts_never_reaches_large_ones_however_well_small_ones_do() {
    let target = target(&TREE, "sm_90");
    let time = |_: &Point, launch: Candidate, _: Stage| {
        Some(if launch == Candidate::of_kernel(Kernel::Mmf) { 1.0 } else { 9.0 })
    };
    let job = job(&target, "--types bf16 --model Qwen3-30B-A3B --ubatch 512,2048 --levers dispatch --no-grid");
    let (space, tuning) =
        (Space { target: &target, policy: &job.policy }, ModelGpu::new(&target, &time).sweep(&job).tuning);
    let takes_mmf = |point: &str| {
        let point: Point = point.parse().unwrap();
        space.launch(&tuning, &point, space.usual_pick(&point)) == Candidate::of_kernel(Kernel::Mmf)
    };
    assert!(takes_mmf("bf16 2048x768 e128u8b0 uniform n2048"));
    assert!(!takes_mmf("bf16 3072x4096 e64u8b1 uniform n512") && !takes_mmf("bf16 2048x768 e128u8b0 uniform n16384"));
}

#[test]
fn the_longest_patches_that_a_sweep_of_all_types_can_write_are_small() {
    crate::support::patches::assert_the_longest_are_small(&TREE);
}

#[test]
fn a_search_that_resumes_anywhere_repeats_no_sample_and_decides_the_same() {
    let target = target(&TREE, "sm_90");
    let (job, gpu) = (job(&target, TWO_MODELS), ModelGpu::new(&target, &moe_time));
    let whole = gpu.resume(&job, &[]).remove(0);
    for kept in (1..=6).map(|sixth| &whole.log[..whole.log.len() * sixth / 6]) {
        let resumed = gpu.resume(&job, kept).remove(0);
        assert_eq!(resumed.decision.tuning, whole.decision.tuning);
        let before = BTreeSet::from_iter(timed(kept));
        assert!(timed(&resumed.log).iter().all(|trial| trial.2 == Candidate::Stock || !before.contains(trial)));
    }
}

proptest! {
    #![proptest_config(crate::parsers::seeded(12))]

    /// Times are arbitrary but smooth in n: each shape, routing and row has a speed of its own.
    #[test]
    fn no_subset_of_the_patches_slows_a_point_past_the_limit(seed: u64, arch in prop::sample::select(vec!["sm_90", "gfx1100", "sm_61"])) {
        let target = target(&TREE, arch);
        let time = |point: &Point, launch: Candidate, stage| {
            let luck = |words: String| f64::from(blake3::hash(format!("{seed} {words}").as_bytes()).as_bytes()[0]) / 255.0;
            let Some(row) = launch.row() else { return moe_time(point, launch, stage) };
            Some(moe_time(point, launch, stage)? * (0.7 + 0.5 * luck(row.to_string())) * (0.95 + 0.1 * luck(format!("{} {row}", point.with_n(1)))))
        };
        let job = job(&target, TWO_MODELS);
        let (space, tuning) = (Space { target: &target, policy: &job.policy }, ModelGpu::new(&target, &time).sweep(&job).tuning);
        for (point, patches) in job.workload.all_points().into_iter().cartesian_product(tuning.patches().into_iter().powerset().collect_vec()) {
            let us = |tuning: &TypeTuning| time(&point, space.launch(tuning, &point, space.usual_pick(&point)), Stage::Confirm).unwrap();
            prop_assert!(us(&TypeTuning::STOCK) / us(&tuning.only(&patches)) >= 0.9799, "{point} {patches:?}");
        }
        if let Some(rows) = shared_rows(&tuning) {
            prop_assert_eq!(target.widens_padding_gap("q4_K".parse().unwrap(), false, rows), None);
        }
    }
}
