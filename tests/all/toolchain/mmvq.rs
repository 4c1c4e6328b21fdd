//! `mmvq.patch` and the thresholds of `mmq-few`, against real trees and compilers.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use mmq_tune::domain::{Candidate, Family, Kernel, Point, Stage, Value};
use mmq_tune::upstream::Tree;

use super::cuda::on_test_cuda;
use super::patches::patched;
use super::support::*;
use crate::support::model_gpu::{ModelGpu, conditions, job_on, rules, target, values};
use crate::support::patches::assert_is_small;

/// Leaves MMVQ the kernels of q4_K, which the test's patch tunes, and of q8_0, which it does not.
fn keep_two_types(checkout: &Path) {
    keep_small_batch_kernels(checkout, &["q4_K", "q8_0"]);
}

/// The machine code of each kernel, by its name.
fn machine_code(checkout: &Path, arch: &str) -> BTreeMap<String, Vec<u8>> {
    use object::{Object, ObjectSection};
    let mut compiler = std::process::Command::new(toolchains().join("cuda-13/bin/nvcc"));
    compiler.args([
        "-cubin",
        "-std=c++17",
        "-use_fast_math",
        "-extended-lambda",
        "-Werror=all-warnings",
        "-arch",
        arch,
    ]);
    compiler.args(["-Iggml/include", "-Iggml/src", &format!("{CUDA_DIR}/mmvq.cu"), "-o", "test.cubin"]);
    run(compiler.current_dir(checkout)).ok();
    let bytes = std::fs::read(checkout.join("test.cubin")).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let kernels = file.sections().filter(|section| section.name().unwrap().starts_with(".text._Z"));
    kernels.map(|section| (section.name().unwrap().to_owned(), section.data().unwrap().to_vec())).collect()
}

#[test]
fn the_patch_keeps_upstreams_kernels_and_adds_code_only_for_its_own_gpu_and_types() {
    let (stock, tuned) = (checkout(NEWEST_TREE), patched(NEWEST_TREE, "sm_90"));
    [&stock, &tuned].iter().for_each(|folder| keep_two_types(folder.path()));
    for (arch, is_tuned) in [("sm_90", true), ("sm_89", false)] {
        // The patch gives the kernels more template parameters, and so other names.
        let [before, after] = [&stock, &tuned].map(|folder| machine_code(folder.path(), arch));
        assert!(before.len() > 20 && before.values().all(|code| after.values().contains(code)), "{arch}");
        let added = after.iter().filter(|(_, code)| !before.values().contains(code)).collect_vec();
        assert!(added.iter().all(|(name, _)| name.contains("ggml_type12E")), "{arch}");
        assert_eq!((!added.is_empty(), after.len() > before.len()), (is_tuned, is_tuned), "{arch}");
    }
}

#[test]
fn the_patch_compiles_in_a_build_for_several_gpus_on_trees_of_both_ages() {
    for (version, archs) in [(NEW_TREE, ["sm_90", "sm_80"]), (NEWEST_TREE, ["gfx1100", "gfx942"])] {
        let folder = patched(version, archs[0]);
        keep_two_types(folder.path());
        compile_in_tree(folder.path(), &archs, &["mmvq.cu"]);
    }
}

#[test]
fn a_sweep_for_generation_times_every_block_and_reports_the_bandwidth() {
    let folder = checkout(NEWEST_TREE);
    let shapes = "--shape m=3072,k=2048,glu=1 --shape m=768,k=2048,n_mats=32,n_used=4 --ubatch 1,2 --no-grid";
    let line = format!("sweep --llama-cpp . --types q4_K {shapes} --levers mmvq,dispatch,few --out out");
    has(&run(&mut on_test_cuda(&folder, &line)).ok().out, &["In generation", "of the card's 2048", "mmvq.patch"]);

    let out = folder.path().join("out");
    let rows = csv_rows(out.join("results.csv"));
    let at = |op: &str, n: &str| rows.iter().find(|row| row["op"] == op && row["n"] == n).unwrap();
    let blocks = |op: &str, n: &str| format!("{} {}", at(op, n)["base_block"], at(op, n)["tuned_block"]);
    assert_eq!([blocks("MUL_MAT_GLU", "1"), blocks("MUL_MAT_ID", "2")], ["w4r1 w1r8", "w1r2 w1r8"]);
    // Two matrices of 3072 x 2048 weights, at 144 bytes per 256.
    let [us, gbps] = ["base_us", "base_gbps"].map(|column| at("MUL_MAT_GLU", "1")[column].parse::<f64>().unwrap());
    assert!((us * gbps * 1e3 / (2.0 * 3072.0 * 2048.0 * 144.0 / 256.0) - 1.0).abs() < 1e-3);
    has(
        &read(out.join("report.md")),
        &["## Generation and small batches", "MMVQ for n = 1, fused: 1 warp on 8 rows", "generation.svg"],
    );
    assert_is_small("mmvq.patch", &read(out.join("mmvq.patch")));
    tool_in(&folder, "apply out --llama-cpp .").ok();
    has(&tool_in(&folder, "check --llama-cpp .").ok().out, &["the tree has its rules of mmvq.patch"]);
}

