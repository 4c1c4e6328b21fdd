//! `refine`: from end to end on a toy kernel that invents its time, and our own knobs with the real compilers.

use std::process::Command;

use itertools::Itertools;
use mmq_tune::domain::{Call, CallRule, ModelKnob, QuantType, Span};
use mmq_tune::levers::model_knobs::{self, KnobList};
use mmq_tune::upstream::Tree;
use mmq_tune::upstream::edit::Edited;
use tempfile::TempDir;

use super::amd::on_test_gpu;
use super::support::*;
use super::verify::{SMALL_MODEL, bench, verify};

const TOY_KNOBS: &str = r#"
[knob.columns]
file = "ggml/src/ggml-cuda/toy.cu"
find = "toy_columns = 4"
try = ["toy_columns = 8", "toy_columns = 16", "toy_columns = oops", "toy_columns = 2"]

[knob."other-way"]
file = "toy.cu"
function = "takes_other_way"
above = "return false;"
operation = "flash_attn_ext"
kinds = { cache = "cache" }
sizes = { tokens = "tokens", cells = "cells" }
try = ["return true;"]
"#;

pub fn toy_bench() -> TempDir {
    let folder = bench(true);
    let kernels = folder.path().join("llama é").join(CUDA_DIR);
    run(Command::new("cp").arg("-r").arg(repository("tests/all/toolchain/support/toy/.")).arg(kernels)).ok();
    std::fs::write(folder.path().join("toy.toml"), TOY_KNOBS).unwrap();
    folder
}

fn refine(folder: &TempDir, flags: &str, environment: &[(&str, &str)]) -> Ran {
    let line = format!("refine out {SMALL_MODEL} --llama-cpp 'llama é' --cache cache --knobs toy.toml {flags}");
    run(&mut on_test_gpu(folder, &line, environment))
}

#[test]
fn a_users_knobs_are_tuned_where_they_gain_and_refused_where_they_fail() {
    let folder = toy_bench();
    let path = |name: &str| folder.path().join(name);
    let small_card = [("TEST_MOST_CONTEXT", "5000")];
    let first = refine(&folder, "--depth 2048,4096,8192", &small_card).ok();
    has(
        &first.out,
        &[
            "`toy_columns = 8` changes the logits",
            "`toy_columns = 16` crashed",
            "`toy_columns = oops` does not compile",
            "columns: 1 rule(s) in knobs.patch",
            "at depth 8192 with a cache of q8_0 on, where it crashed: CUDA error: out of memory",
            "2.00x",
        ],
    );
    let rule = "+    if (cache == GGML_TYPE_Q8_0 && cells >= 2304 && tokens <= 2) {\n+        return true;\n+    }\n";
    let patch = read(path("out/knobs.patch"));
    has(&patch, &["+constexpr int toy_columns = 2;", rule]);
    has(&read(path("out/report.md")), &["## Tuned on whole models", "changes the logits", "mmq-tune refine out"]);

    // It resumes, and all that follows the journal is a function of it.
    let journal = read(path("out/run.jsonl"));
    let again = refine(&folder, "--depth 2048,4096,8192", &small_card).ok();
    assert!(again.out == first.out && !again.err.contains("screening") && read(path("out/run.jsonl")) == journal);
    tool_in(&folder, "emit out --llama-cpp 'llama é' --only knobs --out alone").ok();
    assert!(read(path("alone/knobs.patch")) == patch && !path("alone/table.patch").exists());

    // A knob that names no operation may touch any.
    has(&verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "1000")]).ok().out, &["of every operation"]);
    assert_eq!(read(path("ops")), "test\n");

    tool_in(&folder, "apply out --llama-cpp 'llama é'").ok();
    let toy = path("llama é").join(CUDA_DIR).join("toy.cu");
    has(&read(&toy), &["toy_columns = 2;"]);
    tool_in(&folder, "apply out --llama-cpp 'llama é' --revert").ok();

    // Beside patches that were edited, and with fewer knobs.
    edit(path("out/table.patch"), "\n+    CASE", "\n+    /* mine */ CASE");
    std::fs::write(path("toy.toml"), &TOY_KNOBS[TOY_KNOBS.find("[knob.\"other").unwrap()..]).unwrap();
    refine(&folder, "-- -d 4096 -ctk q8_0 -ctv q8_0", &[]).ok();
    assert!(read(path("out/table.patch")).contains("mine") && !read(path("out/knobs.patch")).contains("columns = 2"));
    verify(&folder, SMALL_MODEL, &[("TEST_SPEED", "1000")]).ok();
    has(&read(path("ops")), &["test -o MUL_MAT,", "test -o FLASH_ATTN_EXT\n"]);

    edit(&toy, "? 1000 : 800", "? 1001 : 800");
    tool_in(&folder, "apply out --llama-cpp 'llama é'").fails(1, &["not those that were measured", "toy.cu"]);
}

