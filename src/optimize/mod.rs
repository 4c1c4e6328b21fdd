//! From a command line of llama-server to a faster one: a sweep, `refine`, two builds, timed servers, and an install.

mod checks;
mod choose;
mod cpu_part;
mod jobs;
mod line;
mod machine;
mod options;
mod outcome;
mod owner;
mod placement;
mod prefix;
mod prepare;
mod rounds;
mod screening;
mod script;
mod served;
mod server;
mod settings;
mod tuning;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::{Itertools, izip};

use crate::digest::digest;
use crate::domain::Patch;
use crate::gpu::{self, Device};
use crate::journal::Record;
use crate::levers::model_knobs;
use crate::sweep::conclude;
use crate::sweep::stored::Opened;
use crate::verify::{self, Flags, Machine, Models, Programs, Purpose, SERVER, Settings, Side, stamp};
use crate::{children, emit, note, refine, shareable};
use cpu_part::CpuPart;
use owner::{Checked, Decided, Owner};
use placement::{Placed, Placer};
use prepare::{Prepared, prepare};
use rounds::{Build, Timer};
use script::Script;
use served::{Served, Wishes};
use server::{Failed, Layout, Server};
use settings::OurSettings;

pub use options::Options;
pub use outcome::{Outcome, Row};

/// The least that Linux has.
const LOWEST_PRIORITY: i32 = 19;
/// Within the stock build's own folder.
const TIMINGS_FOLDER: &str = "timings";
/// `refine` also times a context that is so many times shorter, since a rule starts only at a depth that was measured.
const SHALLOWER_BY: u32 = 4;

pub struct Optimized {
    /// Those of the build that was installed.
    pub patches: Vec<Patch>,
    pub left_out: BTreeMap<Patch, String>,
    pub models: Vec<OptimizedModel>,
    pub prefix: PathBuf,
    pub run: PathBuf,
}

pub struct OptimizedModel {
    pub name: String,
    pub outcome: Outcome,
    /// What starts its server.
    pub script: PathBuf,
}

pub fn optimize(options: &Options) -> Result<Optimized> {
    let prepared = prepare(options)?;
    let Prepared { wishes, prefix, tuning, .. } = &prepared;
    let stock = prepared.as_server(prepared.sweep_beside_stock_build()?)?;
    let mut timers: Vec<Timer> = wishes.models.iter().map(|served| prepared.timer(served, &stock)).try_collect()?;
    // Only a command line that works is remembered.
    prefix.keep_wishes(wishes)?;
    let placers = timers.iter().map(|timer| prepared.placer(timer, &stock)).collect_vec();
    // `cache clear` removes what a killed run leaves within a build.
    let copies = tempfile::tempdir_in(&stock.programs.folder)?;
    let gpu_parts: Vec<Placed> = placers.iter().map(|placer| placer.gpu_part(copies.path())).try_collect()?;
    tuning.parts.iter().try_for_each(|part| prepared.refine(&part.device, &timers, &gpu_parts))?;

    let patches = emit::read_patches(&tuning.folder)?.into_keys().collect();
    let placed = placers.iter().map(Placer::whole).collect_vec();
    for (timer, part) in timers.iter_mut().zip(&gpu_parts) {
        timer.of_gpu_part = prepared.timer_of_gpu_part(timer, &part.file, &stock)?.map(Box::new);
    }
    let build_and_check = &|patches: &BTreeSet<Patch>| prepared.build_and_check(patches, &placed);
    let (ubatches, checked) = (&prepared.ubatches, Default::default());
    let owner = Owner { stock: &stock, timers: &timers, ubatches, build_and_check, checked };
    let Decided { kept, left_out, outcomes } = owner.decide(&patches)?;
    kept.iter().try_for_each(|kept| prepared.add_to_report(kept))?;

    let script = |(served, outcome): (&Served, &Outcome)| {
        Script::new(served, &outcome.choice.settings, &prepared.gpus, &prefix.folder)
    };
    let scripts: Vec<Script> = wishes.models.iter().zip(&outcomes).map(script).try_collect()?;
    prefix.install(&kept.as_ref().map_or(&stock, |kept| &kept.build).programs.folder, &scripts)?;
    prefix.check_starts(SERVER, &prepared.gpus)?;
    let models = izip!(&wishes.models, outcomes, scripts).map(|(served, outcome, script)| OptimizedModel {
        name: served.name.clone(),
        outcome,
        script: prefix.folder.join(script.name),
    });
    let patches = kept.iter().flat_map(|kept| kept.verifications[0].patches.keys().copied()).collect();
    Ok(Optimized {
        patches,
        left_out,
        models: models.collect(),
        prefix: prefix.folder.clone(),
        run: tuning.folder.clone(),
    })
}

