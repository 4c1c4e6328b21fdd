//! `cache`, on a folder that has both our files and the user's.

use std::path::Path;

use crate::support::*;

const MODULES: &str = "modules/sm_90-0123456789abcdef";
const BUILDS: &str = "builds/gfx1100-0123456789abcdef";

/// How a model that `verify` writes begins.
const MODEL_START: &[u8] = b"GGUF\x03\0\0\0\x93\0\0\0\0\0\0\0\x0c\0\0\0\0\0\0\0\
    \x14\0\0\0\0\0\0\0general.architecture\x08\0\0\0\x05\0\0\0\0\0\0\0llama\
    \x14\0\0\0\0\0\0\0tokenizer.ggml.model\x08\0\0\0\x04\0\0\0\0\0\0\0none\
    \x10\0\0\0\0\0\0\0llama.vocab_size\x04\0\0\0\0\x20\0\0";

fn put(root: &Path, name: &str, content: impl AsRef<[u8]>) {
    let path = root.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

fn put_ours(root: &Path) {
    for name in ["00112233aabbccdd.so", "00112233aabbccdd.o", "harness-00112233aabbccdd.json", ".tmpAb12Cd"] {
        put(root, &format!("{MODULES}/{name}"), "built");
    }
    put(root, &format!("{MODULES}/q4_K-row-0011aabb.json"), r#"{"file":"00112233aabbccdd.so","facts":null}"#);
    for name in ["lock", "build.log", "source/CMakeLists.txt", "build/bin/a.so", "00112233aabbccdd/llama-bench"] {
        put(root, &format!("{BUILDS}/{name}"), "built");
    }
    put(root, "models/random-Llama-3-8B-q4_K-12-0.1.0.gguf", MODEL_START);
    put(root, "models/random-Left-The-Catalog-q8_0-2-0.1.0.gguf", MODEL_START);
    put(root, "models/random-Qwen3.5-27B-iq2_xxs-4-0.1.0.gguf.Ab12Cd.part", "");
    put(root, "models/random-Ab12Cd.part", MODEL_START);
}

/// Every file and symlink below `root`.
fn listing(root: &Path) -> Vec<String> {
    let found = walkdir::WalkDir::new(root).sort_by_file_name().into_iter().map(Result::unwrap);
    found.filter(|entry| !entry.file_type().is_dir()).map(|entry| entry.path().display().to_string()).collect()
}

#[test]
fn clear_removes_all_that_we_wrote_or_only_the_parts_named() {
    let folder = scratch();
    put_ours(folder.path());
    has(&tool_in(&folder, "cache --cache .").ok().out, &[MODULES, BUILDS, "models/random-Llama-3-8B", "Ab12Cd.part"]);
    tool_in(&folder, "cache clear --cache . --only models,builds").ok();
    assert!(!folder.path().join(BUILDS).exists());
    assert_eq!(listing(folder.path()).len(), 5);
    tool_in(&folder, "cache clear --cache .").ok();
    assert!(listing(folder.path()).is_empty() && !folder.path().join(MODULES).exists());
}

#[test]
fn clear_leaves_the_users_files_however_like_ours_they_are_named() {
    let folder = scratch();
    let root = folder.path();
    for name in [
        "models/random-init.gguf",
        "models/random-backup.part",
        "models/random-init-q4_0-32-1.0.0.gguf",
        "models/random-Llama-3-8B-finetune.gguf",
        "models/random-Llama-3-8B-q4_K-1-0.1.0.gguf/inside.gguf",
        "modules/sm_80-0123456789abcdef",
        &format!("{MODULES}/notes.txt"),
        &format!("{MODULES}/timings-20250131.json"),
        &format!("{BUILDS}/mine/main.cpp"),
        "builds/sm_80-0123456789abcdef/source/main.cpp",
        "elsewhere/00112233aabbccdd.so",
    ] {
        put(root, name, gguf::header(&[], &[]));
    }
    put(root, "models/random-kept.gguf", MODEL_START);
    std::os::unix::fs::symlink("../elsewhere", root.join("modules/sm_86-0123456789abcdef")).unwrap();
    std::os::unix::fs::symlink("random-init.gguf", root.join("models/random-Llama-3-8B-q4_K-2-0.1.0.gguf")).unwrap();
    let users = listing(root);

    put_ours(root);
    tool_in(&folder, "cache clear --cache .").ok();
    assert_eq!(listing(root), users);
    assert!(tool_in(&folder, "cache list --cache .").ok().out.starts_with("0 B in"));
}
