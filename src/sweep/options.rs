//! The arguments of `sweep`, `plan` and `build`: flags, over a spec, over the default preset.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use clap::{Args, FromArgMatches};
use itertools::Itertools;
use strum::VariantArray;

use crate::journal::Job;
use crate::names;
use crate::tune::{Policy, Strategy};
use crate::upstream::patch::TableScope;
use crate::upstream::{Arch, Lever, Setting, Target, Tree};
use crate::workload::assemble::{Request, assemble};
use crate::workload::shape::Shape;
use crate::workload::{catalog, spec, ubatch};

/// What may change and on what proof. `emit` takes these too.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Decision")]
pub struct PolicyOptions {
    /// What may change: table, moe-width, moe-rows, dense-width, dispatch [default: all]
    #[arg(long, value_name = "LIST", value_parser = levers)]
    levers: Vec<List<Lever>>,
    /// Percent that a change must gain over the points that it touches [default: 2]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    min_gain: Option<f64>,
    /// Percent that any one point may lose [default: 2]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    max_regression: Option<f64>,
    /// Percent that BLAS must gain at every point that it takes over [default: 10]
    #[arg(long, value_name = "PCT", value_parser = percent)]
    blas_margin: Option<f64>,
    /// For a table that several generations share: `generation` adds one for the measured GPU, `family` edits it in place [default: generation]
    #[arg(long, value_parser = scope)]
    scope: Option<TableScope>,
    /// Accept AMD kernels past upstream's budget of 256 VGPRs where stock keeps it
    #[arg(long)]
    allow_vgpr_overrun: bool,
}

#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// GPU architecture, such as gfx1100 or sm_90 [default: the device's]
    #[arg(long)]
    pub arch: Option<Arch>,
    /// Device numbers; each gets a worker [default: the first that matches, discrete before integrated]
    #[arg(long, value_name = "N[,N...]", value_parser = devices)]
    device: Vec<List<u32>>,
    /// A llama.cpp or ggml checkout, which is only read [default: the bundled sources]
    #[arg(long, value_name = "DIR")]
    pub llama_cpp: Option<PathBuf>,
    /// A TOML file whose keys are these flags, or a preset: default, quick, dense, moe [default: default]
    #[arg(long, value_name = "FILE|PRESET")]
    spec: Option<String>,
    /// Where the journal and the outputs go [default: generated/<arch>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Take the samples from a recorded run and not from a GPU [default: the bundled H100 recording]
    #[arg(long, value_name = "RUN", num_args = 0..=1)]
    pub replay: Option<Option<PathBuf>>,

    /// A GGUF file or a model's name; repeatable. Replaces the spec's models
    #[arg(long, value_name = "FILE|NAME", help_heading = "Workload")]
    model: Vec<String>,
    /// One operation, as type_a=q4_K,m=4096,n=512,k=14336, with n_mats=, n_used=, b= for MoE; repeatable. Replaces the spec's models
    #[arg(long, help_heading = "Workload")]
    shape: Vec<Shape>,
    /// Weight types, or mixes such as Q4_K_M [default: all]
    #[arg(long, value_name = "LIST", value_parser = words, help_heading = "Workload")]
    types: Vec<List<String>>,
    /// Tokens per batch, as 16,64,512 or 16-2048*2 [default: 16-2048*2,24,48,96,192]
    #[arg(long, value_name = "LIST", value_parser = ubatches, help_heading = "Workload")]
    ubatch: Vec<List<u32>>,
    /// A model whose experts may not get slower, though their gains do not count; repeatable
    #[arg(long, value_name = "FILE|NAME", help_heading = "Workload")]
    guard: Vec<String>,
    /// An imatrix in GGUF form, whose expert counts give real routing
    #[arg(long, value_name = "FILE", help_heading = "Workload")]
    imatrix: Option<PathBuf>,

    /// Time every candidate at every point that can reach it
    #[arg(long, help_heading = "Search")]
    exhaustive: bool,
    /// Try only this setting, legal or not, as nthreads=128,occupancy=2,I=64,stream_k=false; repeatable
    #[arg(long, value_parser = setting, help_heading = "Search")]
    setting: Vec<Setting>,
    /// Try only stock under another name; the sweep must then change nothing
    #[arg(long, conflicts_with = "setting", help_heading = "Search")]
    null_test: bool,
    /// Stop after this long, such as 10m, and write the types that are done [default: none]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Search")]
    pub budget: Option<Duration>,

    /// Set the folder's journal aside and measure anew
    #[arg(long, help_heading = "Machine")]
    pub fresh: bool,
    /// Folder of compiled modules, which can be copied between machines [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE", help_heading = "Machine")]
    pub cache: Option<PathBuf>,
    /// Compilers to run at once [default: the number of cores]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Machine")]
    pub jobs: Option<u16>,
    /// GPU memory to use at most, such as 4GB; points that need more are skipped [default: what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    pub max_memory: Option<ByteSize>,
    /// How long a kernel may be silent before it counts as hung [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Machine")]
    pub timeout: Option<Duration>,

    #[command(flatten)]
    policy: PolicyOptions,
}

