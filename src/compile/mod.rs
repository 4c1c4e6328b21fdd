//! Builds the harness and the modules with nvcc or HIP's clang, into a cache.

mod cache;
mod code_object;
mod cost;
mod device_table;
mod harness;
mod hip_clang;
mod mmvq;
mod nvcc;
mod overlay;
mod process;
mod rows;
mod self_test;
mod table;
mod unit;
pub mod variant;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::cache::{Part, Root};
use crate::digest::digest;
use crate::domain::{QuantType, Resources};
use crate::turns::Turns;
use crate::upstream::edit::Edited;
use crate::upstream::{Arch, Target, Tree, Vendor};
use cache::Cache;

pub use cost::CostMeter;
pub use device_table::check_device_table;
use hip_clang::HipClang;
pub use nvcc::too_new_for_nvcc;
pub use process::Rejected;
use process::{ask, run};
pub use rows::BuiltRow;
pub use self_test::build_self_test;
pub use table::TunedTable;

/// What tells one `mul_mat_q` in a module from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelKey {
    type_id: u32,
    j: u32,
    fallback: bool,
    fused: bool,
}

pub type KernelResources = BTreeMap<KernelKey, Resources>;

/// Variables through which the user's environment gives a compiler more flags, or another host compiler.
pub const FLAG_VARIABLES: [&str; 8] = [
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "CCC_OVERRIDE_OPTIONS",
    "HIPCC_COMPILE_FLAGS_APPEND",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
];

/// The harness and the tables take longer to prepare than rows do, but should get the cores first.
const TIME_TO_QUEUE: Duration = Duration::from_secs(1);

/// How a source file is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cpp,
    Gpu,
    /// GPU code whose host side only launches one kernel, and so need not be optimized.
    GpuRows,
    /// GPU code, compressed as it is in llama.cpp's own library.
    GpuLibrary,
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

    /// The flags that keep an object's symbols apart from those of another object of the same file and flags.
    fn identity_flags(&self, key: &str) -> Vec<String>;

    /// The flags that link a shared object with lazy binding, which binds its own symbols first.
    fn link_flags(&self, arch: Arch, blas: bool) -> Vec<String>;

    /// What has llama.cpp's CMake files build for `archs` with this compiler.
    fn cmake_flags(&self, archs: &[Arch]) -> Vec<String>;

    fn cmake_environment(&self) -> Vec<(&'static str, PathBuf)>;

    /// Fails, with the remedy, if this compiler cannot build for `arch`.
    fn supports(&self, arch: Arch) -> Result<()>;

    /// Reads the resources from a module, or from the log of its build.
    fn resources(&self, module: &Path, log: &str) -> Result<KernelResources>;

    /// Counts the kernels of every kind, in a module of one source file or in the log of its build.
    fn count_kernels(&self, module: &Path, log: &str) -> Result<usize>;
}

