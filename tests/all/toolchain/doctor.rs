//! `doctor`, with the real compilers and worker over the test runtimes.

use std::path::Path;
use std::process::Command;

use super::amd::{on_test_gpu, sweep};
use super::cuda::on_test_cuda;
use super::devices::write_silicon;
use super::support::*;

fn doctor(folder: impl AsRef<Path>, flags: &str, environment: &[(&str, &str)]) -> Ran {
    run(&mut on_test_gpu(folder, &format!("doctor {flags}"), environment))
}

/// The text of each file that it has written.
fn bug_reports(folder: impl AsRef<Path>) -> Vec<String> {
    let files = std::fs::read_dir(folder).unwrap().flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with("mmq-tune-doctor-"))
        .map(|file| read(file.path()))
        .collect()
}

#[test]
fn without_a_gpu_both_compilers_are_named() {
    has(&tool("doctor").ok().out, &["nvcc 13.0", "clang 19"]);
}

#[test]
fn each_gpu_runs_a_kernel_and_the_discrete_one_is_recommended() {
    let folder = scratch();
    let ran = doctor(&folder, "", &[("TEST_HIP_DEVICES", "gfx1036i,gfx1100,gfx90a")]).ok();
    has(&ran.out, &["(gfx1100), 96 CUs", "(gfx90a), 48 CUs", "Ready: mmq-tune sweep --arch gfx1100 --device 1"]);
    assert_eq!((read(folder.path().join("workers")), bug_reports(&folder)), ("0\n1\n2\n".into(), vec![]));
}

#[test]
fn an_nvidia_gpu_runs_the_kernel_too() {
    let folder = scratch();
    let ran = run(on_test_cuda(&folder, "doctor").env("MMQ_TUNE_SYSFS", "none")).ok();
    has(&ran.out, &["132 SMs", "checked a test kernel", "Ready: mmq-tune sweep --arch sm_90 --device 0"]);
}

#[test]
fn a_kernel_that_fails_is_not_ready_and_leaves_one_file_with_all_that_a_bug_report_needs() {
    let folder = scratch();
    let rocminfo = folder.path().join("rocminfo");
    std::fs::write(&rocminfo, "#!/bin/sh\necho 'ROCk module is loaded'\n").unwrap();
    run(Command::new("chmod").arg("+x").arg(rocminfo)).ok();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let environment = [("TEST_HIP_CRASH", "256"), ("PATH", &path), ("HSA_XNACK", "0"), ("SHIP_TOKEN", "secret")];
    let ran = doctor(&folder, "", &environment).fails(1, &["the worker crashed: ROCm error", "Wrote mmq-tune-doctor-"]);
    assert!(!ran.out.contains("Ready:"));
    let [report] = &bug_reports(&folder)[..] else { panic!("not one file") };
    has(report, &["AMD compiler: clang", "## The worker's log on device 0", "ROCk module is loaded", "HSA_XNACK=0"]);
    assert!(!report.contains("secret"));

    doctor(&folder, "", &[("TEST_HIP_WRONG", "256")]).fails(1, &["got 1 of 256 values wrong"]);
    assert!(bug_reports(&folder).len() == 2 && bug_reports(&folder).contains(report));
}

#[test]
fn a_gpu_that_hip_misreports_or_does_not_list_is_a_failure() {
    let folder = scratch();
    doctor(&folder, "", &[("TEST_HIP_SHARED", "1")]).fails(1, &["too little shared memory"]);
    doctor(&folder, "", &[("TEST_HIP_DEVICES", "gfx11-generic")]).fails(1, &["name the real target"]);
    let hidden = [("ROCR_VISIBLE_DEVICES", "9"), ("MMQ_TUNE_SYSFS", "sys")];
    doctor(&folder, "", &hidden).ok();
    write_silicon(&folder, 110000);
    doctor(&folder, "", &hidden).fails(1, &["HIP sees no device"]);
    assert_eq!(bug_reports(&folder).len(), 3);
}

#[test]
fn the_journal_of_a_failed_sweep_goes_into_the_file() {
    let folder = scratch();
    doctor(&folder, "--run out", &[]).fails(1, &["cannot open out", "output folder of a sweep"]);
    sweep(&folder, "", &[("TEST_HIP_WRONG", "128")]).fails(1, &[]);
    doctor(&folder, "--run out", &[]).ok();
    has(&bug_reports(&folder)[0], &["Ready:", &read(folder.path().join("out/run.jsonl"))]);
}
