//! The script that starts one model's server.

use std::path::Path;

use anyhow::Result;

use super::served::Served;
use super::settings::OurSettings;
use crate::gpu::Visibility;
use crate::verify::SERVER;

pub struct Script {
    pub name: String,
    pub text: String,
    /// Only its owner may read it.
    pub has_secret: bool,
}

pub fn file_name(served: &Served) -> String {
    format!("start-{}", served.name)
}

impl Script {
    /// Its own arguments go to the server too.
    pub fn new(served: &Served, settings: &OurSettings, gpus: &Visibility, prefix: &Path) -> Result<Script> {
        let owners = served.line.environment.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let variables =
            [(gpus.variable.as_str(), gpus.value.clone())].into_iter().chain(owners).chain(settings.variables());
        let mut lines =
            vec!["#!/bin/sh".to_owned(), "# Written by mmq-tune optimize, which writes it again.".to_owned()];
        for (name, value) in variables {
            lines.push(format!("export {name}={}", shlex::try_quote(&value)?));
        }
        if let Some(folder) = &served.folder {
            lines.push(format!("cd {} || exit", shlex::try_quote(&folder.to_string_lossy())?));
        }
        let server = prefix.join(SERVER).display().to_string();
        let words = [vec![server], served.line.words.clone(), settings.words(&served.line)].concat();
        lines.push(format!("exec {} \"$@\"\n", shlex::try_join(words.iter().map(String::as_str))?));
        Ok(Script { name: file_name(served), text: lines.join("\n"), has_secret: served.line.has_secret() })
    }
}
