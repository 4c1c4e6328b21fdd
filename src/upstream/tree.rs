//! A ggml tree in memory: the user's checkout or the bundled sources.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::cpp::{self, Program};
use super::table::Table;
use super::{QuantType, TypeInfo, files, types};

/// The folder of the GPU kernels, below ggml's root.
pub const CUDA_DIR: &str = "src/ggml-cuda";

const BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ggml.tar.zst"));

pub struct Tree {
    /// The folder that the user named; `None` for the bundled sources.
    pub root: Option<PathBuf>,
    /// From the tree's root to ggml's: `ggml/` in llama.cpp, nothing in a checkout of ggml.
    pub prefix: String,
    /// By path below ggml's root.
    pub files: BTreeMap<String, String>,
    pub types: Vec<TypeInfo>,
}

/// What a journal records of the sources that were measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub fingerprint: String,
    pub ggml_version: String,
    pub prefix: String,
    /// The hash of each file that decides a matmul's speed, by path below ggml's root.
    pub kernel_files: BTreeMap<String, String>,
}

impl Sources {
    /// The kernel files that differ in `other`, or that only one of the two has, as paths from the tree's root.
    pub fn changed_files(&self, other: &Sources) -> Vec<String> {
        let paths: std::collections::BTreeSet<&String> =
            self.kernel_files.keys().chain(other.kernel_files.keys()).collect();
        let differs = |path: &&String| self.kernel_files.get(*path) != other.kernel_files.get(*path);
        paths.into_iter().filter(differs).map(|path| format!("{}{path}", other.prefix)).collect()
    }
}

/// A short hash of several texts.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.as_ref().len().to_le_bytes()).update(part.as_ref());
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

pub fn cuda_path(name: &str) -> String {
    format!("{CUDA_DIR}/{name}")
}

impl Tree {
    /// The checkout at `root`, or without one the bundled sources.
    pub fn open(root: Option<&Path>) -> Result<Tree> {
        let Some(root) = root else { return Tree::bundled() };
        ensure!(root.is_dir(), "{} is not a folder; --llama-cpp takes a llama.cpp or ggml checkout", root.display());
        let Some(prefix) = ["ggml/", ""].into_iter().find(|prefix| root.join(prefix).join(CUDA_DIR).is_dir()) else {
            bail!(
                "{} has no ggml/{CUDA_DIR}; --llama-cpp takes the root of a llama.cpp or ggml checkout",
                root.display()
            );
        };
        let ggml = root.join(prefix);
        let mut texts = BTreeMap::new();
        for name in
            files::list(&ggml, files::is_kernel_source).with_context(|| format!("cannot list {}", ggml.display()))?
        {
            let path = ggml.join(&name);
            let text =
                std::fs::read_to_string(&path).with_context(|| format!("cannot read {} as UTF-8", path.display()))?;
            texts.insert(name, text);
        }
        Tree::new(Some(root.to_owned()), prefix, texts)
    }

    fn bundled() -> Result<Tree> {
        let mut texts = BTreeMap::new();
        for entry in tar::Archive::new(zstd::Decoder::new(BUNDLED)?).entries()? {
            let (mut entry, mut text) = (entry?, String::new());
            entry.read_to_string(&mut text)?;
            texts.insert(entry.path()?.to_string_lossy().into_owned(), text);
        }
        Tree::new(None, "ggml/", texts)
    }

    pub fn new(root: Option<PathBuf>, prefix: &str, files: BTreeMap<String, String>) -> Result<Tree> {
        let mut tree = Tree { root, prefix: prefix.to_owned(), files, types: Vec::new() };
        ensure!(
            tree.table_names().next().is_some(),
            "{} is from before llama.cpp had MMQ tables ({CUDA_DIR}/mmq-config-*.cuh); update it to ggml 0.19 or later",
            tree.name()
        );
        tree.types = types::read(tree.file("include/ggml.h")?, tree.file("src/ggml.c")?, &tree.program()?)?;
        Ok(tree)
    }

    pub fn name(&self) -> String {
        self.root.as_ref().map_or("the bundled sources".into(), |root| root.display().to_string())
    }

    pub fn file(&self, path: &str) -> Result<&str> {
        self.files
            .get(path)
            .map(String::as_str)
            .with_context(|| format!("{} has no {}{path}", self.name(), self.prefix))
    }

    /// A file of the folder of GPU kernels.
    pub fn cuda_file(&self, name: &str) -> Result<&str> {
        self.file(&cuda_path(name))
    }

    pub fn program(&self) -> Result<Program> {
        Ok(Program::new(&[self.file("src/ggml-common.h")?, self.cuda_file("common.cuh")?, self.cuda_file("mmq.cuh")?]))
    }

    pub fn table_names(&self) -> impl Iterator<Item = &str> {
        let prefix = cuda_path("mmq-config-");
        self.files.keys().filter_map(move |path| path.strip_prefix(&prefix)?.strip_suffix(".cuh"))
    }

    /// Every table, or what is wrong with it.
    pub fn tables(&self) -> Result<Vec<Result<Table>>> {
        let program = self.program()?;
        let parse = |name: &str| Table::parse(name, self.cuda_file(&super::table::file_name(name))?, &program);
        Ok(self.table_names().map(parse).collect())
    }

    pub fn type_info(&self, ty: QuantType) -> Result<TypeInfo> {
        self.types
            .iter()
            .copied()
            .find(|info| info.ty == ty)
            .with_context(|| format!("{} has no type {ty}", self.name()))
    }

    pub fn sources(&self) -> Sources {
        const KERNEL_FILES: [&str; 9] = [
            "mm",
            "common.cuh",
            "ggml-cuda.cu",
            "quantize.",
            "convert.",
            "dequantize.",
            "vecdotq.",
            "vendors/",
            "ggml-common.h",
        ];
        let decides_speed = |path: &str| {
            let name = path.trim_start_matches(&cuda_path("")).trim_start_matches("src/");
            KERNEL_FILES.iter().any(|start| name.starts_with(start))
        };
        let version = cpp::regex(r"set\(GGML_VERSION_(?:MAJOR|MINOR|PATCH) ([0-9]+)\)");
        let parts: Vec<&str> = version
            .captures_iter(self.file("CMakeLists.txt").unwrap_or_default())
            .map(|found| found.extract::<1>().1[0])
            .collect();
        let kernel_files = self.files.iter().filter(|(path, _)| decides_speed(path));
        Sources {
            fingerprint: digest(self.files.iter().flat_map(|(path, text)| [path, text])),
            ggml_version: if parts.is_empty() { "unknown".into() } else { parts.join(".") },
            prefix: self.prefix.clone(),
            kernel_files: kernel_files.map(|(path, text)| (path.clone(), digest([text]))).collect(),
        }
    }
}
