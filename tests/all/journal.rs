//! Journals as they are found, through `emit`.

use std::path::Path;

use itertools::Itertools;

use crate::support::*;

type Change = fn(String) -> String;

/// The folder of a run of format 1: a replay of one shape.
fn fixture(change: impl Fn(String) -> String) -> tempfile::TempDir {
    let folder = scratch();
    std::fs::write(folder.path().join("run.jsonl"), change(read(repository("tests/fixtures/journal-v1.jsonl"))))
        .unwrap();
    folder
}

fn results(folder: impl AsRef<Path>) -> String {
    tool_in(&folder, "emit .").ok();
    read(folder.as_ref().join("results.csv"))
}

#[test]
fn a_journal_of_format_1_opens_also_as_an_editor_or_a_kill_leaves_it() {
    let expected = results(fixture(|text| text));
    has(&expected, &["MUL_MAT_ID,q4_K,768,2048,128,128,8,uniform,mmq,mmq,", "faster"]);
    let changes: [Change; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.replace('\n', "\n\n"),
        |text| text.trim_end().to_owned(),
        |text| text + "{\"at\":\"q4_K 76",
    ];
    for change in changes {
        assert_eq!(results(fixture(change)), expected);
    }
}

#[test]
fn a_merged_and_verified_journal_of_format_1_opens_whole() {
    // Its second card is a copy of the first.
    let merged = read(repository("tests/fixtures/journal-v1-merged.jsonl"));
    let (folder, plain) = (fixture(|_| merged.clone()), results(fixture(|text| text)));
    tool_in(&folder, "emit . --out copy").ok();
    assert_eq!(read(folder.path().join("copy/results-2.csv")), plain);
    let migrated = read(folder.path().join("copy/run.jsonl"));
    assert!(migrated.starts_with("{\"header\":{\"format\":3") && migrated.lines().count() == merged.lines().count());
    assert_eq!(results(folder.path().join("copy")), plain);
    has(&read(folder.path().join("copy/report.md")), &["## Per card", "`verify` ran on others"]);
}

#[test]
fn journals_of_formats_2_and_3_open_whole() {
    for (format, types, verifications) in [("2", 3, 4), ("3", 2, 0), ("3-verified", 2, 1)] {
        let (folder, path) = (scratch(), repository(&format!("tests/fixtures/journal-v{format}.jsonl.zst")));
        let run = mmq_tune::journal::Run::open(&path).unwrap();
        assert_eq!((run.by_type.len(), run.verifications.len()), (types, verifications));
        run.save(folder.path()).unwrap();
        let stored = String::from_utf8(zstd::decode_all(std::fs::File::open(path).unwrap()).unwrap()).unwrap();
        let (stored, saved) =
            (stored.replacen("\"format\":2", "\"format\":3", 1), read(folder.path().join("run.jsonl")));
        assert!(stored.lines().sorted().eq(saved.lines().sorted()), "{format}");
    }
}

#[test]
fn a_null_tests_records_never_count_for_a_real_sweep_in_the_same_journal() {
    let real = read(repository("tests/fixtures/journal-v1.jsonl"));
    let (header, sweep) = real.split_once('\n').unwrap();
    // Under the names of the same rows, it has found that they are wrong.
    let null_test = sweep.replace("\"null_test\":false", "\"null_test\":true");
    let wrong = "\"faults\":{\"t256o1i128j16s\":{\"failed\":\"wrong\"}},\"ns\":{";
    let with_fault =
        |line: &str| if line.contains("faults") { line.to_owned() } else { line.replace("\"ns\":{", wrong) };
    let null_test: String = null_test.split_inclusive('\n').map(with_fault).collect();
    let expected = results(fixture(|text| text));
    has(&expected, &["t256o1i128j16s"]);
    assert_eq!(results(fixture(|_| format!("{header}\n{null_test}{sweep}"))), expected);
    assert_eq!(results(fixture(|_| format!("{header}\n{sweep}{null_test}"))), expected);
    let alone = fixture(|_| format!("{header}\n{null_test}"));
    tool_in(&alone, "sweep --replay . --out copy").fails(1, &["null test"]);
}

#[test]
fn the_released_run_of_all_types_still_gives_its_gains_in_small_patches() {
    let folder = scratch();
    run(command("emit --out").arg(folder.path()).arg(&*RELEASED_RUN)).ok();
    for name in ["table.patch", "moe.patch", "dispatch.patch"] {
        patches::assert_is_small(name, &read(folder.path().join(name)));
    }
    let rows = csv_rows(folder.path().join("results.csv"));
    let by_type = rows.iter().into_group_map_by(|row| &row["type"]);
    assert_eq!(by_type.len(), 25);
    let mut without_gain = Vec::new();
    for (ty, rows) in by_type {
        let best = |op: &str| {
            let of_op = rows.iter().filter(|row| row["op"] == op);
            of_op.map(|row| row["speedup"].parse::<f64>().unwrap()).fold(0.0, f64::max)
        };
        without_gain.extend((best("MUL_MAT_ID") <= 2.0).then_some(ty));
        // That release timed BLAS only as it accumulates in 16 bits.
        assert!(!rows.iter().any(|row| row["base_kernel"] == "mmq" && row["tuned_kernel"] == "blas"), "{ty}");
    }
    // That run's samples leave this type out of the shared rules, and it is too rare to pay for one of its own.
    assert!(without_gain.iter().all(|ty| *ty == "iq3_xxs"), "{without_gain:?}");
}

#[test]
fn a_journal_that_cannot_be_used_is_refused_and_the_outputs_stay() {
    let cases: [(Change, &str); 5] = [
        (|text| text.replacen("\"format\":1", "\"format\":4", 1), "version 4"),
        (|text| text.replacen("\"stage\"", "stage", 1), "is damaged"),
        (|_| String::new(), "empty"),
        (
            |text| text.lines().filter(|line| !line.starts_with("{\"done")).map(|line| format!("{line}\n")).collect(),
            "resume",
        ),
        (
            |text| text.replacen("mmq.cuh\":\"", "mmq.cuh\":\"0", 1),
            "differs from the measured sources in ggml/src/ggml-cuda/mmq.cuh",
        ),
    ];
    for (change, words) in cases {
        let folder = fixture(change);
        std::fs::write(folder.path().join("report.md"), "earlier").unwrap();
        tool_in(&folder, "emit .").fails(1, &[words]);
        assert_eq!(read(folder.path().join("report.md")), "earlier");
    }
    tool("emit nowhere").fails(1, &["nowhere", "output folder of a sweep"]);
}

#[test]
fn names_stay_text_in_every_output() {
    let name = "a|b <b> */ `x`\\n";
    let folder = fixture(|text| text.replace("NVIDIA H100", name).replace("\"sweep\"", "\"sweep\",\"$(x) ```\""));
    tool_in(&folder, "emit .").ok();
    has(
        &read(folder.path().join("report.md")),
        &["a\\|b &lt;b&gt; \\*/ \\`x\\` ", "````sh\nmmq-tune sweep '$(x) ```'"],
    );
    run(std::process::Command::new("rustc")
        .args(["--crate-type=lib", "-Dwarnings", "mmq_config.rs"])
        .current_dir(&folder))
    .ok();
}
