//! Builds `kernels/self_test.cu`, with the flags of the harness.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Compiler, Language, run, strings};
use crate::upstream::Arch;

/// Returns the library, which is in `folder`.
pub fn build_self_test(compiler: &dyn Compiler, arch: Arch, folder: &Path) -> Result<PathBuf> {
    std::fs::write(folder.join("self_test.cu"), include_str!("../../kernels/self_test.cu"))?;
    let compile = [
        compiler.code_flags(arch, Language::Gpu),
        compiler.location_flags(Language::Gpu),
        strings(&["-c", "self_test.cu", "-o", "self_test.o"]),
    ];
    run(compiler.path(), folder, &compile.concat()).context("cannot compile a test kernel")?;
    let link = [strings(&["self_test.o", "-o", "self_test.so"]), compiler.link_flags(arch, true)];
    run(compiler.path(), folder, &link.concat()).context("cannot link a test kernel")?;
    Ok(folder.join("self_test.so"))
}