/// What to tell a user whose stock kernels are wrong, though upstream's tests pass with other compilers.
pub fn as_suspect(compiler: &dyn Compiler) -> String {
    let version = compiler.version();
    let known = if version.starts_with("nvcc 13.2.") { " (nvcc 13.2 is reported to miscompile iq3_s)" } else { "" };
    format!("the compiler, {version}, may have miscompiled stock{known}, so try another release of it")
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

/// Builds for one tree, architecture and compiler.
pub struct Builder<'a> {
    tree: &'a Tree,
    /// What the harness and the candidates' rows are built from.
    source: Edited<'a>,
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
    /// `instrumented` is the tree with the edits by which the levers let a candidate have its say.
    pub fn new(
        instrumented: Edited<'a>,
        target: &'a Target,
        compiler: &'a dyn Compiler,
        cache_root: &Root,
        types: Vec<QuantType>,
        jobs: usize,
    ) -> Result<Builder<'a>> {
        compiler.supports(target.arch)?;
        let tree = instrumented.tree;
        check_device_table(compiler, tree, target)?;
        let source = overlay::for_harness(instrumented, target).with_context(|| {
            format!("mmq-tune's harness does not fit {}; try a newer mmq-tune or an older tree", tree.name())
        })?;
        let key = folder_key(&source, target.arch, compiler);
        let cache = Cache::open(&cache_root.folder(Part::Modules).join(format!("{}-{key}", target.arch)))?;
        Ok(Builder {
            tree,
            source,
            target,
            compiler,
            cache,
            types,
            jobs,
            cores: Turns::opening_after(TIME_TO_QUEUE, jobs),
            queue: Mutex::default(),
        })
    }

    /// The harness has rank 0. A type's table, which takes longest, goes before its rows, which have the next rank.
    pub fn rank(&self, ty: QuantType) -> usize {
        1 + 2 * self.types.iter().position(|other| *other == ty).unwrap_or(self.types.len())
    }

    /// Compiles `source`, a path within the overlay `folder`, and returns the compiler's log.
    /// `key` differs among the objects of one library.
    fn compile(&self, folder: &Path, source: &str, language: Language, key: &str, object: &str) -> Result<String> {
        let mut flags = compile_flags(self.compiler, self.target.arch, source, language, object);
        flags.extend(self.compiler.identity_flags(key));
        run(self.compiler.path(), folder, &flags).with_context(|| format!("cannot compile {source}"))
    }

    fn link(&self, folder: &Path, objects: &[String], blas: bool, module: &str) -> Result<()> {
        let flags =
            [objects, &self.compiler.link_flags(self.target.arch, blas), &["-o".into(), module.into()]].concat();
        run(self.compiler.path(), folder, &flags).map(drop).with_context(|| format!("cannot link {module}"))
    }
}

fn compile_flags(compiler: &dyn Compiler, arch: Arch, source: &str, language: Language, object: &str) -> Vec<String> {
    let files = strings(&["-c", source, "-o", object]);
    [compiler.code_flags(arch, language), compiler.location_flags(language), strings(overlay::COMMON_FLAGS), files]
        .concat()
}

/// Names all that decides the machine code, beside the file that is compiled.
fn folder_key(source: &Edited, arch: Arch, compiler: &dyn Compiler) -> String {
    let mut parts =
        vec![env!("CARGO_PKG_VERSION").to_owned(), source.tree.sources().fingerprint, compiler.version().to_owned()];
    for language in [Language::C, Language::Cpp, Language::Gpu, Language::GpuRows] {
        parts.push(compiler.code_flags(arch, language).join(" "));
    }
    parts.push(overlay::COMMON_FLAGS.join(" "));
    // Any key will do: it is the form of these flags that decides whether cached objects link together.
    parts.extend(compiler.identity_flags("key"));
    parts.extend(FLAG_VARIABLES.map(|name| std::env::var(name).unwrap_or_default()));
    digest(parts.iter().map(String::as_str).chain(overlay::edits(source)))
}

/// Reads the mangled name of a `mul_mat_q` kernel. The variant that only GCN launches has no key.
fn kernel_key(symbol: &str) -> Option<KernelKey> {
    let (type_id, rest) = symbol.split_once("9mul_mat_qIL9ggml_type")?.1.split_once("ELi")?;
    let (j, rest) = rest.split_once("ELb")?;
    let flags = rest.split_once("EEv")?.0.split("Lb").map(|flag| flag.starts_with('1')).collect_vec();
    let (fallback, fused) = match flags[..] {
        [fallback] => (fallback, false),
        [fallback, fused] | [fallback, fused, false] => (fallback, fused),
        _ => return None,
    };
    Some(KernelKey { type_id: type_id.parse().ok()?, j: j.parse().ok()?, fallback, fused })
}

fn strings(flags: &[&str]) -> Vec<String> {
    flags.iter().map(|flag| (*flag).to_owned()).collect()
}
