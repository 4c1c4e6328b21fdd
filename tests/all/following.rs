//! Following a tree that moves: git repositories as sources, and what makes a run stale.

use std::path::Path;

use mmq_tune::upstream::Repository;
use tempfile::TempDir;

use crate::support::*;

const SMALL: &str = "sweep --replay --types q4_K --model Qwen3-30B-A3B --ubatch 128 --levers moe-width,dispatch";

fn with_cache(folder: &TempDir, line: &str) -> Ran {
    run(command(line).current_dir(folder).env("MMQ_TUNE_CACHE", folder.path().join("cache")))
}

fn head(repository: &TempDir) -> String {
    git(repository, "rev-parse HEAD").out.trim().to_owned()
}

fn add_a_comment(checkout: &TempDir, name: &str) {
    let path = checkout.path().join(CUDA_DIR).join(name);
    std::fs::write(&path, read(&path) + "// a comment\n").unwrap();
}

#[test]
fn a_name_is_split_into_a_url_and_a_ref() {
    let upstream = "https://github.com/ggml-org/llama.cpp";
    for (name, url, reference) in [
        ("master", upstream, "master"),
        ("b7000", upstream, "b7000"),
        ("v1.0.0", upstream, "v1.0.0"),
        ("https://example.org/a/b.git", "https://example.org/a/b.git", "HEAD"),
        ("https://me@example.org/a/b@feature/x", "https://me@example.org/a/b", "feature/x"),
        ("git@example.org:a/b", "git@example.org:a/b", "HEAD"),
        ("git@example.org:a/b@v2", "git@example.org:a/b", "v2"),
    ] {
        let expected = Repository { url: url.into(), reference: reference.into() };
        assert_eq!(Repository::named(Path::new(name)), Some(expected), "{name}");
    }
    for name in ["src", "llama.cpp", "nowhere@master"] {
        assert_eq!(Repository::named(Path::new(name)), None, "{name}");
    }
}

#[test]
fn a_replay_and_a_carried_run_fetch_into_the_cache_that_is_named() {
    let (repository, folder) = (git_checkout(), scratch());
    let has_tree = |cache: &str| folder.path().join(cache).join("trees").join(head(&repository)).exists();
    let url = format!("file://{}", repository.path().display());
    with_cache(&folder, &format!("{SMALL} --llama-cpp {url} --cache first --out run")).ok();
    assert!(has_tree("first"));

    // A journal alone lists no changes, so its tree is needed to find them.
    std::fs::remove_dir_all(folder.path().join("first")).unwrap();
    with_cache(&folder, "plan --arch sm_90 --types q4_K --from run/run.jsonl --cache second").ok();
    assert!(has_tree("second") && !has_tree("cache"));
}

#[test]
fn a_run_stays_with_the_commit_that_it_fetched_and_its_report_names_it() {
    let (repository, folder) = (git_checkout(), scratch());
    let (url, measured) = (format!("file://{}", repository.path().display()), head(&repository));
    with_cache(&folder, &format!("{SMALL} --llama-cpp {url}@main --out run")).ok();
    let report = read(folder.path().join("run/report.md"));
    has(&report, &[&format!("commit {measured} of file://")]);

    git(&repository, "tag -a -m first first");
    add_a_comment(&repository, "mmq.cuh");
    git(&repository, "commit -qam moved");
    with_cache(&folder, &format!("emit run --llama-cpp {url}")).fails(1, &["differs", "mmq.cuh"]);
    with_cache(&folder, &format!("emit run --llama-cpp {}@first", repository.path().display())).ok();
    has(
        &with_cache(&folder, "cache").ok().out,
        &[&format!("trees/{measured}"), &format!("trees/{}", head(&repository))],
    );

    let own = folder.path().join("cache/trees/mine");
    std::fs::create_dir(&own).unwrap();
    with_cache(&folder, "cache clear --only trees").ok();
    assert!(own.exists() && !own.with_file_name(&measured).exists());
    has(&with_cache(&folder, "emit run").ok().err, &[&format!("fetching {measured}")]);
    assert_eq!(read(folder.path().join("run/report.md")), report);
}

#[test]
fn clear_leaves_a_copy_of_a_fetched_tree_and_one_that_was_edited() {
    let (repository, folder) = (git_checkout(), scratch());
    with_cache(&folder, &format!("check --llama-cpp file://{}", repository.path().display())).ok();
    let trees = folder.path().join("cache/trees");
    let fetched = trees.join(head(&repository));
    run(std::process::Command::new("cp").arg("-a").arg(&fetched).arg(trees.join("mine"))).ok();
    edit(fetched.join(CUDA_DIR).join("mmq.cu"), "#include", "// mine\n#include");
    with_cache(&folder, "cache clear").ok();
    assert!(trees.join("mine/ggml").exists() && !trees.join("mmq-tune.git").exists());
    has(&read(fetched.join(CUDA_DIR).join("mmq.cu")), &["// mine"]);
}

