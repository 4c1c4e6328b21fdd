//! `verify`, with real CMake, our driver and llama.cpp's CPU build. Speeds are invented, or not looked at.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::amd::{on_test_gpu, sweep};
use super::support::*;

const SHORT: &str =
    "--ubatch 16,32 --prompt 32 --generate 2 --rounds 2 --repetitions 2 --depth 0 --llama-cpp 'llama é' --cache cache";
pub const SMALL_MODEL: &str = "--model granite-3.1-1b-a400m --layers 1";

/// A folder with a run that has a table.patch, and a tree to build.
pub fn bench(llama_bench: bool) -> TempDir {
    let folder = scratch();
    sweep(&folder, "", &[]).ok();
    let root = folder.path().join("llama é");
    std::fs::rename(checkout(NEW_TREE).keep(), &root).unwrap();
    run(Command::new("cp")
        .arg("-r")
        .arg(repository("tests/all/toolchain/support/llama/."))
        .arg(tree(NEW_TREE).join("include"))
        .arg(&root))
    .ok();
    std::fs::copy(root.join(CUDA_DIR).join("mmq-config-rdna3.cuh"), root.join("stock.cuh")).unwrap();
    std::fs::copy(root.join(CUDA_DIR).join("mmq.cu"), root.join("stock.cu")).unwrap();
    if !llama_bench {
        ["tools", "tests"].iter().for_each(|part| std::fs::remove_dir_all(root.join(part)).unwrap());
    }
    folder
}

pub fn verify(folder: impl AsRef<Path>, flags: &str, environment: &[(&str, &str)]) -> Ran {
    verify_with_uses(folder, &format!("--no-uses {flags}"), environment)
}

fn verify_with_uses(folder: impl AsRef<Path>, flags: &str, environment: &[(&str, &str)]) -> Ran {
    run(&mut on_test_gpu(folder, &format!("verify out {SHORT} {flags}"), environment))
}

fn last_record(folder: &TempDir) -> serde_json::Value {
    serde_json::from_str(read(folder.path().join("out/run.jsonl")).lines().last().unwrap()).unwrap()
}

#[test]
fn llama_bench_decides_the_verdict_and_the_report_leads_with_it() {
    let folder = bench(true);
    let (report, tree) = (|| read(folder.path().join("out/report.md")), folder.path().join("llama é"));
    let listing = || run(Command::new("find").arg(&tree).args(["-printf", "%p %T@\n"])).out;
    let before = listing();

    has(&verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "1500")]).ok().out, &["1.50x (1.50 to 1.50)", "faster", "tg2"]);
    assert_eq!(listing(), before);
    assert_eq!(read(folder.path().join("order")).replace('\n', ""), "00111100");
    has(&read(folder.path().join("arguments")), &["-ub 16,32 -r 2 "]);
    let text = report();
    has(
        &text,
        &["(random weights, 1 of 24 layers) | 1.50x | 1.00x | 1.00x |", "by llama-bench", "mmq-tune verify out"],
    );
    assert!(text.find("## Tokens per second").unwrap() < text.find("## Matmul speedup").unwrap());
    assert!(!text.contains("Warning") && folder.path().join("out/tokens.svg").exists());

    has(&text, &["| Best ubatch |", "| 16 |\n"]);

    // Both programs see the Radeon alone, since llama.cpp would not count the integrated GPU before it.
    let desktop = [("TEST_HIP_DEVICES", "gfx1100,gfx1036i,gfx1100"), ("CUDA_VISIBLE_DEVICES", "1,2")];
    verify(&folder, SMALL_MODEL, &[&desktop[..], &[("TEST_SPEED", "1500")]].concat()).ok();
    has(&read(folder.path().join("arguments")), &["HIP_VISIBLE_DEVICES=2 ", "-mg 0 "]);

    // A checkout that has the patches already gives the same two builds.
    tool_in(&folder, "apply out --llama-cpp 'llama é'").ok();
    let slower = verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "900")]).fails(1, &["slower at pp32, ubatch 16: 0.90x"]);
    assert!(!slower.err.contains("building"), "{}", slower.err);
    has(&report(), &["**Warning: granite-3.1-1b-a400m", "slower at pp32, ubatch 16"]);
    assert!(!report().contains("1.50x (1.50"));
    verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "995")]).ok();

    for wrong in ["1", "nan"] {
        verify(&folder, SMALL_MODEL, &[("TEST_LOGITS", wrong)]).fails(1, &["logits differ"]);
        has(&report(), &["**Warning: granite", "logits differ", "It was not timed"]);
    }
    verify(&folder, &format!("{SMALL_MODEL} --tolerance 0.9"), &[("TEST_LOGITS", "1"), ("TEST_SPEED", "1000")]).ok();

    // llama-bench splits its arguments at commas.
    let written = std::fs::read_dir(folder.path().join("cache/models")).unwrap().next().unwrap().unwrap().path();
    let mut split = Command::new(toolchains().join("llama-cpu/bin/llama-gguf-split"));
    run(split.args(["--split-max-tensors", "8"]).arg(written).arg("a,b").current_dir(&folder)).ok();
    verify(&folder, "--model a,b-00002-of-00002.gguf", &[("TEST_SPEED", "1000")]).ok();

    tool_in(&folder, "emit out --min-gain 99").ok();
    has(&report(), &["`verify` ran on others"]);
    assert!(!report().contains("## Tokens per second") && !folder.path().join("out/tokens.svg").exists());
    verify(&folder, SMALL_MODEL, &[]).fails(1, &["nothing to verify"]);
}

