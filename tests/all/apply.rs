//! `apply`, with the patches of a run folder that d09c09b wrote.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mmq_tune::domain::Patch;
use mmq_tune::upstream::Tree;
use mmq_tune::upstream::checkout::Checkout;
use strum::VariantArray;
use tempfile::TempDir;

use crate::support::*;

const RECORD: &str = "ggml/.mmq-tune-applied";

/// Every file with its bytes and every folder, other than git's own.
fn contents(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let walk = walkdir::WalkDir::new(&folder).into_iter().filter_entry(|entry| entry.file_name() != ".git");
    walk.map(|entry| entry.unwrap().into_path())
        .map(|path| (path.strip_prefix(&folder).unwrap().to_owned(), std::fs::read(&path).ok()))
        .collect()
}

/// The [`contents`] without the record.
fn sources(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    contents(folder).into_iter().filter(|(path, _)| !path.starts_with(RECORD)).collect()
}

fn apply_command(run: impl AsRef<Path>, folder: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = command(&format!("apply --llama-cpp . {flags}"));
    command.arg(run.as_ref()).current_dir(folder);
    command
}

fn apply_run(run_folder: impl AsRef<Path>, folder: impl AsRef<Path>, flags: &str) -> Ran {
    run(&mut apply_command(run_folder, folder, flags))
}

fn apply(folder: impl AsRef<Path>, flags: &str) -> Ran {
    apply_run(RELEASED_RUN.clone(), folder, flags)
}

fn kernel_file(folder: &TempDir, name: &str) -> PathBuf {
    folder.path().join(CUDA_DIR).join(name)
}

fn patch_files(run: &Path) -> Vec<PathBuf> {
    Patch::VARIANTS.iter().map(|patch| run.join(patch.file_name())).filter(|path| path.exists()).collect()
}

/// A copy of the committed run's journal and patches, to change.
fn copy_of_run() -> TempDir {
    let copy = scratch();
    for path in patch_files(&RELEASED_RUN).into_iter().chain([RELEASED_RUN.join("run.jsonl")]) {
        std::fs::copy(&path, copy.path().join(path.file_name().unwrap())).unwrap();
    }
    copy
}

/// A checkout that has all of a run's patches and no record.
fn patched_by_git(run: impl AsRef<Path>) -> TempDir {
    let folder = bundled_checkout();
    patch_files(run.as_ref()).iter().for_each(|patch| git_apply(&folder, patch));
    folder
}

fn convert_to_crlf(folder: &TempDir) {
    for (path, bytes) in contents(folder) {
        if let Some(bytes) = bytes {
            std::fs::write(folder.path().join(path), String::from_utf8(bytes).unwrap().replace('\n', "\r\n")).unwrap();
        }
    }
}

/// A run with the committed journal's header, as if measured on `checkout`, and one patch to a line of `mmq.cu`.
fn run_measured_on(checkout: &TempDir, patch_name: &str) -> TempDir {
    let (run, journal) = (scratch(), read(RELEASED_RUN.join("run.jsonl")));
    let mut first: serde_json::Value = serde_json::from_str(journal.lines().next().unwrap()).unwrap();
    first["header"]["sources"] = serde_json::to_value(Tree::open(Some(checkout.path())).unwrap().sources()).unwrap();
    std::fs::write(run.path().join("run.jsonl"), format!("{first}\n")).unwrap();

    let before = read(kernel_file(checkout, "mmq.cu"));
    let after = before.replacen("#include <cstdint>", "#include <cstdint> // of another run", 1);
    let path = format!("{CUDA_DIR}/mmq.cu");
    let patch = format!("diff --git a/{path} b/{path}\n{}", diffy::create_patch(&before, &after));
    std::fs::write(run.path().join(patch_name), patch).unwrap();
    run
}

