//! `optimize` from end to end: a sweep on the test runtime, real CMake, and llama.cpp's CPU build with invented speeds.

use std::process::Command;

use tempfile::TempDir;

use super::amd::on_test_gpu;
use super::support::*;
use super::verify::{SMALL_MODEL, bench, verify};

const SPEC: &str = r#"
types = "q4_K"
levers = ["table", "dispatch"]
ubatch = [64]
no-grid = true
setting = ["nthreads=64,I=32"]
"#;
const SETTINGS: &str = "--n-cpu-moe 1 -ot 'attn_k=cpu' --flash-attn -ctk Q8_0 -d 8 -c 512";

/// A folder with a tree, `my model.gguf` and a spec for a short sweep.
fn owners_folder() -> TempDir {
    let folder = bench(true);
    let path = |name: &str| folder.path().join(name);
    verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "1000")]).ok();
    let written = std::fs::read_dir(path("cache/models")).unwrap().next().unwrap().unwrap().path();
    std::fs::rename(written, path("my model.gguf")).unwrap();
    std::os::unix::fs::symlink(kept("cache/modules"), path("cache/modules")).unwrap();
    std::fs::write(path("short.toml"), SPEC).unwrap();
    folder
}

fn optimize(folder: &TempDir, flags: &str, environment: &[(&str, &str)]) -> Ran {
    let short = "--llama-cpp 'llama é' --cache cache --spec short.toml --ubatch 16,32,256 --rounds 2 --jobs 2";
    let line = format!("optimize --model 'my model.gguf' --prefix bin {short} {flags}");
    run(on_test_gpu(folder, &line, environment).env("TEST_ONE_CACHE", "1"))
}

/// What the command that `optimize` ends with prints, in a folder whose libraries it must not load.
fn start_server(printed: &str) -> String {
    let downloads = scratch();
    std::fs::write(downloads.path().join("libstdc++.so.6"), "not a library").unwrap();
    run(Command::new("sh").args(["-c", printed.lines().last().unwrap()]).current_dir(&downloads)).ok().out
}

#[test]
fn what_gains_is_installed_and_what_loses_or_is_wrong_is_left_out() {
    let folder = owners_folder();
    let path = |name: &str| folder.path().join(name);
    let listing = || run(Command::new("find").arg(path("llama é")).args(["-printf", "%p %T@\n"])).out;
    let before = listing();

    let gaining = [("TEST_SPEED", "1500"), ("TEST_HOST_SPEED", "1200"), ("TEST_MOST_UBATCH", "128")];
    let first = optimize(&folder, &format!("-- {SETTINGS}"), &gaining).ok();
    has(&first.err, &["should take about", "building stock", "ubatch 256 does not fit"]);
    has(&first.out, &["with table.patch, dispatch.patch", "Prompts at ubatch 16: 1.50x", "Generation: 1.20x"]);
    has(&read(path("arguments")), &["-ctk q8_0 -ot attn_k=CPU;blk\\.(0)\\.ffn_", "-fa 1 -d 8 "]);
    has(&read(path("bin/tuning/report.md")), &["my model, with --n-cpu-moe 1", "mmq-tune verify bin/tuning"]);
    assert_eq!(listing(), before);

    // A second run measures nothing, and leaves the user's files.
    std::fs::write(path("bin/notes.txt"), "mine").unwrap();
    let timed = read(path("order"));
    let second = optimize(&folder, &format!("-- {SETTINGS}"), &gaining).ok();
    assert!(second.out == first.out && !second.err.contains("building") && read(path("order")) == timed);

    std::fs::rename(path("cache"), path("gone")).unwrap();
    let started = start_server(&first.out);
    has(
        &started,
        &["table 1, host 1", "my model.gguf]", "[-ot][attn_k=CPU][--n-cpu-moe][1][-fa][on][-c][512][-ub][16]"],
    );
    std::fs::rename(path("gone"), path("cache")).unwrap();

    // Another model under the same name is not one that was verified.
    std::fs::copy(path("my model.gguf"), path("download")).unwrap();
    std::fs::rename(path("download"), path("my model.gguf")).unwrap();
    let newer_model = [("TEST_SPEED", "1400"), ("TEST_HOST_SPEED", "1200"), ("TEST_MOST_UBATCH", "128")];
    has(&optimize(&folder, &format!("-- {SETTINGS}"), &newer_model).ok().out, &["Prompts at ubatch 16: 1.40x"]);

    // Nor is a build with other options, under other variables, or of a tree that has changed outside ggml.
    for (speed, variable) in [("1300", ("CXXFLAGS", "-DOTHER")), ("1250", ("GGML_CUDA_DISABLE_GRAPHS", "1"))] {
        let other = [("TEST_SPEED", speed), newer_model[1], newer_model[2], variable];
        has(&optimize(&folder, &format!("-- {SETTINGS}"), &other).ok().out, &[&format!("to {speed}.0 tokens")]);
    }
    edit(path("llama é/shim.cpp"), "#include", "// pulled\n#include");
    let pulled = optimize(&folder, &format!("-- {SETTINGS}"), &[&newer_model[..], &[("TEST_HARM", "1")]].concat()).ok();
    has(&pulled.out, &["Left out table.patch: with a cache of iq4_nl without flash attention, it fails"]);
    has(&start_server(&pulled.out), &["table 0, host 1"]);

    // Within 3% of the fastest, the smaller ubatch is the better.
    let slower = optimize(&folder, "-- -t 1", &[("TEST_SPEED", "900"), ("TEST_HOST_SPEED", "1200")]).ok();
    has(&slower.out, &["Left out table.patch: it is slower at pp256, ubatch 16: 0.90x", "Generation: 1.20x"]);
    has(&start_server(&slower.out), &["table 0, host 1", "[-ub][16]"]);

    let wrong =
        optimize(&folder, "-- -t 2", &[("TEST_LOGITS", "1"), ("TEST_HOST_SPEED", "1000"), ("TEST_NOISE", "210")]).ok();
    has(&wrong.out, &["tg128 ran at 1.10x", "more --rounds"]);
    assert!(!slower.out.contains("more --rounds"));
    has(&wrong.out, &["Left out table.patch: its logits differ", "so this is stock llama.cpp"]);
    has(&start_server(&wrong.out), &["table 0, host 0"]);
    assert_eq!(read(path("bin/notes.txt")), "mine");

    std::fs::remove_file(path("bin/llama-cli")).unwrap();
    std::fs::write(path("bin/llama-cli"), "my own build").unwrap();
    optimize(&folder, "", &[]).fails(1, &["has llama-cli, which mmq-tune did not put there"]);
    assert_eq!(read(path("bin/llama-cli")), "my own build");
}

