//! Turns a variant, or the knobs' probes, into libraries in the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::compile::Rejected;
use crate::compile::variant::{KernelFiles, VariantCompiler, keep_small_batch_types};
use crate::digest::digest;
use crate::domain::{Call, CallRule, ModelKnob, QuantType};
use crate::levers::model_knobs::{self, BACK_END};
use crate::patterns::regex;
use crate::tune::refine::{Outcome, Variant};
use crate::turns::{self, Turns};
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Arch, Tree};
use crate::verify::Sources;

const PROBE_HEADER: (&str, &str) = ("mmq-tune-probe.h", include_str!("../../kernels/verify/probe.h"));
/// The name of a source file of our own.
const OWN_UNIT: &str = "mmq-tune-unit.cu";

pub struct Library {
    pub path: Outcome<PathBuf>,
    /// The calls that it is for, if a variant has several.
    pub calls: Vec<Call>,
}

/// What one library is made from.
struct Recipe<'a> {
    source: Edited<'a>,
    /// The text of each source file to compile.
    units: Vec<String>,
    calls: Vec<Call>,
}

pub struct Libraries<'a> {
    pub compiler: VariantCompiler<'a>,
    pub arch: Arch,
    /// The build's, with the sweep's patches.
    pub tree: &'a Tree,
    pub sources: &'a Sources,
    /// All that the models have.
    pub types: Vec<QuantType>,
    /// Within the build's own folder.
    pub folder: PathBuf,
    pub cores: Turns<()>,
}

fn include(name: &str) -> String {
    format!("#include \"{name}\"\n")
}

impl<'a> Libraries<'a> {
    /// One for each knob that has features. All have every probe's edits, so that any may stand in for another's
    /// functions; those with a file of their own include the others' files, and so must be loaded last.
    pub fn probes(&self, knobs: &[&ModelKnob]) -> Result<Vec<Outcome<PathBuf>>> {
        let mut source = Edited::new(self.tree);
        let mut units_of = |knob: &&ModelKnob| match model_knobs::probe(knob, self.arch, &mut source)? {
            Some(own_file) => Ok(vec![own_file]),
            None => self.units_of(knob, &mut source),
        };
        let units: Vec<Vec<String>> = knobs.iter().map(&mut units_of).try_collect()?;
        let recipe = |units: Vec<String>| {
            let units = units.into_iter().map(|text| include(PROBE_HEADER.0) + &text).collect();
            Recipe { source: source.clone(), units, calls: Vec::new() }
        };
        let recipes = units.into_iter().map(recipe).collect_vec();
        turns::each(recipes, |recipe| Ok(self.build(recipe)?.path)).into_iter().collect()
    }

    /// A header with instances gets a library for each, so that a row which does not compile costs no other.
    pub fn of_variant(&self, knob: &ModelKnob, variant: &Variant) -> Result<Vec<Library>> {
        let changed = variant.calls.iter().filter(|call| variant.rules.iter().any(|rule| rule.holds(call)));
        let mut by_instance: BTreeMap<Option<String>, Vec<Call>> = BTreeMap::new();
        for call in changed {
            by_instance.entry(model_knobs::instance(knob, call, self.arch)).or_default().push(call.clone());
        }
        let recipe = |(instance, calls): (Option<String>, Vec<Call>)| -> Result<Recipe<'a>> {
            let is_needed = |rule: &&CallRule| calls.iter().any(|call| rule.holds(call));
            let (mut source, rules) = (Edited::new(self.tree), variant.rules.iter().filter(is_needed).cloned());
            model_knobs::write(knob, &rules.collect_vec(), self.arch, &mut source)?;
            let units = match instance {
                Some(line) => vec![model_knobs::prelude(knob, &mut source)? + &include(&knob.file) + &line],
                None => self.units_of(knob, &mut source)?,
            };
            Ok(Recipe { source, units, calls })
        };
        turns::each(by_instance, |one| self.build(recipe(one)?)).into_iter().collect()
    }

    fn kernel_folder(&self) -> String {
        format!("{}{}", self.tree.prefix, cuda_path(""))
    }

    fn files(&self) -> KernelFiles {
        let folder = self.kernel_folder();
        let with_text =
            |name: &str| Some((name.to_owned(), self.sources.text(&format!("{folder}{name}"))?.into_owned()));
        self.sources.names_in(&folder).filter_map(with_text).collect()
    }

    fn units_of(&self, knob: &ModelKnob, source: &mut Edited) -> Result<Vec<String>> {
        let prelude = model_knobs::prelude(knob, source)?;
        Ok(self.units_with(&knob.file).iter().map(|unit| format!("{prelude}{unit}")).collect())
    }

    /// A source file itself, or each that includes a header.
    fn units_with(&self, file: &str) -> Vec<String> {
        let (files, line) = (self.files(), regex(r#"(?m)^\s*#\s*include\s*"(?:\.\./)?([^"]+)""#));
        let mut with_it = BTreeSet::from([file]);
        loop {
            let includes_one = |text: &str| line.captures_iter(text).any(|found| with_it.contains(&found[1]));
            let more = files.iter().filter(|(name, text)| !with_it.contains(name.as_str()) && includes_one(text));
            let more = more.map(|(name, _)| name.as_str()).collect_vec();
            if more.is_empty() {
                return with_it
                    .into_iter()
                    .filter(|name| name.ends_with(".cu") && *name != BACK_END)
                    .map(include)
                    .collect();
            }
            with_it.extend(more);
        }
    }

    fn build(&self, Recipe { mut source, units, calls }: Recipe) -> Result<Library> {
        keep_small_batch_types(&mut source, &self.types);
        let key = digest(source.changed.iter().flat_map(|(name, text)| [name, text]).chain(&units));
        let (library, complaint) = (self.folder.join(format!("{key}.so")), self.folder.join(format!("{key}.txt")));
        if !library.exists() && !complaint.exists() {
            std::fs::create_dir_all(&self.folder)
                .with_context(|| format!("cannot create {}", self.folder.display()))?;
            match self.compile(&source, &units, &library).map_err(|error| error.downcast::<Rejected>()) {
                Ok(()) => {}
                Err(Ok(Rejected(words))) => {
                    crate::files::write_atomically(&complaint, crate::shareable::without_folders(&words).as_bytes())?;
                }
                Err(Err(error)) => return Err(error),
            }
        }
        let path = match std::fs::read_to_string(complaint) {
            Ok(words) => Err(format!("does not compile: {}", words.chars().take(200).collect::<String>())),
            Err(_) => Ok(library),
        };
        Ok(Library { path, calls })
    }

    fn compile(&self, source: &Edited, units: &[String], library: &Path) -> Result<()> {
        let object = |unit: &String| {
            let _turn = self.cores.take(());
            let mut files = self.files();
            files.retain(|name, _| !name.ends_with(".cu") || unit.contains(name.as_str()));
            files.extend(source.changed.clone());
            files.extend([(OWN_UNIT.to_owned(), unit.clone()), (PROBE_HEADER.0.to_owned(), PROBE_HEADER.1.to_owned())]);
            self.compiler.compile(&files, OWN_UNIT)
        };
        let objects: Vec<Vec<u8>> = turns::each(units, object).into_iter().try_collect()?;
        self.compiler.link(&objects, library)
    }
}