/// MMVQ takes 2 µs per token, `mmq-few` takes `few_us` per group of eight, and MMQ 17 µs.
fn few_time(few_us: f64) -> impl Fn(&Point, Candidate, Stage) -> Option<f64> + Sync {
    move |point, launch, _| match launch {
        Candidate::Kernel(Kernel::Mmvq, _) => Some(2.0 * f64::from(point.n)),
        Candidate::Kernel(..) => Some(few_us * f64::from(point.n.div_ceil(8))),
        _ => Some(if point.n <= 24 { 17.0 } else { 100.0 }),
    }
}

#[test]
fn mmq_few_starts_and_ends_where_it_beats_the_kernels_beside_it() {
    let tree = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let target = target(&tree, "sm_90");
    let models = "--types q4_K --model Llama-3-8B --model Qwen3-30B-A3B --ubatch 1-32*2,24";
    let job = job_on(&tree, &target, &format!("{models} --levers few"));
    let tuning = |few_us: f64| ModelGpu::new(&target, &few_time(few_us)).sweep(&job).tuning;
    let (fast, slow) = (tuning(3.0), tuning(11.0));
    assert_eq!([values(&fast, "few-start"), values(&slow, "few-start")], [[Value(2, 0)], [Value(6, 0)]]);
    assert!(rules(&fast, "few-to-mmq").is_empty());
    for knob in ["few-to-mmq", "moe-few-to-mmq"] {
        assert_eq!(conditions(&slow, knob), ["n ≥ 9"], "{slow:?}");
    }
    // MMQ takes 100 µs past n = 24.
    assert_eq!([conditions(&fast, "few-channels"), conditions(&slow, "few-channels")], [["n ≤ 128"], ["n ≤ 64"]]);
}

#[test]
fn a_block_that_loses_on_few_rows_keeps_off_them_where_mmq_few_takes_the_models_small_matrices() {
    let tree = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let target = target(&tree, "sm_90");
    // In the second case, a bound on k alone would keep the block off every small matrix that is measured.
    for (k, least_k_of_gain) in [(768, 0), (1792, 1536)] {
        let shapes = format!("--shape m=2560,k={k} --shape m=512,k=2048");
        let job = job_on(&tree, &target, &format!("--types q6_K {shapes} --ubatch 4,8 --levers mmvq"));
        let time = |point: &Point, launch: Candidate, _: Stage| {
            let has_four_rows = launch.block().is_some_and(|block| block.rows == 4);
            Some(match (has_four_rows, point.shape.m) {
                (true, ..1024) => 11.0,
                (true, _) if point.shape.k >= least_k_of_gain => 8.0,
                _ => 10.0,
            })
        };
        let tuning = ModelGpu::new(&target, &time).sweep(&job).tuning;
        let space = mmq_tune::levers::Space { target: &target, policy: &job.policy };
        let is_changed = |text: String| {
            let point: Point = text.parse().unwrap();
            space.candidate(&tuning, &point, space.usual_pick(&point)) != Candidate::Stock
        };
        for n in 2..=8 {
            assert!(is_changed(format!("q6_K 2560x{k} n{n}")) && !is_changed(format!("q6_K 576x1536 n{n}")), "{k} {n}");
        }
    }
}

/// The journal is a real one, so this holds our reading of the tree's thresholds against what an H200 ran.
#[test]
fn the_kernel_that_plan_names_is_the_one_that_ran() {
    let tree = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let run = mmq_tune::journal::Run::open(&MEASURED).unwrap();
    let target = mmq_tune::upstream::Target::new(&tree, run.header.card.arch, run.header.card.limits).unwrap();
    let space = mmq_tune::levers::Space { target: &target, policy: &Default::default() };
    let observations = run.by_type.keys().flat_map(|ty| run.observations(*ty));
    let batches = observations.filter_map(|one| one.batch()).filter(|batch| !batch.point.shape.ty.is_float());
    let mut seen = Vec::new();
    for batch in batches {
        let expected = space.usual_pick(&batch.point);
        assert_eq!((expected.kernel, expected.fused), (batch.kernel, batch.fused), "{}", batch.point);
        seen.push((batch.point.family(), batch.kernel));
    }
    for family in [Family::Dense, Family::Moe] {
        let kernels = seen.iter().filter(|(own, _)| *own == family).map(|(_, kernel)| *kernel).sorted().dedup();
        assert_eq!(kernels.collect_vec(), [Kernel::Mmvq, Kernel::Mmq, Kernel::MmqFew]);
    }
}
