//! Output folders that hold files of the user's, and `~` in paths.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use tempfile::TempDir;

use crate::support::*;

/// A folder with the journals of two cards, `one.jsonl` and `two.jsonl`, and `run/` with the outputs of the first.
fn with_run() -> TempDir {
    let (folder, journal) = (scratch(), read(repository("tests/fixtures/journal-v1.jsonl")));
    std::fs::write(folder.path().join("one.jsonl"), &journal).unwrap();
    std::fs::write(folder.path().join("two.jsonl"), journal.replace("H100 80GB HBM3", "H200")).unwrap();
    tool_in(&folder, "emit one.jsonl --out run").ok();
    folder
}

fn contents(folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = std::fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())).collect()
}

fn stock_table(name: &str) -> &'static str {
    model_gpu::TREE.cuda_file(name).unwrap()
}

/// Makes `run` a folder as the first release wrote it, whose `policy.json` lists no files.
fn drop_list(run: &Path) {
    let policy = read(run.join("policy.json"));
    std::fs::write(run.join("policy.json"), format!("{}\n}}\n", policy.split_once(",\n  \"files\"").unwrap().0))
        .unwrap();
}

#[test]
fn a_folder_with_no_journal_is_refused_if_it_has_the_name_of_an_output() {
    let folder = with_run();
    let writers = ["emit run", "merge one.jsonl", "sweep --replay one.jsonl"];
    let names = ["report.md", "results.csv", "dense.patch", "probes-3.csv", "mmq-config-ampere.cuh"];
    let names = [&names[..], &["tflops.svg", "speedup.svg", "generation.svg", "tokens.svg"]].concat();
    for (index, (name, writer)) in names.into_iter().zip(writers.iter().cycle()).enumerate() {
        let out = folder.path().join(index.to_string());
        std::fs::create_dir(&out).unwrap();
        // Even a copy of one of our outputs is the user's here.
        let text = std::fs::read(folder.path().join("run").join(name)).unwrap_or(b"mine".into());
        std::fs::write(out.join(name), &text).unwrap();
        tool_in(&folder, &format!("{writer} --out {index}")).fails(1, &[name, "another folder with --out"]);
        assert_eq!(contents(&out), [(name.to_owned(), text)].into());
    }

    std::fs::write(folder.path().join("report.md"), "mine").unwrap();
    tool_in(&folder, "emit one.jsonl").fails(1, &["report.md"]);
    std::fs::rename(folder.path().join("report.md"), folder.path().join("notes.md")).unwrap();
    tool_in(&folder, "emit one.jsonl").ok();
    assert_eq!(read(folder.path().join("notes.md")), "mine");
}

#[test]
fn a_users_files_in_a_run_folder_stay_and_block_only_the_output_of_their_name() {
    let folder = with_run();
    let run = folder.path().join("run");
    let (results, patch) = (read(run.join("results.csv")), read(run.join("moe.patch")));
    tool_in(&folder, "emit run --min-gain 99").ok();
    let own = [
        ("results-2.csv", results.as_str()),
        ("moe.patch", &patch),
        ("tokens.svg", "<svg/>"),
        ("mmq-config-ampere.cuh", stock_table("mmq-config-ampere.cuh")),
    ];
    own.iter().for_each(|(name, text)| std::fs::write(run.join(name), text).unwrap());
    has(&tool_in(&folder, "emit run --min-gain 98").ok().err, &["moe.patch is not this run's"]);
    own.iter().for_each(|(name, text)| assert_eq!(read(run.join(name)), *text));

    let before = contents(&run);
    tool_in(&folder, "emit run").fails(1, &["has moe.patch,", "move it away"]);
    tool_in(&folder, "emit run --min-gain 99 --scope family").fails(1, &["has mmq-config-ampere.cuh,"]);
    tool_in(&folder, "merge one.jsonl two.jsonl --min-gain 99 --out run").fails(1, &["has results-2.csv,"]);
    assert!(contents(&run) == before);

    std::fs::write(run.join("report.md"), "mine").unwrap();
    let before = contents(&run);
    for line in ["emit run --min-gain 99", "sweep --replay one.jsonl --out run"] {
        tool_in(&folder, line).fails(1, &["has report.md,"]);
    }
    assert!(contents(&run) == before);
}

#[test]
fn every_output_is_known_as_ours_and_a_users_file_of_its_name_is_not() {
    let folder = scratch();
    let run = folder.path().join("run");
    tool_in(&folder, "sweep --replay --types q8_0 --model Llama-3-8B --ubatch 1,64 --out run").ok();
    let ours = contents(&run);
    assert!(ours.contains_key("generation.svg"));
    for (name, text) in ours.iter().filter(|(name, _)| name.ends_with(".svg")) {
        std::fs::write(run.join(name), "<svg>mine</svg>").unwrap();
        tool_in(&folder, "emit run").fails(1, &[&format!("has {name},")]);
        assert_eq!(read(run.join(name)), "<svg>mine</svg>");
        std::fs::write(run.join(name), text).unwrap();
    }
    tool_in(&folder, "emit run").ok();
    assert!(contents(&run) == ours);
}

