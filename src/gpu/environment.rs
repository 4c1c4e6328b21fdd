//! The environment in which a child process runs ggml's GPU code.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Visibility;

/// These would make upstream's code choose otherwise than it does for everyone else, or bind what we do not build.
const REMOVED: [&str; 5] =
    ["GGML_CUDA_MMQ_PREC", "GGML_CUDA_CUBLAS_COMPUTE_TYPE", "GGML_CUDA_DEVICES", "GGML_BACKEND_PATH", "LD_BIND_NOW"];

/// The process sees no GPU but `gpu`. Libraries come from `own` first, then from the user's path, then from the toolkit's folders.
pub fn command(program: &Path, gpu: &Visibility, own: Option<&Path>, toolkit: &[PathBuf]) -> Result<Command> {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    // An empty entry would stand for the working directory.
    let inherited = std::env::split_paths(&inherited).filter(|dir| !dir.as_os_str().is_empty());
    let dirs = own.map(Path::to_owned).into_iter().chain(inherited).chain(toolkit.iter().cloned());
    let mut command = crate::children::command(program)?;
    command.env("LD_LIBRARY_PATH", std::env::join_paths(dirs)?).env("GGML_NO_BACKTRACE", "1");
    command.env(&gpu.variable, &gpu.value);
    for name in REMOVED {
        command.env_remove(name);
    }
    Ok(command)
}