#[test]
fn what_a_killed_fetch_leaves_blocks_no_other_and_is_removed() {
    let (repository, folder) = (git_checkout(), scratch());
    let check = format!("check --llama-cpp file://{}", repository.path().display());
    with_cache(&folder, &check).ok();
    add_a_comment(&repository, "mmq.cuh");
    git(&repository, "commit -qam moved");
    let of_ref = format!("refs/fetched/{}.lock", head(&repository));
    let names =
        ["shallow.lock", "index.lock", "config.lock", &of_ref, "objects/pack/tmp_pack_a", "unpacking-a/b/c.lock"];
    let left = names.map(|name| folder.path().join("cache/trees/mmq-tune.git").join(name));
    for path in &left {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "").unwrap();
    }
    with_cache(&folder, &check).ok();
    assert!(!left.iter().any(|path| path.exists()));
}

#[test]
fn a_tree_is_read_through_symlinked_folders() {
    let (checkout, elsewhere) = (bundled_checkout(), scratch());
    let sources = || mmq_tune::upstream::Tree::open(Some(checkout.path())).unwrap().sources();
    let before = sources();
    for (number, name) in ["ggml/src/ggml-cuda/vendors", CUDA_DIR, "ggml/include"].iter().enumerate() {
        let moved = elsewhere.path().join(number.to_string());
        std::fs::rename(checkout.path().join(name), &moved).unwrap();
        std::os::unix::fs::symlink(moved, checkout.path().join(name)).unwrap();
    }
    tool_in(&checkout, "check --llama-cpp .").ok();
    assert_eq!(sources(), before);
}

#[test]
fn a_spec_takes_a_url_and_a_folder_named_master_stays_a_folder() {
    let (repository, folder) = (git_checkout(), scratch());
    std::fs::create_dir(folder.path().join("specs")).unwrap();
    let spec = format!("version = 1\nllama-cpp = \"file://{}\"\n", repository.path().display());
    std::fs::write(folder.path().join("specs/a.toml"), spec).unwrap();
    has(&with_cache(&folder, "plan --arch sm_90 --types q4_K --spec specs/a.toml").ok().err, &["fetching HEAD"]);

    std::os::unix::fs::symlink(repository.path(), folder.path().join("master")).unwrap();
    assert!(!with_cache(&folder, "check --llama-cpp master").ok().err.contains("fetching"));
}

#[test]
fn what_cannot_be_fetched_is_refused_with_its_cause() {
    let (repository, folder) = (git_checkout(), scratch());
    let url = format!("file://{}", repository.path().display());
    for (name, words) in [
        (format!("{url}@nowhere"), "cannot fetch nowhere of"),
        (format!("{url}/missing"), "git says"),
        (format!("{url}@--upload-pack=x"), "is no branch, tag or commit"),
        (format!("{url}@"), "write URL@REF"),
        ("https://me:secret@localhost/a".into(), "credential helper"),
    ] {
        let ran = with_cache(&folder, &format!("check --llama-cpp {name}")).fails(1, &[words]);
        assert!(!ran.err.contains("secret"));
    }
}

#[test]
fn a_run_goes_stale_only_when_a_file_that_its_gpu_compiles_has_changed() {
    let folder = scratch();
    tool_in(&folder, &format!("{SMALL} --out run")).ok();
    has(&read(folder.path().join("run/report.md")), &["bundled sources are ggml 0.26", "may not fit master"]);
    for (name, is_stale) in [
        ("mmq-config-rdna3.cuh", false),
        ("vendors/hip.h", false),
        ("fattn.cuh", false),
        ("mmq-config-ampere.cuh", true),
        ("vendors/cuda.h", true),
        ("unary.cuh", true),
    ] {
        let checkout = bundled_checkout();
        add_a_comment(&checkout, name);
        for command in ["emit run", "apply run --dry-run"] {
            let ran = tool_in(&folder, &format!("{command} --llama-cpp {}", checkout.path().display()));
            _ = if is_stale { ran.fails(1, &[name]) } else { ran.ok() };
        }
    }
}

