//! Which files of a ggml tree we use. `build.rs` shares this file.

/// The folders below ggml's root that [`is_kernel_source`] takes files from.
pub const FOLDERS: [&str; 7] = [
    "",
    "include",
    "src",
    "src/ggml-cpu",
    "src/ggml-cuda",
    "src/ggml-cuda/template-instances",
    "src/ggml-cuda/vendors",
];

/// Whether the harness, a module or a patch may need `name`, a path below ggml's root.
pub fn is_kernel_source(name: &str) -> bool {
    let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
    let is_code = [".c", ".cpp", ".h", ".h.in", ".cu", ".cuh"].iter().any(|end| file.ends_with(end));
    match folder {
        "" => file == "CMakeLists.txt",
        "src/ggml-cpu" => file == "ggml-cpu-impl.h",
        "src/ggml-cuda/template-instances" => is_code && file.starts_with("mm"),
        _ => is_code && FOLDERS.contains(&folder),
    }
}