#[test]
fn generation_is_timed_at_a_depth_with_a_quantized_cache_too() {
    let folder = bench(true);
    let at_depth = |flags: &str, speed: &str| {
        let line = format!("verify out {} --no-uses {SMALL_MODEL} {flags}", SHORT.replace("--depth 0", "--depth 48"));
        run(&mut on_test_gpu(&folder, &line, &[("TEST_SPEED", "1000"), ("TEST_DEEP_SPEED", speed)]))
    };
    at_depth("", "800").fails(1, &["slower at tg2 @ d48, q8_0 cache: 0.80x"]);
    has(&read(folder.path().join("arguments")), &["-ctk q8_0 -ctv q8_0 -fa 1 -d 48 "]);
    has(&at_depth("-- -ctk q4_0 -c 34", "1250").ok().out, &["tg2 @ d32, q4_0 and f16 cache", "1.25x"]);
    has(&read(folder.path().join("out/report.md")), &["| Generation | Generation @ d48, q8_0 cache |"]);
}

#[test]
fn several_types_and_mixes_give_a_table_of_tokens_per_second() {
    let folder = bench(true);
    let flags = "--model granite-3.1-1b-a400m=q4_k_m --model granite-3.1-1b-a400m --layers 4 --types q4_K,Q4_K";
    verify(&folder, flags, &[("TEST_SPEED", "1500")]).ok();
    let report = read(folder.path().join("out/report.md")).replace('\u{a0}', " ");
    let row = |ty: &str| format!("| granite-3.1-1b-a400m {ty} (random weights, 4 of 24 layers) | 1000 → 1500 |");
    has(
        &report,
        &["| Tokens per second, stock → patched | ub 16 | ub 32 | Generation |", &row("Q4_K_M"), &row("q4_K")],
    );

    let written = std::fs::read_dir(folder.path().join("cache/models")).unwrap().map(|entry| entry.unwrap().path());
    let [mix, _] = <[_; 2]>::try_from(itertools::sorted(written).collect::<Vec<_>>()).unwrap();
    let tensors = mmq_tune::workload::gguf::Header::read(&mix).unwrap().tensors;
    let in_q6_k = tensors.iter().filter(|tensor| tensor.type_id == gguf::Q6_K).map(|tensor| tensor.name.as_str());
    let of_layers = ["blk.2.attn_v", "blk.2.ffn_down_exps", "blk.3.attn_v", "blk.3.ffn_down_exps"];
    assert!(in_q6_k.map(|name| name.trim_end_matches(".weight")).eq(["output"].into_iter().chain(of_layers)));
    // A sixth of the layers has a sixth of the 49,155 tokens.
    assert!(tensors.iter().any(|tensor| tensor.name == "output.weight" && tensor.dimensions == [1024, 8195]));
    tool_in(&folder, "cache clear --cache cache").ok();
    assert!(!mix.exists());
}

