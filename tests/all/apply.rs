//! `apply`, with the committed run's patches.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::support::*;

fn contents(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files
        .map(|entry| (entry.path().strip_prefix(&folder).unwrap().to_owned(), std::fs::read(entry.path()).unwrap()))
        .collect()
}

fn apply(folder: impl AsRef<Path>, flags: &str) -> Ran {
    run(command(&format!("apply --llama-cpp . {flags}")).arg(repository("generated/sm_90")).current_dir(&folder))
}

#[test]
fn apply_does_what_git_does_in_any_order_once_and_revert_restores_every_byte() {
    let (folder, by_git) = (bundled_checkout(), bundled_checkout());
    for patch in ["table", "moe", "dense", "dispatch"] {
        git_apply(&by_git, repository(&format!("generated/sm_90/{patch}.patch")));
    }
    let stock = contents(&folder);
    has(&apply(&folder, "--dry-run").ok().out, &["Would apply", "mmq-moe.cuh"]);
    assert!(contents(&folder) == stock);
    has(
        &apply(&folder, "--only dispatch,MOE").ok().out,
        &["Applied moe.patch, dispatch.patch", "changes the arithmetic"],
    );
    assert!(!apply(&folder, "").ok().out.contains("arithmetic"));
    has(&apply(&folder, "").ok().out, &["Nothing to apply"]);
    assert!(contents(&folder) == contents(&by_git));
    tool_in(&folder, "build --arch sm_90 --llama-cpp .").fails(1, &["has a moe.patch applied"]);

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
    let (folder, clean, saved) = (bundled_checkout(), bundled_checkout(), scratch());
    for name in ["table.patch", "moe.patch", "dense.patch", "dispatch.patch", "run.jsonl"] {
        let bom = if name.ends_with(".patch") { "\u{feff}" } else { "" };
        let text = read(repository("generated/sm_90").join(name)).replace('\n', "\r\n");
        std::fs::write(saved.path().join(name), format!("{bom}{text}")).unwrap();
    }
    run(command("apply --llama-cpp .").arg(saved.path()).current_dir(&folder)).ok();
    apply(&clean, "").ok();
    assert!(contents(&folder) == contents(&clean));
}