#[test]
fn a_released_run_outlives_a_change_to_another_gpus_table_and_apply_says_which_patches_still_fit() {
    let checkout = bundled_checkout();
    let apply = |flags: &str| tool_in(&checkout, &format!("apply {} --llama-cpp . {flags}", RELEASED_RUN.display()));
    add_a_comment(&checkout, "mmq-config-rdna3.cuh");
    apply("--dry-run").ok();
    add_a_comment(&checkout, "mmq.cu");
    apply("").fails(1, &["mmq.cu", "All of the run's patches still fit"]);
    edit(checkout.path().join(CUDA_DIR).join("mmq.cu"), "ne1, ne1};", "ne1, ne11};");
    for flags in ["", "--force"] {
        apply(flags).fails(1, &["These still fit", "table.patch, moe.patch", "These do not: dense.patch."]);
    }
}

#[test]
fn check_lists_the_levers_that_work_and_names_the_anchor_that_has_moved() {
    let checkout = bundled_checkout();
    let check = || tool_in(&checkout, "check --llama-cpp . --arch sm_86").ok().out;
    has(&check(), &["sm_86: these levers work: table, stream-k, moe-width, moe-rows, dense-width, dispatch"]);
    edit(checkout.path().join(CUDA_DIR).join("mmq.cu"), "ne1, ne1};", "ne1, ne11};");
    has(&check(), &["moe-rows, dispatch", "dense-width is left out", "`ne1, ne1};`"]);
}

#[test]
fn from_times_only_a_runs_changes_and_keeps_those_that_still_win() {
    let folder = scratch();
    let journal = |run: &str| read(folder.path().join(run).join("run.jsonl"));
    tool_in(&folder, "sweep --replay --types q4_K --out first").ok();
    assert!(read(folder.path().join("first/report.md")).ends_with("sweep --from RUN --out checked\n```\n"));
    let same = tool_in(&folder, "sweep --replay --from first --out same").ok();
    assert!(!same.out.contains("dropped") && !same.out.contains("is now"), "{}", same.out);
    for patch in ["moe.patch", "dense.patch", "dispatch.patch", "mmvq.patch"] {
        assert_eq!(read(folder.path().join("same").join(patch)), read(folder.path().join("first").join(patch)));
    }
    assert!(3 * journal("same").len() < 2 * journal("first").len());

    std::fs::write(folder.path().join("other.jsonl"), with_slower_blas(&journal("first"), 10)).unwrap();
    let other = tool_in(&folder, "sweep --replay other.jsonl --from first --out other").ok();
    has(&other.out, &["q4_K: dropped BLAS in place of MMQ (n ≥ 384, ", "moe.patch"]);
    assert!(!folder.path().join("other/dispatch.patch").exists());
    let report = read(folder.path().join("other/report.md"));
    has(&report, &["## Carried over", "dropped BLAS"]);
    tool_in(&folder, "emit other").ok();
    assert_eq!(read(folder.path().join("other/report.md")), report);

    tool_in(&folder, "sweep --replay --from first --out first").fails(1, &["is the run that --from names"]);
    tool_in(&folder, "sweep --replay --from first --types q8_0 --out x").fails(1, &["among q4_K"]);
}

#[test]
fn from_takes_a_journal_of_the_first_release_and_drops_a_rule_that_no_fit_could_give() {
    let folder = scratch();
    let from = |run: &Path| {
        tool_in(&folder, &format!("sweep --replay {EXHAUSTIVE} --out out --from {}", run.display())).ok().out
    };
    has(&from(&repository("tests/fixtures/journal-v1.jsonl")), &["Kept 1 of the other run's 1 changes", "moe.patch"]);
    let edited = folder.path().join("edited");
    std::fs::rename(folder.path().join("out"), &edited).unwrap();
    edit(edited.join("policy.json"), "\"value\": [\n              ", "\"value\": [7");
    has(&from(&edited), &["Kept 0 of", "Nothing changes"]);
}

#[test]
fn from_takes_the_rules_of_format_2_under_todays_names() {
    let folder = scratch();
    tool_in(&folder, "sweep --replay --types q4_K --levers mmvq --out run").ok();
    let path = folder.path().join("run/policy.json");
    let mut policy: serde_json::Value = serde_json::from_str(&read(&path)).unwrap();
    policy["changes"] = serde_json::json!({ "q4_K": [{ "rule": {
        "choice": { "mmvq-block": { "tokens": { "exactly": 1 }, "fused": true } },
        "rule": { "value": { "block": "w2r2" }, "when": [{ "quantity": "rows", "comparison": "at-least", "bound": 4096 }] },
    } }] });
    std::fs::write(path, policy.to_string()).unwrap();
    has(&tool_in(&folder, "sweep --replay --from run --out out").ok().out, &["Kept 1 of the other run's 1 changes"]);
    has(&read(folder.path().join("out/report.md")), &["MMVQ for n = 1, fused: 2 warps on 2 rows (rows ≥ 4096)"]);
}