/// The values of one argument that lists several.
#[derive(Clone, Debug)]
struct List<T>(Vec<T>);

fn flatten<T: Clone>(lists: &[List<T>]) -> Vec<T> {
    lists.iter().flat_map(|list| list.0.clone()).collect()
}

fn list<T>(text: &str, item: impl Fn(&str) -> Result<Vec<T>>) -> Result<List<T>> {
    let items: Vec<T> =
        text.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()).map(item).flatten_ok().try_collect()?;
    if items.is_empty() { bail!("the list is empty") } else { Ok(List(items)) }
}

fn words(text: &str) -> Result<List<String>> {
    list(text, |item| Ok(item.split_whitespace().map(str::to_owned).collect()))
}

fn ubatches(text: &str) -> Result<List<u32>> {
    list(text, ubatch::parse)
}

fn devices(text: &str) -> Result<List<u32>> {
    list(text, |item| Ok(vec![item.parse().with_context(|| format!("`{item}` is no device number"))?]))
}

/// One of an enum's values by its name, in any letter case.
pub fn named<T: VariantArray + ToString + Copy>(kind: &str, text: &str) -> Result<T> {
    let name = text.trim().to_lowercase().replace('_', "-");
    let found = T::VARIANTS.iter().copied().find(|variant| variant.to_string() == name);
    found.ok_or_else(|| anyhow!(names::unknown(kind, text, T::VARIANTS.iter().map(T::to_string))))
}

fn levers(text: &str) -> Result<List<Lever>> {
    list(text, |item| {
        if item.eq_ignore_ascii_case("all") { Ok(Lever::VARIANTS.to_vec()) } else { Ok(vec![named("lever", item)?]) }
    })
}

fn scope(text: &str) -> Result<TableScope> {
    named("scope", text)
}

fn percent(text: &str) -> Result<f64> {
    let value = text.trim().trim_end_matches('%').trim().parse().ok().filter(|value| (0.0..100.0).contains(value));
    value.context("a percentage is a number from 0 to below 100, such as 2.5")
}

fn setting(text: &str) -> Result<Setting> {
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
        stream_k: field("stream_k").unwrap_or("false").parse().context("stream_k is true or false")?,
    })
}

fn or<T>(own: Vec<T>, other: Vec<T>) -> Vec<T> {
    if own.is_empty() { other } else { own }
}

impl PolicyOptions {
    /// `base`, with what these options set.
    pub fn over(&self, base: &Policy) -> Policy {
        Policy {
            levers: if self.levers.is_empty() {
                base.levers.clone()
            } else {
                flatten(&self.levers).into_iter().collect()
            },
            min_gain: self.min_gain.unwrap_or(base.min_gain),
            max_regression: self.max_regression.unwrap_or(base.max_regression),
            blas_margin: self.blas_margin.unwrap_or(base.blas_margin),
            scope: self.scope.unwrap_or(base.scope),
            allow_vgpr_overrun: self.allow_vgpr_overrun || base.allow_vgpr_overrun,
        }
    }

    fn or(self, other: PolicyOptions) -> PolicyOptions {
        PolicyOptions {
            levers: or(self.levers, other.levers),
            min_gain: self.min_gain.or(other.min_gain),
            max_regression: self.max_regression.or(other.max_regression),
            blas_margin: self.blas_margin.or(other.blas_margin),
            scope: self.scope.or(other.scope),
            allow_vgpr_overrun: self.allow_vgpr_overrun || other.allow_vgpr_overrun,
        }
    }
}