/// Applies moe and dispatch where no file may grow past 230 kB, which only `ggml-cuda.cu` needs.
/// The system then kills it with a signal, or if `ignore_signal` lets the write fail as on a full disk.
fn apply_with_size_limit(folder: &TempDir, flags: &str, ignore_signal: bool) -> Ran {
    let trap = if ignore_signal { "trap '' XFSZ;" } else { "" };
    let script =
        format!(r#"{trap} ulimit -c 0; ulimit -f 450; exec "$0" apply "$1" --llama-cpp . --only moe,dispatch {flags}"#);
    let mut shell = Command::new("sh");
    run(shell.args(["-c", &script, env!("CARGO_BIN_EXE_mmq-tune")]).arg(RELEASED_RUN.clone()).current_dir(folder))
}

#[test]
fn apply_does_what_git_does_in_any_order_once_and_revert_restores_every_byte() {
    let (folder, by_git) = (bundled_checkout(), patched_by_git(RELEASED_RUN.clone()));
    let stock = contents(&folder);
    has(&apply(&folder, "--dry-run").ok().out, &["Would apply", "mmq-moe.cuh"]);
    assert!(contents(&folder) == stock);
    has(
        &apply(&folder, "--only dispatch,MOE").ok().out,
        &["Applied moe.patch, dispatch.patch", "changes the arithmetic", "in bf16"],
    );
    assert!(!apply(&folder, "").ok().out.contains("arithmetic"));
    has(&apply(&folder, "").ok().out, &["Nothing to apply"]);
    assert!(sources(&folder) == sources(&by_git));

    apply(&folder, "--revert --only table").ok();
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == stock);
}

#[test]
fn changed_kernel_sources_need_force_and_a_conflict_changes_nothing() {
    let folder = bundled_checkout();
    let cuda = folder.path().join(CUDA_DIR);
    edit(cuda.join("norm.cu"), "#include", "// not a matmul\n#include");
    apply(&folder, "--dry-run").ok();
    edit(cuda.join("mmq.cuh"), "#define MMQ_NWARPS", "// mine\n#define MMQ_NWARPS");
    let edited = contents(&folder);
    apply(&folder, "").fails(1, &["ggml/src/ggml-cuda/mmq.cuh", "--force"]);
    apply(&folder, "--force").ok();
    has(&read(cuda.join("mmq.cuh")), &["// mine", "hopper"]);
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == edited);

    edit(cuda.join("mmq.cu"), "ne1, ne1};", "ne1, ne11};");
    let edited = contents(&folder);
    apply(&folder, "--force").fails(1, &["nothing was changed", "dense.patch does not apply", "mmq.cu"]);
    assert!(contents(&folder) == edited);
}

#[test]
fn patches_saved_with_crlf_and_a_bom_apply_as_the_clean_ones_do() {
    let (folder, clean, saved) = (bundled_checkout(), bundled_checkout(), copy_of_run());
    convert_to_crlf(&saved);
    for path in patch_files(saved.path()) {
        std::fs::write(&path, format!("\u{feff}{}", read(&path))).unwrap();
    }
    apply_run(&saved, &folder, "").ok();
    apply(&clean, "").ok();
    assert!(contents(&folder) == contents(&clean));
}

#[test]
fn the_note_on_cmake_comes_whenever_files_are_added_or_removed() {
    let folder = bundled_checkout();
    assert!(!apply(&folder, "--only dense").ok().out.contains("CMake"));
    has(&apply(&folder, "--only table").ok().out, &["CMake's configure step"]);
    has(&apply(&folder, "--revert --only table").ok().out, &["CMake's configure step"]);
    assert!(!apply(&folder, "--revert").ok().out.contains("CMake"));
}

