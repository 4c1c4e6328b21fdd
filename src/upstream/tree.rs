//! A ggml tree in memory: the user's checkout or the bundled sources.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cpp::Program;
use super::table::Table;
use super::{Commit, Repository, TypeInfo, bundled, files, types};
use crate::cache::Root;
use crate::domain::QuantType;

/// The folder of the GPU kernels, below ggml's root.
pub const CUDA_DIR: &str = "src/ggml-cuda";

/// Upstream's largest source is under 1 MiB.
pub const MAX_SOURCE_MIB: u64 = 16;

#[derive(Clone)]
pub struct Tree {
    /// The folder that the user named; `None` for the bundled sources.
    pub root: Option<PathBuf>,
    /// What `root` was fetched from, if it was.
    pub commit: Option<Commit>,
    /// From the tree's root to ggml's: `ggml/` in llama.cpp, nothing in a checkout of ggml.
    pub prefix: String,
    /// By path below ggml's root.
    pub files: BTreeMap<String, String>,
    pub types: Vec<TypeInfo>,
}

pub fn cuda_path(name: &str) -> String {
    format!("{CUDA_DIR}/{name}")
}

/// The name of the table at `path`, below ggml's root, if that is a table's file.
fn table_name(path: &str) -> Option<&str> {
    path.strip_prefix(CUDA_DIR)?.strip_prefix("/mmq-config-")?.strip_suffix(".cuh")
}

/// A table that is not UTF-8 is refused when it is parsed, so that it stops only the GPUs that use it.
fn read_source(path: &Path, name: &str) -> Result<String> {
    let bytes = crate::files::read_bytes(path, MAX_SOURCE_MIB)?;
    if table_name(name).is_some() {
        return Ok(String::from_utf8_lossy(&bytes).into_owned());
    }
    String::from_utf8(bytes).context("it is not UTF-8; save it as UTF-8")
}

/// As paths below `ggml`. Any file or folder may be a symlink.
fn kernel_sources(ggml: &Path) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    for folder in files::FOLDERS.into_iter().filter(|folder| ggml.join(folder).is_dir()) {
        for entry in std::fs::read_dir(ggml.join(folder))? {
            let file = entry?.file_name();
            let name = Path::new(folder).join(&file).to_string_lossy().into_owned();
            let is_hidden = file.as_encoded_bytes().starts_with(b".");
            if !is_hidden && files::is_kernel_source(&name) && ggml.join(&name).is_file() {
                names.push(name);
            }
        }
    }
    Ok(names)
}

impl Tree {
    /// The type that the sources call `enumerator`, such as `GGML_TYPE_Q4_K`.
    pub fn type_named(&self, enumerator: &str) -> Option<QuantType> {
        self.types.iter().map(|info| info.ty).find(|ty| ty.enumerator() == enumerator)
    }

    /// What `--llama-cpp` names: a checkout, or a repository, which is fetched into `cache`.
    pub fn find(named: Option<&Path>, cache: Option<&Path>) -> Result<Tree> {
        let Some(repository) = named.and_then(Repository::named) else { return Tree::open(named) };
        let (commit, folder) = repository.fetch(&Root::open(cache)?)?;
        Ok(Tree { commit: Some(commit.shareable()), ..Tree::open(Some(&folder))? })
    }

    pub fn at_commit(commit: &Commit, cache: Option<&Path>) -> Result<Tree> {
        let folder = commit.folder(&Root::open(cache)?)?;
        Ok(Tree { commit: Some(commit.shareable()), ..Tree::open(Some(&folder))? })
    }

    /// The checkout at `root`, or without one the bundled sources.
    pub fn open(root: Option<&Path>) -> Result<Tree> {
        let Some(root) = root else { return Tree::new(None, "ggml/", bundled::kernels()?) };
        ensure!(
            root.is_dir(),
            "{} is not a folder; --llama-cpp takes a llama.cpp or ggml checkout, or a git URL",
            root.display()
        );
        let Some(prefix) = ["ggml/", ""].into_iter().find(|prefix| root.join(prefix).join(CUDA_DIR).is_dir()) else {
            bail!(
                "{} has no ggml/{CUDA_DIR}; --llama-cpp takes the root of a llama.cpp or ggml checkout",
                root.display()
            );
        };
        let ggml = root.join(prefix);
        let mut texts = BTreeMap::new();
        for name in kernel_sources(&ggml).with_context(|| format!("cannot list {}", ggml.display()))? {
            let path = ggml.join(&name);
            let text = read_source(&path, &name).with_context(|| format!("cannot read {}", path.display()))?;
            texts.insert(name, text);
        }
        Tree::new(Some(root.to_owned()), prefix, texts)
    }

    pub fn new(root: Option<PathBuf>, prefix: &str, files: BTreeMap<String, String>) -> Result<Tree> {
        let mut tree = Tree { root, commit: None, prefix: prefix.to_owned(), files, types: Vec::new() };
        ensure!(
            tree.table_names().next().is_some(),
            "{} is from before llama.cpp had MMQ tables ({CUDA_DIR}/mmq-config-*.cuh); update it to ggml 0.19 or later",
            tree.name()
        );
        tree.types = types::read(
            tree.file("include/ggml.h")?,
            tree.file("src/ggml.c")?,
            tree.file("src/ggml-common.h")?,
            &tree.program()?,
        )?;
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
        self.files.keys().filter_map(|path| table_name(path))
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
}
