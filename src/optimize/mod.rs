//! From a model to a faster llama-server: a sweep for that model, two builds, `verify`, and an install.

mod choose;
mod machine;
mod options;
mod prefix;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanDuration;
use itertools::Itertools;

use crate::domain::Patch;
use crate::gpu::{self, Visibility, devices, sysfs};
use crate::journal::verification::{self, Speed, Test, Verification};
use crate::levers::{self, Space, Stock};
use crate::sweep::{self, measured, plan};
use crate::upstream::Tree;
use crate::verify::{self, Builds, Programs, Purpose, Settings, Side, Sources, Subject};
use crate::workload::catalog;
use crate::{arguments, children, compile, emit, note, shareable};
use choose::{Chosen, Trial};
use machine::StockBuild;
use prefix::Prefix;
use weights::Weights;

pub use options::Options;

const SERVER_SOURCE: &str = "tools/server/CMakeLists.txt";
/// llama-server's own `-b`, which must be no less than its ubatch.
const USUAL_BATCH: u32 = 2048;
/// The least that Linux has.
const LOWEST_PRIORITY: i32 = 19;

pub struct Optimized {
    /// Of the build that was installed. `None` if that is stock.
    pub verification: Option<Verification>,
    pub left_out: BTreeMap<Patch, String>,
    /// If stock was installed: a gain that more rounds may prove.
    pub unproven: Option<Test>,
    /// Of the build that was installed.
    pub speeds: Vec<Speed>,
    pub ubatch: u32,
    pub prefix: PathBuf,
    pub gpu: Visibility,
    /// The words that start llama-server.
    pub command: Vec<String>,
}

/// All that was looked up and checked before the first long step.
struct Prepared<'a> {
    options: &'a Options,
    settings: Settings,
    prefix: Prefix,
    sweep: sweep::Options,
    tree: Tree,
    stock: Sources,
    builds: Builds,
    model: PathBuf,
    ubatches: Vec<u32>,
    jobs: usize,
}

pub fn optimize(options: &Options) -> Result<Optimized> {
    let prepared = prepare(options)?;
    let stock = prepared.sweep_beside_stock_build()?;
    let patches = emit::read_patches(&options.run_folder())?.into_keys().collect();
    let Chosen { kept, left_out, unproven } = choose::choose(&patches, |patches| prepared.try_with(patches))?;
    let (speeds, build, verification) = match kept {
        Some(Trial { verification, build }) => (verification.patched_speeds(), build, Some(verification)),
        None => (prepared.time_stock(&stock)?, stock, None),
    };
    let ubatch = verification::best_ubatch(&speeds).context("no prompt was timed")?;

    let Prepared { prefix, settings, model, .. } = prepared;
    let [server, ..] = verify::INSTALLED;
    prefix.install(&build.folder)?;
    prefix.check_starts(server, &build.gpu)?;
    let mut command = vec![prefix.folder.join(server).display().to_string(), "-m".into(), model.display().to_string()];
    command.extend(settings.for_server());
    command.extend(["-ub".into(), ubatch.to_string(), "-b".into(), ubatch.max(USUAL_BATCH).to_string()]);
    Ok(Optimized { verification, left_out, unproven, speeds, ubatch, prefix: prefix.folder, gpu: build.gpu, command })
}

/// The user's input is checked first, then the machine, and only then is the tree fetched.
fn prepare(options: &Options) -> Result<Prepared<'_>> {
    let settings = Settings::parse(&options.settings)?;
    if let Some((name, _)) = catalog::find(&options.model) {
        bail!("{name} names only the shapes of a model, and optimize needs its weights; pass a GGUF file");
    }
    let model = Subject::whole_file(&options.model)?;
    let weights = Weights::read(&model)?;
    let ubatches = options.ubatches(weights.has_some_on_cpu(&settings))?;
    let prefix = Prefix::new(&options.prefix)?;
    let free_memory = sysfs::available_memory();
    let jobs = machine::jobs(options.jobs, free_memory)?;
    let sweep = arguments::parse::<sweep::Options>(&[options.sweep_words()?, options.machine_words(jobs)?].concat())?
        .with_spec()?;
    ensure!(sweep.replay.is_none(), "a replay's patches are another card's; take `replay` out of the spec");
    sweep.check_folder(&options.run_folder())?;

    let device = devices::choose(sweep.arch, &sweep.devices(), compile::build_hip_probe)?.remove(0);
    // An integrated GPU borrows the host's memory, and reports only a part of it.
    let gpu_memory = device.memory_bytes + free_memory.filter(|_| device.integrated).unwrap_or(0);
    weights.check_fit(&settings, gpu_memory, free_memory)?;
    let builds = Builds::new(device, sweep.cache.as_deref(), jobs, Purpose::Install)?;

    let tree = measured::tree_to_measure(&sweep)?;
    let stock = Sources::open(tree.root.as_deref())?;
    ensure!(
        stock.has_llama_bench() && stock.text(SERVER_SOURCE).is_some(),
        "{} lacks the sources of llama-server or llama-bench; pass a whole checkout of llama.cpp with --llama-cpp",
        tree.name()
    );
    let prepared = Prepared { options, settings, prefix, sweep, tree, stock, builds, model, ubatches, jobs };
    let stock_build =
        if prepared.builds.has(Side::Stock, &prepared.stock)? { StockBuild::Cached } else { StockBuild::ToDo };
    prepared.check_folders(stock_build)?;
    prepared.announce(stock_build)?;
    Ok(prepared)
}

