//! A command line of llama-server, as its owner has pasted it. llama-server reads it, and we only look into it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::patterns::regex;
use crate::verify::Settings;

const MODEL: [&str; 2] = ["-m", "--model"];
const REPOSITORY: [&str; 3] = ["-hf", "-hfr", "--hf-repo"];
const DEPTH: [&str; 2] = ["-d", "--n-depth"];

/// They say who may reach the server and what it writes. While it is timed, only we do, and it logs to us alone.
const OF_THE_SERVICE: [&str; 12] = [
    "--host",
    "--port",
    "--api-prefix",
    "--api-key",
    "--api-key-file",
    "--ssl-key-file",
    "--ssl-cert-file",
    "--log-file",
    "-lv",
    "--verbosity",
    "--log-verbosity",
    "--connect-code",
];
/// The same, without a value.
const SWITCHES_OF_THE_SERVICE: [&str; 2] = ["--connect", "--log-disable"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerLine {
    pub environment: BTreeMap<String, String>,
    pub words: Vec<String>,
    /// llama-bench's `-d`, which says at what depth to time.
    pub depth: Option<u32>,
}

fn is_among(word: &str, flags: &[&str]) -> bool {
    flags.contains(&word.replace('_', "-").as_str())
}

/// The end of the name of the variable from which llama-server reads a long flag too.
fn as_variable(flag: &str) -> String {
    flag.trim_start_matches('-').replace('-', "_").to_uppercase()
}

/// Without those flags and their values.
fn without(words: &[String], flags: &[&str]) -> Vec<String> {
    let is_dropped = |index: usize| words[index.saturating_sub(1)..=index].iter().any(|word| is_among(word, flags));
    (0..words.len()).filter(|index| !is_dropped(*index)).map(|index| words[index].clone()).collect()
}

impl ServerLine {
    /// It may start with variables and the program's name, and may have llama-bench's spellings.
    pub fn new(pasted: &[String]) -> Result<ServerLine> {
        let (assignment, mut words) = (regex(r"(?s)^([A-Za-z_]\w*)=(.*)$"), pasted.iter().peekable());
        let mut environment = BTreeMap::new();
        while let Some(found) = words.peek().and_then(|word| assignment.captures(word)) {
            environment.insert(found[1].to_owned(), found[2].to_owned());
            words.next();
        }
        if let Some(name) = environment.keys().find(|name| name.ends_with("_VISIBLE_DEVICES")) {
            anyhow::bail!("{name} decides which GPUs are tuned too; set it in front of mmq-tune, or pass --device");
        }
        words.next_if(|word| Path::new(word).file_name().is_some_and(|name| name == "llama-server"));
        let words = in_the_servers_spelling(words.cloned().collect_vec());
        ensure!(
            words.first().is_none_or(|first| first.starts_with('-')),
            "what follows `--` starts with `{}`; pass llama-server's command line there",
            crate::names::shorten(&words[0])
        );
        let line = ServerLine { environment, words, depth: None };
        let depth = Settings::parse(&line.shared_words())?.depth;
        Ok(ServerLine { words: without(&line.words, &DEPTH), depth: line.value_of(&DEPTH).map(|_| depth), ..line })
    }

    /// The last counts, as it does for llama-server.
    pub fn value_of(&self, flags: &[&str]) -> Option<&str> {
        self.values_of(flags).last()
    }

    pub fn values_of<'a>(&'a self, flags: &[&str]) -> impl Iterator<Item = &'a str> {
        let values = self.words.iter().tuple_windows().filter(|(flag, _)| is_among(flag, flags));
        values.map(|(_, value)| value.as_str()).collect_vec().into_iter()
    }

    /// As the owner has set it: in the line, or where we were started.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(name).cloned().or(std::env::var(name).ok())
    }

    /// The file or the Hugging Face name that the line has.
    pub fn model(&self) -> Option<&str> {
        self.value_of(&MODEL).or(self.value_of(&REPOSITORY))
    }

    /// A repository stays in the line, since llama-server takes its projector too.
    pub fn with_model(&self, file: &Path) -> Result<ServerLine> {
        if self.value_of(&REPOSITORY).is_some() {
            return Ok(self.clone());
        }
        let file = file.to_str().with_context(|| format!("{} is not UTF-8; rename it", file.display()))?;
        Ok(ServerLine {
            words: [vec!["-m".into(), file.into()], without(&self.words, &MODEL)].concat(),
            ..self.clone()
        })
    }

    /// For `file` in the model's place, with llama.cpp left to place its weights.
    pub fn for_gpu_part(&self, file: &Path) -> Result<ServerLine> {
        let words = Settings::all_but_places(&without(&self.words, &REPOSITORY));
        ServerLine { words, ..self.clone() }.with_model(file)
    }

    /// The settings that `verify` and `refine` take too. A flag overrules its variable, and so comes later.
    pub fn shared_words(&self) -> Vec<String> {
        let of_variable =
            |flag: &str| Some([flag.to_owned(), self.variable(&format!("LLAMA_ARG_{}", as_variable(flag)))?]);
        Settings::flags_with_values()
            .filter_map(of_variable)
            .flatten()
            .chain(Settings::own_words(&self.words))
            .collect()
    }

    pub fn words_for_timing(&self) -> Vec<String> {
        let mut words = without(&self.words, &OF_THE_SERVICE);
        words.retain(|word| !is_among(word, &SWITCHES_OF_THE_SERVICE));
        words
    }

    /// llama-server reads each of those flags from a variable too.
    pub fn variables_of_the_service() -> impl Iterator<Item = String> {
        let names = OF_THE_SERVICE.into_iter().chain(SWITCHES_OF_THE_SERVICE).map(as_variable);
        names.flat_map(|name| [format!("LLAMA_ARG_{name}"), format!("LLAMA_{name}")])
    }

    pub fn has_secret(&self) -> bool {
        let is_telling = regex(r"(?i)^--?[\w-]*(api.key|hft$|hf.token|connect.code)|^[A-Z_]*(KEY|TOKEN)$");
        self.words.iter().chain(self.environment.keys()).any(|word| is_telling.is_match(word))
    }
}

/// llama-server has no `--flag=value`, and is stricter than llama-bench about some values.
fn in_the_servers_spelling(words: Vec<String>) -> Vec<String> {
    let joined = regex(r"(?s)^(--?[a-z][\w-]*)=(.*)$");
    let split = |word: String| {
        joined.captures(&word).map_or(vec![word.clone()], |found| vec![found[1].into(), found[2].into()])
    };
    let (mut words, mut spelled) = (words.into_iter().flat_map(split).peekable(), Vec::new());
    while let Some(flag) = words.next() {
        let mut value = || words.next_if(|next| next == "-1" || !next.starts_with('-'));
        let value = match flag.replace('_', "-").as_str() {
            "-fa" | "--flash-attn" => Some(value().map_or("on".into(), |value| value.to_lowercase())),
            "-ctk" | "--cache-type-k" | "-ctv" | "--cache-type-v" => value().map(|value| value.to_lowercase()),
            "-ot" | "--override-tensor" => {
                value().map(|all| regex(r"(?i)=cpu\b").replace_all(&all.replace(';', ","), "=CPU").into_owned())
            }
            "-nkvo" | "--no-kv-offload" if value().is_some_and(|value| ["0", "off", "false"].contains(&&*value)) => {
                continue;
            }
            _ => None,
        };
        spelled.extend([flag].into_iter().chain(value));
    }
    spelled
}
