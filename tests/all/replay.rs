//! Recorded H100 runs through the real search, decision and output.

use std::collections::HashMap;

use crate::support::*;

fn number(row: &HashMap<String, String>, column: &str) -> f64 {
    row[column].parse().unwrap()
}

#[test]
fn a_replay_says_so_and_its_results_hold_together() {
    let folder = scratch();
    has(&tool_in(&folder, "sweep --replay --out .").ok().out, &["In generation", "GB/s"]);
    let report = read(folder.path().join("report.md"));
    has(
        &report,
        &[
            "This is a replay",
            "NVIDIA H100",
            "nvcc 13",
            "Noise floor",
            "## Refused",
            "| Backend | GGML op | Op parameters |",
            "## Each patch alone",
        ],
    );
    assert!(report.chars().count() < 65536);
    assert!(repository("generated/recording/h100.jsonl.zst").metadata().unwrap().len() <= 2_000_000);

    let rows = csv_rows(folder.path().join("results.csv"));
    let planned = tool("plan --json --replay").json();
    assert_eq!(
        rows.iter().filter(|row| ["MUL_MAT", "MUL_MAT_ID"].contains(&&*row["op"])).count(),
        ["points", "float_points"].iter().map(|key| planned[key].as_array().unwrap().len()).sum::<usize>()
    );
    assert_eq!(
        rows.iter().filter(|row| row["op"].ends_with("_GLU")).count(),
        planned["gated_points"].as_array().unwrap().len()
    );
    for row in rows.iter().chain(&csv_rows(folder.path().join("probes.csv"))) {
        let [speedup, low, high] = ["speedup", "ci_low", "ci_high"].map(|column| number(row, column));
        let matrices = if row["op"].ends_with("_GLU") { 2.0 } else { 1.0 };
        let flops = 2.0
            * matrices
            * ["m", "k", "n"].iter().map(|column| number(row, column)).product::<f64>()
            * number(row, "used").max(1.0);
        assert!((flops / number(row, "tuned_us") / 1e6 / number(row, "tuned_tflops") - 1.0).abs() < 0.01, "{row:?}");
        assert!(
            (number(row, "base_us") / number(row, "tuned_us") / speedup - 1.0).abs() < 0.001
                && low <= speedup
                && speedup <= high,
            "{row:?}"
        );
        assert!(speedup >= 0.98, "{row:?}");
        let is_kept = |what: &str| row[&format!("base_{what}")] == row[&format!("tuned_{what}")];
        if ["kernel", "row", "block"].into_iter().all(is_kept) && ["", "blas"].contains(&&*row["tuned_blas"]) {
            assert_eq!((speedup, &*row["verdict"]), (1.0, "same"));
        }
    }
    for patch in ["moe.patch", "dense.patch", "dispatch.patch", "mmvq.patch"] {
        assert!(folder.path().join(patch).exists(), "{patch}");
    }
}

#[test]
fn emit_decides_again_for_other_levers_and_thresholds_and_removes_outdated_patches() {
    let folder = scratch();
    std::fs::copy(REPLAYED.join("run.jsonl"), folder.path().join("run.jsonl")).unwrap();
    let patches = |flags: &str| {
        tool_in(&folder, &format!("emit . {flags}")).ok();
        ["table", "moe", "dense", "dispatch"]
            .into_iter()
            .filter(|name| folder.path().join(format!("{name}.patch")).exists())
            .collect::<Vec<_>>()
    };
    assert!(patches("").contains(&"moe"));
    assert_eq!(read(folder.path().join("report.md")), read(REPLAYED.join("report.md")));
    assert_eq!(patches("--levers moe-width"), ["moe"]);
    assert!(!read(folder.path().join("moe.patch")).contains("CASE(GGML_TYPE"));
    assert_eq!(patches("--levers dense-width"), ["dense"]);
    has(&read(folder.path().join("report.md")), &["mmq-tune emit RUN --levers dense-width"]);
    assert!(patches("--levers table,dense-width --min-gain 90").is_empty());
    assert!(csv_rows(folder.path().join("results.csv")).iter().all(|row| row["verdict"] == "same"));
}

#[test]
fn emit_cuts_a_small_pull_request_from_a_full_run_and_its_report_is_as_short() {
    let folder = scratch();
    let emit = |flags: &str| tool_in(&folder, &format!("emit {} --out cut {flags}", REPLAYED.display()));
    let file = |name: &str| read(folder.path().join("cut").join(name));
    emit("--types Q6_K").ok();
    assert!(csv_rows(folder.path().join("cut/results.csv")).iter().all(|row| row["type"] == "q6_K"));
    let rows_of = |patch: &str| patch.lines().filter(|line| line.contains("CASE(GGML_TYPE_Q6_K")).count();
    assert!(rows_of(&file("moe.patch")) > 0 && !file("moe.patch").contains("Q4_K"));
    assert_eq!(rows_of(&file("moe.patch")), rows_of(&read(REPLAYED.join("moe.patch"))));
    let counted = git(&folder, "apply --numstat cut/moe.patch").out;
    let sum = |column: usize| {
        counted.lines().map(|line| line.split('\t').nth(column).unwrap().parse::<u32>().unwrap()).sum::<u32>()
    };
    let row = format!(
        "| `moe.patch` | {} | {} | {} | {} |",
        counted.lines().count(),
        sum(0),
        sum(1),
        rows_of(&file("moe.patch"))
    );
    has(&file("report.md"), &["--types q6_K", &row]);

    emit("--types q6_K --levers dense-width").ok();
    let report = file("report.md");
    assert!(report.len() < 16_000, "{}", report.len());
    has(&report[..1500], &["NVIDIA H100", "ggml 0.26", "Llama-3-8B q6_K **1.", "The models' worst point"]);
    emit("--types q5_K").fails(1, &["the run has no q5_K", "q4_K"]);
    has(&file("tflops.svg"), &["\n1k\n", "\n2k\n"]);
}

#[test]
fn a_replay_goes_beside_a_measured_run_and_refuses_what_was_not_recorded() {
    let folder = scratch();
    let measured = folder.path().join("generated/sm_90");
    std::fs::create_dir_all(&measured).unwrap();
    std::fs::copy(RELEASED_RUN.join("run.jsonl"), measured.join("run.jsonl")).unwrap();
    has(
        &tool_in(&folder, "sweep --replay --types q8_0 --model Llama-3-8B --ubatch 64,100").ok().out,
        &["generated/sm_90-replay"],
    );
    has(&read(folder.path().join("generated/sm_90-replay/report.md")), &["5 skipped point(s)", "not in the recording"]);
    assert_eq!(std::fs::read_dir(&measured).unwrap().count(), 1);

    tool("sweep --replay --types iq1_s").fails(1, &["the recording has no iq1_s", "q4_K"]);
    tool("sweep --replay --arch gfx1100").fails(1, &["the recording is of an sm_90"]);
    tool("sweep --replay --shape type_a=q4_K,m=128,n=77,k=256").fails(1, &["none of these points"]);
}
