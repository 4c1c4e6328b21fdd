//! Closes the loop: builds llama.cpp stock and patched, and compares their logits and tokens per second.

mod backend_ops;
mod blueprint;
mod builds;
mod cmake;
mod logits;
mod options;
mod perplexity;
mod programs;
mod random_model;
mod settings;
mod sources;
mod subject;
mod timing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::cache::Part;
use crate::digest::digest;
use crate::domain::{Patch, QuantType};
use crate::gpu::{self, devices};
use crate::journal::Record;
use crate::journal::record::FORMAT;
use crate::journal::verification::{Speed, Verification};
use crate::sweep::conclude;
use crate::upstream::Tree;
use crate::upstream::checkout::Checkout;
use crate::workload::type_names;
use crate::{compile, note};
use cmake::{BACKEND_OPS, PERPLEXITY};
use programs::{Flags, Job};

pub use builds::{Builds, INSTALLED, Purpose, Side};
pub use options::Options;
pub use programs::Programs;
pub use settings::Settings;
pub use sources::Sources;
pub use subject::Subject;
pub use timing::Timing;

pub struct Verified {
    /// One for each model.
    pub verifications: Vec<Verification>,
    pub patched: Programs,
}

/// Measures each model, adds it to the run's journal and report, and returns what it measured.
pub fn verify(options: &Options, arguments: Vec<String>) -> Result<Verified> {
    let (settings, timing) = (Settings::parse(&options.settings)?, options.timing()?);
    let conclude::Opened { journal, mut run, patches, policy } = conclude::open(&options.run)?;

    // The checkout may have the patches applied already, or have moved on since the sweep.
    let tree = conclude::tree_of(&run, options.llama_cpp.as_deref(), options.cache.as_deref())?;
    let checkout = Checkout::new(&tree, &patches).measured_as(&run.sources_in(&tree));
    let (stock, measured) = (checkout.unpatched()?, conclude::as_measured(&run, &tree, &patches));
    let measured = measured.or_else(|error| conclude::measured_tree(&run, None, &patches).map_err(|_| error))?;
    // An earlier release drew other patches from its journals. Those are verified as they are, and its report stays.
    let targets = conclude::targets(&run, &measured)?;
    let findings = conclude::findings(&run, &measured, &targets, &policy)?;
    let is_current = findings.patches == patches;
    ensure!(is_current || run.stored_format < FORMAT, conclude::other_patches(&options.run));
    let chosen = Patch::chosen(patches.keys(), &options.only);
    ensure!(!chosen.is_empty(), "{} has no such patch, so there is nothing to verify", options.run.display());

    let is_tuned = |ty: &QuantType| run.by_type.contains_key(ty) && policy.writes(*ty);
    let types = tree.types.iter().map(|info| info.ty).filter(is_tuned).collect_vec();
    let first = run.job()?.workload.types.iter().find(|ty| types.contains(ty)).context("the run has no type")?;
    let ty = options.ty.as_ref().map_or(Ok(*first), |name| type_names::resolve_one(name, &types))?;
    let subjects: Vec<Subject> =
        options.model.iter().unique().map(|model| Subject::find(model, ty, options.layers, &tree)).try_collect()?;
    let sources = Sources::open(tree.root.as_deref())?;
    let sources = [sources.clone().with(checkout.changes(&BTreeSet::new())?), sources.with(checkout.changes(&chosen)?)];
    let text = options.text.as_deref().map(|text| usable_text(text, &subjects, &sources[0])).transpose()?;
    let flags = flags(&settings, &timing, &tree, &sources[0])?;

    let hashes: BTreeMap<Patch, String> = chosen.iter().map(|patch| (*patch, digest([&patches[patch]]))).collect();
    let is_touched = |ty: &QuantType| {
        let patches = findings.tuning.get(ty).map(|tuned| tuned.patches()).unwrap_or_default();
        !is_current || patches.iter().any(|patch| chosen.contains(patch))
    };
    let touched = types.iter().copied().filter(is_touched).collect_vec();
    drop(findings);
    let tests_source = sources[1].text(backend_ops::SOURCE).filter(|_| !options.no_backend_ops).map(String::from);

    let device = devices::choose_for(
        &run.cards().map(|run| run.header.card.arch).collect_vec(),
        options.device,
        compile::build_hip_probe,
    )?;
    let builds = Builds::new(device, options.cache.as_deref(), crate::arguments::jobs(options.jobs), options.purpose)?;
    let sides =
        [builds.build(Side::Stock, &sources[0], flags.clone())?, builds.build(Side::Patched, &sources[1], flags)?];
    drop(sources);

    let Builds { device, cache, .. } = &builds;
    let _gpu = gpu::lock::reserve([device], note, || true);
    let fingerprint = stock.sources().fingerprint;
    let is_same_build =
        |one: &&Verification| (&one.patches, &one.sources, &one.card) == (&hashes, &fingerprint, &device.name);
    // `optimize` goes on where it stopped. Whoever runs `verify` again wants to measure again.
    let mut earlier = run.verifications.iter().filter(is_same_build).filter(|_| options.purpose == Purpose::Install);
    if let Some(same) = earlier.rfind(|one| one.arguments == arguments) {
        let [_, patched] = sides;
        return Ok(Verified { verifications: vec![same.clone()], patched });
    }
    let test_operations = |source: String| {
        let mut earlier = run.verifications.iter().filter(is_same_build).filter_map(|one| one.backend_ops.clone());
        earlier.find(|ops| ops.passed == ops.total).map(Ok).unwrap_or_else(|| {
            note(&format!("running {BACKEND_OPS}"));
            backend_ops::run(&sides[1], &source, &touched)
        })
    };
    let backend_ops = tests_source.map(test_operations).transpose()?;
    let already = run.verifications.len();
    journal.keep(Some(&run))?;
    for subject in subjects {
        let (model, file) = (subject.title(), subject.file(&cache.folder(Part::Models), &sides[0])?);
        note(&format!("{model}: comparing logits"));
        let mut timing = timing.clone();
        let compare = |timing: &Timing| logits::compare(&sides, &file, &timing.ubatches, options.tolerance);
        let logits = timing.shrink_to_fit(compare).context(model.clone())?;
        let agree = logits.error <= logits.tolerance;
        let tests = agree.then(|| timing.shrink_to_fit(|timing| timing.compare(&sides, &file))).transpose();
        let tests = tests.context(model.clone())?.unwrap_or_default();
        // Where the logits are stock's to the last bit, so are the predictions.
        let text = text.as_ref().filter(|_| subject.has_real_weights() && logits.error > 0.0);
        let perplexity = text.map(|text| perplexity::compare(&sides, &file, text, logits.ubatch)).transpose();
        let verification = Verification {
            arguments: arguments.clone(),
            settings: options.settings.clone(),
            card: device.name.clone(),
            sources: fingerprint.clone(),
            patches: hashes.clone(),
            llama_bench: sides[0].llama_bench,
            logits,
            tests,
            backend_ops: backend_ops.clone(),
            perplexity: perplexity.context(model.clone())?,
            model,
        };
        journal.append(&Record::Verified(verification.clone()))?;
        run.verifications.push(verification);
        if is_current {
            conclude::write(&run, &measured, &policy, &options.run)?;
        }
    }
    if !is_current {
        note("these patches are an earlier release's, so the results are in the journal and not in report.md");
    }
    let [_, patched] = sides;
    Ok(Verified { verifications: run.verifications.split_off(already), patched })
}

