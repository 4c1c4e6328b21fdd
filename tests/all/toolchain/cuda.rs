//! Whole sweeps for sm_90 on ggml 1.0, where gate and up fuse: the real compiler, harness and worker, over a test
//! runtime whose times are invented.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::support::*;
use crate::support::patches::assert_is_small;

/// The folder of the test runtime, which has the driver's name.
pub static RUNTIME: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = kept("test_cuda");
    std::fs::create_dir_all(&folder).unwrap();
    let mut compiler = Command::new("g++");
    compiler.args(["-std=gnu++17", "-O1", "-shared", "-fPIC", "-static-libstdc++", "-Wl,--exclude-libs,ALL", "-I"]);
    compiler.arg(toolchains().join("cuda-13/targets/x86_64-linux/include"));
    compiler.arg(repository("tests/all/toolchain/support/test_cuda.cpp")).args(["-Wl,-soname,libcuda.so", "-o"]);
    run(compiler.arg(folder.join("libcuda.so"))).ok();
    folder
});

/// Sweeps that start together would each compile it.
static HARNESS: LazyLock<Ran> = LazyLock::new(|| {
    let line = "build --arch sm_90 --harness --stock --types q4_K --no-grid --shape m=256,n=32,k=512 --llama-cpp";
    run(command(line).arg(tree(NEWEST_TREE)).envs(UNOPTIMIZED)).ok()
});

pub fn on_test_cuda(folder: impl AsRef<Path>, line: &str) -> Command {
    LazyLock::force(&HARNESS);
    let mut command = command(line);
    command.current_dir(&folder).env("LD_PRELOAD", RUNTIME.join("libcuda.so")).env("TMPDIR", folder.as_ref());
    command.env_remove("CUDA_VISIBLE_DEVICES").envs(UNOPTIMIZED);
    command
}

#[test]
fn gate_and_up_are_one_point_and_every_lever_for_them_ends_in_a_small_patch() {
    let folder = checkout(NEWEST_TREE);
    let shapes = "--shape m=3072,k=2048,glu=1 --shape m=768,k=2048,n_mats=32,n_used=4,glu=1 --ubatch 32,512";
    let levers = "--levers fused,dispatch,blas-type,dequantize --setting nthreads=128,I=64 --no-grid";
    run(&mut on_test_cuda(&folder, &format!("sweep --llama-cpp . --types q4_K {shapes} {levers} --out out"))).ok();

    let out = folder.path().join("out");
    let rows = csv_rows(out.join("results.csv"));
    let tuned = |op: &str, n: &str| rows.iter().find(|row| row["op"] == op && row["n"] == n).unwrap();
    for row in [tuned("MUL_MAT_GLU", "32"), tuned("MUL_MAT_ID_GLU", "32"), tuned("MUL_MAT_ID_GLU", "512")] {
        assert!(
            row["tuned_fused"] == "true" && row["tuned_row"].starts_with("t128") && row["verdict"] == "faster",
            "{row:?}"
        );
    }
    assert_eq!(tuned("MUL_MAT_GLU", "512")["tuned_blas"], "blas-bf16-x16");
    // The audit has built the patched MMQ, and held what it launches against the rules.
    has(&read(out.join("report.md")), &["launches with all patches applied matched"]);
    for name in ["fused.patch", "dispatch.patch"] {
        assert_is_small(name, &read(out.join(name)));
    }
    tool_in(&folder, "apply out --llama-cpp .").ok();
    tool_in(&folder, "check --llama-cpp .").ok();
}

#[test]
fn a_run_on_the_bundled_sources_is_carried_to_the_newest_tree() {
    let folder = checkout(NEWEST_TREE);
    let workload = "--types q4_K --shape m=1024,k=4096 --ubatch 512,2048 --no-grid";
    tool_in(&folder, &format!("sweep --replay {workload} --levers dispatch --out old")).ok();
    let ran = run(&mut on_test_cuda(&folder, "sweep --from old --llama-cpp . --out new")).ok();
    has(&ran.out, &["of the other run's 1 changes", "dispatch.patch"]);
    tool_in(&folder, "apply old --llama-cpp .").fails(1, &["not those that were measured"]);
    tool_in(&folder, "apply new --llama-cpp .").ok();
}

#[test]
fn an_audit_sees_a_threshold_that_the_tree_does_not_follow_and_an_unknown_kernel_is_an_error() {
    let folder = checkout(NEWEST_TREE);
    let file = |name: &str| folder.path().join(CUDA_DIR).join(name);
    let asks_mmq = "bool ggml_cuda_should_use_mmq(enum ggml_type type, int cc, int64_t ne11, int64_t n_experts) {";
    edit(file("mmq.cu"), asks_mmq, &format!("{asks_mmq}\n    if (ne11 == 2048) {{\n        return true;\n    }}"));
    let (multiplies, first_choice) =
        ("static void ggml_cuda_mul_mat(", "    if (ggml_cuda_should_use_mmq(src0->type, cc, ne11,");
    edit(file("ggml-cuda.cu"), multiplies, &format!("static __global__ void novel() {{}}\n\n{multiplies}"));
    let novel = "    if (ne01 == 640) {\n        novel<<<1, 1, 0, ctx.stream()>>>();\n        return;\n    }\n";
    edit(file("ggml-cuda.cu"), first_choice, &format!("{novel}{first_choice}"));
    let sweep = |m: u32| {
        let workload = format!("--types q4_K --shape m={m},k=2048 --ubatch 512,2048 --no-grid");
        run(&mut on_test_cuda(&folder, &format!("sweep --llama-cpp . {workload} --levers dispatch --out m{m}")))
    };

    has(&sweep(3072).ok().out, &["Nothing changes"]);
    has(&read(folder.path().join("m3072/report.md")), &["the patched tree launched", "n2048, where mmq-tune expects"]);
    sweep(640).fails(1, &["a kernel that mmq-tune does not know"]);
}
