//! Builds a variant library: some files of ggml's GPU code, compiled as a build of llama.cpp has compiled them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;

use super::{Compiler, overlay, run, strings};
use crate::domain::QuantType;
use crate::upstream::Arch;
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::{FEW_BY_TYPE, MMVQ_BY_TYPE};
use crate::upstream::tree::cuda_path;

/// The dynamic linker would give a function's static variables to all of its copies in common. One of them says whether
/// a kernel may have its shared memory, so each library keeps its own.
const OWN_STATICS: &str = "{ local: _ZZ*; _ZGVZ*; };";

const KERNEL_FOLDER: &str = "ggml-cuda";

/// One item of CMake's `compile_commands.json`.
#[derive(Deserialize)]
struct CompileCommand {
    directory: PathBuf,
    command: String,
    file: String,
}

pub struct VariantCompiler<'a> {
    compiler: &'a dyn Compiler,
    arch: Arch,
    /// Where `program` runs.
    directory: PathBuf,
    program: PathBuf,
    flags: Vec<String>,
}

/// Files of the folder of GPU kernels, by name.
pub type KernelFiles = BTreeMap<String, String>;

impl<'a> VariantCompiler<'a> {
    /// `build` is a folder that CMake has configured.
    pub fn new(compiler: &'a dyn Compiler, arch: Arch, build: &Path) -> Result<VariantCompiler<'a>> {
        let path = build.join("compile_commands.json");
        let read = || -> Result<Vec<CompileCommand>> { Ok(serde_json::from_slice(&std::fs::read(&path)?)?) };
        let commands = read().with_context(|| format!("cannot read {}", path.display()))?;
        let is_kernel = |one: &CompileCommand| one.file.contains(&cuda_path("")) && one.file.ends_with(".cu");
        let CompileCommand { directory, command, file } =
            commands.into_iter().find(is_kernel).context("this build of llama.cpp compiles no GPU kernel")?;
        let mut words = shlex::split(&command).with_context(|| format!("cannot read how CMake compiles {file}"))?;
        for flag in ["-o", "-c"] {
            let at = words.iter().position(|word| word == flag).context("CMake's command names no file")?;
            words.drain(at..words.len().min(at + 2));
        }
        Ok(VariantCompiler { compiler, arch, directory, program: words.remove(0).into(), flags: words })
    }

    /// Compiles `unit`, which is one of `files`, and returns the object's content.
    pub fn compile(&self, files: &KernelFiles, unit: &str) -> Result<Vec<u8>> {
        let folder = crate::children::scratch()?;
        // Some files name a header with this folder in front, and must not find the build's copy of it.
        let kernels = folder.path().join(KERNEL_FOLDER);
        for (name, text) in files {
            let path = kernels.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(&kernels))?;
            std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let [source, object] = [unit, "unit.o"].map(|name| kernels.join(name).display().to_string());
        let first_place = vec![format!("-I{}", folder.path().display())];
        let flags = [first_place, self.flags.clone(), strings(&["-c", &source, "-o", &object])];
        run(&self.program, &self.directory, &flags.concat())?;
        Ok(std::fs::read(object)?)
    }

    pub fn link(&self, objects: &[Vec<u8>], library: &Path) -> Result<()> {
        let folder = crate::children::scratch()?;
        let names = (0..objects.len()).map(|index| format!("{index}.o")).collect_vec();
        names.iter().zip(objects).try_for_each(|(name, object)| std::fs::write(folder.path().join(name), object))?;
        std::fs::write(folder.path().join("statics.map"), OWN_STATICS)?;
        let own = strings(&["-Xlinker", "--version-script=statics.map", "-o", "variant.so"]);
        run(self.compiler.path(), folder.path(), &[names, own, self.compiler.link_flags(self.arch, false)].concat())?;
        crate::files::write_atomically(library, std::fs::File::open(folder.path().join("variant.so"))?)
    }
}

/// Has the kernels for small batches compiled for `types` alone, which takes a fraction of the time.
pub fn keep_small_batch_types(source: &mut Edited, types: &[QuantType]) {
    overlay::keep_types(source, "mmvq.cu", MMVQ_BY_TYPE, types);
    overlay::keep_types(source, "mmq-few.cu", FEW_BY_TYPE, types);
}
