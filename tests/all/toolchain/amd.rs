//! Whole sweeps for gfx1100: the real compiler, harness and worker, over a test runtime whose times are invented.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::support::*;

pub const SMALL: &str = "sweep --types q4_K --levers table --no-grid --shape m=256,n=32,k=512 --out out";

pub static RUNTIME: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = kept("test_hip.so");
    let mut compiler = Command::new("g++");
    compiler.args([
        "-std=gnu++17",
        "-O1",
        "-shared",
        "-fPIC",
        "-D__HIP_PLATFORM_AMD__",
        "-static-libstdc++",
        "-Wl,--exclude-libs,ALL",
        "-I",
    ]);
    run(compiler
        .arg(toolchains().join("rocm/include"))
        .arg(repository("tests/all/toolchain/support/test_hip.cpp"))
        .arg("-o")
        .arg(&library))
    .ok();
    library
});

static HARNESS: LazyLock<Ran> = LazyLock::new(|| {
    let line = "build --arch gfx1100 --harness --types q4_K --levers table --no-grid --shape m=256,n=32,k=512";
    run(command(line).envs(UNOPTIMIZED)).ok()
});

/// Each test has a TMPDIR, and so GPU locks, of its own.
pub fn on_test_gpu(folder: impl AsRef<Path>, line: &str, environment: &[(&str, &str)]) -> Command {
    LazyLock::force(&HARNESS);
    let mut command = command(line);
    command
        .current_dir(&folder)
        .env("LD_PRELOAD", &*RUNTIME)
        .env("TMPDIR", folder.as_ref())
        // llama.cpp's CPU threads would spin while they wait for a core.
        .env("OMP_THREAD_LIMIT", "1")
        .envs(UNOPTIMIZED)
        .envs(environment.iter().copied());
    command
}

pub fn is_screening(line: &str) -> bool {
    line.starts_with("{\"at\"") && !line.contains("\"stage\"")
}

pub fn sweep(folder: impl AsRef<Path>, flags: &str, environment: &[(&str, &str)]) -> Ran {
    run(&mut on_test_gpu(&folder, &format!("{SMALL} {flags}"), environment))
}

#[test]
fn a_whole_sweep_ends_in_a_table_that_compiles_in_the_tree_and_passes_check() {
    let folder = scratch();
    let line = "sweep --arch gfx1100 --types q4_K --model Qwen3-30B-A3B --ubatch 16,64,512 --no-grid";
    has(&run(&mut on_test_gpu(&folder, line, &[])).ok().out, &["Test runtime", "mmq-config-rdna3.cuh"]);
    let out = folder.path().join("generated/gfx1100");
    let rows = csv_rows(out.join("results.csv"));
    assert_eq!(rows.len(), 27);
    for row in rows {
        assert!(row["verdict"] == "faster" && row["tuned_row"].starts_with("t64"), "{row:?}");
    }
    has(&read(out.join("run.jsonl")), &["\"blas-bf16-v8\":[", "\"blas-bf16-x16\":["]);
    has(&read(out.join("report.md")), &["Other gfx1100 cards and gfx1101"]);

    let (tree, table) = (checkout(NEW_TREE), "mmq-config-rdna3.cuh");
    git_apply(&tree, out.join("table.patch"));
    assert_eq!(read(tree.path().join(CUDA_DIR).join(table)), read(out.join(table)));
    assert_eq!(read(out.join("table.patch")).matches("diff --git").count(), 1);
    tool_in(&tree, "check --llama-cpp .").ok();
    compile_in_tree(tree.path(), &["gfx1100"], &["template-instances/mmq-instance-q4_k.cu"]);

    let journal = read(out.join("run.jsonl"));
    has(&run(&mut on_test_gpu(&folder, line, &[])).ok().err, &["1 of 1 types are in the journal"]);
    assert_eq!(read(out.join("run.jsonl")), journal);
}

/// The test runtime calls a launch wrong if its tiles were cut for another J.
#[test]
fn a_tree_that_picks_j_on_the_host_is_swept_with_every_lever_and_rocm_7() {
    let folder = checkout(NEWEST_TREE);
    let shapes = "--shape m=256,k=512 --shape m=256,k=512,n_mats=32,n_used=4 --ubatch 32,128";
    let line = format!("sweep --llama-cpp . --types q8_0 {shapes} --setting nthreads=64,I=32 --no-grid --out out");
    run(on_test_gpu(&folder, &line, &[]).env("ROCM_PATH", toolchains().join("rocm-7"))).ok();
    let report = read(folder.path().join("out/report.md"));
    has(&report, &["ggml 1.0.0", "HIP 7.", "### Changed rows", "launches with all patches applied matched"]);
    assert!(!["unwritten", "crashed", "Left out"].iter().any(|word| report.contains(word)), "{report}");
    let rows = csv_rows(folder.path().join("out/results.csv"));
    assert!(rows.len() == 6 && rows.iter().all(|row| row["verdict"] == "faster"), "{rows:?}");
    tool_in(&folder, "apply out --llama-cpp .").ok();
    tool_in(&folder, "check --llama-cpp .").ok();
}

#[test]
fn stock_under_two_names_changes_nothing_and_is_not_compiled_again() {
    let folder = scratch();
    // Compilers run under `nice`.
    let nice = folder.path().join("nice");
    std::fs::write(&nice, "#!/bin/sh\ncase $* in *table.cu*) exit 1 ;; esac\nexec \"$@\"\n").unwrap();
    run(Command::new("chmod").arg("+x").arg(nice)).ok();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    has(&sweep(&folder, "--null-test", &[("PATH", &path)]).ok().out, &["Nothing changes"]);
    has(&read(folder.path().join("out/run.jsonl")), &["t128o2i64j32"]);
    assert_eq!(
        read(folder.path().join("out/mmq-config-rdna3.cuh")),
        read(tree(NEW_TREE).join(CUDA_DIR).join("mmq-config-rdna3.cuh"))
    );
}

/// The test runtime gives stock 2 µs to quantize and 5.98 µs to multiply, and an event that flushes the caches 50 µs.
#[test]
fn the_time_of_an_operation_is_that_of_its_kernels_alone() {
    let folder = scratch();
    sweep(&folder, "", &[]).ok();
    let us: f64 = csv_rows(folder.path().join("out/results.csv"))[0]["base_us"].parse().unwrap();
    assert!((us - 7.98).abs() < 0.08, "{us}");
}

#[test]
fn a_point_that_does_not_fit_the_memory_is_skipped_and_named() {
    let folder = scratch();
    has(
        &sweep(&folder, "--max-memory 1GB --shape m=65536,n=32,k=32768", &[]).ok().err,
        &["skipped 1 points", "too little GPU memory"],
    );
    has(&read(folder.path().join("out/report.md")), &["m=65536", "too little GPU memory"]);
    assert_eq!(csv_rows(folder.path().join("out/results.csv")).len(), 1);
    sweep(scratch(), "--max-memory 1MB", &[]).fails(1, &["too little GPU memory"]);
}
