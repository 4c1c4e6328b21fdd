//! The models that a prefix serves, and how it was built. A later run adds to that.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Options;
use super::line::ServerLine;
use crate::digest::digest;
use crate::patterns::regex;
use crate::verify::Subject;
use crate::workload::catalog;

const VERSION: u32 = 1;
const MAX_MODELS: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Served {
    /// For its start script.
    pub name: String,
    pub file: PathBuf,
    pub line: ServerLine,
    /// Where the line's relative paths start from, if it has any.
    pub folder: Option<PathBuf>,
}

/// All that the runs for one prefix have asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wishes {
    pub version: u32,
    pub models: Vec<Served>,
    pub llama_cpp: Option<PathBuf>,
    /// For CMake, as `NAME=VALUE`.
    pub definitions: Vec<String>,
    pub knobs: Option<PathBuf>,
    /// The sweep times only what an earlier one decided, on an earlier commit.
    pub is_carried: bool,
}

impl Served {
    fn new(model: &str, line: &ServerLine) -> Result<Served> {
        if let Some((name, _)) = catalog::find(model) {
            bail!("{name} names only the shapes of a model, and optimize needs its weights; pass a GGUF file");
        }
        let (file, here) = (Subject::whole_file(model)?, std::env::current_dir()?);
        let stem = if Path::new(model).exists() {
            file.file_stem().unwrap_or_default().to_string_lossy()
        } else {
            model.into()
        };
        let name = regex(r"[^A-Za-z0-9._]+")
            .replace_all(&regex(r"-[0-9]{5}-of-[0-9]{5}$").replace(&stem, ""), "-")
            .into_owned();
        let line = line.with_model(&file)?;
        let is_relative = |word: &String| {
            word.split([',', ':'])
                .any(|part| !part.is_empty() && Path::new(part).is_relative() && here.join(part).exists())
        };
        let folder = line.words.iter().any(is_relative).then(|| here.clone());
        Ok(Served { name: name.chars().take(100).collect(), file, line, folder })
    }
}

impl Wishes {
    pub fn parse(text: &str) -> Result<Wishes> {
        let wishes: Wishes = serde_json::from_str(text)?;
        ensure!(wishes.version == VERSION, "a later mmq-tune has written it; upgrade this one");
        Ok(wishes)
    }

    /// A model that is named again gets the new command line. One whose file is gone leaves.
    pub fn with(mut self, options: &Options) -> Result<Wishes> {
        let line = ServerLine::new(&options.settings)?;
        ensure!(
            options.model.is_empty() || line.model().is_none(),
            "the model is named both with --model and after `--`; keep one of them"
        );
        let named = crate::arguments::or(options.model.clone(), Vec::from_iter(line.model().map(str::to_owned)));
        ensure!(
            !named.is_empty() || (!self.models.is_empty() && options.settings.is_empty()),
            "name a model with --model, or with -m after `--`"
        );
        for gone in self.models.extract_if(.., |served| !served.file.exists()) {
            crate::note(&format!("{} is gone, so {} leaves the prefix", gone.file.display(), gone.name));
            self.is_carried = false;
        }
        for model in &named {
            self.add(Served::new(model, &line)?);
        }
        ensure!(
            (1..=MAX_MODELS).contains(&self.models.len()),
            "a prefix serves from 1 to {MAX_MODELS} models; pass --model"
        );

        let name_of = |definition: &str| definition.split(['=', ':']).next().map(str::to_owned);
        self.definitions.retain(|old| options.definitions.iter().all(|new| name_of(new) != name_of(old)));
        self.definitions.extend(options.definitions.iter().cloned());
        let absolute = |path: &PathBuf| if path.exists() { std::path::absolute(path) } else { Ok(path.clone()) };
        let given = |path: &Option<PathBuf>| path.as_ref().map(absolute).transpose().context("cannot tell this folder");
        Ok(Wishes {
            version: VERSION,
            llama_cpp: given(&options.llama_cpp)?.or(self.llama_cpp),
            knobs: given(&options.knobs)?.or(self.knobs),
            is_carried: self.is_carried && !options.fresh,
            ..self
        })
    }

    fn add(&mut self, mut new: Served) {
        if let Some(same) = self.models.iter_mut().find(|old| old.file == new.file) {
            *same = Served { name: same.name.clone(), ..new };
            return;
        }
        if self.models.iter().any(|old| old.name == new.name) {
            new.name += &format!("-{}", &digest([new.file.as_os_str().as_encoded_bytes()])[..6]);
        }
        // What was carried has not been searched for its shapes.
        self.is_carried = false;
        self.models.push(new);
    }
}
