//! Parsers for the values of flags that several commands share.

use std::any::TypeId;
use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use itertools::Itertools;
use strum::VariantArray;

use crate::domain::{Patch, Setting};
use crate::workload::ubatch;
use crate::{files, names};

/// No flag has a use for more, and each item may stand for many values.
const MAX_ITEMS: usize = 1024;

/// `command` and its subcommands, with `~` as the home folder in every argument that is a path.
pub fn with_home_in_paths(command: clap::Command) -> clap::Command {
    let expand = |argument: clap::Arg| {
        if argument.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
            argument.value_parser(PathBufValueParser::new().try_map(|path| files::expand_home(&path)))
        } else {
            argument
        }
    };
    command.mut_args(expand).mut_subcommands(with_home_in_paths)
}

/// The arguments of a command, from the words that follow its name.
pub fn parse<T: clap::Args>(words: &[String]) -> Result<T> {
    let command = T::augment_args(clap::Command::new("mmq-tune").no_binary_name(true));
    Ok(T::from_arg_matches(&command.try_get_matches_from(words)?)?)
}

/// The values of one argument that lists several.
#[derive(Clone, Debug)]
pub struct List<T>(Vec<T>);

pub fn flatten<T: Clone>(lists: &[List<T>]) -> Vec<T> {
    lists.iter().flat_map(|list| list.0.clone()).collect()
}

pub fn list<T>(text: &str, item: impl Fn(&str) -> Result<Vec<T>>) -> Result<List<T>> {
    let items = text.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()).collect_vec();
    ensure!(!items.is_empty(), "the list is empty");
    ensure!(items.len() <= MAX_ITEMS, "{} items are past the limit of {MAX_ITEMS} in a list; name fewer", items.len());
    Ok(List(items.into_iter().map(item).flatten_ok().try_collect()?))
}

pub fn words(text: &str) -> Result<List<String>> {
    list(text, |item| Ok(item.split_whitespace().map(str::to_owned).collect()))
}

pub fn ubatches(text: &str) -> Result<List<u32>> {
    let sizes: BTreeSet<u32> = list(text, ubatch::parse)?.0.into_iter().collect();
    Ok(List(sizes.into_iter().take(ubatch::ENOUGH_TO_REFUSE).collect()))
}

pub fn devices(text: &str) -> Result<List<u32>> {
    list(text, |item| Ok(vec![item.parse().with_context(|| format!("`{item}` is no device number"))?]))
}

/// One of an enum's values by its name, in any letter case.
pub fn named<T: VariantArray + ToString + Copy>(kind: &str, text: &str) -> Result<T> {
    let name = text.trim().to_lowercase().replace('_', "-");
    let found = T::VARIANTS.iter().copied().find(|variant| variant.to_string() == name);
    found.ok_or_else(|| anyhow!(names::unknown(kind, text, T::VARIANTS.iter().map(T::to_string))))
}

/// `own`, unless it is empty.
pub fn or<T>(own: Vec<T>, other: Vec<T>) -> Vec<T> {
    if own.is_empty() { other } else { own }
}

/// The compilers to run at once: as many as asked for, or as there are cores.
pub fn jobs(asked: Option<u16>) -> usize {
    asked.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from)
}

pub fn setting(text: &str) -> Result<Setting> {
    const KEYS: [&str; 4] = ["nthreads", "occupancy", "i", "stream_k"];
    let text = text.to_lowercase().replace('-', "_");
    let fields: Vec<(&str, &str)> = text
        .split(',')
        .map(|field| field.split_once('=').unwrap_or((field, "")))
        .map(|(key, value)| (key.trim(), value.trim()))
        .collect();
    if let Some((key, _)) = fields.iter().find(|(key, _)| !KEYS.contains(key)) {
        bail!(names::unknown("key", key, KEYS));
    }
    let field = |key: &str| fields.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
    let number = |key: &str, text: Option<&str>, most: u32| {
        text.and_then(|text| text.parse().ok())
            .filter(|value| (1..=most).contains(value))
            .with_context(|| format!("{key} needs a number from 1 to {most}"))
    };
    Ok(Setting {
        nthreads: number("nthreads", field("nthreads"), 1024)?,
        occupancy: number("occupancy", field("occupancy").or(Some("1")), 32)?,
        i: number("I", field("i"), 1024)?,
        stream_k: field("stream_k").unwrap_or("false").parse::<bool>().context("stream_k is true or false")?.into(),
    })
}

/// Of `--only`.
pub fn help_for_patches() -> String {
    format!("Which of {} [default: all that the run has]", Patch::VARIANTS.iter().join(", "))
}
