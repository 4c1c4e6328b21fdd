//! `--model` with the name that a model was downloaded under.

use std::path::Path;

use tempfile::TempDir;

use crate::support::*;

const CACHE_VARIABLES: [&str; 6] =
    ["LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "OLLAMA_MODELS"];

fn write(path: &Path, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// A model that is told from the others by its m.
fn write_model(path: &Path, m: u64) {
    write(path, gguf::header(&[], &[("blk.0.attn_q.weight", &[256, m], gguf::Q4_K)]));
}

fn plan(home: &TempDir, model: &str, environment: &[(&str, &str)]) -> Ran {
    let mut command = command(&format!("plan --json --arch sm_90 --ubatch 64 --no-grid --model '{model}'"));
    CACHE_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    run(command.env("HOME", home.path()).envs(environment.iter().copied()).current_dir(home))
}

fn m_of(home: &TempDir, model: &str, environment: &[(&str, &str)]) -> u64 {
    let plan = plan(home, model, environment).json();
    assert_eq!(plan["models"][0], model);
    plan["points"][0]["m"].as_u64().unwrap()
}

#[test]
fn a_hugging_face_name_is_found_in_the_hubs_cache_and_in_llama_cpps() {
    let home = scratch();
    let repository = home.path().join(".cache/huggingface/hub/models--Org--Repo-GGUF");
    write(&repository.join("refs/main"), "new\r\n");
    write_model(&repository.join("snapshots/aged/repo-Q4_K_M.gguf"), 128);
    write_model(&repository.join("snapshots/aged/repo-Q5_K_M.gguf"), 1024);
    write_model(&repository.join("blobs/1"), 256);
    let snapshot = repository.join("snapshots/new");
    let files = [("mmproj-F16", 1), ("repo-BF16", 384), ("repo-Q2_K_L", 1), ("a-Q3_K_S", 1), ("b-Q3_K_S", 1)];
    files.iter().for_each(|(name, m)| write_model(&snapshot.join(format!("{name}.gguf")), *m));
    (1..=2).for_each(|part| write_model(&snapshot.join(format!("Q8_0/repo-Q8_0-0000{part}-of-00002.gguf")), 512));
    std::os::unix::fs::symlink("../../blobs/1", snapshot.join("repo-Q4_K_M.gguf")).unwrap();

    let found = [("Org/Repo-GGUF:Q4_K_M", 256), ("org/repo-gguf", 256), ("hf.co/Org/Repo-GGUF:q8_0", 512)];
    for (name, m) in found.into_iter().chain([("Org/Repo-GGUF:BF16", 384), ("Org/Repo-GGUF:Q5_K_M", 1024)]) {
        assert_eq!(m_of(&home, name, &[]), m, "{name}");
    }
    for missing in ["Org/Repo-GGUF:F16", "Org/Repo-GGUF:Q2_K", "Org/Repo"] {
        plan(&home, missing, &[]).fails(1, &["downloads none", ".cache/huggingface/hub"]);
    }
    plan(&home, "Org/Repo-GGUF:Q3_K_S", &[]).fails(1, &["could be any of", "a-Q3_K_S.gguf", "b-Q3_K_S.gguf"]);

    write_model(&home.path().join("mine/Other_Old-GGUF_old.Q6_K.gguf"), 640);
    assert_eq!(m_of(&home, "Other/Old-GGUF", &[("LLAMA_CACHE", "mine")]), 640);
}

#[test]
fn an_ollama_name_is_found_by_its_manifest() {
    let home = scratch();
    let store = home.path().join(".ollama/models");
    for (name, m) in [("host/library/tiny/latest", 128), ("host/library/tiny/1b", 256), ("other/me/tiny/Q4", 384)] {
        let layer = |kind: &str, hash: u64| {
            format!(r#"{{"mediaType": "application/vnd.ollama.image.{kind}", "digest": "sha256:{hash}", "size": 1}}"#)
        };
        let manifest = format!("\u{feff}{{\"layers\": [{},\r\n{}]}}", layer("template", 0), layer("model", m));
        write(&store.join("manifests").join(name), manifest);
        write_model(&store.join(format!("blobs/sha256-{m}")), m);
    }
    for (name, m) in [("tiny", 128), ("Tiny:1B", 256), ("me/tiny:q4", 384), ("other/me/tiny:Q4", 384)] {
        assert_eq!(m_of(&home, name, &[]), m, "{name}");
    }
    plan(&home, "tiny:7b", &[]).fails(1, &["downloads none", ".ollama/models"]);
    write(&store.join("manifests/host/library/tiny/1b"), "{");
    plan(&home, "tiny:1b", &[]).fails(1, &["pull tiny:1b again"]);
}
