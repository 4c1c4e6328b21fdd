//! The trees and compilers that `scripts/toolchains.sh` installs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use mmq_tune::upstream::small_batches::{FEW_BY_TYPE, MMVQ_BY_TYPE};
use tempfile::TempDir;

pub use crate::support::*;

pub const NEW_TREE: &str = "0.1.161";

/// ggml 1.0, which picks J on the host and fuses gate and up.
pub const NEWEST_TREE: &str = "python-0.3.38";

/// ggml 0.28, which already fuses, and counts stream-k's blocks in its own way.
pub const NEWER_TREE: &str = "sys-4-0.11.0";

pub const OLD_TREE: &str = "0.1.155";

/// For code that is compiled and whose speed no test sees. Optimizing it takes a third of the compilers' time.
pub const UNOPTIMIZED: [(&str, &str); 2] =
    [("NVCC_APPEND_FLAGS", "--Ofast-compile=max -O0"), ("CCC_OVERRIDE_OPTIONS", "#O0")];

/// The outputs of two real runs on the newest tree and an H200, as Q4_K_M: of Qwen3-30B-A3B, and of Llama-3-8B.
pub static MEASURED: LazyLock<PathBuf> = LazyLock::new(|| emitted("journal-v3"));
pub static MEASURED_DENSE: LazyLock<PathBuf> = LazyLock::new(|| emitted("journal-v3-verified"));

fn emitted(fixture: &str) -> PathBuf {
    let (folder, journal) = (kept(fixture), repository(&format!("tests/fixtures/{fixture}.jsonl.zst")));
    _ = std::fs::remove_dir_all(&folder);
    run(command("emit --out").arg(&folder).arg(journal).arg("--llama-cpp").arg(tree(NEWEST_TREE))).ok();
    folder
}

pub fn toolchains() -> PathBuf {
    std::env::var_os("MMQ_TUNE_TOOLCHAINS")
        .expect("run the tests with scripts/test.sh, which installs the toolchains")
        .into()
}

/// The llama.cpp tree of one release of llama-cpp-sys-2, llama-cpp-sys-4 or llama-cpp-python. Not to be written to.
pub fn tree(version: &str) -> PathBuf {
    toolchains().join(format!("llama.cpp-{version}"))
}

/// A copy of the part of a tree that the tuner reads, to edit.
pub fn checkout(version: &str) -> TempDir {
    let folder = scratch();
    let script = "tar -C \"$0\" --exclude='ggml-[b-z]*/*' --exclude=ggml-cann -cf - ggml | tar -x && \
                  tar -C \"$0\" -cf - ggml/src/ggml-cuda ggml/src/ggml-cpu/ggml-cpu-impl.h | tar -x";
    run(Command::new("sh").args(["-c", script]).arg(tree(version)).current_dir(&folder)).ok();
    folder
}

pub fn is_amd(archs: &[&str]) -> bool {
    archs.iter().any(|arch| arch.starts_with("gfx"))
}

/// For a compiler in a checkout's root.
pub const SOURCE_FLAGS: [&str; 5] = ["-std=c++17", "-O0", "-Iggml/include", "-Iggml/src", "-Iggml/src/ggml-cuda"];

/// nvcc or HIP's clang, set up as the tree's CMake files would, in the checkout's root.
pub fn gpu_compiler(checkout: &Path, archs: &[&str]) -> Command {
    let rocm = toolchains().join("rocm");
    let mut command;
    if is_amd(archs) {
        command = Command::new(rocm.join("llvm/bin/clang++"));
        command.args(["-x", "hip", "-DGGML_USE_HIP", "-DGGML_HIP_NO_VMM", "-D__HIP_PLATFORM_AMD__", "-fPIC"]);
        command
            .args(archs.iter().map(|arch| format!("--offload-arch={arch}")))
            .arg(format!("--rocm-path={}", rocm.display()));
        command.arg(format!("--rocm-device-lib-path={}/lib/amdgcn/bitcode", rocm.display()));
    } else {
        command = Command::new(toolchains().join("cuda-13/bin/nvcc"));
        command.args(["-use_fast_math", "-extended-lambda", "-Werror=all-warnings", "-Xcompiler=-fPIC"]);
        // None of this device code is run.
        command.arg("--Ofast-compile=max");
        command.args(archs.iter().map(|arch| format!("-gencode=arch={},code={arch}", arch.replace("sm", "compute"))));
    }
    command.args(SOURCE_FLAGS).current_dir(checkout);
    command
}

/// Compiles files of a checkout's kernel folder.
pub fn compile_in_tree(checkout: &Path, archs: &[&str], files: &[&str]) {
    for file in files {
        run(gpu_compiler(checkout, archs).args(["-c", &format!("{CUDA_DIR}/{file}"), "-o", "test.o"])).ok();
    }
}

/// Has MMVQ and `mmq-few` run q8_0's kernels for all but `types`, which spares most of their time to compile.
pub fn keep_small_batch_kernels(checkout: &Path, types: &[&str]) {
    for (file, template) in [("mmvq.cu", MMVQ_BY_TYPE), ("mmq-few.cu", FEW_BY_TYPE)] {
        let path = checkout.join(CUDA_DIR).join(file);
        let Ok(text) = std::fs::read_to_string(&path) else { continue };
        let case = regex::Regex::new(&format!(r"{template}<GGML_TYPE_(\w+)>")).unwrap();
        let cut = case.replace_all(&text, |found: &regex::Captures| {
            let is_kept = types.iter().any(|ty| ty.eq_ignore_ascii_case(&found[1]));
            if is_kept { found[0].to_owned() } else { format!("{template}<GGML_TYPE_Q8_0>") }
        });
        std::fs::write(path, &*cut).unwrap();
    }
}

/// CMake would write it.
pub fn write_version_header(root: &Path) {
    let tree = mmq_tune::upstream::Tree::open(Some(root)).unwrap();
    let defines = tree.version().into_iter().chain([["GGML_VERSION", "\"\""], ["GGML_COMMIT", "\"\""]]);
    let defines: String = defines.map(|[name, value]| format!("#define {name} {value}\n")).collect();
    std::fs::write(root.join("ggml/src/ggml-version.h"), defines).unwrap();
}
