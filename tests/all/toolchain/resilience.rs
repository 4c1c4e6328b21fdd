//! Sweeps on the test runtime that are killed, stopped, crowded or short of disk.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::amd::{SMALL, is_screening, on_test_gpu, sweep};
use super::support::*;

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    assert!((0..6000).any(|_| holds() || {
        std::thread::sleep(Duration::from_millis(50));
        false
    }));
}

/// The command lines of the processes that run in `folder` or below it.
fn processes(folder: &Path) -> Vec<String> {
    let all = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let inside = all.filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(folder)));
    inside.filter_map(|process| std::fs::read_to_string(process.join("cmdline")).ok()).collect()
}

#[test]
fn a_sweep_of_a_branch_resumes_on_its_first_commit_and_one_of_a_checkout_outlives_other_gpus_changes() {
    let (repository, folder) = (git_checkout(), scratch());
    let first = git(&repository, "rev-parse HEAD").out.trim().to_owned();
    let branch = format!("--llama-cpp file://{}@main", repository.path().display());
    sweep(&folder, &branch, &[]).ok();
    edit(repository.path().join(CUDA_DIR).join("mmq.cuh"), "#pragma once", "#pragma once // moved on");
    git(&repository, "commit -qam moved");
    has(&sweep(&folder, &branch, &[]).ok().err, &[&format!("staying with commit {first}"), "1 of 1 types"]);

    let checkout = format!("--llama-cpp {}", repository.path().display());
    sweep(&folder, &checkout, &[]).fails(1, &["of other sources", "mmq.cuh"]);
    git(&repository, &format!("checkout -q {first}"));
    edit(repository.path().join(CUDA_DIR).join("mmq-config-ampere.cuh"), "static", "// NVIDIA's\nstatic");
    has(&sweep(&folder, &checkout, &[]).ok().err, &["1 of 1 types"]);
}

#[test]
fn a_journal_of_another_card_is_never_mixed_in_or_overwritten_in_silence() {
    let folder = scratch();
    sweep(&folder, "--null-test", &[]).ok();
    let journal = folder.path().join("out/run.jsonl");
    edit(&journal, "Test runtime", "Another card");
    let before = read(&journal);
    sweep(&folder, "--null-test", &[]).fails(1, &["of another card", "--fresh"]);
    tool_in(&folder, "sweep --replay --types q4_K --out out").fails(1, &["a replay never overwrites"]);
    assert_eq!(read(&journal), before);
    sweep(&folder, "--null-test --fresh", &[]).ok();
    assert_eq!(read(folder.path().join("out/run-1.jsonl")), before);
}

#[test]
fn a_sweep_resumes_from_a_torn_journal_without_repeating_a_batch() {
    let folder = scratch();
    sweep(&folder, "", &[]).ok();
    let (journal, table) = (folder.path().join("out/run.jsonl"), folder.path().join("out/mmq-config-rdna3.cuh"));
    let (whole, expected) = (read(&journal), read(&table));
    let cut = whole.find(whole.lines().find(|line| is_screening(line)).unwrap()).unwrap() + 40;
    std::fs::write(&journal, &whole[..cut]).unwrap();
    sweep(&folder, "", &[]).ok();
    let resumed = read(&journal);
    assert!(resumed.starts_with(&whole[..whole[..cut].rfind('\n').unwrap()]));
    assert_eq!((resumed.matches("\"gate\"").count(), read(&table)), (whole.matches("\"gate\"").count(), expected));
}

