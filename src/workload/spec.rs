//! TOML specs and presets. A spec's keys are the flags of `sweep`, so it is read into flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml::Value;

use crate::{files, names};

pub const PRESETS: [(&str, &str); 4] = [
    ("default", include_str!("../../sweeps/default.toml")),
    ("quick", include_str!("../../sweeps/quick.toml")),
    ("dense", include_str!("../../sweeps/dense.toml")),
    ("moe", include_str!("../../sweeps/moe.toml")),
];

/// The version that a spec without a `version` key has.
const VERSION: &str = "1";

const MAX_MIB: u64 = 1;
const MAX_VALUES: usize = 4096;

pub struct Spec {
    /// As on a command line: `--types=q4_K`.
    pub flags: Vec<String>,
    /// The folder that its relative paths start from.
    pub folder: PathBuf,
}

/// Reads a preset, or a file. `keys` are the long flags that a spec may set.
pub fn read(name: &str, keys: &[&str]) -> Result<Spec> {
    if let Some((_, text)) = PRESETS.iter().find(|(preset, _)| preset.eq_ignore_ascii_case(name)) {
        return Ok(Spec { flags: parse(text, keys)?, folder: PathBuf::new() });
    }
    let path = &files::expand_home(Path::new(name))?;
    if !path.exists() && path.extension().is_none() {
        bail!(names::unknown("preset", name, PRESETS.map(|(preset, _)| preset)).or("pass the path of a TOML file"));
    }
    let flags = files::read_text(path, MAX_MIB).and_then(|text| parse(&text, keys));
    Ok(Spec { flags: flags.with_context(|| format!("cannot read the spec {name}"))?, folder: folder_of(path) })
}

/// A spec from a pipe or from standard input lies in no folder, so its paths start from the current one.
fn folder_of(path: &Path) -> PathBuf {
    let is_stream = !path.is_file() || ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|place| path.starts_with(place));
    path.parent().filter(|_| !is_stream).unwrap_or(Path::new("")).to_owned()
}

pub fn parse(text: &str, keys: &[&str]) -> Result<Vec<String>> {
    let mut flags = Vec::new();
    let table: toml::Table = text.parse()?;
    ensure!(!table.is_empty(), "it has no keys; give it some, or leave out --spec for the default sweep");
    for (written, value) in table {
        let name = written.to_lowercase().replace('_', "-");
        if name == "version" {
            ensure!(
                value.to_string().trim_matches(['"', '\'']) == VERSION,
                "its version is {value}, and this mmq-tune reads version {VERSION}; upgrade it"
            );
            continue;
        }
        // `models = [...]` reads better than `model = [...]`.
        let means = |key: &&&str| {
            ["", "s", "es"].iter().any(|plural| name == format!("{key}{plural}")) || **key == format!("{name}s")
        };
        let key = keys.iter().find(means).with_context(|| names::unknown("key", &written, keys).to_string())?;
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        ensure!(!items.is_empty(), "`{written}` is an empty list; give it a value or remove it");
        ensure!(
            flags.len() + items.len() <= MAX_VALUES,
            "with `{written}` it is past the limit of {MAX_VALUES} values; name fewer"
        );
        for item in items {
            match item {
                Value::Boolean(false) => {}
                Value::Boolean(true) => flags.push(format!("--{key}")),
                Value::String(text) => flags.push(format!("--{key}={text}")),
                Value::Integer(_) | Value::Float(_) => flags.push(format!("--{key}={item}")),
                _ => bail!("`{written}` takes a string, a number or a list of those"),
            }
        }
    }
    Ok(flags)
}
