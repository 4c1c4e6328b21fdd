//! The arguments of `sweep`, `plan` and `build`: flags, over a spec, over the default preset.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, FromArgMatches};
use itertools::Itertools;

use super::carried::Carried;
use super::policy::PolicyOptions;
use crate::arguments::{List, devices, flatten, jobs, or, setting, ubatches, with_home_in_paths, words};
use crate::domain::{LeverName, Policy, QuantType, Setting, Strategy};
use crate::files::expand_home;
use crate::journal::{Header, Job, Run, Shard};
use crate::upstream::{Arch, Repository, Target, Tree};
use crate::workload::assemble::{Request, assemble};
use crate::workload::shape::NamedShape;
use crate::workload::{catalog, spec, type_names};
use crate::{names, shareable};

#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// GPU architecture, such as gfx1100 or sm_90 [default: the device's]
    #[arg(long)]
    pub arch: Option<Arch>,
    /// Device numbers; each gets a worker [default: the first that matches, discrete before integrated]
    #[arg(long, value_name = "N[,N...]", value_parser = devices)]
    device: Vec<List<u32>>,
    /// A llama.cpp or ggml checkout, which is only read; or a git URL[@REF], or upstream's master or tag, which is fetched [default: the bundled sources]
    #[arg(long, value_name = "DIR|URL")]
    pub llama_cpp: Option<PathBuf>,
    /// A TOML file whose keys are these flags, or a preset: default, quick, dense, moe [default: default]
    #[arg(long, value_name = "FILE|PRESET")]
    spec: Option<String>,
    /// Where the journal and the outputs go [default: generated/<arch>, or generated/<arch>-shard-I-of-N]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Take the samples from a recorded run and not from a GPU [default: the bundled H100 recording]
    #[arg(long, value_name = "RUN", num_args = 0..=1)]
    pub replay: Option<Option<PathBuf>>,

    /// A GGUF file, a name from the catalog, or the Hugging Face or Ollama name of a model on disk; repeatable [default: the spec's models]
    #[arg(long, value_name = "FILE|NAME", help_heading = "Workload")]
    model: Vec<String>,
    /// One operation, as type_a=q4_K,m=4096,n=512,k=14336, with n_mats=, n_used=, b= for MoE and glu=1 for gate and up; repeatable. Replaces the spec's models [default: none]
    #[arg(long, help_heading = "Workload")]
    shape: Vec<NamedShape>,
    /// Weight types, or mixes such as Q4_K_M [default: all]
    #[arg(long, value_name = "LIST", value_parser = words, help_heading = "Workload")]
    types: Vec<List<String>>,
    /// Tokens per batch, as 16,64,512 or 16-2048*2 [default: 1-2048*2,24,48,96,192]
    #[arg(long, value_name = "LIST", value_parser = ubatches, help_heading = "Workload")]
    ubatch: Vec<List<u32>>,
    /// A model whose experts may not get slower, though their gains do not count; repeatable [default: the spec's, with its models]
    #[arg(long, value_name = "FILE|NAME", help_heading = "Workload")]
    guard: Vec<String>,
    /// An imatrix in GGUF form, whose expert counts give real routing [default: uniform and skewed routing]
    #[arg(long, value_name = "FILE", help_heading = "Workload")]
    imatrix: Option<PathBuf>,
    /// Leave out the grid of other shapes; the rules then reach sizes on which nothing was measured
    #[arg(long, help_heading = "Workload")]
    no_grid: bool,

    /// Time every candidate at every point that can reach it
    #[arg(long, help_heading = "Search")]
    exhaustive: bool,
    /// Try only this setting, legal or not, as nthreads=128,occupancy=2,I=64,stream_k=false; repeatable [default: search]
    #[arg(long, value_parser = setting, help_heading = "Search")]
    setting: Vec<Setting>,
    /// Try only stock under another name; the sweep must then change nothing
    #[arg(long, conflicts_with = "setting", help_heading = "Search")]
    null_test: bool,
    /// Time only what this run changes, against this tree's stock on this card, and keep what still wins [default: search]
    #[arg(long, value_name = "RUN", conflicts_with_all = ["exhaustive", "setting", "null_test"], help_heading = "Search")]
    from: Option<PathBuf>,
    /// Stop after this long, such as 10m, and write the types that are done [default: none]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Search")]
    pub budget: Option<Duration>,
    /// Also confirm what this run of another card changes, so that `merge` can keep it; repeatable [default: none]
    #[arg(long, value_name = "RUN", help_heading = "Search")]
    pub confirm: Vec<PathBuf>,
    /// Take only every Nth type, starting at the Ith; `merge` joins the shards [default: all types]
    #[arg(long, value_name = "I/N", help_heading = "Machine")]
    pub shard: Option<Shard>,

    /// Set the folder's journal aside and measure anew
    #[arg(long, help_heading = "Machine")]
    pub fresh: bool,
    /// Folder of compiled modules, which can be copied between machines [default: ~/.cache/mmq-tune]
    #[arg(long, value_name = "DIR", env = "MMQ_TUNE_CACHE", help_heading = "Machine")]
    pub cache: Option<PathBuf>,
    /// Compilers to run at once [default: the number of cores]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Machine")]
    jobs: Option<u16>,
    /// GPU memory to use at most, such as 4GB; points that need more are skipped [default: what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    pub max_memory: Option<ByteSize>,
    /// How long a kernel may be silent before it counts as hung [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = "Machine")]
    pub timeout: Option<Duration>,

    #[command(flatten)]
    policy: PolicyOptions,

    /// Whether the flags themselves say what to tune for. [`Options::with_spec`] sets it.
    #[arg(skip)]
    names_workload: bool,
    /// What `--from` names. [`Options::with_spec`] reads it.
    #[arg(skip)]
    carried: Option<Arc<Carried>>,
}