/// The user's settings, as each program of a build of `sources` spells them.
pub fn flags(settings: &Settings, timing: &Timing, tree: &Tree, sources: &Sources) -> Result<Flags> {
    ensure!(
        settings.depth == 0 || sources.has_llama_bench(),
        "-d needs llama-bench, which these sources lack; pass a whole checkout with --llama-cpp"
    );
    Ok(Flags {
        driver: settings.for_driver(timing.longest_prompt(), tree)?,
        llama_bench: settings.for_llama_bench(),
        perplexity: settings.without_context(),
    })
}

/// The tokens per second of one build, at the ubatches that fit the GPU.
pub fn time_alone(build: &Programs, model: &Path, mut timing: Timing) -> Result<Vec<Speed>> {
    timing.shrink_to_fit(|timing| {
        // Only the driver has the user's whole context.
        build.logits(model, &logits::prompts(&timing.ubatches))?;
        let speeds = build.time(model, &timing.jobs(), timing.repetitions * timing.rounds)?;
        let speed = |(job, speed): (Job, f32)| Speed { ubatch: job.ubatch, tokens_per_second: speed.into() };
        Ok(timing.jobs().into_iter().zip(speeds).map(speed).collect())
    })
}

/// What `--text` names, if there is a model and a program to read it with.
fn usable_text(text: &Path, subjects: &[Subject], sources: &Sources) -> Result<PathBuf> {
    ensure!(
        text.is_file(),
        "{} is not a file; --text takes plain text, such as wikitext-2's wiki.test.raw",
        text.display()
    );
    ensure!(
        subjects.iter().any(Subject::has_real_weights),
        "--text needs a model with real weights; pass a GGUF file with --model"
    );
    ensure!(
        sources.has_llama_bench() && sources.text(perplexity::SOURCE).is_some(),
        "--text needs {PERPLEXITY}, which these sources lack; pass a whole checkout with --llama-cpp"
    );
    Ok(std::path::absolute(text)?)
}
