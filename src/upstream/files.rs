//! Which files of a ggml tree we use. `build.rs` shares this file.

use std::path::Path;

/// Whether the harness, a module or a patch may need `name`, a path below ggml's root.
pub fn is_kernel_source(name: &str) -> bool {
    let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
    let is_code = [".c", ".cpp", ".h", ".h.in", ".cu", ".cuh"].iter().any(|end| file.ends_with(end));
    match folder {
        "" => file == "CMakeLists.txt",
        "include" | "src" | "src/ggml-cuda" | "src/ggml-cuda/vendors" => is_code,
        "src/ggml-cpu" => file == "ggml-cpu-impl.h",
        "src/ggml-cuda/template-instances" => is_code && file.starts_with("mm"),
        _ => false,
    }
}

/// The wanted files below `root`, as sorted relative paths.
pub fn list(root: &Path, wanted: fn(&str) -> bool) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    let walk = walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let entry = entry?;
        let name = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_string_lossy();
        if wanted(&name) && entry.path().is_file() {
            names.push(name.into_owned());
        }
    }
    Ok(names)
}