#[test]
fn after_an_emit_apply_swaps_the_patches_and_revert_takes_out_those_that_went_in() {
    let (folder, swapped, run) = (bundled_checkout(), bundled_checkout(), copy_of_run());
    let stock = contents(&folder);
    apply_run(&run, &folder, "").ok();
    apply_run(&run, &swapped, "").ok();
    let first = sources(&folder);

    // Deciding all 25 types again would take a minute each time.
    let journal = read(run.path().join("run.jsonl"));
    let kept = journal.split_inclusive('\n').filter(|line| !line.starts_with(r#"{"at":"#) || line.contains("q4_K"));
    std::fs::write(run.path().join("run.jsonl"), kept.collect::<String>()).unwrap();

    // The second emit finds patches in the checkout that the run folder no longer has.
    for gain in [20, 10] {
        tool_in(&run, &format!("emit . --min-gain {gain} --llama-cpp '{}'", folder.path().display())).ok();
    }
    apply_run(&run, &folder, "--revert").ok();
    assert!(contents(&folder) == stock);

    has(&apply_run(&run, &swapped, "").ok().out, &["Reverted", "Applied"]);
    assert!(sources(&swapped) == sources(patched_by_git(&run)) && sources(&swapped) != first);
    apply_run(&run, &swapped, "--revert").ok();
    assert!(contents(&swapped) == stock);
}

#[test]
fn revert_needs_no_run_folder() {
    let (folder, damaged) = (bundled_checkout(), copy_of_run());
    let (stock, of_other_sources) = (contents(&folder), copy_of_run());
    std::fs::write(damaged.path().join("moe.patch"), "").unwrap();
    edit(of_other_sources.path().join("run.jsonl"), r#""fingerprint":""#, r#""fingerprint":"0"#);
    edit(of_other_sources.path().join("moe.patch"), "+#pragma once", "+#pragma once // other");
    for run in [damaged.path(), of_other_sources.path(), Path::new("gone")] {
        apply(&folder, "").ok();
        has(&apply_run(run, &folder, "--revert").ok().out, &["Reverted", "moe.patch", "dispatch.patch"]);
        assert!(contents(&folder) == stock, "{}", run.display());
    }
    apply(&folder, "").ok();
    tool_in(&folder, "apply --revert --llama-cpp ggml").ok();
    assert!(contents(&folder) == stock);
    tool_in(&folder, "apply --revert --llama-cpp .").fails(1, &["no record", "name the output folder"]);
    apply_run(&damaged, &folder, "").fails(1, &["moe.patch is damaged", "mmq-tune emit"]);
}

#[test]
fn patches_with_no_record_are_reverted_or_what_remains_is_named() {
    let (stock, run) = (contents(bundled_checkout()), copy_of_run());
    let (folder, adopted, forgotten) = (patched_by_git(&run), patched_by_git(&run), patched_by_git(&run));
    apply_run(&run, &folder, "--revert --only moe").ok();
    apply_run(&run, &folder, "--revert").ok();
    assert!(contents(&folder) == stock);
    has(&apply_run(&run, &adopted, "").ok().out, &["Nothing to apply"]);

    std::fs::remove_file(run.path().join("dispatch.patch")).unwrap();
    apply_run(&run, &adopted, "--revert").ok();
    assert!(contents(&adopted) == stock);
    apply_run(&run, &forgotten, "").ok();
    for _ in 0..2 {
        apply_run(&run, &forgotten, "--revert").fails(1, &["no record", "ggml-cuda.cu", "dispatch.patch", "git"]);
    }
}

#[test]
fn an_edited_patch_stays_whole_and_is_named_until_the_edit_is_undone() {
    for (name, line) in [("mmq.cu", r#"#include "mmq-moe.cuh""#), ("mmq-moe.cuh", "#pragma once")] {
        let (folder, only_moe) = (bundled_checkout(), bundled_checkout());
        let (stock, mine) = (contents(&folder), format!("{line} // mine"));
        apply(&folder, "").ok();
        apply(&only_moe, "--only moe").ok();
        edit(kernel_file(&folder, name), line, &mine);
        edit(kernel_file(&only_moe, name), line, &mine);

        let differs = format!("moe.patch is in the checkout, but was edited in {CUDA_DIR}/{name};");
        apply(&folder, "--force").fails(1, &["nothing was changed", &differs]);
        apply(&folder, "--revert").fails(1, &["Reverted", "dispatch.patch", &differs]);
        assert!(sources(&folder) == sources(&only_moe));
        edit(kernel_file(&folder, name), &mine, line);
        apply_run("gone", &folder, "--revert").ok();
        assert!(contents(&folder) == stock);
    }
}

#[test]
fn a_record_that_git_has_made_stale_neither_blocks_nor_misleads() {
    let folder = git_checkout();
    let stock = contents(&folder);
    apply(&folder, "").ok();
    let patched = contents(&folder);
    assert!(!git(&folder, "status --porcelain -uall").out.contains("mmq-tune"));

    // Both leave the added files behind, since git does not track those.
    for undo in ["checkout .", "stash"] {
        git(&folder, undo);
        has(&apply(&folder, "").ok().out, &["Applied", "moe.patch"]);
        assert!(contents(&folder) == patched);
    }
    git(&folder, "checkout .");
    has(&apply(&folder, "--revert").ok().out, &["Removed what was left of", "mmq-moe.cuh"]);
    assert!(contents(&folder) == stock);
    git(&folder, "stash pop");
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == stock);

    // Upstream changes a line that a patch edits, and adds a file of a name that a patch uses.
    apply(&folder, "").ok();
    git(&folder, "stash -u");
    edit(kernel_file(&folder, "mmq.cu"), "ne1, ne1};", "ne1, ne11};");
    std::fs::write(kernel_file(&folder, "mmq-moe.cuh"), "#pragma once\n// upstream's own\n").unwrap();
    let pulled = sources(&folder);
    has(&apply(&folder, "--revert").ok().out, &["Nothing to revert"]);
    assert!(contents(&folder) == pulled);
}

#[test]
fn a_damaged_record_is_named_with_the_way_out() {
    let folder = bundled_checkout();
    let (stock, record) = (contents(&folder), folder.path().join(RECORD).join("record.json"));
    apply(&folder, "").ok();
    std::fs::write(&record, "{").unwrap();
    apply(&folder, "--revert").fails(1, &["record.json is damaged", "remove it"]);
    std::fs::remove_file(record).unwrap();
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == stock);
}

#[test]
fn a_run_that_measured_a_patched_checkout_goes_on_top_and_comes_out_alone() {
    let folder = bundled_checkout();
    let stock = contents(&folder);
    apply(&folder, "--only table").ok();
    let (with_table, second) = (contents(&folder), run_measured_on(&folder, "table.patch"));
    let measured = Tree::open(Some(folder.path())).unwrap().sources();
    apply_run(&second, &folder, "").ok();
    has(&read(kernel_file(&folder, "mmq.cu")), &["of another run"]);

    let (tree, no_patches) = (Tree::open(Some(folder.path())).unwrap(), BTreeMap::new());
    assert_eq!(Checkout::new(&tree, &no_patches).measured_as(&measured).unpatched().unwrap().sources(), measured);
    apply(&folder, "--only dispatch").fails(1, &["table.patch of another run for this generation", "--force"]);
    has(&apply_run(&second, &folder, "--revert").ok().out, &["Still applied, from another run: table.patch"]);
    assert!(contents(&folder) == with_table);
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == stock);
}

#[test]
fn commands_at_once_take_turns() {
    let (folder, expected) = (bundled_checkout(), bundled_checkout());
    let (stock, lock) = (contents(&folder), File::open(folder.path().join(CUDA_DIR)).unwrap());
    lock.lock().unwrap();
    let mut children = ["--only moe", "--only dispatch", "--only moe"].map(|flags| {
        apply_command(RELEASED_RUN.clone(), &folder, flags)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    });
    for child in &mut children {
        let said = BufReader::new(child.stderr.as_mut().unwrap()).lines().next();
        has(&said.expect("it did not wait").unwrap(), &["waiting for another mmq-tune"]);
    }
    assert!(contents(&folder) == stock);
    lock.unlock().unwrap();
    assert!(children.iter_mut().all(|child| child.wait().unwrap().success()));
    apply(&expected, "--only moe,dispatch").ok();
    assert!(contents(&folder) == contents(&expected));
}

#[test]
fn the_next_command_recovers_from_a_kill() {
    let done = bundled_checkout();
    let stock = contents(&done);
    apply(&done, "--only moe,dispatch").ok();
    for (flags, expected) in [("--only moe,dispatch", contents(&done)), ("--revert", stock.clone())] {
        let folder = bundled_checkout();
        assert_eq!(apply_with_size_limit(&folder, "", false).code, None);
        assert!(sources(&folder).len() > stock.len(), "the kill left no staged file");
        // As if it had come later, between two renames.
        for name in ["ggml-cuda.cu", "mmq-moe.cuh", "mmq.cu"] {
            std::fs::copy(kernel_file(&done, name), kernel_file(&folder, name)).unwrap();
        }
        let run = if flags == "--revert" { "gone".into() } else { RELEASED_RUN.clone() };
        apply_run(run, &folder, flags).ok();
        assert!(contents(&folder) == expected, "{flags}");
    }
    assert_eq!(apply_with_size_limit(&done, "--revert", false).code, None);
    std::fs::remove_file(kernel_file(&done, "mmq-moe.cuh")).unwrap();
    apply_run("gone", &done, "--revert").ok();
    assert!(contents(&done) == stock);
}

#[test]
fn a_record_that_a_kill_left_half_written_is_removed() {
    let folder = bundled_checkout();
    let (stock, record) = (contents(&folder), folder.path().join(RECORD));
    std::fs::create_dir(&record).unwrap();
    std::fs::write(record.join("record.json.new"), "{").unwrap();
    has(&apply(&folder, "--revert").ok().out, &["Nothing to revert"]);
    assert!(contents(&folder) == stock);
}

#[test]
fn a_write_that_fails_changes_nothing() {
    let folder = bundled_checkout();
    for already in ["--dry-run", "--only moe"] {
        apply(&folder, already).ok();
        let before = contents(&folder);
        apply_with_size_limit(&folder, "", true).fails(1, &["nothing was changed", "cannot write", "ggml-cuda.cu"]);
        assert!(contents(&folder) == before);
    }
}

#[test]
fn a_symlink_stays_and_its_target_is_patched_with_its_mode() {
    let (folder, outside) = (bundled_checkout(), scratch());
    let (link, target) = (kernel_file(&folder, "mmq.cu"), outside.path().join("mine.cu"));
    std::fs::rename(&link, &target).unwrap();
    std::fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    let (stock, stock_outside) = (contents(&folder), contents(&outside));
    apply(&folder, "").ok();
    has(&read(&target), &["mmq-moe.cuh"]);
    apply(&folder, "--revert").ok();
    assert!(link.is_symlink() && contents(&folder) == stock && contents(&outside) == stock_outside);
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);

    symlink("nowhere", kernel_file(&folder, "mmq-moe.cuh")).unwrap();
    let before = contents(&folder);
    for flags in ["--dry-run", "--force"] {
        apply(&folder, flags).fails(1, &["nothing was changed", "mmq-moe.cuh is in the way"]);
    }
    assert!(contents(&folder) == before);
}

