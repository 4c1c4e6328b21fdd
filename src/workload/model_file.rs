//! The GGUF file that the user means by `--model`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};

use super::downloaded::Search;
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
        let mut search = Search::default();
        if let Some(path) = search.find(name.trim())? {
            announce(name.trim(), &path);
            return Ok(ModelFile { path, name: Some(name.trim().to_owned()) });
        }
        if let Some(unreadable) = search.unreadable().filter(|_| downloaded::could_be_name(name)) {
            bail!("cannot tell whether `{}` is on this machine: {unreadable}", names::shorten(name));
        }
        let passed_over = search.passed_over().map(|files| format!(", or pass a file's path. Not taken: {files}"));
        ensure!(
            !downloaded::could_be_name(name) && passed_over.is_none(),
            "`{}` is no file, and no model of that name is in {}; mmq-tune downloads none, so first get it with \
             `llama-server -hf` or `ollama pull`{}",
            names::shorten(name),
            downloaded::places(),
            passed_over.unwrap_or_default()
        );
        // A name with another version or size is another model, however alike the two look.
        let has_same_numbers = |known: &str| numbers(known) == numbers(name);
        let unknown = names::unknown_suggesting("model", name, catalog::MODELS.keys(), has_same_numbers);
        let unreadable = search.unreadable().map(|unreadable| format!(". If Ollama has it, {unreadable}"));
        bail!(unknown.or(&format!("pass the path of a .gguf file{}", unreadable.unwrap_or_default())))
    }

    pub fn matrices(&self, tree: &Tree) -> Result<Matrices> {
        matrices::read(&self.path, self.name.as_deref(), tree)
    }
}

/// Tells the user which file a name has led to. A command may look a name up several times, and says it once.
fn announce(name: &str, path: &Path) {
    static ANNOUNCED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("{name} is {}", path.display());
    if crate::turns::lock(&ANNOUNCED).insert(line.clone()) {
        crate::note(&line);
    }
}

fn numbers(name: &str) -> Vec<&str> {
    name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty()).collect()
}