impl Options {
    /// These options, with what they leave out taken from their spec and then from the default preset.
    pub fn with_spec(self) -> Result<Options> {
        let spec = self.spec.as_deref().map(Options::read_spec).transpose()?.unwrap_or_default();
        Ok(self.or(spec).or(Options::read_spec("default")?))
    }

    fn read_spec(name: &str) -> Result<Options> {
        let command = Options::augment_args(clap::Command::new("spec").no_binary_name(true).disable_help_flag(true));
        let keys = command.get_arguments().filter_map(clap::Arg::get_long).filter(|key| *key != "spec").collect_vec();
        let spec = spec::read(name, &keys)?;
        let parsed =
            command.clone().try_get_matches_from(&spec.flags).and_then(|matches| Options::from_arg_matches(&matches));
        let first_line = |error: clap::Error| {
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").replace("'--", "'")
        };
        let mut options = parsed.map_err(|error| anyhow!("cannot read the spec {name}: {}", first_line(error)))?;

        let paths = [&mut options.llama_cpp, &mut options.out, &mut options.imatrix, &mut options.cache];
        paths.into_iter().chain(options.replay.as_mut()).flatten().for_each(|path| *path = spec.folder.join(&path));
        let is_file = |model: &&mut String| catalog::find(model).is_none() && model.to_lowercase().ends_with(".gguf");
        for model in options.model.iter_mut().chain(&mut options.guard).filter(is_file) {
            *model = spec.folder.join(&model).display().to_string();
        }
        Ok(options)
    }

    fn or(mut self, other: Options) -> Options {
        if self.model.is_empty() && self.shape.is_empty() {
            (self.model, self.shape, self.guard) = (other.model, other.shape, or(self.guard, other.guard));
        }
        Options {
            arch: self.arch.or(other.arch),
            device: or(self.device, other.device),
            llama_cpp: self.llama_cpp.or(other.llama_cpp),
            out: self.out.or(other.out),
            replay: self.replay.or(other.replay),
            types: or(self.types, other.types),
            ubatch: or(self.ubatch, other.ubatch),
            imatrix: self.imatrix.or(other.imatrix),
            exhaustive: self.exhaustive || other.exhaustive,
            setting: or(self.setting, other.setting),
            null_test: self.null_test || other.null_test,
            budget: self.budget.or(other.budget),
            fresh: self.fresh || other.fresh,
            cache: self.cache.or(other.cache),
            jobs: self.jobs.or(other.jobs),
            max_memory: self.max_memory.or(other.max_memory),
            timeout: self.timeout.or(other.timeout),
            policy: self.policy.or(other.policy),
            ..self
        }
    }

    pub fn devices(&self) -> Vec<u32> {
        flatten(&self.device)
    }

    /// Whether the flags themselves say what to tune for.
    pub fn names_workload(&self) -> bool {
        self.spec.is_some()
            || self.imatrix.is_some()
            || !(self.model.is_empty() && self.shape.is_empty() && self.ubatch.is_empty() && self.guard.is_empty())
    }

    /// The types that were named, as opposed to all there are.
    pub fn named_types(&self) -> Option<Vec<String>> {
        Some(flatten(&self.types))
            .filter(|types| !types.is_empty() && !types.iter().any(|name| name.eq_ignore_ascii_case("all")))
    }

    pub fn out_dir(&self, arch: Arch) -> PathBuf {
        self.out.clone().unwrap_or_else(|| Path::new("generated").join(arch.to_string()))
    }

    /// What these options ask of `tree`. They must have been through [`Options::with_spec`].
    pub fn job(&self, tree: &Tree, target: &Target, arguments: Vec<String>) -> Result<Job> {
        let request = Request {
            models: &self.model,
            guards: &self.guard,
            shapes: &self.shape,
            types: &flatten(&self.types),
            ubatches: &flatten(&self.ubatch),
            imatrix: self.imatrix.as_deref(),
        };
        let mut policy = self.policy.over(&Policy::default());
        policy.levers.retain(|lever| !self.null_test || *lever == Lever::Table);
        Ok(Job {
            arguments,
            tree: tree.root.as_deref().map(std::path::absolute).transpose()?,
            policy,
            strategy: Strategy {
                exhaustive: self.exhaustive,
                null_test: self.null_test,
                settings: self.setting.clone(),
            },
            workload: assemble(&request, tree, target)?,
        })
    }
}