#[test]
fn a_crlf_checkout_takes_the_patches_and_keeps_its_line_ends() {
    let (folder, expected) = (bundled_checkout(), patched_by_git(RELEASED_RUN.clone()));
    let measured = Tree::open(Some(folder.path())).unwrap().sources();
    convert_to_crlf(&folder);
    convert_to_crlf(&expected);
    let tree = Tree::open(Some(folder.path())).unwrap().with_line_ends_of(&measured);
    assert_eq!(tree.sources().kernel_files, measured.kernel_files);

    // One file has both kinds.
    for checkout in [&folder, &expected] {
        edit(kernel_file(checkout, "mmq.cuh"), "#pragma once\r\n", "#pragma once\n");
    }
    let stock = contents(&folder);
    apply(&folder, "").ok();
    assert!(sources(&folder) == sources(&expected));
    apply(&folder, "--revert").ok();
    assert!(contents(&folder) == stock);
}

#[test]
fn a_run_that_measured_crlf_sources_applies_to_either_kind() {
    let (with_lf, with_crlf) = (bundled_checkout(), bundled_checkout());
    convert_to_crlf(&with_crlf);
    let run = run_measured_on(&with_crlf, "dense.patch");
    apply_run(&run, &with_lf, "").ok();
    apply_run(&run, &with_crlf, "").ok();
    has(&read(kernel_file(&with_lf, "mmq.cu")), &["of another run\n"]);
    has(&read(kernel_file(&with_crlf, "mmq.cu")), &["of another run\r\n"]);
}
