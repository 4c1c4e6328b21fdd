//! MMVQ's blocks and the crossovers around them, on invented samples.

use itertools::Itertools;
use mmq_tune::domain::{Block, Candidate, Family, Kernel, Point, Stage, TypeTuning, Value, mmvq_can_fuse};

use crate::support::model_gpu::{ModelGpu, TREE, conditions, job, target, values};
use crate::support::*;

const MODELS: &str = "--types q4_K --model Llama-3-8B --model Qwen3-30B-A3B --ubatch 1,2,4,8";

/// Upstream's block takes 10 µs, the best for a point 7 µs, and any other 11 µs. MMQ takes longer.
pub fn with_best(best: impl Fn(&Point) -> Block + Sync) -> impl Fn(&Point, Candidate, Stage) -> Option<f64> + Sync {
    move |point, launch, _| match launch.block() {
        Some(block) => Some(if block == best(point) { 7.0 } else { 11.0 }),
        None => Some(if launch.kernel() == Some(Kernel::Mmvq) { 10.0 } else { 20.0 }),
    }
}

fn sweep(flags: &str, time: &(dyn Fn(&Point, Candidate, Stage) -> Option<f64> + Sync)) -> TypeTuning {
    let target = target(&TREE, "sm_90");
    ModelGpu::new(&target, time).sweep(&job(&target, &format!("{MODELS} {flags}"))).tuning
}

/// Of each of the knob's rules.
fn blocks(tuning: &TypeTuning, knob: &str) -> String {
    values(tuning, knob).iter().map(|Value(warps, rows)| format!("w{warps}r{rows}")).join("; ")
}

#[test]
fn each_n_and_the_experts_kernel_get_their_own_block_also_between_the_users_ubatches() {
    let time = with_best(|point| match (point.n, point.family()) {
        (1, _) => Block { warps: 8, rows: 2 },
        (_, Family::Moe) => Block { warps: 1, rows: 8 },
        (n, _) => Block { warps: 2, rows: if n % 2 == 0 { 4 } else { 1 } },
    });
    let tuning = sweep("--levers mmvq", &time);
    let by_n = (1..=8).map(|n| blocks(&tuning, &format!("mmvq-{n}"))).join(" ");
    assert_eq!(by_n, "w8r2 w2r4 w2r1 w2r4 w2r1 w2r4 w2r1 w2r4");
    assert_eq!(blocks(&tuning, "mmvq-experts"), "w1r8");
}

#[test]
fn a_loss_of_one_type_on_long_rows_bounds_the_rule_that_it_shares() {
    let target = target(&TREE, "sm_90");
    let time = |point: &Point, launch: Candidate, _: Stage| {
        let is_lost = point.shape.k > 16384 && point.shape.ty.name() == "q6_K";
        Some(match launch.block() {
            None if launch.kernel() == Some(Kernel::Mmvq) => 10.0,
            Some(Block { warps: 2, rows: 2 }) if !is_lost => 9.0,
            _ => 11.0,
        })
    };
    let job = job(&target, "--types q6_K,q4_K --model Llama-3-8B --ubatch 1 --levers mmvq");
    let swept = ModelGpu::new(&target, &time).resume(&job, &[]);
    for one in swept {
        assert_eq!(conditions(&one.decision.tuning, "mmvq-1-fused"), ["k ≤ 16384"]);
    }
}

#[test]
fn a_gate_or_a_sum_takes_the_fused_kernel_which_has_a_block_of_its_own() {
    let is_fused = |point: &Point| mmvq_can_fuse(point);
    let tuning =
        sweep("--levers mmvq", &with_best(|point| Block { warps: 2, rows: if is_fused(point) { 2 } else { 4 } }));
    assert_eq!([blocks(&tuning, "mmvq-1"), blocks(&tuning, "mmvq-1-fused")], ["w2r4", "w2r2"]);
}

#[test]
fn short_rows_get_another_block_where_one_for_all_would_lose() {
    let time = with_best(|point| Block { warps: if point.shape.k <= 1024 { 1 } else { 4 }, rows: 4 });
    let tuning = sweep("--levers mmvq", &time);
    assert_eq!(blocks(&tuning, "mmvq-1"), "w4r4; w1r4");
    assert_eq!(conditions(&tuning, "mmvq-1"), ["k ≥ 2048", "k ≤ 1024"]);
}