impl Options {
    /// These options, with what they leave out taken from their spec and then from the default preset.
    /// A command calls this once, because its spec may be a pipe.
    pub fn with_spec(mut self) -> Result<Options> {
        self.names_workload = self.spec.is_some()
            || self.no_grid
            || self.imatrix.is_some()
            || !(self.model.is_empty() && self.shape.is_empty() && self.ubatch.is_empty() && self.guard.is_empty());
        let spec = self.spec.as_deref().map(Options::read_spec).transpose()?.unwrap_or_default();
        let options = self.or(spec).or(Options::read_spec("default")?);
        let carried = options.from.as_deref().map(|run| Carried::read(run, options.cache.as_deref())).transpose()?;
        Ok(Options { carried: carried.map(Arc::new), ..options })
    }

    fn read_spec(name: &str) -> Result<Options> {
        let command = Options::augment_args(clap::Command::new("spec").no_binary_name(true).disable_help_flag(true));
        let command = with_home_in_paths(command);
        let keys = command.get_arguments().filter_map(clap::Arg::get_long).filter(|key| *key != "spec").collect_vec();
        let spec = spec::read(name, &keys)?;
        let parsed =
            command.clone().try_get_matches_from(&spec.flags).and_then(|matches| Options::from_arg_matches(&matches));
        let first_line = |error: clap::Error| {
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").replace("'--", "'")
        };
        let mut options =
            parsed.map_err(|error| anyhow!("cannot read the spec {name}: {}", names::shorten(&first_line(error))))?;

        let is_folder = |named: &&mut PathBuf| spec.folder.join(named).exists() || Repository::named(named).is_none();
        if let Some(named) = options.llama_cpp.as_mut().filter(is_folder) {
            *named = spec.folder.join(&named);
        }
        let paths = [&mut options.from, &mut options.out, &mut options.imatrix, &mut options.cache];
        paths
            .into_iter()
            .chain(options.replay.as_mut())
            .flatten()
            .chain(&mut options.confirm)
            .for_each(|path| *path = spec.folder.join(&path));
        let is_file = |model: &&mut String| catalog::find(model).is_none() && model.to_lowercase().ends_with(".gguf");
        for model in options.model.iter_mut().chain(&mut options.guard).filter(is_file) {
            *model = spec.folder.join(expand_home(Path::new(model))?).display().to_string();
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
            no_grid: self.no_grid || other.no_grid,
            exhaustive: self.exhaustive || other.exhaustive,
            setting: or(self.setting, other.setting),
            null_test: self.null_test || other.null_test,
            from: self.from.or(other.from),
            budget: self.budget.or(other.budget),
            confirm: or(self.confirm, other.confirm),
            shard: self.shard.or(other.shard),
            fresh: self.fresh || other.fresh,
            cache: self.cache.or(other.cache),
            jobs: self.jobs.or(other.jobs),
            max_memory: self.max_memory.or(other.max_memory),
            timeout: self.timeout.or(other.timeout),
            policy: self.policy.or(other.policy),
            ..self
        }
    }

