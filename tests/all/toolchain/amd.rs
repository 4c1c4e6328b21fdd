//! Whole sweeps for gfx1100: the real compiler, harness and worker, over a test runtime whose times are invented.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::support::*;

pub const SMALL: &str = "sweep --types q4_K --levers table --shape m=256,n=32,k=512 --out out";

/// The test runtime, once the harness is in the cache.
static RUNTIME: LazyLock<PathBuf> = LazyLock::new(|| {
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
    tool("build --arch gfx1100 --harness --types q4_K --levers table --shape m=256,n=32,k=512").ok();
    library
});

/// Each test has a TMPDIR, and so GPU locks, of its own.
pub fn on_test_gpu(folder: impl AsRef<Path>, line: &str, environment: &[(&str, &str)]) -> Command {
    let mut command = command(line);
    command
        .current_dir(&folder)
        .env("LD_PRELOAD", &*RUNTIME)
        .env("TMPDIR", folder.as_ref())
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
    let line = "sweep --arch gfx1100 --types q4_K --model Qwen3-30B-A3B --ubatch 16,64,512";
    has(&run(&mut on_test_gpu(&folder, line, &[])).ok().out, &["Test runtime", "mmq-config-rdna3.cuh"]);
    let out = folder.path().join("generated/gfx1100");
    let rows = csv_rows(out.join("results.csv"));
    assert!(
        rows.len() == 21 && rows.iter().all(|row| row["verdict"] == "faster" && row["tuned_row"].starts_with("t64"))
    );
    assert!(csv_rows(out.join("probes.csv")).iter().any(|row| row["tuned_kernel"] == "blas"));
    has(&read(out.join("report.md")), &["## Refused", "gfx1101"]);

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
fn a_tree_that_picks_j_on_the_host_is_swept_with_every_lever() {
    let folder = checkout(NEWEST_TREE);
    let shapes = "--shape m=256,k=512 --shape m=256,k=512,n_mats=32,n_used=4 --ubatch 32,128";
    let line = format!("sweep --llama-cpp . --types q8_0 {shapes} --setting nthreads=64,I=32 --out out");
    run(&mut on_test_gpu(&folder, &line, &[])).ok();
    let report = read(folder.path().join("out/report.md"));
    has(&report, &["ggml 1.0.0", "### Changed rows", "launches through upstream's selector matched"]);
    assert!(!report.contains("unwritten") && !report.contains("Left out"), "{report}");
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

#[test]
fn a_candidate_that_is_wrong_crashes_or_hangs_costs_only_itself() {
    for (fault, words) in
        [("TEST_HIP_WRONG", "unwritten"), ("TEST_HIP_CRASH", "crashed: ROCm error"), ("TEST_HIP_HANG", "hung for 3 s")]
    {
        let folder = scratch();
        has(
            &sweep(&folder, "--timeout 3s --setting nthreads=64,I=32 --setting nthreads=256,I=128", &[(fault, "64")])
                .ok()
                .out,
            &["Nothing changes"],
        );
        has(&read(folder.path().join("out/report.md")), &["J = 32: 64 threads", words]);
        let journal = read(folder.path().join("out/run.jsonl"));
        assert!(journal.lines().any(|line| is_screening(line) && line.contains("t256o1i128j32")));
        assert!(!journal.lines().any(|line| is_screening(line) && line.contains("t64o1i32j32")));
    }
    sweep(scratch(), "", &[("TEST_HIP_WRONG", "128")]).fails(1, &["the unchanged q4_K table left"]);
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

#[test]
fn the_discrete_gpu_is_taken_and_a_wrong_arch_is_refused() {
    let two = ("TEST_HIP_DEVICES", "gfx1036i,gfx1100");
    has(&sweep(scratch(), "--null-test", &[two]).ok().err, &["device 1: Test runtime gfx1100"]);
    has(
        &sweep(scratch(), "--null-test", &[two, ("HIP_VISIBLE_DEVICES", "1")]).ok().err,
        &["device 0: Test runtime gfx1100"],
    );
    sweep(scratch(), "--arch gfx1151", &[two]).fails(1, &["gfx1151 is wanted", "gfx1036, integrated", "gfx1100"]);
    sweep(scratch(), "--arch gfx1100 --device 0", &[two]).fails(1, &["gfx1100 is wanted, but device 0"]);
    sweep(scratch(), "--device 0,1", &[two]).fails(1, &["the chosen devices differ"]);
    sweep(scratch(), "--device 7", &[two]).fails(1, &["no device 7"]);
    sweep(scratch(), "--arch sm_90", &[two]).fails(1, &["sm_90 is wanted, but this machine has"]);
}

#[test]
fn an_override_across_generations_is_refused_and_sysfs_gives_clocks_and_throttling() {
    let folder = scratch();
    let write = |path: &str, text: &str| {
        let path = folder.path().join("sys").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    let silicon = |version: u32| {
        write(
            "class/kfd/kfd/topology/nodes/1/properties",
            &format!("gfx_target_version {version}\nlocation_id 256\ndomain 0\n"),
        )
    };
    for (name, value) in [("freq1_input", "2400000000\n"), ("temp1_input", "99000\n"), ("temp1_crit", "100000\n")] {
        write(&format!("bus/pci/devices/0000:01:00.0/hwmon/hwmon3/{name}"), value);
    }
    let environment = [("HSA_OVERRIDE_GFX_VERSION", "11.0.0"), ("MMQ_TUNE_SYSFS", "sys")];
    silicon(110501);
    sweep(&folder, "", &environment).fails(1, &["HSA_OVERRIDE_GFX_VERSION makes this gfx1151 pass for a gfx1100"]);
    silicon(110002);
    sweep(&folder, "--null-test", &environment).ok();
    has(
        &read(folder.path().join("out/report.md")),
        &["a gfx1102 under HSA", "2400 to 2400 MHz, at up to 99 °C", "the GPU was throttling"],
    );
}
