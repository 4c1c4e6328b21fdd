//! The GGUF file that the user means by `--model`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::matrices::{self, Matrices};
use super::{catalog, downloaded};
use crate::upstream::Tree;
use crate::{files, names};

pub struct ModelFile {
    pub path: PathBuf,
    /// What the user called it, if not by its path. Ollama names a file after its hash.
    name: Option<String>,
}

impl ModelFile {
    /// For a name that [`catalog::find`] does not know: a path, or else a model that was downloaded under that name.
    pub fn find(name: &str) -> Result<ModelFile> {
        let path = files::expand_home(Path::new(name))?;
        if path.exists() || name.to_lowercase().ends_with(".gguf") {
            return Ok(ModelFile { path, name: None });
        }
        if let Some(path) = downloaded::find(name.trim())? {
            return Ok(ModelFile { path, name: Some(name.trim().to_owned()) });
        }
        ensure!(
            !downloaded::could_be_name(name),
            "`{}` is no file, and no model of that name is in {}; mmq-tune downloads none, so first get it with \
             `llama-server -hf` or `ollama pull`",
            names::shorten(name),
            downloaded::places()
        );
        // A name with another version or size is another model, however alike the two look.
        let has_same_numbers = |known: &str| numbers(known) == numbers(name);
        let unknown = names::unknown_suggesting("model", name, catalog::MODELS.keys(), has_same_numbers);
        bail!(unknown.or("pass the path of a .gguf file"))
    }

    pub fn matrices(&self, tree: &Tree) -> Result<Matrices> {
        matrices::read(&self.path, self.name.as_deref(), tree)
    }
}

fn numbers(name: &str) -> Vec<&str> {
    name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty()).collect()
}
