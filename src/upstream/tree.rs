//! A ggml tree in memory: the user's checkout or the bundled sources.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cpp::Program;
use super::table::Table;
use super::{TypeInfo, bundled, files, types};
use crate::domain::QuantType;

/// The folder of the GPU kernels, below ggml's root.
pub const CUDA_DIR: &str = "src/ggml-cuda";

pub struct Tree {
    /// The folder that the user named; `None` for the bundled sources.
    pub root: Option<PathBuf>,
    /// From the tree's root to ggml's: `ggml/` in llama.cpp, nothing in a checkout of ggml.
    pub prefix: String,
    /// By path below ggml's root.
    pub files: BTreeMap<String, String>,
    pub types: Vec<TypeInfo>,
}

pub fn cuda_path(name: &str) -> String {
    format!("{CUDA_DIR}/{name}")
}

impl Tree {
    /// The checkout at `root`, or without one the bundled sources.
    pub fn open(root: Option<&Path>) -> Result<Tree> {
        let Some(root) = root else { return Tree::new(None, "ggml/", bundled::kernels()?) };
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
}
