//! Workloads, through `plan`, and the errors of bad input.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::gguf::{self, F32, Q4_K, Q6_K, Q8_0};
use crate::support::*;

/// The distinct values of some fields over a plan's points.
fn distinct(plan: &Value, fields: &[&str]) -> Vec<String> {
    let of_point = |point: &Value| {
        fields.iter().map(|field| point[field].to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    plan["points"]
        .as_array()
        .unwrap()
        .iter()
        .map(of_point)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

#[test]
fn the_default_plan_has_every_type_both_operations_both_routings_and_fallback() {
    let plan = tool("plan --json --arch gfx1100").json();
    assert_eq!(distinct(&plan, &["type"]).len(), 23);
    assert_eq!(plan["points"][0]["type"], "q4_K");
    assert_eq!(
        distinct(&plan, &["op", "b", "routing"]),
        [
            "MUL_MAT null none",
            "MUL_MAT_ID 0 skewed",
            "MUL_MAT_ID 0 uniform",
            "MUL_MAT_ID 1 skewed",
            "MUL_MAT_ID 1 uniform"
        ]
    );
    assert_eq!(distinct(&plan, &["fallback"]), ["false", "true"]);
    assert_eq!(distinct(&plan, &["n"]).len(), 16);
    assert!(plan["guard_points"].as_array().unwrap().iter().any(|point| point["experts"] == 512));
    for preset in ["quick", "dense", "MOE"] {
        has(&tool(&format!("plan --arch sm90 --spec {preset}")).ok().out, &["expect about"]);
    }
}

#[test]
fn a_named_model_gives_its_shapes_counts_and_stock_rows() {
    let plan = tool("plan --json --arch sm_90 --model llama-3-8b --types Q4_K --ubatch 100").json();
    assert_eq!(
        distinct(&plan, &["m", "k", "count", "J"]),
        ["1024 4096 64 112", "14336 4096 64 112", "4096 14336 32 112", "4096 4096 64 112"]
    );
    for (arch, j) in [("sm_90", 128), ("gfx1100", 32), ("gfx1030", 64)] {
        let plan = tool(&format!(
            "plan --json --arch {arch} --shape type_a=q4_K,type_b=f32,n_mats=128,n_used=8,b=0,m=768,n=512,k=2048"
        ))
        .json();
        assert_eq!(distinct(&plan, &["experts", "used", "J"]), [format!("128 8 {j}")]);
    }
    let plan = tool("plan --json --arch sm_90 --model gpt-oss-20b --types q4_K,q6_K --ubatch '16-64*2, 24'").json();
    assert_eq!(distinct(&plan, &["type", "m", "fallback"]), ["q4_K 2880 true", "q6_K 2880 true"]);
    assert_eq!(distinct(&plan, &["n", "J"]), ["16 16", "24 32", "32 32", "64 64"]);
    has(&plan["notes"].to_string(), &["2880 weights cannot be stored as q4_K"]);
}

#[test]
fn only_legal_rows_that_a_point_reaches_are_candidates() {
    let plan = tool("plan --json --arch sm_90 --no-grid --levers table --shape type_a=q8_0,m=4096,n=32,k=4096").json();
    // Stock's next row is what the point would launch without its own.
    let (rows, next): (Vec<_>, Vec<_>) = plan["candidates"].as_array().unwrap().iter().partition(|row| row["J"] == 32);
    assert!(next.len() == 1 && next[0]["J"] == 40 && next[0]["stock"] == true);
    assert_eq!(rows.len(), 6);
    assert!(rows.iter().all(|row| row["I"].as_u64().unwrap() * 2 == row["nthreads"].as_u64().unwrap()));
    let plan = tool("plan --json --arch sm_90 --no-grid --levers table --shape type_a=q8_0,m=4096,n=128,k=4096").json();
    let stock =
        plan["candidates"].as_array().unwrap().iter().find(|row| row["J"] == 128 && row["stock"] == true).unwrap();
    assert_eq!(stock["shared_bytes"], 57856);
}

#[test]
fn a_split_gguf_gives_shapes_types_and_counts_from_its_headers() {
    let folder = scratch();
    let first = gguf::header(
        &[("qwen3moe.expert_used_count", 4), ("split.count", 2)],
        &[
            ("token_embd.weight", &[512, 9000], Q4_K),
            ("output.weight", &[512, 9000], Q6_K),
            ("blk.0.attn_norm.weight", &[512], F32),
            ("blk.0.attn_q.weight", &[512, 1024], Q4_K),
            ("blk.0.attn_v.weight", &[512, 192], Q6_K),
            ("blk.0.attn_k.weight", &[512, 192], 200),
            ("blk.0.ffn_gate_inp.weight", &[512, 32], F32),
        ],
    );
    let second = gguf::header(
        &[],
        &[
            ("blk.1.attn_q.weight", &[512, 1024], Q4_K),
            ("blk.1.ffn_up_exps.weight", &[512, 96, 32], Q4_K),
            ("blk.1.ffn_down_exps.weight", &[96, 512, 32], Q8_0),
        ],
    );
    std::fs::write(folder.path().join("é m-00001-of-00002.gguf"), first).unwrap();
    let line = "plan --json --arch sm_90 --ubatch 64 --model 'é m-00001-of-00002.gguf'";
    tool_in(&folder, line).fails(1, &["00002-of-00002.gguf is missing"]);
    std::fs::write(folder.path().join("é m-00002-of-00002.gguf"), second).unwrap();

    let plan = tool_in(&folder, line).json();
    let expected =
        ["q4_K 1024 512 0 0 null 2", "q4_K 96 512 32 4 1 1", "q6_K 192 512 0 0 null 1", "q8_0 512 96 32 4 0 1"];
    assert_eq!(distinct(&plan, &["type", "m", "k", "experts", "used", "b", "count"]), expected);
    assert_eq!((&plan["models"], &plan["float_points"][0]["m"]), (&json!(["é m"]), &json!(32)));
    has(&plan["notes"].to_string(), &["1 tensor(s) of unknown type 200"]);
}

#[test]
fn a_bad_gguf_is_refused_with_its_cause() {
    let whole = gguf::header(&[], &[("blk.0.ffn_up_exps.weight", &[512, 96, 32], Q4_K)]);
    let absurd = [&whole[..8], &u64::MAX.to_le_bytes(), &whole[16..]].concat();
    let huge = gguf::header(&[], &[("blk.0.ffn_up.weight", &[1 << 40, 96], Q4_K)]);
    for (bytes, cause) in [
        (&b"<html>"[..], "does not start with `GGUF`"),
        (&whole[..60], "ends inside its header"),
        (&absurd, "past the limit"),
        (&whole, "expert_used_count"),
        (&huge, "k is"),
    ] {
        let folder = scratch();
        std::fs::write(folder.path().join("m.gguf"), bytes).unwrap();
        tool_in(&folder, "sweep --model m.gguf").fails(1, &["m.gguf", cause]);
        assert!(!folder.path().join("generated").exists());
    }
}

#[test]
fn an_imatrix_adds_its_routing_to_the_models_with_as_many_experts() {
    let folder = scratch();
    let counts: Vec<f32> = (0..128).map(|expert| if expert == 5 { 1000.0 } else { 1.0 }).collect();
    std::fs::write(folder.path().join("i.gguf"), gguf::imatrix(&counts)).unwrap();
    let plan = tool_in(&folder, "plan --json --arch sm_90 --types q4_K --imatrix i.gguf").json();
    assert_eq!(
        distinct(&plan, &["routing", "experts"]).iter().filter(|key| key.contains("recorded")).collect::<Vec<_>>(),
        ["recorded 128"]
    );
    tool_in(&folder, "plan --arch sm_90 --model gpt-oss-20b --imatrix i.gguf").fails(1, &["128 experts"]);

    let recorded = mmq_tune::workload::imatrix::read(&folder.path().join("i.gguf")).unwrap();
    let experts = mmq_tune::domain::Experts { count: 128, used: 1, activations: mmq_tune::domain::Activations::Shared };
    let to_busiest = mmq_tune::domain::routing::draw(experts, recorded.routing(), 1000, 1, Some(&recorded))
        .iter()
        .filter(|id| **id == 5)
        .count();
    assert!((850..925).contains(&to_busiest), "{to_busiest}");
}

#[test]
fn a_spec_sets_the_flags_and_flags_win() {
    let folder = scratch();
    std::fs::create_dir(folder.path().join("specs")).unwrap();
    std::fs::write(
        folder.path().join("specs/m.gguf"),
        gguf::header(&[], &[("blk.0.attn_q.weight", &[256, 640], Q8_0)]),
    )
    .unwrap();
    let spec = "\u{feff}arch = 'GFX1030'\r\n\r\nModels = ['m.gguf']\r\nubatch = [8, '32-64*2']\r\nmin_gain = 2.5\r\nlevers = 'table, dispatch'\r\n";
    std::fs::write(folder.path().join("specs/s.toml"), spec).unwrap();
    let plan = tool_in(&folder, "plan --json --spec specs/s.toml").json();
    assert_eq!((&plan["arch"], &plan["levers"]), (&json!("gfx1030"), &json!(["table", "dispatch"])));
    assert_eq!(distinct(&plan, &["m", "n"]), ["640 32", "640 64", "640 8"]);
    assert_eq!(distinct(&tool_in(&folder, "plan --json --spec specs/s.toml --ubatch 5").json(), &["n"]), ["5"]);

    for (text, words) in [
        ("ubach = 4", "did you mean `ubatch`"),
        ("min-gain = -1", "percentage"),
        ("version = 9", "upgrade"),
        ("types = [", "line 1"),
        ("types = []", "empty"),
        ("", "no keys"),
    ] {
        std::fs::write(folder.path().join("bad.toml"), text).unwrap();
        tool_in(&folder, "plan --spec bad.toml").fails(1, &["bad.toml", words]);
    }
}

#[test]
fn a_spec_may_be_a_pipe_whose_paths_start_from_the_current_folder() {
    let folder = scratch();
    let piped = |line: &str, spec: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(spec.as_bytes()).unwrap();
        drop(writer);
        run(command(&format!("{line} --spec /dev/stdin")).current_dir(&folder).stdin(reader))
    };
    std::fs::copy(repository("tests/fixtures/journal-v1.jsonl"), folder.path().join("old.jsonl")).unwrap();
    let spec =
        "replay = 'old.jsonl'\nout = 'run'\nmodel = 'Qwen3-30B-A3B'\ntypes = 'q4_K'\nubatch = 128\nno-grid = true";
    assert_eq!(distinct(&piped("plan --json", spec).json(), &["type", "n"]), ["q4_K 128"]);
    piped("sweep", spec).ok();
    assert!(folder.path().join("run/report.md").exists());
    piped("sweep", "arch = 'sm_90'").fails(1, &["no GPU to measure on"]);
}

#[test]
fn the_order_of_shapes_does_not_change_the_workload() {
    let [typed, untyped] = ["--shape type_a=q8_0,m=256,k=256", "--shape m=512,k=512"];
    for shapes in [format!("{typed} {untyped}"), format!("{untyped} {typed}")] {
        let plan = tool(&format!("plan --json --arch sm_90 --types q4_K {shapes}")).json();
        assert_eq!(distinct(&plan, &["type", "m"]), ["q4_K 512", "q8_0 256"]);
    }
}

#[test]
fn a_journal_with_a_sample_of_0_ns_is_refused() {
    let folder = scratch();
    let journal = folder.path().join("run.jsonl");
    std::fs::copy(repository("tests/fixtures/journal-v1.jsonl"), &journal).unwrap();
    tool_in(&folder, "emit . --out today").ok();
    for journal in [journal, folder.path().join("today/run.jsonl")] {
        edit(&journal, "\"stock\":[", "\"stock\":[0,");
        run(command("plan --replay").arg(journal)).fails(1, &["is damaged (a sample is 0 ns)"]);
    }
}

#[test]
fn mistakes_name_their_cause_and_the_nearest_match() {
    for (flags, code, words) in [
        ("--arch gfx110", 2, "did you mean `gfx1100`"),
        ("--arch sm_9", 2, "did you mean `sm_90`"),
        ("--types q4K", 2, "did you mean `q4_K`"),
        ("--model Lama-3-8B", 2, "did you mean `Llama-3-8B`"),
        ("--spec quik", 2, "did you mean `quick`"),
        ("--levers tabel", 2, "did you mean `table`"),
        ("--ubatch 0", 2, "from 1 to 16384"),
        ("--ubatch 64-16", 2, "backwards"),
        ("--ubatch 1-9000", 1, "limit of 256"),
        ("--shape m=4096,n=1", 2, "k is missing"),
        ("--shape m=1,k=256,n_mats=4,n_used=5", 2, "5 of 4 experts"),
        ("--shape m=1,k=256,bs=[2,1]", 2, "not supported"),
        ("--shape type_a=q4_K,m=64,k=100", 1, "no multiple of 256"),
        ("--max-regression NaN", 2, "percentage"),
    ] {
        tool(&format!("sweep {flags}")).fails(code, &[words]);
    }
}

#[test]
fn without_a_gpu_a_sweep_says_so_and_leaves_earlier_output_alone() {
    let folder = scratch();
    std::fs::write(folder.path().join("report.md"), "earlier").unwrap();
    tool_in(&folder, "sweep --arch sm_90 --out .").fails(1, &["no GPU to measure on", "NVIDIA"]);
    let amd = if cfg!(feature = "hip") { "no AMD GPU: HIP sees no device" } else { "--features hip" };
    run(command("sweep --arch gfx1100 --out .").current_dir(&folder).env("HIP_VISIBLE_DEVICES", "")).fails(1, &[amd]);
    assert_eq!(
        (std::fs::read_dir(&folder).unwrap().count(), read(folder.path().join("report.md"))),
        (1, "earlier".into())
    );
    has(&tool("doctor").ok().out, &["No GPU is ready", "ggml 0.26.0, 10 tables"]);
}
