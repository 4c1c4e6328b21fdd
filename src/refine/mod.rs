//! Tunes knobs on whole models, on stock or on top of a sweep's patches, in a build that `verify` makes too.

mod bench;
mod libraries;
mod loaded;
mod options;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::cache::Part;
use crate::digest::digest;
use crate::domain::{ModelKnob, Patch, QuantType, Step};
use crate::gpu;
use crate::journal::Run;
use crate::journal::refinement::{self, Latest, Refinement};
use crate::levers::model_knobs::{self, KnobList, Offered, Refined};
use crate::note;
use crate::sweep::conclude;
use crate::sweep::stored::Opened;
use crate::tune::refine::{Model, ModelEvidence, Refining};
use crate::turns::Turns;
use crate::upstream::checkout::Checkout;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Arch, Tree};
use crate::verify::{Builds, Flags, Programs, Settings, Side, Sources, Subject, stamp};
use crate::workload::gguf::Header;
use crate::workload::matrices;
use bench::{LiveBench, Runnable, State};
use libraries::Libraries;

pub use options::Options;

/// Within a build's own folder.
const LIBRARY_FOLDER: &str = "variants";

/// What is to be built and measured. All of it is checked before any long step.
struct Plan {
    /// As the sweep measured it.
    measured: Tree,
    /// The build that the knobs are timed in, with its tree and its sources.
    side: Side,
    built: Tree,
    sources: Sources,
    models: Vec<PlannedModel>,
    list: KnobList,
}

struct PlannedModel {
    subject: Subject,
    steps: Vec<Step>,
    flags: Flags,
}

/// Adds what it measures to the run's journal, and writes the patches and the report anew.
pub fn refine(options: &Options, arguments: Vec<String>) -> Result<Refinement> {
    Settings::parse(&options.settings)?;
    let list = KnobList::new(&options.levers(), options.knobs.as_deref())?;
    let mut opened = Opened::new(&options.run)?;
    ensure!(!opened.run.header.replay, "{} is a replay; refine a sweep of your own card", options.run.display());
    let plan = Plan::new(options, &opened, list)?;
    for card in opened.run.cards() {
        plan.knobs_for(card.header.card.arch, &opened)?;
    }

    let builds = options.machine.builds_for(&opened.run, options.purpose)?;
    let arch = builds.device.arch()?;
    let Offered { knobs, left_out } = plan.knobs_for(arch, &opened)?;
    let mut refinement = Refinement {
        arguments,
        arch,
        card: builds.device.name.clone(),
        models: plan.models.iter().map(|model| model.subject.title()).collect(),
        on_stock: options.on_stock,
        files: BTreeMap::new(),
        knobs: Vec::new(),
        left_out: left_out.iter().map(ToString::to_string).collect(),
    };
    note_what_is_replaced(&opened.run, &refinement, &knobs);
    if !knobs.is_empty() {
        measure(&plan, &builds, knobs, &mut opened, &mut refinement)?;
    }
    for refined in refinement.knobs.iter().filter(|refined| !refined.rules.is_empty()) {
        let path = cuda_path(&refined.knob.file);
        refinement.files.insert(path.clone(), digest([plan.measured.file(&path)?]));
    }
    opened.add_refinement(refinement.clone(), &plan.measured)?;
    Ok(refinement)
}

/// The rules are fitted to the models that are named, as a sweep's are.
fn note_what_is_replaced(run: &Run, new: &Refinement, knobs: &[ModelKnob]) {
    let is_replaced = |earlier: &Latest| {
        earlier.of.arch.generation() == new.arch.generation()
            && knobs.iter().any(|knob| knob.patch == earlier.refined.knob.patch)
    };
    let proofs =
        refinement::latest(&run.refinements).into_iter().filter(is_replaced).flat_map(|one| &one.refined.proof);
    let others = proofs.map(|step| &step.model).filter(|model| !new.models.contains(model)).unique().join("; ");
    if !others.is_empty() {
        note(&format!("This replaces the rules for {others}. Name that too to keep them: its samples are reused."));
    }
}

impl Plan {
    fn new(options: &Options, opened: &Opened, list: KnobList) -> Result<Plan> {
        let Opened { run, patches, .. } = opened;
        let tree = conclude::tree_of(run, options.machine.llama_cpp.as_deref(), options.machine.cache.as_deref())?;
        let measured = conclude::as_measured(run, &tree, patches)?;
        let checkout = Checkout::new(&tree, patches).measured_as(&run.sources_in(&tree));
        let (side, applied) = if options.on_stock {
            (Side::Stock, BTreeSet::new())
        } else {
            (Side::Patched, patches.keys().copied().filter(|patch| patch.is_of_sweep()).collect())
        };
        crate::emit::amend::check_patches(&options.run)?;
        let planned = |(index, subject): (usize, Subject)| -> Result<PlannedModel> {
            let settings = Settings::parse(options.settings_of_models.get(index).unwrap_or(&options.settings))?;
            let flags = Flags { driver: settings.without_depth().for_driver(0, &tree)?, ..Flags::default() };
            Ok(PlannedModel { subject, steps: options.steps(&settings)?, flags })
        };
        Ok(Plan {
            side,
            built: checkout.with_patches(&applied)?,
            sources: Sources::open(tree.root.as_deref())?.with(checkout.changes(&applied)?),
            models: options.models.subjects(opened, &tree)?.into_iter().enumerate().map(planned).try_collect()?,
            measured,
            list,
        })
    }