    pub fn tree(&self) -> Result<Tree> {
        Tree::find(self.llama_cpp.as_deref(), self.cache.as_deref())
    }

    pub fn jobs(&self) -> usize {
        jobs(self.jobs)
    }

    pub fn devices(&self) -> Vec<u32> {
        flatten(&self.device)
    }

    /// Whether `ty` was named, as opposed to coming with `all` or as a mix's fallback.
    pub fn names_type(&self, ty: QuantType) -> bool {
        let of_shapes = self.shape.iter().filter_map(|shape| shape.type_name.clone());
        flatten(&self.types).into_iter().chain(of_shapes).any(|name| type_names::asks_for(&name, ty))
    }

    /// The runs that `--confirm` names, which must be of the same sources as `header`'s.
    pub fn peers(&self, header: &Header) -> Result<Vec<Run>> {
        let open = |path: &PathBuf| {
            let run = Run::open(path)?;
            let changed = run.header.sources.changed_files(&header.sources).join(", ");
            ensure!(changed.is_empty(), "{} measured other sources ({changed}); sweep the same commit", path.display());
            Ok(run)
        };
        self.confirm.iter().map(open).collect()
    }

    pub fn out_dir(&self, arch: Arch) -> PathBuf {
        let shard = self.shard.map_or(String::new(), |shard| format!("-shard-{}-of-{}", shard.index, shard.count));
        self.out.clone().unwrap_or_else(|| Path::new("generated").join(format!("{arch}{shard}")))
    }

    /// Refuses a folder that the outputs may not go into, before any work.
    pub fn check_folder(&self, out: &Path) -> Result<()> {
        self.carried.iter().try_for_each(|carried| carried.refuse_as_output(out))?;
        crate::emit::check_folder(out)
    }

    /// Whether the workload is to be a recording's own.
    pub fn takes_recorded_workload(&self) -> bool {
        !self.names_workload && self.carried.is_none()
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
            with_grid: !self.no_grid,
        };
        let mut workload = assemble(&request, tree, target)?;
        if let Some(carried) = &self.carried {
            if !self.names_workload {
                workload = carried.workload_beside(workload);
            }
            carried.narrow(&mut workload)?;
        }
        let carried = self.carried.as_deref();
        let mut policy = self.policy.over(&carried.map_or_else(Policy::default, |carried| carried.policy.clone()));
        policy.levers.retain(|lever| !self.null_test || *lever == LeverName::Table);
        policy.levers.retain(|lever| *lever != LeverName::Mmvq || workload.has_small_batches());
        let folder = tree.root.as_deref().map(std::path::absolute).transpose()?;
        Ok(Job {
            arguments,
            tree: folder.map(|folder| shareable::restorable(&folder.to_string_lossy()).into()),
            commit: tree.commit.clone(),
            shard: self.shard,
            policy,
            strategy: Strategy {
                exhaustive: self.exhaustive,
                null_test: self.null_test,
                settings: self.setting.clone(),
                carried: carried.map(|carried| carried.changes.clone()),
            },
            workload,
        })
    }
}
