//! What keeps a wrong kernel, or a wrong time, out of the results on hardware that we have never tried.

use super::amd::{is_screening, sweep};
use super::support::*;

/// The first would win. The second is as fast as stock.
const TWO_ROWS: &str = "--setting nthreads=64,I=32 --setting nthreads=256,I=128";

#[test]
fn a_candidate_that_is_wrong_crashes_or_hangs_costs_only_itself() {
    has(&sweep(scratch(), TWO_ROWS, &[]).ok().out, &["table.patch"]);
    for (fault, words) in [
        ("TEST_HIP_WRONG", "unwritten"),
        ("TEST_HIP_NOISY", "has an NMSE of 1.0e-2, above 5e-4"),
        ("TEST_HIP_SPIKE", "has a value off by 1.00e0, above 2.68e-1"),
        ("TEST_HIP_OVERRUN", "wrote 1 values outside its output"),
        ("TEST_HIP_CRASH", "crashed: ROCm error"),
        ("TEST_HIP_HANG", "hung for 5 s"),
    ] {
        let folder = scratch();
        let timeout = if fault == "TEST_HIP_HANG" { "--timeout 5s" } else { "" };
        has(&sweep(&folder, &format!("{TWO_ROWS} {timeout}"), &[(fault, "64")]).ok().out, &["Nothing changes"]);
        has(&read(folder.path().join("out/report.md")), &["J = 32: 64 threads", words]);
        let journal = read(folder.path().join("out/run.jsonl"));
        assert!(journal.lines().any(|line| is_screening(line) && line.contains("t256o1i128j32")));
        assert!(!journal.lines().any(|line| is_screening(line) && line.contains("t64o1i32j32")));
    }
}

#[test]
fn a_failure_of_stock_stops_the_sweep_and_is_tried_again_in_the_same_folder() {
    let folder = scratch();
    sweep(&folder, "", &[("TEST_HIP_WRONG", "128")])
        .fails(1, &["the unchanged q4_K table left", "the compiler, clang 19"]);
    sweep(&folder, "", &[("TEST_HIP_CRASH", "128")]).fails(1, &["the unchanged q4_K table crashed"]);
    has(&sweep(&folder, "", &[]).ok().out, &["table.patch"]);
    assert!(!read(folder.path().join("out/report.md")).contains("crashed"));
}

/// The first batch takes 18 launches.
#[test]
fn samples_that_drift_are_taken_again_and_named_if_that_does_not_help() {
    for (launches, settles) in [("18", true), ("150", false)] {
        let folder = scratch();
        sweep(&folder, "--null-test", &[("TEST_HIP_DRIFT", launches)]).ok();
        let journal = read(folder.path().join("out/run.jsonl"));
        let first: serde_json::Value =
            serde_json::from_str(journal.lines().find(|line| line.contains("\"twin\"")).unwrap()).unwrap();
        let stock: Vec<f64> = serde_json::from_value(first["ns"]["stock"].clone()).unwrap();
        assert!(stock[0] > 10_000.0, "the GPU has not drifted: {stock:?}");
        assert_eq!(stock[stock.len() - 1] / stock[0] < 1.03, settles, "{stock:?}");
        assert_eq!(read(folder.path().join("out/report.md")).contains("time kept drifting"), !settles);
    }
}