#[test]
fn the_manuals_knob_fits_the_newest_tree_and_compiles() {
    let (folder, manual) = (checkout(NEWEST_TREE), read(repository("docs/knobs.md")));
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(folder.path().join("knobs.toml"), example).unwrap();
    let checked = tool_in(&folder, "check --llama-cpp . --knobs knobs.toml").ok();
    has(&checked.out, &["sm_90: refine has these knobs: attention-kernel (3 values)", "delta-columns (2 values)"]);

    let tree = Tree::open(Some(folder.path())).unwrap();
    let list = KnobList::new(&[], Some(&folder.path().join("knobs.toml"))).unwrap();
    let [knob] = &list.offered(&tree, "sm_90".parse().unwrap()).knobs[..] else { panic!("not one knob") };
    compile_rules(knob, &knob.everywhere(0, [vec![]].into()), "sm_90", &["sm_90"], None);
}

/// A call of each of our knobs, as its probe would tell it on the newest tree.
fn usual_call(knob: &ModelKnob, arch: &str) -> Call {
    let stages = if arch.starts_with("gfx") { 1 } else { 2 };
    let kind = match knob.name.as_str() {
        "attention-kernel" => "128 GGML_TYPE_Q8_0 GGML_TYPE_Q8_0".to_owned(),
        "attention-mma-rows" => format!("128 128 true 64 64 64 64 32 {stages} 128 2"),
        "attention-tile-rows" => "128 128 64 64 8 128 4".to_owned(),
        "mmvq-prefetch" => "GGML_TYPE_Q4_K".to_owned(),
        "norm-rope-threads" => "128".to_owned(),
        _ => String::new(),
    };
    Call { kind: kind.split_whitespace().map(str::to_owned).collect(), sizes: vec![4; knob.sizes.len()] }
}

/// Also says, as CMake would, that attention is compiled for every pair of cache types.
fn write_changes(folder: &TempDir, source: &Edited) {
    let types = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F8_E4M3"];
    let pairs =
        types.iter().cartesian_product(types).map(|(keys, values)| format!("#define GGML_CUDA_FA_{keys}_{values} 1\n"));
    let defines: String = pairs.collect();
    for (name, text) in &source.changed {
        let start = if name == "unit.cu" { defines.as_str() } else { "" };
        std::fs::write(folder.path().join(CUDA_DIR).join(name), format!("{start}{text}")).unwrap();
    }
}

/// Writes them for `arch`, and compiles the knob's file for `archs`.
fn compile_rules(knob: &ModelKnob, rules: &[CallRule], arch: &str, archs: &[&str], call: Option<&Call>) {
    let (folder, arch) = (checkout(NEWEST_TREE), arch.parse().unwrap());
    let tree = Tree::open(Some(folder.path())).unwrap();
    let mut source = Edited::new(&tree);
    model_knobs::write(knob, rules, arch, &mut source).unwrap();
    let instance = call.and_then(|call| model_knobs::instance(knob, call, arch)).unwrap_or_default();
    let prelude = model_knobs::prelude(knob, &mut source).unwrap();
    source.write("unit.cu", format!("{prelude}#include \"{}\"\n{instance}\n", knob.file));
    mmq_tune::compile::variant::keep_small_batch_types(&mut source, &["q4_K".parse::<QuantType>().unwrap()]);
    write_changes(&folder, &source);
    compile_in_tree(folder.path(), archs, &["unit.cu"]);
}