#[test]
fn all_that_is_missing_shows_before_any_long_step() {
    let folder = checkout(NEW_TREE);
    let path = |name: &str| folder.path().join(name);
    let write_model = |name: &str, last: &str| {
        let experts: (&str, &[u64], u32) = ("blk.0.ffn_up_exps.weight", &[256, 256, 8], gguf::Q4_K);
        let last_tensor: (&str, &[u64], u32) =
            (last, if last.contains("exps") { experts.1 } else { &[256, 256] }, gguf::Q4_K);
        let keys = [("x.block_count", 4), ("x.expert_used_count", 2)];
        std::fs::write(path(name), gguf::header(&keys, &[experts, last_tensor])).unwrap();
        // The file has a hole, which counts as its last tensor.
        let bytes = if name == "small.gguf" { 1 << 20 } else { 30 << 30 };
        std::fs::File::options().write(true).open(path(name)).unwrap().set_len(bytes).unwrap();
    };
    write_model("small.gguf", "blk.1.attn_q.weight");
    write_model("dense.gguf", "blk.1.attn_q.weight");
    write_model("moe.gguf", "blk.2.ffn_up_exps.weight");
    let outside = scratch();
    let optimize = |flags: &str, environment: &[(&str, &str)]| {
        let line = format!(
            "optimize --llama-cpp . --jobs 1 --cache {0}/cache --prefix {0}/bin {flags}",
            outside.path().display()
        );
        run(&mut on_test_gpu(&folder, &line, environment))
    };

    optimize("--model Llama-3-8B", &[]).fails(1, &["needs its weights"]);
    optimize("--model small.gguf -- -ngl", &[]).fails(1, &["-ngl needs a value"]);
    optimize("--model moe.gguf", &[]).fails(1, &["30.0 GiB on a GPU that has 24.0 GiB", "`-- --n-cpu-moe 3`"]);
    optimize("--model dense.gguf -- --cpu-moe", &[]).fails(1, &["`-- -ngl N`, to put only N of its 4 layers"]);
    let only_a_shell = scratch();
    for program in ["sh", "nice", "ld", "rm", "sleep"] {
        std::os::unix::fs::symlink(which::which(program).unwrap(), only_a_shell.path().join(program)).unwrap();
    }
    optimize("--model small.gguf", &[("PATH", only_a_shell.path().to_str().unwrap())]).fails(1, &["install cmake"]);
    optimize("--model small.gguf", &[]).fails(1, &["no include/llama.h"]);
    run(Command::new("cp").arg("-r").arg(tree(NEW_TREE).join("include")).arg(folder.path())).ok();
    optimize("--model small.gguf", &[]).fails(1, &["lacks the sources of llama-server"]);
    run(Command::new("cp").arg("-r").arg(repository("tests/all/toolchain/support/llama/.")).arg(folder.path())).ok();
    optimize("--model small.gguf --out run", &[]).fails(1, &["lies within the checkout"]);
    assert!(!outside.path().join("bin").exists() && !path("run").exists());
}
