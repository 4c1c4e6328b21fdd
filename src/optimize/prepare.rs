//! All that is looked up and checked before the first long step.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::HumanDuration;
use itertools::Itertools;

use super::machine::{self, StockBuild};
use super::prefix::Prefix;
use super::tuning::Tuning;
use super::{Options, Wishes, checks, script};
use crate::gpu::{Device, Visibility, devices, sysfs};
use crate::levers::model_knobs::KnobList;
use crate::levers::{self, Space, Stock};
use crate::sweep::{measured, plan};
use crate::upstream::Tree;
use crate::verify::{Builds, Machine, Purpose, Settings, Side, Sources};
use crate::{compile, note};

const SERVER_SOURCE: &str = "tools/server/CMakeLists.txt";

pub struct Prepared<'a> {
    pub options: &'a Options,
    pub wishes: Wishes,
    pub prefix: Prefix,
    pub tuning: Tuning<'a>,
    pub tree: Tree,
    pub stock: Sources,
    pub devices: Vec<Device>,
    /// Shows a server all of them.
    pub gpus: Visibility,
    /// For the first of them, with code for all.
    pub machine: Machine,
    pub builds: Builds,
    pub ubatches: Vec<u32>,
}

/// The user's input is checked first, then the machine, and only then is the tree fetched.
pub fn prepare(options: &Options) -> Result<Prepared<'_>> {
    let mut prefix = Prefix::new(&options.prefix)?;
    let earlier = prefix.wishes()?;
    let mut wishes = earlier.clone().unwrap_or_default().with(options)?;
    prefix.check_room(wishes.models.iter().map(script::file_name))?;
    KnobList::new(&[], wishes.knobs.as_deref())?;
    let (ubatches, jobs) = (options.ubatches()?, machine::jobs(options.jobs, sysfs::available_memory())?);

    let devices = devices::for_a_server(&options.device, compile::build_hip_probe)?;
    wishes.models.iter().try_for_each(|served| checks::check_line(served, devices.len()))?;
    let tuning = Tuning::new(options, &devices, jobs)?;
    if earlier.is_none() {
        tuning.check_has_no_other_model(&wishes)?;
    }
    let sweep = tuning.sweep_options(&wishes, &tuning.parts[0])?;
    tuning.parts.iter().try_for_each(|part| sweep.check_folder(&part.folder))?;
    crate::verify::check_tools()?;

    let tree = if options.update { sweep.tree()? } else { measured::tree_to_measure(&sweep)? };
    let stock = Sources::open(tree.root.as_deref())?;
    ensure!(
        stock.has_llama_bench() && stock.text(SERVER_SOURCE).is_some(),
        "{} lacks the sources of llama-server or llama-bench; pass a whole checkout of llama.cpp with --llama-cpp",
        tree.name()
    );
    wishes.models.iter().try_for_each(|served| checks::check_file(served, &tree, &stock))?;
    ensure!(
        options.update || options.fresh || !tuning.parts.iter().any(|part| tuning.is_outdated(part, &tree)),
        "the kernels of {} have changed since they were tuned; pass --update to carry the tuning along",
        tree.name()
    );

    let settings: Vec<_> =
        wishes.models.iter().map(|served| Settings::parse(&served.line.shared_words())).try_collect()?;
    let caches: Vec<_> = settings.iter().map(Settings::cache).try_collect()?;
    let machine = Machine {
        llama_cpp: tree.root.clone(),
        device: Some(devices[0].ordinal),
        cache: sweep.cache.clone(),
        jobs: Some(u16::try_from(jobs)?),
        archs: devices.iter().map(Device::arch).try_collect()?,
        definitions: [checks::options_for_caches(&caches, &stock), wishes.definitions.clone()].concat(),
    };
    let builds = machine.builds_on(devices[0].clone(), Purpose::Install)?;
    let stock_build = if builds.has(Side::Stock, &stock)? { StockBuild::Cached } else { StockBuild::ToDo };
    check_folders(options, &prefix, &tree, &machine, stock_build)?;

    prefix.create()?;
    if options.update && !options.fresh && tuning.set_aside(&tree)? && is_for_the_same(&earlier, &wishes) {
        wishes.is_carried = true;
        // An update that is interrupted goes on as one.
        earlier.into_iter().try_for_each(|earlier| prefix.keep_wishes(&Wishes { is_carried: true, ..earlier }))?;
    }
    let gpus = Visibility::of_all(devices.iter().map(|device| &device.visibility));
    let prepared = Prepared { options, wishes, prefix, tuning, tree, stock, devices, gpus, machine, builds, ubatches };
    prepared.announce(stock_build)?;
    Ok(prepared)
}

fn is_for_the_same(earlier: &Option<Wishes>, now: &Wishes) -> bool {
    let files = |wishes: &Wishes| wishes.models.iter().map(|served| served.file.clone()).collect_vec();
    earlier.as_ref().is_none_or(|earlier| files(earlier) == files(now))
}

/// `path` with its links resolved, as far as it exists.
fn resolved(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path).ok()?.ancestors().find_map(|existing| existing.canonicalize().ok())
}

fn check_folders(options: &Options, prefix: &Prefix, tree: &Tree, machine: &Machine, stock: StockBuild) -> Result<()> {
    let checkout = tree.root.as_deref().and_then(resolved);
    for folder in [&prefix.folder, &options.run_folder()] {
        ensure!(
            !resolved(folder).zip(checkout.as_ref()).is_some_and(|(folder, checkout)| folder.starts_with(checkout)),
            "{} lies within the checkout, which is only read; name a folder outside it",
            folder.display()
        );
    }
    machine::check_disk(&crate::cache::location(machine.cache.as_deref())?, machine::cache_bytes(stock), "--cache")?;
    machine::check_disk(&prefix.folder, machine::BUILD_BYTES, "--prefix")
}

impl Prepared<'_> {
    /// Says how long it will take. Working that out also shows any fault in the models' shapes.
    fn announce(&self, stock_build: StockBuild) -> Result<()> {
        let (stock, jobs, mut sweeps) = (Stock::new(self.tree.clone()), self.tuning.jobs, std::time::Duration::ZERO);
        for part in &self.tuning.parts {
            let target = stock.target(part.device.arch()?, part.device.limits)?;
            let job = self.tuning.sweep_options(&self.wishes, part)?.job(&stock.bare, &target, Vec::new())?;
            let (policy, _) = levers::usable(&stock.bare, &target, &job.policy);
            sweeps += plan::expected_time(&plan::of_types(Space { target: &target, policy: &policy }, &job), jobs);
        }
        note(&format!(
            "Tuning {} for {} on {}. With {jobs} compilers at once, a first run should take about {} on a fast card. \
             Whatever is done already is kept, so the same command resumes.",
            self.wishes.models.iter().map(|served| &served.name).join(", "),
            self.tree.name(),
            self.devices.iter().map(|device| &device.name).join(", "),
            HumanDuration(machine::expected_time(sweeps, stock_build, self.wishes.models.len(), jobs))
        ));
        Ok(())
    }
}