#[test]
fn our_outdated_files_go_also_from_a_folder_of_the_first_release_and_after_an_editor() {
    let folder = with_run();
    let (run, fresh) = (folder.path().join("run"), contents(folder.path().join("run")));
    for is_released in [false, true] {
        tool_in(&folder, "merge one.jsonl two.jsonl --scope family --out run").ok();
        assert!(run.join("probes-2.csv").exists() && run.join("mmq-config-ampere.cuh").exists());
        assert!(!run.join("mmq-config-hopper.cuh").exists());
        if is_released {
            drop_list(&run);
        }
        for name in contents(&run).into_keys() {
            let text = read(run.join(&name));
            std::fs::write(run.join(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
        tool_in(&folder, "merge one.jsonl --out run").ok();
        assert!(contents(&run).keys().eq(fresh.keys()), "{:?}", contents(&run).keys());
    }
}

#[test]
fn in_a_folder_of_the_first_release_a_users_table_and_git_patch_stay() {
    let folder = with_run();
    let run = folder.path().join("run");
    drop_list(&run);
    let patch = "diff --git a/ggml/src/a.cu b/ggml/src/a.cu\nindex 1111111..2222222 100644\n--- a/ggml/src/a.cu\n";
    let own = [("fused.patch", patch), ("mmq-config-ampere.cuh", stock_table("mmq-config-ampere.cuh"))];
    own.iter().for_each(|(name, text)| std::fs::write(run.join(name), text).unwrap());
    tool_in(&folder, "emit run --scope family").fails(1, &["has mmq-config-ampere.cuh,"]);
    tool_in(&folder, "emit run").ok();
    own.iter().for_each(|(name, text)| assert_eq!(read(run.join(name)), *text));
}

#[test]
fn a_compressed_journal_makes_a_run_folder_and_emit_takes_its_lock() {
    let folder = with_run();
    let run = folder.path().join("run");
    let refused_while_locked = || {
        let lock = File::options().append(true).create(true).open(run.join("run.jsonl")).unwrap();
        lock.lock().unwrap();
        for line in ["emit run", "emit one.jsonl --out run"] {
            tool_in(&folder, line).fails(1, &["another mmq-tune is writing to run"]);
        }
        lock.unlock().unwrap();
    };
    refused_while_locked();
    let packed = zstd::encode_all(File::open(run.join("run.jsonl")).unwrap(), 3).unwrap();
    std::fs::write(run.join("run.jsonl.zst"), packed).unwrap();
    std::fs::remove_file(run.join("run.jsonl")).unwrap();
    let before = contents(&run);
    tool_in(&folder, "emit run").ok();
    assert!(contents(&run) == before);
    refused_while_locked();
}

#[test]
fn the_next_command_removes_what_a_killed_one_was_writing() {
    let folder = with_run();
    let run = folder.path().join("run");
    let before = contents(&run);
    // The limit on a file's size kills it while it stages its outputs.
    let mut killed = std::process::Command::new("sh");
    killed.args(["-c", "ulimit -c 0; ulimit -f 4; exec \"$0\" emit run", env!("CARGO_BIN_EXE_mmq-tune")]);
    assert_eq!(crate::support::run(killed.current_dir(&folder)).code, None);
    assert!(contents(&run).len() > before.len());

    // Another command may be writing this one.
    let in_use = File::create(run.join(".mmq-tune-aB3dE6.part")).unwrap();
    in_use.lock().unwrap();
    tool_in(&folder, "emit run").ok();
    std::fs::remove_file(run.join(".mmq-tune-aB3dE6.part")).unwrap();
    assert!(contents(&run) == before);
}

#[test]
fn a_leading_tilde_is_the_home_folder_in_flags_and_specs() {
    let (home, folder) = (with_run(), scratch());
    let tool = |line: &str| run(command(line).current_dir(&folder).env("HOME", home.path()));
    let model = gguf::header(&[], &[("blk.0.attn_q.weight", &[256, 640], gguf::Q8_0)]);
    std::fs::write(home.path().join("m.gguf"), model).unwrap();
    std::fs::write(home.path().join("m.toml"), "model = '~/m.gguf'").unwrap();
    std::fs::write(home.path().join("s.toml"), "replay = '~/one.jsonl'\nout = '~/b'").unwrap();

    tool("emit ~/run --out=~/a").ok();
    tool("sweep --spec=~/s.toml --types q4_K --model Qwen3-30B-A3B --ubatch 128 --no-grid").ok();
    tool("man --out=~/c").ok();
    assert!(["a/report.md", "b/report.md", "c/mmq-tune.1"].iter().all(|path| home.path().join(path).exists()));
    for flag in ["--model=~/m.gguf", "--spec=~/m.toml"] {
        assert_eq!(tool(&format!("plan --json --arch sm_90 {flag}")).json()["points"][0]["m"], 640);
    }
    tool("emit ~/run --out=~somebody/run").fails(2, &["~somebody", "write the whole path"]);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