#[test]
fn patches_that_are_not_todays_decision_are_measured_as_they_are_and_their_report_gets_the_results() {
    let folder = bench(true);
    let path = |name: &str| folder.path().join("out").join(name);
    edit(path("table.patch"), "\n+    CASE", "\n+    /* another fit */ CASE");
    edit(path("report.md"), "## Plots", "## Plots of another release");
    std::fs::write(path("run.jsonl.zst"), zstd::encode_all(read(path("run.jsonl")).as_bytes(), 3).unwrap()).unwrap();
    std::fs::remove_file(path("run.jsonl")).unwrap();
    let patch = read(path("table.patch"));

    verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "900")]).fails(1, &["slower"]);
    has(&read(path("report.md"))[..400], &["**Warning: granite"]);
    has(&verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "1500")]).ok().out, &["Wrote out/report.md"]);
    run(command("cost out").current_dir(&folder).envs(UNOPTIMIZED)).ok();
    let report = read(path("report.md"));
    has(&report, &["| 1.50x |", "## Cost of each patch", "## Plots of another release", "mmq-tune verify out"]);
    assert!(!report.contains("Warning") && !report.contains("- Tokens per second of whole models"), "{report}");
    assert_eq!((report.matches("## Tokens per second").count(), read(path("table.patch"))), (1, patch));

    // The plot is known as ours, and goes with the report that shows it.
    has(&tool_in(&folder, "emit out").ok().err, &["the verification of granite", "the cost of table.patch"]);
    assert!(path("earlier-1/tokens.svg").exists() && !path("tokens.svg").exists());
}

#[test]
fn the_trees_own_tests_and_a_text_give_the_evidence_that_reviewers_ask_for() {
    let folder = bench(true);
    let (report, speed) = (|| read(folder.path().join("out/report.md")), ("TEST_SPEED", "1000"));
    verify(&folder, SMALL_MODEL, &[speed, ("TEST_OPS_PASSED", "crash")])
        .fails(1, &["did not finish a test on the GPU"]);
    let failure = ["2 of 12 tests of test-backend-ops fail, such as MUL_MAT(type_a=q4_K,m=16,n=1)"];
    verify(&folder, SMALL_MODEL, &[speed, ("TEST_OPS_PASSED", "10")]).fails(1, &failure);
    has(&report(), &["**Warning: granite", "2 of 12 tests"]);
    has(&verify(&folder, SMALL_MODEL, &[speed]).ok().out, &["passes 12 of its 12 tests of matmuls in q4_K"]);
    let ops = || read(folder.path().join("ops"));
    has(&ops(), &["test -o MUL_MAT,MUL_MAT_ID,MUL_MAT_FUSION -p type(_a)?=(q4_K)(,|$)"]);

    let written = std::fs::read_dir(folder.path().join("cache/models")).unwrap().next().unwrap().unwrap().path();
    std::fs::rename(written, folder.path().join("real.gguf")).unwrap();
    let with_text = |words: usize, flags: &str| {
        std::fs::write(folder.path().join("a*.txt"), "word ".repeat(words)).unwrap();
        verify(&folder, &format!("{flags} --text 'a*.txt' --tolerance 0.9"), &[speed, ("TEST_LOGITS", "1")])
    };
    with_text(2000, SMALL_MODEL).fails(1, &["--text needs a model with real weights"]);
    with_text(10, "--model real.gguf").fails(1, &["has fewer than 1024 tokens"]);
    with_text(2000, "--model real.gguf").ok();
    has(&report(), &["passes 12 of its 12", "on a\\*.txt", "7.2500 against stock's 7.1250", "is 0.001500", "in 98.5%"]);
    // A build that has passed is not tested again.
    assert_eq!(ops().lines().count(), 3);
}

