//! Reads a TOML file of knobs. `docs/knobs.md` describes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use toml::Spanned;

use super::write;
use crate::domain::{Feature, ModelKnob, Patch, Place, Position, Size, Snippets};
use crate::patterns::regex;
use crate::upstream::tree::cuda_path;

const VERSION: u32 = 1;
const MAX_KNOBS: usize = 32;
const MAX_VALUES: usize = 64;
/// The fit tries every pair of bounds for each.
const MAX_SIZES: usize = 3;

/// It holds the back end's state, so a second copy of it cannot be loaded.
pub const BACK_END: &str = "ggml-cuda.cu";

pub struct Listed {
    pub knob: ModelKnob,
    pub line: usize,
    /// C++ tests of `cc`: for the knob, and for each of its values.
    pub gpus: Option<String>,
    pub gpus_of_values: Vec<Option<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    #[serde(default, alias = "knobs")]
    knob: BTreeMap<Spanned<String>, WrittenKnob>,
}

/// Its first place has the keys of a [`WrittenPlace`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenKnob {
    file: String,
    function: Option<String>,
    find: Option<String>,
    above: Option<String>,
    below: Option<String>,
    frame: Option<String>,
    rule: Option<String>,
    #[serde(default)]
    also: Vec<WrittenPlace>,
    #[serde(rename = "try")]
    values: Vec<WrittenValue>,
    gpus: Option<String>,
    #[serde(default)]
    kinds: Snippets,
    #[serde(default)]
    ranges: Snippets,
    #[serde(default)]
    sizes: Snippets,
    probe: Option<String>,
    prelude: Option<String>,
    instance: Option<String>,
    operation: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenPlace {
    function: Option<String>,
    find: Option<String>,
    above: Option<String>,
    below: Option<String>,
    frame: Option<String>,
    rule: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "each item of `try` is C++ in quotes, or a table of such strings")]
enum WrittenValue {
    Code(String),
    Named(Snippets),
}

pub fn parse(text: &str, patch: Patch) -> Result<Vec<Listed>> {
    let text = text.replace("\r\n", "\n");
    // A later version may have other keys.
    let version = text.parse::<toml::Table>()?.remove("version").unwrap_or(VERSION.into());
    ensure!(version == VERSION.into(), "its version is {version}, and this mmq-tune reads `version = {VERSION}`");
    let knobs = toml::from_str::<File>(&text)?.knob;
    ensure!(!knobs.is_empty(), "it has no knob; start one with [knob.NAME]");
    ensure!(knobs.len() <= MAX_KNOBS, "it is past the limit of {MAX_KNOBS} knobs; split it");
    let listed = knobs.into_iter().sorted_by_key(|(name, _)| name.span().start).map(|(name, written)| {
        let line = text[..name.span().start].matches('\n').count() + 1;
        let context = || format!("line {line}: the knob `{}`", crate::names::shorten(name.get_ref()));
        written.listed(name.get_ref(), patch, line).with_context(context)
    });
    listed.collect()
}

impl WrittenKnob {
    fn listed(self, name: &str, patch: Patch, line: usize) -> Result<Listed> {
        ensure!(regex(r"^[A-Za-z0-9_-]{1,64}$").is_match(name), "a name has up to 64 letters, digits, - and _");
        ensure!((1..=MAX_VALUES).contains(&self.values.len()), "`try` takes from 1 to {MAX_VALUES} values");
        let sizes = |named: Snippets, is_open: bool| features(named).map(move |feature| Size { feature, is_open });
        let (values, gpus_of_values) = self.values.into_iter().map(WrittenValue::with_gpus).unzip();
        let mut knob = ModelKnob {
            name: name.to_owned(),
            patch,
            file: kernel_file(&self.file)?,
            places: Vec::new(),
            values,
            kinds: features(self.kinds).collect(),
            sizes: sizes(self.ranges, false).chain(sizes(self.sizes, true)).collect(),
            probe: self.probe,
            prelude: self.prelude,
            instance: self.instance,
            operation: self.operation.map(|name| name.to_uppercase()),
        };
        let WrittenKnob { function, find, above, below, frame, rule, .. } = self;
        for place in [WrittenPlace { function, find, above, below, frame, rule }].into_iter().chain(self.also) {
            knob.places.push(place.place(knob.has_features())?);
        }
        ensure!(knob.sizes.len() <= MAX_SIZES, "`sizes` and `ranges` are together past the limit of {MAX_SIZES}");
        let is_name = |name: &String| regex(r"^[A-Z0-9_]+$").is_match(name);
        ensure!(knob.operation.iter().all(is_name), "`operation` is one name, such as FLASH_ATTN_EXT");
        write::check_templates(&knob)?;
        Ok(Listed { knob, line, gpus: self.gpus, gpus_of_values })
    }
}

fn features(named: Snippets) -> impl Iterator<Item = Feature> {
    named.into_iter().map(|(name, expression)| Feature { name, expression })
}

/// Its name within the folder of GPU kernels. People write the path from llama.cpp's root, from ggml's, or not at all.
fn kernel_file(path: &str) -> Result<String> {
    let path = path.replace('\\', "/");
    let name = path.rsplit_once(&cuda_path("")).map_or(path.as_str(), |(_, name)| name);
    ensure!(
        regex(r"^[\w.-]+\.cuh?$").is_match(name),
        "`file` takes a .cu or .cuh file directly in ggml/{}",
        cuda_path("")
    );
    ensure!(name != BACK_END, "{BACK_END} cannot be exchanged while a model is loaded; move the code to another file");
    Ok(name.to_owned())
}

impl WrittenValue {
    fn with_gpus(self) -> (Snippets, Option<String>) {
        let mut snippets = match self {
            WrittenValue::Code(code) => [("code".to_owned(), code)].into(),
            WrittenValue::Named(snippets) => snippets,
        };
        let gpus = snippets.remove("gpus");
        (snippets, gpus)
    }
}

impl WrittenPlace {
    fn place(self, has_features: bool) -> Result<Place> {
        let (position, pattern) = match (self.find, self.above, self.below) {
            (Some(pattern), None, None) => (Position::Instead, pattern),
            (None, Some(pattern), None) => (Position::Above, pattern),
            (None, None, Some(pattern)) => (Position::Below, pattern),
            _ => bail!("a place has exactly one of `find`, `above` and `below`"),
        };
        ensure!(!pattern.trim().is_empty(), "the code to look for is empty");
        let usual_rule = if has_features { "if (@TEST@) {\n    @code@\n}" } else { "@code@" };
        Ok(Place {
            function: self.function,
            pattern: pattern.split_whitespace().join(" "),
            position,
            frame: self.frame.unwrap_or_else(|| "@RULES@".into()),
            rule: self.rule.unwrap_or_else(|| usual_rule.into()),
        })
    }
}