#[test]
fn the_block_for_generation_suits_the_models_before_the_shapes_that_only_run_prompts() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, "--types q4_K --levers mmvq");
    let in_workload = job.workload.all_points();
    let time = |point: &Point, launch: Candidate, _: Stage| match launch.block() {
        Some(Block { warps: 2, rows: 4 }) => Some(if in_workload.contains(point) { 7.0 } else { 9.0 }),
        Some(Block { warps: 8, rows: 2 }) => Some(if in_workload.contains(point) { 7.5 } else { 7.0 }),
        Some(_) => Some(11.0),
        None => Some(if launch.kernel() == Some(Kernel::Mmvq) { 10.0 } else { 20.0 }),
    };
    let tuning = ModelGpu::new(&target, &time).sweep(&job).tuning;
    assert_eq!(blocks(&tuning, "mmvq-1"), "w2r4");
}

#[test]
fn a_block_runs_only_where_it_ends_with_the_last_row() {
    let target = target(&TREE, "sm_90");
    let job = job(&target, &format!("{MODELS} --levers mmvq --no-grid"));
    let tuning = ModelGpu::new(&target, &with_best(|_| Block { warps: 2, rows: 4 })).sweep(&job).tuning;
    let space = mmq_tune::levers::Space { target: &target, policy: &job.policy };
    let launch = |point: &str| {
        let point: Point = point.parse().unwrap();
        space.launch(&tuning, &point, space.usual_pick(&point)).to_string()
    };
    assert_eq!([launch("q4_K 4100x4096 n1"), launch("q4_K 4102x4096 n1")], ["mmvq-w2r4", "mmvq"]);
}

#[test]
fn a_block_that_is_wrong_on_a_small_ragged_matrix_is_never_chosen() {
    let sound = with_best(|_| Block { warps: 2, rows: 4 });
    let time = |point: &Point, launch: Candidate, stage: Stage| {
        sound(point, launch, stage).filter(|_| launch.block().is_none() || point.shape.m.is_multiple_of(32))
    };
    assert_eq!(blocks(&sweep("--levers mmvq --no-grid", &sound), "mmvq-1"), "w2r4");
    assert_eq!(sweep("--levers mmvq --no-grid", &time), TypeTuning::STOCK);
}

#[test]
fn mmq_takes_over_only_where_it_beats_the_tuned_mmvq() {
    let time = |point: &Point, launch: Candidate, _: Stage| match launch {
        _ if launch.block() == Some(Block { warps: 2, rows: 4 }) => Some(1.6 * f64::from(point.n)),
        Candidate::Kernel(..) => Some(2.4 * f64::from(point.n)),
        _ => Some(if point.is_small_batch() { 9.0 } else { 100.0 }),
    };
    let threshold = |levers: &str| conditions(&sweep(levers, &time), "mmvq-to-mmq").join("; ");
    assert_eq!(threshold("--levers dispatch"), "n ≥ 4");
    assert_eq!(threshold("--levers dispatch,mmvq"), "n ≥ 6");
}

#[test]
fn the_output_matrix_runs_only_small_batches_and_a_sweep_without_those_leaves_mmvq_alone() {
    let plan = |flags: &str| tool(&format!("plan --json --arch sm_90 --types q4_K --model Llama-3-8B {flags}")).json();
    let default = plan("");
    let of_output = default["points"].as_array().unwrap().iter().filter(|point| point["m"] == 128256);
    let runs = of_output.map(|point| format!("{} {}", point["n"], point["kernel"].as_str().unwrap())).collect_vec();
    assert_eq!(runs, ["1 mmvq", "2 mmvq", "4 mmvq", "8 mmvq"]);
    let has_lever = |plan: &serde_json::Value| plan["levers"].as_array().unwrap().contains(&"mmvq".into());
    assert!(has_lever(&default) && !has_lever(&plan("--ubatch 16,512")));

    let target = target(&TREE, "sm_90");
    let job = job(&target, "--types q4_K --model Llama-3-8B --ubatch 1,512");
    let log = ModelGpu::new(&target, &with_best(|_| Block { warps: 1, rows: 1 })).resume(&job, &[]).remove(0).log;
    let at_output = log.iter().filter_map(|one| one.batch()).filter(|batch| batch.point.shape.m == 128256);
    assert_eq!(at_output.map(|batch| batch.point.n).max(), Some(8));
}

#[test]
fn a_type_that_only_mmvq_runs_is_swept_in_small_batches() {
    let plan = tool("plan --json --arch sm_90 --types iq1_m --model Llama-3-8B").json();
    for list in ["points", "grid_points", "held_out_points"] {
        let largest = plan[list].as_array().unwrap().iter().map(|point| point["n"].as_u64().unwrap()).max();
        assert!(largest.unwrap() <= 8, "{list}");
    }
    let target = target(&TREE, "gfx1100");
    let job = job(&target, "--types iq1_m --model Llama-3-8B");
    let tuning = ModelGpu::new(&target, &with_best(|_| Block { warps: 2, rows: 2 })).sweep(&job).tuning;
    assert_eq!(blocks(&tuning, "mmvq-1"), "w2r2");
}