    /// One of ours that does not fit the tree is left out. One of the user's is a mistake.
    fn knobs_for(&self, arch: Arch, opened: &Opened) -> Result<Offered> {
        let offered = self.list.offered(&self.measured, arch);
        if let Some(unfit) = offered.left_out.iter().find(|unfit| unfit.patch == Patch::Knobs) {
            bail!("{unfit}");
        }
        let mut of_sweep = opened.patches.clone();
        of_sweep.retain(|patch, _| patch.is_of_sweep());
        let any_rules = |knob: &ModelKnob| knob.everywhere(0, [vec!["0".to_owned(); knob.kinds.len()]].into());
        let rules = offered.knobs.iter().map(any_rules).collect_vec();
        let all = offered.knobs.iter().zip(&rules).map(|(knob, rules)| Refined { arch, knob, rules });
        model_knobs::patches(&self.measured, of_sweep, &all.collect_vec())?;
        Ok(offered)
    }

    /// Those of the models' tensors, and of their caches.
    fn types_in(&self, runs: &[Runnable]) -> Result<Vec<QuantType>> {
        let mut ids = BTreeSet::new();
        for part in runs.iter().flat_map(|run| matrices::parts(&run.file)) {
            ids.extend(Header::read(&part)?.tensors.iter().map(|tensor| tensor.type_id));
        }
        let of_weights = self.built.types.iter().filter(|info| ids.contains(&info.id)).map(|info| info.ty);
        Ok(of_weights
            .chain(self.models.iter().flat_map(|model| &model.steps).flat_map(|step| step.cache))
            .unique()
            .collect())
    }
}

fn measure(
    plan: &Plan,
    builds: &Builds,
    knobs: Vec<ModelKnob>,
    opened: &mut Opened,
    refinement: &mut Refinement,
) -> Result<()> {
    let build = builds.build(plan.side, &plan.sources, Flags::default())?;
    let written = builds.cache.folder(Part::Models);
    let runnable = |PlannedModel { subject, flags, .. }: &PlannedModel| -> Result<Runnable> {
        Ok(Runnable {
            file: subject.file(&written, &build)?,
            build: Programs { flags: flags.clone(), ..build.clone() },
        })
    };
    let runs: Vec<Runnable> = plan.models.iter().map(runnable).try_collect()?;
    let (_held, compiler) = builds.variant_compiler(plan.side, &plan.sources)?;
    let libraries = Libraries {
        compiler,
        arch: refinement.arch,
        tree: &plan.built,
        sources: &plan.sources,
        types: plan.types_in(&runs)?,
        folder: build.folder.join(LIBRARY_FOLDER),
        cores: Turns::new(builds.jobs),
    };
    let Probed { knobs, probes } = probed(knobs, &libraries, &mut refinement.left_out)?;

    let _gpu = gpu::lock::reserve([&builds.device], note, || true);
    let of_machine = stamp::of_builds(&[&build], &builds.device)?;
    let model = |PlannedModel { subject, steps, flags }: &PlannedModel| Model {
        title: subject.title(),
        stamp: digest([&of_machine, &subject.title()].into_iter().chain(subject.stamp()).chain(&flags.driver)),
        steps: steps.clone(),
    };
    let (models, evidence) = (plan.models.iter().map(model).collect_vec(), ModelEvidence::new(&opened.run.of_models));
    let bench =
        &mut LiveBench { opened, libraries: &libraries, knobs: &knobs, probes, runs: &runs, state: State::default() };
    let refined = Refining { knobs: &knobs, models: &models, evidence, bench }.run()?;
    refinement.knobs = refined.knobs;
    refinement.left_out.extend(refined.skipped);
    Ok(())
}

/// The knobs whose probes compile.
struct Probed {
    knobs: Vec<ModelKnob>,
    /// In the order in which they are loaded.
    probes: Vec<PathBuf>,
}

fn probed(mut knobs: Vec<ModelKnob>, libraries: &Libraries, left_out: &mut Vec<String>) -> Result<Probed> {
    note("compiling the probes");
    let mut with_probes = knobs.iter().filter(|knob| knob.has_features()).collect_vec();
    with_probes.sort_by_key(|knob| knob.probe.is_some());
    let built = libraries.probes(&with_probes)?;
    // Its edit is in every probe, and may be what the others fail on.
    let failed = with_probes.iter().zip(&built).find_map(|(knob, probe)| Some(((*knob).clone(), probe.clone().err()?)));
    let Some((unfit, complaint)) = failed else {
        return Ok(Probed { knobs, probes: built.into_iter().flatten().collect() });
    };
    let reason = format!("the knob {} does not fit this tree: its probe {complaint}", unfit.name);
    ensure!(unfit.patch != Patch::Knobs, reason);
    left_out.push(reason);
    knobs.retain(|knob| *knob != unfit);
    probed(knobs, libraries, left_out)
}
