//! Builds the harness and the modules with nvcc or HIP's clang, into a cache.

mod cache;
mod code_object;
mod harness;
mod hip_clang;
mod nvcc;
mod overlay;
mod rows;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::cache::{Part, Root};
use crate::digest::digest;
use crate::domain::{QuantType, Resources};
use crate::turns::Turns;
use crate::upstream::{Arch, Target, Tree, Vendor};
use cache::Cache;

use hip_clang::HipClang;
pub use rows::BuiltRow;

/// The resources of each `mul_mat_q` in a module, by the type's id, fallback and J.
pub type KernelResources = BTreeMap<(u32, bool, u32), Resources>;

/// How a source file is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cpp,
    Gpu,
    /// GPU code whose host side only launches one kernel, and so need not be optimized.
    GpuRows,
}

impl Language {
    fn of(path: &str) -> Language {
        match path.rsplit('.').next() {
            Some("c") => Language::C,
            Some("cpp") => Language::Cpp,
            _ => Language::Gpu,
        }
    }
}

/// A vendor's compiler driver.
pub trait Compiler: Send + Sync {
    fn path(&self) -> &Path;

    /// Its name and version. With the flags, this decides the machine code.
    fn version(&self) -> &str;

    /// The folders of the runtime libraries that its output needs.
    fn library_dirs(&self) -> Vec<&Path>;

    /// The flags that decide the machine code: those of the tree's CMake files.
    fn code_flags(&self, arch: Arch, language: Language) -> Vec<String>;

    /// The flags that say where this machine keeps things.
    fn location_flags(&self, language: Language) -> Vec<String>;

    /// The flags that link a shared object with lazy binding, which binds its own symbols first.
    fn link_flags(&self, arch: Arch, blas: bool) -> Vec<String>;

    /// What has llama.cpp's CMake files build for `arch` with this compiler.
    fn cmake_flags(&self, arch: Arch) -> Vec<String>;

    fn cmake_environment(&self) -> Vec<(&'static str, PathBuf)>;

    /// Fails, with the remedy, if this compiler cannot build for `arch`.
    fn supports(&self, arch: Arch) -> Result<()>;

    /// Reads the resources from a module, or from the log of its build.
    fn resources(&self, module: &Path, log: &str) -> Result<KernelResources>;
}

/// Finds the compiler for a vendor's GPUs.
pub fn find_compiler(vendor: Vendor) -> Result<Box<dyn Compiler>> {
    Ok(match vendor {
        Vendor::Nvidia => Box::new(nvcc::Nvcc::find()?),
        Vendor::Amd => Box::new(HipClang::find()?),
    })
}

/// Builds the library that describes AMD devices, in `folder`.
pub fn build_hip_probe(folder: &Path) -> Result<PathBuf> {
    HipClang::find()?.build_probe(folder)
}

/// The compiler ran and refused the code; any other failure is one of the machine.
#[derive(Debug)]
pub struct Rejected(pub String);

impl std::fmt::Display for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Rejected {}

/// Builds for one tree, architecture and compiler.
pub struct Builder<'a> {
    tree: &'a Tree,
    target: &'a Target,
    compiler: &'a dyn Compiler,
    cache: Cache,
    /// The most urgent first.
    types: Vec<QuantType>,
    jobs: usize,
    cores: Turns<usize>,
    queue: Mutex<Vec<rows::Order>>,
}

impl<'a> Builder<'a> {
    pub fn new(
        tree: &'a Tree,
        target: &'a Target,
        compiler: &'a dyn Compiler,
        cache_root: &Root,
        types: Vec<QuantType>,
        jobs: usize,
    ) -> Result<Builder<'a>> {
        compiler.supports(target.arch)?;
        overlay::check(tree)?;
        let flags = [Language::C, Language::Cpp, Language::Gpu, Language::GpuRows]
            .map(|l| compiler.code_flags(target.arch, l).join(" "));
        let key = digest([
            &tree.sources().fingerprint,
            compiler.version(),
            &flags.join("\n"),
            &overlay::COMMON_FLAGS.join(" "),
        ]);
        let cache = Cache::open(&cache_root.folder(Part::Modules).join(format!("{}-{key}", target.arch)))?;
        Ok(Builder { tree, target, compiler, cache, types, jobs, cores: Turns::new(jobs), queue: Mutex::default() })
    }

    /// The harness has rank 0. A type's table, which takes longest, goes before its rows, which have the next rank.
    pub fn rank(&self, ty: QuantType) -> usize {
        1 + 2 * self.types.iter().position(|other| *other == ty).unwrap_or(self.types.len())
    }

    /// Compiles `source`, a path within the overlay `folder`, and returns the compiler's log.
    fn compile(&self, folder: &Path, source: &str, language: Language, object: &str) -> Result<String> {
        let mut flags = self.compiler.code_flags(self.target.arch, language);
        flags.extend(self.compiler.location_flags(language));
        flags.extend(overlay::COMMON_FLAGS.iter().chain(&["-c", source, "-o", object]).map(|flag| (*flag).to_owned()));
        run(self.compiler.path(), folder, &flags).with_context(|| format!("cannot compile {source}"))
    }

    fn link(&self, folder: &Path, objects: &[String], blas: bool, module: &str) -> Result<()> {
        let flags =
            [objects, &self.compiler.link_flags(self.target.arch, blas), &["-o".into(), module.into()]].concat();
        run(self.compiler.path(), folder, &flags).map(drop).with_context(|| format!("cannot link {module}"))
    }
}

/// Runs a compiler at low priority, so that it does not hold up the timing loop, and returns its log.
fn run(compiler: &Path, folder: &Path, flags: &[String]) -> Result<String> {
    let mut command = crate::children::command("nice")?;
    command.arg(compiler).args(flags).current_dir(folder).env("TMPDIR", folder).env("LC_ALL", "C");
    let output = command.output().with_context(|| format!("cannot run {}", compiler.display()))?;
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() {
        return Ok(log);
    }
    let errors =
        log.lines().filter(|line| line.contains("error") || line.contains("fatal")).take(3).map(str::trim).join("; ");
    let machine_failed =
        ["No space left", "Cannot allocate", "Killed", "due to signal"].iter().any(|sign| log.contains(sign));
    if errors.is_empty() || machine_failed || output.status.code().is_none() {
        anyhow::bail!("{} failed ({}): {}", compiler.display(), output.status, log.lines().tail(5).join("; "));
    }
    Err(Rejected(errors).into())
}

/// What a tool prints, if it runs.
fn ask(tool: &Path, flags: &[&str]) -> Result<String> {
    let output = Command::new(tool).args(flags).output().with_context(|| format!("cannot run {}", tool.display()))?;
    anyhow::ensure!(output.status.success(), "`{} {}` failed", tool.display(), flags.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The type's id, the fallback flag and J in the mangled name of a `mul_mat_q` kernel.
/// The variants that a later flag selects, such as the fused one, have none.
fn kernel_key(symbol: &str) -> Option<(u32, bool, u32)> {
    let (id, rest) = symbol.split_once("9mul_mat_qIL9ggml_type")?.1.split_once("ELi")?;
    let (j, rest) = rest.split_once("ELb")?;
    let is_variant = rest.split_once("EEv")?.0.contains("Lb1");
    (!is_variant).then_some((id.parse().ok()?, rest.starts_with('1'), j.parse().ok()?))
}

fn strings(flags: &[&str]) -> Vec<String> {
    flags.iter().map(|flag| (*flag).to_owned()).collect()
}
