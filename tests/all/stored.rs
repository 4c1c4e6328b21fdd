//! Run folders that today's decision would not write, that a sweep has begun to add to, or that have two journals.

use std::path::Path;

use tempfile::TempDir;

use crate::support::*;

/// A folder with the outputs of a small run in `run/`.
fn with_run() -> TempDir {
    let folder = scratch();
    run(command("emit --out run").arg(repository("tests/fixtures/journal-v1.jsonl")).current_dir(&folder)).ok();
    folder
}

fn write_compressed(run: &Path, journal: &str) {
    std::fs::write(run.join("run.jsonl.zst"), zstd::encode_all(journal.as_bytes(), 3).unwrap()).unwrap();
}

#[test]
fn emit_keeps_the_patches_of_an_earlier_release_and_names_the_verification_that_goes() {
    let folder = scratch();
    let released = repository("tests/fixtures/run-d09c09b");
    run(std::process::Command::new("cp").arg("-r").arg(&released).arg(folder.path().join("run"))).ok();
    let said = tool_in(&folder, "emit run").ok().err;
    has(&said, &["rewritten: ", "dispatch.patch", "the verification of Llama-3-8B", "kept in run/earlier-1"]);
    for name in ["table.patch", "moe.patch", "dense.patch", "dispatch.patch", "policy.json"] {
        assert_eq!(read(folder.path().join("run/earlier-1").join(name)), read(released.join(name)));
    }
    let checkout = bundled_checkout();
    let apply = format!("apply run/earlier-1 --llama-cpp {}", checkout.path().display());
    has(&tool_in(&folder, &apply).ok().out, &["Applied table.patch"]);
}

#[test]
fn emit_counts_the_points_that_lose_and_keeps_only_what_it_cannot_write_again() {
    let folder = with_run();
    let path = |name: &str| folder.path().join("run").join(name);
    let said = tool_in(&folder, "emit run --min-gain 99").ok().err;
    has(&said, &["removed: ", "moe.patch", "points lose over 5%"]);
    assert!(!said.contains("  0 of ") && !path("earlier-1").exists(), "{said}");

    tool_in(&folder, "emit run").ok();
    let writers = ["emit run", "merge run --out run", "sweep --replay run --out run"];
    for (number, line) in (1..).zip(writers) {
        edit(path("moe.patch"), "\n+ ", "\n+ /* mine */ ");
        has(&tool_in(&folder, line).ok().err, &["rewritten: ", &format!("kept in run/earlier-{number}")]);
        has(&read(path(&format!("earlier-{number}/moe.patch"))), &["/* mine */"]);
        assert!(!read(path("moe.patch")).contains("/* mine */"));
    }
    assert!(tool_in(&folder, "emit run").ok().err.is_empty());
}

#[test]
fn a_finished_run_stays_finished_when_a_sweep_with_another_job_stops_early() {
    let folder = with_run();
    let path = |name: &str| folder.path().join("run").join(name);
    let (journal, patch) = (read(path("run.jsonl")), read(path("moe.patch")));
    let job = journal.lines().find(|line| line.starts_with("{\"job\"")).unwrap();
    for (from, to) in [("\"min_gain\":2.0", "\"min_gain\":99.0"), ("q4_K", "q6_K")] {
        assert!(job.contains(from));
        std::fs::write(path("run.jsonl"), format!("{journal}{}\n", job.replace(from, to))).unwrap();
        tool_in(&folder, "emit run").ok();
        assert_eq!(read(path("moe.patch")), patch);
    }
}

#[test]
fn of_two_journals_the_one_that_went_on_counts_and_two_different_runs_are_refused() {
    let folder = with_run();
    let run = folder.path().join("run");
    let (whole, patch) = (read(run.join("run.jsonl")), read(run.join("moe.patch")));
    let start: String = whole.split_inclusive('\n').take(5).collect();
    for (plain, compressed) in [(&start, &whole), (&whole, &start)] {
        std::fs::write(run.join("run.jsonl"), plain).unwrap();
        write_compressed(&run, compressed);
        tool_in(&folder, "emit run").ok();
        assert_eq!(read(run.join("moe.patch")), patch);
    }

    write_compressed(&run, &whole.replace("H100 80GB HBM3", "H200"));
    for line in ["emit run", "cost run", "verify run --model Llama-3-8B", "merge run --out merged"] {
        tool_in(&folder, line).fails(1, &["two different runs, in run.jsonl and run.jsonl.zst"]);
    }

    // A command that replaces the run leaves no such pair behind.
    std::fs::remove_file(run.join("run.jsonl")).unwrap();
    let replay = format!("sweep --out run --replay {}", repository("tests/fixtures/journal-v1.jsonl").display());
    has(&tool_in(&folder, &replay).ok().err, &["run-1.jsonl.zst"]);
    has(&tool_in(&folder, "emit run").ok().out, &["H100"]);
}
