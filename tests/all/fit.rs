//! What the fit promises of all rules together, on invented samples: few, stable, and tried on unseen shapes.

use std::collections::BTreeSet;

use itertools::Itertools;
use mmq_tune::domain::{Block, Candidate, Family, Observation, Point, Resources, Stage, Tuning, shared_rules};
use mmq_tune::journal::Job;
use mmq_tune::levers::{KNOBS, Space};

use crate::rules::{blas_rule, blas_time, has_wide_conversion, moe_time};
use crate::support::model_gpu::{ModelGpu, Swept, TREE, job, rules, target};

fn tuning_of(job: &Job, swept: Vec<Swept>) -> Tuning {
    job.workload.types.iter().copied().zip(swept.into_iter().map(|one| one.decision.tuning)).collect()
}

/// A card on which neighbouring choices differ little, as on a real one.
fn smooth_time(point: &Point, launch: Candidate, stage: Stage) -> Option<f64> {
    let apart = |a: u32, b: f64| (f64::from(a) / b).log2().abs();
    match launch.block() {
        Some(Block { warps, rows }) => {
            Some(0.75 + 0.05 * (apart(warps, f64::from(point.shape.k) / 1500.0) + apart(rows, 4.0)))
        }
        None if launch.is_blas() && point.family() == Family::Dense => {
            Some(0.5 * f64::from(point.n) + if has_wide_conversion(launch) { 150.0 } else { 500.0 })
        }
        None => moe_time(point, launch, stage),
    }
}

#[test]
fn two_sweeps_of_a_noisy_card_differ_in_at_most_one_rule_in_ten() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, "--types Q4_K_M --model Llama-3-8B --model Qwen3-30B-A3B --no-grid");
    let rules_with = |seed: u64| -> BTreeSet<String> {
        let gpu = ModelGpu { noise: 0.01, seed, ..ModelGpu::new(&target, &smooth_time) };
        let tuning = tuning_of(&job, gpu.resume(&job, &[]));
        let of_knobs = KNOBS.iter().flat_map(|knob| {
            shared_rules(&tuning, knob.name)
                .into_iter()
                .map(|one| format!("{} {:?}", knob.describe(&one.rule), one.types))
        });
        of_knobs.collect()
    };
    let (mut all, mut differing) = (0, Vec::new());
    for [first, second] in (0..4).map(rules_with).array_combinations() {
        all += first.len();
        differing.extend(first.difference(&second).cloned());
    }
    assert!(all >= 60 && 10 * differing.len() <= all, "{} of {all}: {differing:#?}", differing.len());
}

#[test]
fn a_rule_names_four_types_at_most_though_every_type_has_a_threshold_of_its_own() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, "--model Llama-3-8B --ubatch 128,512,2048 --levers dispatch --no-grid");
    let place = |point: &Point| job.workload.types.iter().position(|ty| *ty == point.shape.ty).unwrap();
    let time = blas_time(|point| [90.0, 350.0, 1400.0][place(point) % 3]);
    let tuning = tuning_of(&job, ModelGpu::new(&target, &time).resume(&job, &[]));
    let shared = shared_rules(&tuning, mmq_tune::levers::knob_named("mmq-to-blas").unwrap().name);
    assert!(shared.len() > 2, "{shared:?}");
    for one in shared {
        assert!(one.types.len() <= 4 || one.types.len() + 4 >= target.types.len(), "{one:?}");
    }
}

#[test]
fn blas_takes_over_where_it_wins_only_with_the_faster_conversion() {
    let target = target(&TREE, "sm_90");
    let time = |point: &Point, launch: Candidate, stage: Stage| {
        blas_time(|_| if has_wide_conversion(launch) { 200.0 } else { 700.0 })(point, launch, stage)
    };
    let tuning = |levers: &str| {
        let flags = format!("--types q4_K --model Llama-3-8B --ubatch 256,1024 --no-grid --levers {levers}");
        ModelGpu::new(&target, &time).sweep(&job(&target, &flags)).tuning
    };
    assert_eq!(blas_rule(&tuning("dispatch")).unwrap(), "n ≥ 1024");
    let both = tuning("dispatch,dequantize");
    assert_eq!((blas_rule(&both).unwrap().as_str(), rules(&both, "dequantize-wide").len()), ("n ≥ 256", 1));
}

#[test]
fn a_loss_on_an_unseen_shape_narrows_the_rule_and_new_shapes_are_drawn() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, "--types q4_K --model Llama-3-8B --ubatch 512 --levers dispatch");
    let known = job.workload.all_points().into_iter().map(|point| point.shape).collect_vec();
    let sweep = |loses: &(dyn Fn(&Point) -> bool + Sync)| {
        let time = blas_time(|point| if loses(point) { 1e5 } else { 300.0 });
        let Swept { decision, log, .. } = ModelGpu::new(&target, &time).resume(&job, &[]).remove(0);
        let points_of = |one: Observation| if let Observation::Draw(draw) = one { Some(draw.points) } else { None };
        (decision.tuning, log.into_iter().filter_map(points_of).collect_vec())
    };
    let (tuning, draws) = sweep(&|_| false);
    assert_eq!((blas_rule(&tuning).unwrap().as_str(), draws.len()), ("n ≥ 384", 1));
    assert!(draws[0].len() == 20 && draws[0].iter().all(|point| !known.contains(&point.shape)));

    let loses = |point: &Point| !known.contains(&point.shape) && point.shape.k < 2048;
    let (tuning, draws) = sweep(&loses);
    let space = Space { target: &target, policy: &job.policy };
    let takes_blas = |point: &Point| space.launch(&tuning, point, space.usual_pick(point)).is_blas();
    assert!(draws[0].iter().any(loses) && draws.iter().flatten().all_unique());
    assert!(!draws.iter().flatten().any(|point| loses(point) && takes_blas(point)), "{tuning:?}");
    assert!(draws.len() > 1 && draws.last().unwrap().iter().all(takes_blas));
}

#[test]
fn stream_k_fills_the_occupancy_only_where_there_is_enough_work() {
    let target = target(&TREE, "sm_90");
    let time = |point: &Point, launch: Candidate, _: Stage| {
        let Some(row) = launch.row() else { return Some(1e4) };
        let factor = match (row.setting.stream_k_blocks(), point.shape.m) {
            (2, 2048..) => 0.7,
            (2, _) => 1.3,
            _ => 1.0,
        };
        Some(factor * if Some(row.j) == target.stock_row(point).map(|row| row.j) { 100.0 } else { 200.0 })
    };
    let job = job(&target, "--types q4_K --model Llama-3-8B --ubatch 64 --levers table,stream-k --no-grid");
    let gpu = ModelGpu {
        registers: &|_| Resources { registers: 200, spills: 0, code: None },
        ..ModelGpu::new(&target, &time)
    };
    let (space, tuning) = (Space { target: &target, policy: &job.policy }, gpu.sweep(&job).tuning);
    let blocks = |point: &str| {
        let point: Point = point.parse().unwrap();
        space.launch(&tuning, &point, space.usual_pick(&point)).row().unwrap().setting.stream_k_blocks()
    };
    assert_eq!([blocks("q4_K 1024x4096 n64"), blocks("q4_K 14336x4096 n64")], [1, 2], "{tuning:?}");
}