impl Prepared<'_> {
    /// Stock llama.cpp compiles on the cores that the sweep leaves idle while it waits for the GPU.
    fn sweep_beside_stock_build(&self) -> Result<Programs> {
        let (builds, sources) = (&self.builds, &self.stock);
        let build = || {
            // On Linux a priority is one thread's, and its children inherit it.
            _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
            builds.build(Side::Stock, sources, Flags::default())
        };
        if builds.has(Side::Stock, sources)? {
            let stock = self.as_server(builds.build(Side::Stock, sources, Flags::default())?)?;
            self.wishes.models.iter().try_for_each(|served| self.timer(served, &stock).map(drop))?;
        }
        std::thread::scope(|scope| {
            let stock = scope.spawn(build);
            let swept = self.tuning.sweep(&self.wishes, &self.tree);
            while swept.is_err() && !stock.is_finished() {
                children::end_all();
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            swept?;
            stock.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// With all GPUs in sight.
    fn as_server(&self, programs: Programs) -> Result<Build> {
        let stamps: Vec<String> =
            self.devices.iter().map(|device| stamp::of_builds(&[&programs], device)).try_collect()?;
        Ok(Build { programs: Programs { gpu: self.gpus.clone(), ..programs }, stamp: digest(stamps) })
    }

    /// Starts the stock server with the line as it is given.
    fn try_out(&self, served: &Served, stock: &Build) -> Result<(Layout, CpuPart)> {
        let _gpus = gpu::lock::reserve(&self.devices, note, || true);
        let mut server = Server::start(&stock.programs, served, &OurSettings::default())?;
        Ok((server.with_client(jobs::try_out)?, CpuPart::of(&served.file, &server.end_with_log())?))
    }

    /// Has the stock server refuse a line that cannot work.
    fn timer(&self, served: &Served, stock: &Build) -> Result<Timer<'_>> {
        let refusal = || format!("stock {SERVER} cannot serve {} with this command line", served.name);
        let (layout, cpu_part) = self.try_out(served, stock).with_context(refusal)?;
        let longest_prompt = self.ubatches.iter().copied().max().unwrap_or(0);
        let line = serde_json::to_string(&(served.line.words_for_timing(), &served.line.environment))?;
        Ok(Timer {
            served: served.clone(),
            devices: &self.devices,
            stamp: digest([verify::stamp_of(&served.file)?, line]),
            layout,
            cpu_part,
            cache: Settings::parse(&served.line.shared_words())?.cache()?,
            jobs: layout.jobs(longest_prompt, layout.depth(served.line.depth)),
            least_rounds: self.options.rounds as usize,
            folder: stock.programs.folder.join(TIMINGS_FOLDER),
            of_gpu_part: None,
        })
    }

    /// `file` counts as the GPU part only if the server runs it, and leaves less to the CPU then. An adapter may need every layer.
    fn timer_of_gpu_part<'t>(&self, timer: &Timer<'t>, file: &Path, stock: &Build) -> Result<Option<Timer<'t>>> {
        let (whole, line) = (&timer.served, timer.served.line.for_gpu_part(file)?);
        let name = if file == whole.file {
            format!("{}-on-the-gpu", whole.name)
        } else {
            file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
        };
        let served = Served { name, file: file.to_owned(), line, folder: whole.folder.clone() };
        if served.line == whole.line {
            return Ok(None);
        }
        let cpu_part = match self.try_out(&served, stock) {
            Err(error) if error.is::<Failed>() => return Ok(None),
            tried => tried?.1,
        };
        let part = Timer { stamp: digest([&timer.stamp, &served.name]), served, cpu_part, ..timer.clone() };
        Ok(timer.cpu_part.beyond(cpu_part).is_some().then_some(part))
    }

    fn placer<'t>(&self, timer: &'t Timer, stock: &Build) -> Placer<'t> {
        Placer { timer, stock: Programs { gpu: self.devices[0].visibility.clone(), ..stock.programs.clone() } }
    }

    fn machine_on(&self, device: &Device) -> Machine {
        Machine { device: Some(device.ordinal), ..self.machine.clone() }
    }

    /// On stock, which spares a build, and whose samples still count when another model joins and the patches change.
    fn refine(&self, device: &Device, timers: &[Timer], placed: &[Placed]) -> Result<()> {
        let timers = timers.iter();
        let depth_of = |timer: &Timer| vec!["-d".to_owned(), timer.depth().to_string()];
        let models = timers.clone().map(|timer| format!("--model={}", timer.served.file.display()));
        // Where the weights go varies with the memory that is free, and is no reason to refine again.
        let lasting = |timer: &Timer| [Settings::without_places(&timer.served.line.shared_words()), depth_of(timer)];
        let settings = timers.clone().flat_map(lasting).flatten();
        let start = ["refine".to_owned(), self.tuning.folder.display().to_string(), "--on-stock".to_owned()];
        let arguments = shareable::words(start.into_iter().chain(models).chain(["--".to_owned()]).chain(settings));
        if self.wishes.knobs.is_none() && self.tuning.is_refined(device, &arguments)? {
            return Ok(());
        }

        let at_depth = |(timer, placed): (&Timer, &Placed)| [placed.settings.clone(), depth_of(timer)].concat();
        let options = refine::Options {
            run: self.tuning.folder.clone(),
            models: Models::of_files(placed.iter().map(|placed| placed.file.as_path())),
            levers: model_knobs::levers(),
            knobs: self.wishes.knobs.clone(),
            depth: Vec::from_iter(timers.clone().map(|timer| timer.depth() / SHALLOWER_BY).min()),
            on_stock: true,
            machine: self.machine_on(device),
            settings: Vec::new(),
            settings_of_models: timers.zip(placed).map(at_depth).collect(),
            purpose: Purpose::Install,
        };
        let refinement = refine::refine(&options, arguments)?;
        refinement.knobs.iter().for_each(|knob| note(&emit::refined::headline(knob)));
        Ok(())
    }

    /// Compares each model's logits with stock's on each architecture, and tries the unusual uses.
    fn build_and_check(&self, patches: &BTreeSet<Patch>, placed: &[Placed]) -> Result<Checked> {
        let (mut verifications, mut build) = (Vec::new(), None);
        for (served, Placed { settings, .. }) in self.wishes.models.iter().zip(placed) {
            let mut on_each = Vec::new();
            for part in &self.tuning.parts {
                let words = self.options.verify_words(&self.tuning.folder, served, patches, settings)?;
                let mut options: verify::Options = crate::arguments::parse(&words)?;
                (options.machine, options.purpose) = (self.machine_on(&part.device), Purpose::Install);
                let verified = verify::verify(&options, shareable::words([vec!["verify".to_owned()], words].concat()))?;
                on_each.extend(verified.verifications);
                build = Some(verified.patched);
            }
            verifications.extend(on_each.into_iter().find_or_first(|one| !one.faults().is_empty()));
        }
        Ok(Checked { build: self.as_server(build.context("no model was verified")?)?, verifications })
    }

    fn add_to_report(&self, kept: &Checked) -> Result<()> {
        let mut opened = Opened::new(&self.tuning.folder)?;
        let measured = conclude::as_measured(&opened.run, &self.tree, &opened.patches)?;
        let new = kept.verifications.iter().filter(|one| !opened.run.verifications.contains(one));
        let records = new.cloned().map(Record::Verified).collect_vec();
        opened.add(records, &measured)
    }
}
