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

#[test]
fn a_model_is_told_from_a_draft_and_a_projector_by_its_header_and_its_file_is_named() {
    let home = scratch();
    let snapshot = home.path().join(".cache/huggingface/hub/models--a--b/snapshots/0");
    let put = |name: &str, architecture: &str, keys: &[(&str, u32)], layer: u32, m: u64| {
        let tensor = format!("blk.{layer}.attn_q.weight");
        write(&snapshot.join(name), gguf::of_architecture(architecture, keys, &[(&tensor, &[256, m], gguf::Q4_K)]));
    };
    let with_mtp = [("qwen35.block_count", 3), ("qwen35.nextn_predict_layers", 1)];
    put("MTP/b-Q8_0.gguf", "gemma4-assistant", &[], 0, 128);
    put("b.vision-Q8_0.gguf", "clip", &[], 0, 128);
    put("b-head-Q8_0.gguf", "qwen35", &with_mtp, 2, 128);
    put("b-fast-Q4_K_M.gguf", "newer", &[("newer.target_layers", 2)], 0, 128);
    put("mtp-b-UD-Q4_K_XL.gguf", "qwen35", &with_mtp, 0, 512);
    assert_eq!(m_of(&home, "a/b", &[]), 512);
    let said = plan(&home, "a/b", &[]).err;
    assert_eq!(said.matches(&format!("a/b is {}", snapshot.join("mtp-b-UD-Q4_K_XL.gguf").display())).count(), 1);
    plan(&home, "a/b:Q8_0", &[]).fails(1, &["b-head-Q8_0.gguf is no main model"]);
    has(&plan(&home, snapshot.join("MTP/b-Q8_0.gguf").to_str().unwrap(), &[]).ok().err, &["is a draft"]);
}

#[test]
fn in_the_flat_cache_a_repository_is_not_taken_for_one_whose_name_it_starts() {
    let home = scratch();
    let cache = home.path().join(".cache/llama.cpp");
    let files = [
        ("org/Llama-3_1-70B-GGUF", "Llama-3_1-70B-Q4_K_M", 128),
        ("org/Llama-3_2", "model-Q4_K_M", 256),
        ("org/google_gemma-GGUF", "Q8_0_google_gemma-Q8_0", 384),
        ("org/odd", "my_file-Q4_K_M", 512),
    ];
    write(&cache.join("manifest=org=odd=latest.json"), r#"{"ggufFile": {"rfilename": "my_file-Q4_K_M.gguf"}}"#);
    for (repository, file, m) in files {
        write_model(&cache.join(format!("{}_{file}.gguf", repository.replace('/', "_"))), m);
    }
    for (repository, _, m) in files {
        assert_eq!(m_of(&home, repository, &[]), m, "{repository}");
    }
    for shorter in ["org/Llama-3", "org/google"] {
        plan(&home, shorter, &[]).fails(1, &["may be of another repository"]);
    }
}

#[test]
fn ollamas_own_registry_and_newer_manifests_come_first_and_a_list_gives_llama_cpps_file() {
    let home = scratch();
    let store = home.path().join(".ollama/models");
    let manifest = |m: u64| {
        write_model(&store.join(format!("blobs/sha256-{m}")), m);
        format!(r#"{{"layers": [{{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:{m}"}}]}}"#)
    };
    write(&store.join("manifests/a.example/library/tiny/1b"), manifest(128));
    write(&store.join("manifests-v2/b.example%3A5000/library/tiny/1b"), manifest(640));
    plan(&home, "tiny:1b", &[]).fails(1, &["registry a.example", "registry b.example:5000"]);
    write(&store.join("manifests/registry.ollama.ai/library/tiny/1b"), manifest(256));
    assert_eq!(m_of(&home, "tiny:1b", &[]), 256);
    assert_eq!(m_of(&home, "b.example:5000/library/tiny:1b", &[]), 640);

    // A link that leads nowhere counts for nothing.
    let link = store.join("manifests-v2/ollama.com/library/tiny/1b");
    std::fs::create_dir_all(link.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("../../../../blobs/sha256-list", link).unwrap();
    assert_eq!(m_of(&home, "tiny:1b", &[]), 256);

    let entries =
        ["mlx", "ollama", "llamacpp"].map(|runner| format!(r#"{{"digest": "sha256:{runner}", "runner": "{runner}"}}"#));
    write(&store.join("blobs/sha256-list"), format!(r#"{{"manifests": [{}]}}"#, entries.join(",")));
    plan(&home, "tiny:1b", &[]).fails(1, &["no GGUF file has been pulled", "mlx"]);
    for (runner, m) in [("ollama", 384), ("llamacpp", 512)] {
        write(&store.join(format!("blobs/sha256-{runner}")), manifest(m));
        assert_eq!(m_of(&home, "registry.ollama.ai/library/tiny:1b", &[]), m);
    }
}

#[test]
fn a_store_that_cannot_be_read_is_named_with_the_reason() {
    let home = scratch();
    plan(&home, "tiny:1b", &[]).fails(1, &["/var/lib/ollama"]);
    // Permissions would not stop root.
    std::os::unix::fs::symlink("circle", home.path().join("circle")).unwrap();
    for (name, variable) in [("tiny:1b", "OLLAMA_MODELS"), ("a/b", "HF_HUB_CACHE")] {
        plan(&home, name, &[(variable, "circle")]).fails(1, &["cannot tell whether", "circle", "symbolic links"]);
    }
    plan(&home, "tiny", &[("OLLAMA_MODELS", "circle")]).fails(2, &["circle/manifests", "cannot be read"]);
}