#[test]
fn an_abort_other_logits_or_too_much_memory_in_an_unusual_use_fail_the_patches() {
    let folder = bench(true);
    let (report, speed) = (|| read(folder.path().join("out/report.md")), ("TEST_SPEED", "1000"));
    let faults = [
        "with all logits, it takes 600 MiB more than stock, above 512 MiB",
        "with a LoRA, its logits differ",
        "with a cache of iq4_nl without flash attention, it fails where stock does not: ggml-cuda.cu:1: GGML_ASSERT",
    ];
    let harmful = verify_with_uses(&folder, SMALL_MODEL, &[speed, ("TEST_HARM", "1")]).fails(1, &faults);
    // There are no two GPUs here.
    has(&harmful.out, &["19 of 22 unusual uses pass, and stock cannot run 1 more", "shows too few devices"]);
    has(
        &report(),
        &["**Warning: granite", "| all logits | fails |", "| 0 | 600 |", "| MLA without flash attention | passes |"],
    );
    assert!(!read(folder.path().join("out/run.jsonl")).contains("someone"));

    let sound = verify_with_uses(&folder, SMALL_MODEL, &[speed]).ok();
    has(&sound.out, &["22 of 22 unusual uses pass"]);
    let again = verify_with_uses(&folder, SMALL_MODEL, &[speed]).ok();
    assert!(sound.err.contains("trying the unusual uses") && !again.err.contains("trying the unusual uses"));
}

#[test]
fn the_driver_times_a_file_and_an_interrupted_build_resumes() {
    let folder = bench(false);
    let shim = folder.path().join("llama é/shim.cpp");
    let whole = read(&shim);
    std::fs::write(&shim, format!("#if PATCHED\n#error not today\n#endif\n{whole}")).unwrap();
    verify(&folder, SMALL_MODEL, &[]).fails(1, &["cannot build patched llama.cpp", "not today", "build.log"]);
    let object = || run(Command::new("find").arg(folder.path()).args(["-name", "driver.cpp.o", "-printf", "%T@"])).out;
    let compiled = object();
    std::fs::write(&shim, whole).unwrap();
    let without_gpu = verify(&folder, SMALL_MODEL, &[("TEST_NO_GPU", "1")]).fails(1, &["finds no GPU"]);
    assert!(!without_gpu.err.contains("the GPU is out of memory"), "{}", without_gpu.err);
    assert!(!compiled.is_empty() && object() == compiled);

    let written = std::fs::read_dir(folder.path().join("cache/models")).unwrap().next().unwrap().unwrap().path();
    std::fs::rename(written, folder.path().join("<b>a|b.gguf")).unwrap();
    verify(&folder, "--model '<b>a|b.gguf'", &[]);
    let record = &last_record(&folder)["verified"];
    assert_eq!((&record["llama_bench"], &record["logits"]["error"]), (&false.into(), &0.0.into()));
    assert_eq!(
        record["tests"]
            .as_array()
            .unwrap()
            .iter()
            .map(|test| test["patched"].as_array().unwrap().len())
            .collect::<Vec<_>>(),
        [2; 3]
    );
    has(&read(folder.path().join("out/report.md")), &["| &lt;b&gt;a\\|b |"]);
    has(&read(folder.path().join("out/tokens.svg")), &["&lt;b&gt;a|b"]);

    has(&tool_in(&folder, "cache --cache cache").ok().out, &["builds/gfx1100-"]);
    std::fs::write(folder.path().join("cache/models/mine.gguf"), "").unwrap();
    tool_in(&folder, "cache clear --cache cache").ok();
    assert!(tool_in(&folder, "cache list --cache cache").ok().out.starts_with("0 B in"));
    assert!(folder.path().join("cache/models/mine.gguf").exists());
}