/// `path` with its links resolved, as far as it exists.
fn resolved(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path).ok()?.ancestors().find_map(|existing| existing.canonicalize().ok())
}

impl Prepared<'_> {
    fn check_folders(&self, stock_build: StockBuild) -> Result<()> {
        let cache = crate::cache::location(self.sweep.cache.as_deref())?;
        let checkout = self.tree.root.as_deref().and_then(resolved);
        for folder in [&self.prefix.folder, &self.options.run_folder()] {
            ensure!(
                !resolved(folder).zip(checkout.as_ref()).is_some_and(|(folder, checkout)| folder.starts_with(checkout)),
                "{} lies within the checkout, which is only read; name a folder outside it",
                folder.display()
            );
        }
        machine::check_disk(&cache, machine::cache_bytes(stock_build), "--cache")?;
        machine::check_disk(&self.prefix.folder, machine::BUILD_BYTES, "--prefix")
    }

    /// Says how long it will take. Working that out also shows any fault in the model's shapes.
    fn announce(&self, stock_build: StockBuild) -> Result<()> {
        let device = &self.builds.device;
        let stock = Stock::new(self.tree.clone());
        let target = stock.target(device.arch()?, device.limits)?;
        let job = self.sweep.job(&stock.bare, &target, Vec::new())?;
        let (policy, _) = levers::usable(&stock.bare, &target, &job.policy);
        let space = Space { target: &target, policy: &policy };
        let plans = plan::of_types(space, &job);
        note(&format!(
            "Tuning {} for {} on {}. With {} compilers at once, the first run for this model should take about {} on a fast card. \
             Whatever is done already is kept, so the same command resumes.",
            job.workload.types.iter().join(", "),
            self.tree.name(),
            device.name,
            self.jobs,
            HumanDuration(machine::expected_time(plan::expected_time(&plans, self.jobs), stock_build, self.jobs))
        ));
        Ok(())
    }

    fn verify_options(&self, patches: &BTreeSet<Patch>) -> Result<verify::Options> {
        let words = [self.options.machine_words(self.jobs)?, self.options.verify_words(patches, &self.ubatches)?];
        let mut options: verify::Options = arguments::parse(&words.concat())?;
        options.purpose = Purpose::Install;
        options.machine.cache.clone_from(&self.sweep.cache);
        options.machine.device = Some(self.builds.device.ordinal);
        Ok(options)
    }

    /// Stock llama.cpp compiles on the cores that the sweep leaves idle while it waits for the GPU.
    fn sweep_beside_stock_build(&self) -> Result<Programs> {
        let timing = self.verify_options(&BTreeSet::new())?.timing()?;
        let flags = verify::flags(&self.settings, &timing, &self.tree, &self.stock)?;
        let (builds, sources) = (&self.builds, &self.stock);
        let build = || {
            // On Linux a priority is one thread's, and its children inherit it.
            _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
            builds.build(Side::Stock, sources, flags)
        };
        std::thread::scope(|scope| {
            let stock = scope.spawn(build);
            let arguments = shareable::words([vec!["sweep".to_owned()], self.options.sweep_words()?].concat());
            let swept = measured::sweep_tree(self.sweep.clone(), self.tree.clone(), arguments).and_then(|written| {
                ensure!(!written.interrupted, "stopped; the same command resumes");
                Ok(written.summary)
            });
            while swept.is_err() && !stock.is_finished() {
                children::end_all();
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            note(&swept?);
            stock.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn try_with(&self, patches: &BTreeSet<Patch>) -> Result<Trial> {
        note(&format!("trying {}", patches.iter().map(|patch| patch.file_name()).join(", ")));
        let arguments = [vec!["verify".to_owned()], self.options.verify_words(patches, &self.ubatches)?].concat();
        let verify::Verified { mut verifications, patched } =
            verify::verify(&self.verify_options(patches)?, shareable::words(arguments))?;
        Ok(Trial { verification: verifications.pop().context("no model was verified")?, build: patched })
    }

    fn time_stock(&self, stock: &Programs) -> Result<Vec<Speed>> {
        note("timing stock, to find its best ubatch");
        let _gpu = gpu::lock::reserve([&self.builds.device], note, || true);
        verify::time_alone(stock, &self.model, self.verify_options(&BTreeSet::new())?.timing()?)
    }
}
