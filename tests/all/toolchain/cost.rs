//! `cost`, with the real compilers.

use super::amd::sweep;
use super::support::*;

/// Each side's kernels and bytes, from the journal's last line.
fn last_cost(journal: &str) -> [(u64, u64); 2] {
    let record: serde_json::Value = serde_json::from_str(journal.lines().last().unwrap()).unwrap();
    let number = |side: &str, key: &str| record["cost"][side][key].as_u64().unwrap();
    ["stock", "patched"].map(|side| (number(side, "kernels"), number(side, "bytes")))
}

fn cost(folder: &tempfile::TempDir) -> Ran {
    run(command("cost out").current_dir(folder).envs(UNOPTIMIZED))
}

#[test]
fn each_new_row_is_counted_and_the_report_shows_the_cost_of_these_patches_alone() {
    let folder = scratch();
    let report = || read(folder.path().join("out/report.md"));
    let workload = "--types q4_K --model Qwen3-30B-A3B --ubatch 64,512";
    tool_in(&folder, &format!("sweep --replay {EXHAUSTIVE} {workload} --levers moe-width,moe-rows --out out")).ok();
    has(&report(), &["`mmq-tune cost` adds"]);

    has(&cost(&folder).ok().out, &["moe.patch", "KiB"]);
    let [stock, patched] = last_cost(&read(folder.path().join("out/run.jsonl")));
    let patch = read(folder.path().join("out/moe.patch"));
    let rows = patch.lines().filter(|line| line.starts_with("+    CASE(GGML_TYPE_Q4_K")).count() as u64;
    // On this tree, a launch also names the kernel of the other fallback.
    assert!(rows > 0 && patched.0 - stock.0 == 2 * rows && patched.1 > stock.1, "{patched:?}");
    has(&report(), &["Compile time", &format!("| +{} |", patched.0 - stock.0)]);

    tool_in(&folder, "emit out --levers moe-width").ok();
    assert!(!report().contains("Compile time"));
    std::fs::remove_file(folder.path().join("out/moe.patch")).unwrap();
    cost(&folder).fails(1, &["has no patch"]);
}

#[test]
fn a_changed_row_adds_no_kernel_for_hip() {
    let folder = scratch();
    sweep(&folder, "", &[]).ok();
    cost(&folder).ok();
    let [stock, patched] = last_cost(&read(folder.path().join("out/run.jsonl")));
    assert!(stock.0 > 8 && patched.0 <= stock.0, "{stock:?} {patched:?}");
}