#[test]
fn a_second_sweep_keeps_off_the_folder_and_ctrl_c_blames_no_candidate() {
    let folder = scratch();
    let mut first = on_test_gpu(&folder, &format!("{SMALL} --timeout 8s"), &[("TEST_HIP_HANG", "64")])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let journal = folder.path().join("out/run.jsonl");
    while !std::fs::read_to_string(&journal).is_ok_and(|text| text.contains("\"confirm\"")) {
        assert!(first.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    sweep(&folder, "", &[]).fails(1, &["another mmq-tune is writing to out"]);
    run(Command::new("sh").args(["-c", &format!("kill -INT {}", first.id())])).ok();
    has(&String::from_utf8_lossy(&first.wait_with_output().unwrap().stderr), &["the same command resumes"]);
    assert!(!read(&journal).contains("failed"));
    has(&sweep(&folder, "", &[]).ok().out, &["table.patch"]);
}

#[test]
fn kill_9_leaves_no_worker_compiler_or_scratch_folder() {
    for (flags, child) in [("", "worker"), ("--cache empty", "clang")] {
        let folder = scratch();
        let mut tuner = on_test_gpu(&folder, &format!("{SMALL} {flags}"), &[("TEST_HIP_HANG", "128")]).spawn().unwrap();
        wait_until(|| {
            processes(folder.path())
                .iter()
                .any(|line| line.contains(child) && !line.contains("hip_probe") && !line.contains("--version"))
        });
        std::thread::sleep(Duration::from_secs(1));
        tuner.kill().unwrap();
        tuner.wait().unwrap();
        wait_until(|| processes(folder.path()).is_empty());
        let left = std::fs::read_dir(&folder).unwrap().flatten().filter(|entry| entry.path().is_dir());
        assert!(left.map(|entry| entry.file_name()).all(|name| name == "out" || name == "empty"));
        has(&sweep(&folder, "", &[]).ok().out, &["table.patch"]);
    }
}

#[test]
fn a_full_disk_tears_no_line_and_the_sweep_resumes() {
    let (whole, folder) = (scratch(), scratch());
    sweep(&whole, "", &[]).ok();
    let (expected, journal) = (read(whole.path().join("out/run.jsonl")), folder.path().join("out/run.jsonl"));
    sweep(&folder, "", &[("TEST_DISK_BYTES", &(expected.len() - 200).to_string())])
        .fails(1, &["free some space and run the same command", "No space left"]);
    let kept = read(&journal);
    assert!(kept.ends_with("}\n") && kept.lines().any(is_screening));
    has(&sweep(&folder, "", &[]).ok().out, &["table.patch"]);
    assert!(read(&journal).starts_with(&kept));
    assert_eq!(read(&journal).lines().count(), expected.lines().count());
}

#[test]
fn a_worker_that_grows_too_large_is_replaced_and_no_candidate_is_blamed() {
    for (threads, workers) in [("1", 1), ("64", 2)] {
        let folder = scratch();
        has(&sweep(&folder, "", &[("TEST_HIP_BLOAT", threads)]).ok().out, &["table.patch"]);
        assert_eq!(read(folder.path().join("workers")).lines().count(), workers);
        let journal = read(folder.path().join("out/run.jsonl"));
        assert!(!journal.contains("failed") && !journal.contains("skipped"));
    }
}

#[test]
fn the_budget_ends_a_hung_sweep_with_the_types_that_are_done() {
    let folder = scratch();
    sweep(&folder, "", &[]).ok();
    let ran = sweep(&folder, "--types q8_0 --budget 3s --timeout 1h", &[("TEST_HIP_HANG", "128")]).ok();
    has(&ran.out, &["Not done: q8_0", "table.patch"]);
    has(&read(folder.path().join("out/report.md")), &["q8_0: the run ended before"]);
    assert!(!read(folder.path().join("out/run.jsonl")).contains("crashed"));

    // A sweep that asks more of a finished type leaves it finished until it is done anew.
    let patch = read(folder.path().join("out/table.patch"));
    let more = "--shape m=512,n=32,k=512 --budget 3s --timeout 1h";
    sweep(&folder, more, &[("TEST_HIP_HANG", "128")]).fails(1, &["its outputs stay as they were"]);
    tool_in(&folder, "emit out").ok();
    assert_eq!(read(folder.path().join("out/table.patch")), patch);
}

#[test]
fn a_sweep_on_two_gpus_holds_neither_while_it_waits_for_the_first() {
    let folder = scratch();
    let lock_of = |bus: u32| folder.path().join(format!("mmq-tune-gpu-0000:0{bus}:00.0.lock"));
    let (lock, log) = (std::fs::File::create(lock_of(1)).unwrap(), folder.path().join("log"));
    lock.lock().unwrap();
    let mut command = on_test_gpu(
        &folder,
        &format!("{SMALL} --types q8_0 --device 1,0 --null-test"),
        &[("TEST_HIP_DEVICES", "gfx1100,gfx1100")],
    );
    let mut waiting = command.stderr(std::fs::File::create(&log).unwrap()).stdout(Stdio::null()).spawn().unwrap();
    wait_until(|| read(&log).contains("waiting for another mmq-tune to leave device 0"));
    assert!(!read(folder.path().join("out/run.jsonl")).contains("\"ns\"") && !lock_of(2).exists());
    drop(lock);
    assert!(waiting.wait().unwrap().success() && lock_of(2).exists());
    assert_eq!(csv_rows(folder.path().join("out/results.csv")).len(), 2);
}