#[test]
fn mistakes_show_before_anything_is_built() {
    let folder = scratch();
    tool_in(&folder, &format!("emit {} --levers moe-width --out out", REPLAYED.display())).ok();
    let verify = |flags: &str| tool_in(&folder, &format!("verify out --cache cache {flags}"));
    verify("--model Lama-3-8B").fails(2, &["did you mean `Llama-3-8B`"]);
    verify("--model none.gguf").fails(1, &["cannot open none.gguf"]);
    let tensors: [(&str, &[u64], u32); 1] = [("blk.0.attn_q.weight", &[256, 256], gguf::Q4_K)];
    std::fs::write(folder.path().join("cut.gguf"), gguf::header(&[], &tensors)).unwrap();
    verify("--model cut.gguf").fails(1, &["cut.gguf ends before its weights do"]);
    verify("--model Llama-3-8B --type q2_K").fails(2, &["unknown type `q2_K`"]);
    verify("--model Llama-3-8B=q2_K").fails(2, &["unknown type `q2_K`"]);
    verify("--model Qwen3.6-27B --layers 2").fails(1, &["needs 4 layers"]);
    verify("--model Llama-3-8B --prompt 1").fails(1, &["raise --prompt"]);
    verify("--model Llama-3-8B -- --port 80").fails(2, &["unknown setting `--port`", "when you start llama-server"]);
    verify("--model Llama-3-8B -- -d 512").fails(1, &["-d needs llama-bench"]);
    verify("--model Llama-3-8B --only dispatch").fails(1, &["nothing to verify"]);
    let ggml = checkout(NEW_TREE);
    verify(&format!("--model Llama-3-8B --llama-cpp {}", ggml.path().display())).fails(1, &["no include/llama.h"]);
    verify("--model Llama-3-8B").fails(1, &["the run is for sm_90"]);
    std::fs::write(folder.path().join("out/tokens.svg"), "mine").unwrap();
    verify("--model Llama-3-8B").fails(1, &["has tokens.svg,"]);
    assert!(!folder.path().join("cache").exists());
}

#[test]
fn a_later_build_starts_the_new_and_the_slowest_kernels_first() {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    let project = "cmake_minimum_required(VERSION 3.14)\nproject(tree C)\nadd_subdirectory(kernels)\n";
    std::fs::write(path("CMakeLists.txt"), project).unwrap();
    std::fs::create_dir(path("kernels")).unwrap();
    std::fs::write(path("kernels/CMakeLists.txt"), "file(GLOB ALL *.c)\nadd_library(ggml-cuda ${ALL})\n").unwrap();
    let order_of = |names: &[&str]| -> String {
        names.iter().for_each(|name| std::fs::write(path(&format!("kernels/{name}.c")), "").unwrap());
        let ours = repository("kernels/verify/slowest-first.cmake");
        let include = format!("-DCMAKE_PROJECT_INCLUDE={}", ours.display());
        run(Command::new("cmake").args(["-GNinja", "-Bbuild", &include]).current_dir(&folder)).ok();
        let built = run(Command::new("ninja").args(["-Cbuild", "-j1"]).current_dir(&folder)).ok().out;
        built.lines().filter_map(|line| line.strip_suffix(".c.o")?.chars().last()).collect()
    };
    assert_eq!(order_of(&["a", "b", "c"]), "abc");

    let mut log = read(path("build/.ninja_log"));
    for (name, times) in [("a", "0\t900"), ("b", "900\t11000"), ("c", "11000\t11050")] {
        let step = regex::Regex::new(&format!(r"(?m)^\d+\t\d+(\t.*/{name}\.c\.o\t)")).unwrap();
        log = step.replace(&log, format!("{times}$1")).into_owned();
    }
    std::fs::write(path("build/.ninja_log"), log).unwrap();
    std::fs::remove_dir_all(path("build/kernels")).unwrap();
    assert_eq!(order_of(&["d"]), "dbac");
}