fn our_knobs(arch: &str) -> Vec<ModelKnob> {
    let tree = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let offered =
        KnobList::new(&mmq_tune::levers::model_knobs::levers(), None).unwrap().offered(&tree, arch.parse().unwrap());
    assert_eq!(offered.left_out.iter().join("; "), "");
    offered.knobs
}

#[test]
fn the_values_of_our_knobs_compile_for_radeons_and_for_hopper() {
    let names = |arch: &str| our_knobs(arch).iter().map(|knob| knob.name.clone()).join(" ");
    let of_radeons = "attention-kernel attention-mma-rows attention-tile-rows";
    assert_eq!(names("sm_90"), "attention-kernel attention-mma-rows delta-net-kernel mmvq-prefetch norm-rope-threads");
    assert_eq!(names("gfx1100"), format!("{of_radeons} delta-net-kernel norm-rope-threads"));
    assert_eq!(names("gfx1201"), format!("{of_radeons} norm-rope-threads"));

    for arch in ["sm_90", "gfx1100", "gfx1201"] {
        for knob in our_knobs(arch) {
            let call = usual_call(&knob, arch);
            let spans = vec![Span { least: Some(1), most: Some(8) }; knob.sizes.len()];
            let rule = |value: usize| CallRule { value, kinds: [call.kind.clone()].into(), spans: spans.clone() };
            let rules = (0..knob.values.len()).map(rule).collect_vec();
            // Rules with tests can stand side by side. The rows of a table that share a key cannot.
            let each = if knob.writes_tests() { rules.len() } else { 1 };
            let tried = if arch == "sm_90" { 1 } else { rules.len() };
            for rules in rules.chunks(each).take(tried) {
                compile_rules(&knob, rules, arch, &[arch], Some(&call));
            }
        }
    }
}

/// A checkout whose `unit.cu` is the probe of one of our knobs, followed by `rest`.
fn with_probe(arch: &str, name: &str, rest: &str) -> TempDir {
    let (folder, knobs) = (checkout(NEWEST_TREE), our_knobs(arch));
    let tree = Tree::open(Some(folder.path())).unwrap();
    let mut source = Edited::new(&tree);
    for knob in &knobs {
        let own_file = model_knobs::probe(knob, arch.parse().unwrap(), &mut source).unwrap();
        if let Some(text) = own_file.filter(|_| knob.name == name) {
            let header = read(repository("kernels/verify/probe.h")).replace("#pragma once", "");
            source.write("unit.cu", header + &text + rest);
        }
    }
    write_changes(&folder, &source);
    folder
}

#[test]
fn our_probes_compile() {
    for (arch, name) in [("sm_90", "mmvq-prefetch"), ("gfx1100", "attention-tile-rows")] {
        compile_in_tree(with_probe(arch, name, "").path(), &[arch], &["unit.cu"]);
    }
}

#[test]
fn a_row_of_attention_is_tuned_only_where_heads_share_their_keys() {
    let caller = read(repository("tests/all/toolchain/support/probed_rows.cu"));
    let folder = with_probe("sm_90", "attention-mma-rows", &caller);
    let link = [
        &format!("{CUDA_DIR}/unit.cu"),
        "-Xcompiler=-no-pie",
        "-Xlinker=--unresolved-symbols=ignore-all",
        "-o",
        "probed",
    ];
    run(gpu_compiler(folder.path(), &["sm_90"]).args(link)).ok();
    let told = run(&mut Command::new(folder.path().join("probed"))).ok().out;
    assert_eq!(told, "attention-mma-rows 128 128 true 64 64 64 128 8 2 128 2 4 256 2\n");
}
