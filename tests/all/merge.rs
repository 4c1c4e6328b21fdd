//! Shards, and runs of several cards.

use crate::support::*;

#[test]
fn all_shards_merge_into_the_whole_run_and_a_missing_or_repeated_one_is_named() {
    let folder = scratch();
    let tool = |line: &str| tool_in(&folder, line);
    let three = format!("sweep --replay {EXHAUSTIVE} --types q4_K,q6_K,bf16");
    tool(&format!("{three} --out whole")).ok();
    for index in 1..=3 {
        tool(&format!("{three} --shard {index}/4 --out s{index}")).ok();
    }
    has(&tool(&format!("{three} --shard=4/4")).ok().out, &["Shard 4/4 has no type"]);
    assert!(csv_rows(folder.path().join("s2/results.csv")).iter().all(|row| row["type"] == "q6_K"));
    tool("merge s3 s1 generated/sm_90-shard-4-of-4 s2 --out merged").ok();
    // A whole run also confirms the rules that its types share, so a figure may come from other samples.
    let (whole, merged) = (folder.path().join("whole"), folder.path().join("merged"));
    for name in ["policy.json", "mmq_config.rs", "mmq-config-hopper.cuh", "table.patch", "moe.patch"] {
        assert!(read(whole.join(name)) == read(merged.join(name)), "{name}");
    }
    let [whole, merged] = [whole, merged].map(|run| csv_rows(run.join("results.csv")));
    assert_eq!(whole.len(), merged.len());
    assert!(
        whole.iter().zip(&merged).all(|(a, b)| (&a["tuned_row"], &a["verdict"]) == (&b["tuned_row"], &b["verdict"]))
    );

    tool("merge s1 s3 --out bad").fails(1, &["shard 2/4, 4/4 is missing"]);
    tool("merge s1 s2 s3 s2/run.jsonl --out bad").fails(1, &["shard 2/4 is repeated, in s2 and s2/run.jsonl"]);
    tool("merge s1 whole --out bad").fails(1, &["not shards of one sweep"]);
    tool(&format!("{three} --shard 4/4 --min-gain 5 --out s4")).ok();
    tool("merge s1 s2 s3 s4 --out bad").fails(1, &["s3 and s4 are shards of different sweeps"]);
    tool(&format!("{three} --shard 4/4 --out s4")).ok();
    edit(folder.path().join("s4/run.jsonl"), "nvcc 13", "nvcc 12");
    tool("merge s1 s2 s3 s4 --out bad").fails(1, &["s4 is a run with another compiler"]);
    let journal = read(folder.path().join("s2/run.jsonl"));
    std::fs::write(folder.path().join("s2/run.jsonl"), &journal[..journal.len() / 2]).unwrap();
    tool("merge s1 s2 s3 generated/sm_90-shard-4-of-4 --out bad").fails(1, &["s2 has not finished q6_K"]);
    assert!(!folder.path().join("bad").exists());
    for shard in ["0/4", "5/4", "4", "1/0"] {
        tool(&format!("{three} --shard {shard}")).fails(2, &["a shard is I/N"]);
    }
}

#[test]
fn a_card_like_the_first_keeps_its_changes_and_one_that_they_harm_vetoes_them() {
    let folder = scratch();
    tool_in(&folder, "sweep --replay --types q4_K,q8_0 --out first").ok();
    let of_first = |name: &str| read(folder.path().join("first").join(name));
    let first = of_first("run.jsonl");
    let other = |name: &str, blas_takes: u64| {
        std::fs::write(folder.path().join(name), with_slower_blas(&first, blas_takes)).unwrap();
        tool_in(&folder, &format!("merge first {name} --out with-{name}")).ok();
        folder.path().join(format!("with-{name}"))
    };
    let (alike, harmed) = (other("alike", 1), other("harmed", 10));
    for patch in ["table.patch", "moe.patch", "dense.patch", "dispatch.patch"] {
        assert!(read(alike.join(patch)) == of_first(patch), "{patch}");
    }
    assert!(read(harmed.join("moe.patch")) == of_first("moe.patch"));
    for file in ["results.csv", "results-2.csv", "probes-2.csv"] {
        let takes_blas = |row: &std::collections::HashMap<String, String>| {
            row["tuned_kernel"] == "blas" && row["base_kernel"] != "blas"
        };
        assert!(csv_rows(alike.join(file)).iter().any(takes_blas));
        assert!(
            csv_rows(harmed.join(file))
                .iter()
                .all(|row| !takes_blas(row) && row["speedup"].parse::<f64>().unwrap() >= 0.98)
        );
    }
    let report = read(harmed.join("report.md"));
    has(&report, &["## Per card", "| NVIDIA H200 (sm_90) |", "Matmul speedup per model on NVIDIA H200"]);
    tool_in(&harmed, "emit .").ok();
    assert!(read(harmed.join("report.md")) == report);
}
