//! A model to verify on: the user's GGUF file, or one that we write for a model in the catalog.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::blueprint::{self, Blueprint};
use super::programs::Programs;
use super::random_model::RandomModel;
use super::weights::Weights;
use crate::digest::digest;
use crate::upstream::Tree;
use crate::workload::catalog::{self, Dimensions};
use crate::workload::gguf::Header;
use crate::workload::matrices;
use crate::workload::model_file::ModelFile;

pub enum Subject {
    File { name: String, path: PathBuf, stamp: String },
    Random { name: &'static str, dimensions: &'static Dimensions, layers: u32, weights: Rc<Weights>, title: String },
}

impl Subject {
    /// A file is one subject. A model in the catalog is one for each of `all_weights`, with at most `layers`.
    pub fn find(model: &str, all_weights: &[Rc<Weights>], layers: Option<u32>, tree: &Tree) -> Result<Vec<Subject>> {
        let Some((name, dimensions)) = catalog::find(model) else {
            let name = ModelFile::find(model)?.matrices(tree)?.name;
            let path = Subject::whole_file(model)?;
            return Ok(vec![Subject::File { name, stamp: stamp_of(&path)?, path }]);
        };
        let layers = layers.unwrap_or(u32::MAX).min(dimensions.layers);
        let period = dimensions.attention.iter().map(|kind| dimensions.layers / kind.layers).max().unwrap_or(1);
        ensure!(layers >= period, "{name} needs {period} layers to have one of each kind; raise --layers");
        let all = dimensions.layers;
        let shortened = if layers < all { format!(", {layers} of {all} layers") } else { String::new() };
        let row_lengths = Blueprint::new(dimensions, layers).row_lengths();
        let subject = |weights: &Rc<Weights>| {
            let title = format!("{name} {} (random weights{shortened})", weights.title(&row_lengths)?);
            Ok(Subject::Random { name, dimensions, layers, weights: weights.clone(), title })
        };
        all_weights.iter().map(subject).collect()
    }

    /// The first part of the GGUF that `model` names, if all of its weights are there.
    pub fn whole_file(model: &str) -> Result<PathBuf> {
        let parts = matrices::parts(&ModelFile::find(model)?.path);
        for part in &parts {
            let last = Header::read(part)?.tensors.iter().map(|tensor| tensor.offset).max().unwrap_or(0);
            ensure!(last < part.metadata()?.len(), "{} ends before its weights do; download it again", part.display());
        }
        Ok(std::path::absolute(&parts[0])?)
    }

    pub fn has_real_weights(&self) -> bool {
        matches!(self, Subject::File { .. })
    }

    /// Random weights are the same each time, and have none.
    pub fn stamp(&self) -> Option<&String> {
        match self {
            Subject::File { stamp, .. } => Some(stamp),
            Subject::Random { .. } => None,
        }
    }

    pub fn title(&self) -> String {
        match self {
            Subject::File { name, .. } => name.clone(),
            Subject::Random { title, .. } => title.clone(),
        }
    }

    /// The model's file, written into `folder` first if need be.
    pub fn file(&self, folder: &Path, stock: &Programs) -> Result<PathBuf> {
        let (name, dimensions, layers, weights) = match self {
            Subject::File { path, .. } => return Ok(path.clone()),
            Subject::Random { name, dimensions, layers, weights, .. } => (name, dimensions, *layers, weights),
        };
        let file_name =
            crate::cache::model_name(name, weights.name(), layers, blueprint::vocabulary(dimensions, layers));
        let path = folder.join(&file_name);
        if !path.exists() {
            crate::note(&format!("writing {}", path.display()));
            let blueprint = Blueprint::new(dimensions, layers);
            let model = RandomModel::new(&blueprint, weights, stock)?;
            let write = || -> std::io::Result<()> {
                std::fs::create_dir_all(folder)?;
                let mut file =
                    tempfile::Builder::new().prefix(&format!("{file_name}.")).suffix(".part").tempfile_in(folder)?;
                model.write(&mut file)?;
                Ok(file.persist(&path).map(drop)?)
            };
            write().with_context(|| format!("cannot write {}; free some space, or lower --layers", path.display()))?;
        }
        Ok(path)
    }
}

/// Changes when any part of the model is written anew. To hash the weights themselves could take minutes.
pub fn stamp_of(first_part: &Path) -> Result<String> {
    let size_and_time = |part: &PathBuf| -> Result<String> {
        let file = part.metadata()?;
        Ok(format!("{} {}.{}", file.len(), file.mtime(), file.mtime_nsec()))
    };
    let parts: Vec<String> = matrices::parts(first_part).iter().map(size_and_time).try_collect()?;
    Ok(digest(parts))
}
