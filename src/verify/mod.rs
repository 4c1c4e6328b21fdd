//! Closes the loop: builds llama.cpp stock and patched, and compares their logits and tokens per second.

mod backend_ops;
mod blueprint;
mod cmake;
mod logits;
mod options;
mod perplexity;
mod programs;
mod random_model;
mod sources;
mod subject;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::cache::{Part, Root};
use crate::digest::digest;
use crate::domain::{Patch, QuantType};
use crate::gpu::{self, devices};
use crate::journal::Record;
use crate::journal::record::FORMAT;
use crate::journal::verification::{Test, Verification};
use crate::sweep::conclude;
use crate::upstream::checkout::Checkout;
use crate::workload::type_names;
use crate::{compile, note};
use cmake::{BACKEND_OPS, DRIVER, LLAMA_BENCH, PERPLEXITY, Workshop};
use programs::{Job, Programs};
use sources::Sources;
use subject::Subject;

pub use options::Options;

/// Measures each model, adds it to the run's journal and report, and returns what it measured.
pub fn verify(options: &Options, arguments: Vec<String>) -> Result<Vec<Verification>> {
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
    let ubatches = options.ubatches()?;
    let sources = Sources::open(tree.root.as_deref())?;
    let sources = [sources.clone().with(checkout.changes(&BTreeSet::new())?), sources.with(checkout.changes(&chosen)?)];
    let text = options.text.as_deref().map(|text| usable_text(text, &subjects, &sources[0])).transpose()?;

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
    let (arch, cache) = (device.arch()?, Root::open(options.cache.as_deref())?);
    let compiler = compile::find_compiler(arch.vendor())?;
    compiler.supports(arch)?;
    let workshop = Workshop::open(&cache.folder(Part::Builds), &*compiler, arch, crate::arguments::jobs(options.jobs))?;
    let build = |side: &'static str, sources: &Sources, with_tests: bool| -> Result<Programs> {
        // All that a later call may need, since going back to this side would compile the patched files twice more.
        let wanted = [
            (DRIVER, true),
            (LLAMA_BENCH, sources.has_llama_bench()),
            (PERPLEXITY, sources.has_llama_bench() && sources.text(perplexity::SOURCE).is_some()),
            (BACKEND_OPS, with_tests && sources.text(backend_ops::SOURCE).is_some()),
        ];
        let programs = wanted.into_iter().filter_map(|(program, is_wanted)| is_wanted.then_some(program)).collect_vec();
        Ok(Programs {
            side,
            folder: workshop.build(side, sources, &programs)?,
            library_dirs: compiler.library_dirs().into_iter().map(Path::to_owned).collect(),
            gpu: device.visibility.clone(),
            llama_bench: sources.has_llama_bench(),
        })
    };
    let sides = [build("stock", &sources[0], false)?, build("patched", &sources[1], true)?];
    drop((workshop, sources));

    let _gpu = gpu::lock::reserve([&device], note, || true);
    let fingerprint = stock.sources().fingerprint;
    let test_operations = |source: String| {
        let is_same_build =
            |one: &&Verification| (&one.patches, &one.sources, &one.card) == (&hashes, &fingerprint, &device.name);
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
        let logits = logits::compare(&sides, &file, &ubatches, options.tolerance).with_context(|| model.clone())?;
        let agree = logits.error <= logits.tolerance;
        let tests = if agree { race(&sides, &file, &ubatches, options).context(model.clone())? } else { Vec::new() };
        // Where the logits are stock's to the last bit, so are the predictions.
        let text = text.as_ref().filter(|_| subject.has_real_weights() && logits.error > 0.0);
        let perplexity = text.map(|text| perplexity::compare(&sides, &file, text, logits.ubatch)).transpose();
        let verification = Verification {
            arguments: arguments.clone(),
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
    Ok(run.verifications.split_off(already))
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

/// Each round starts both sides anew, and the other side goes first in the next, so that drift hits both alike.
fn race(sides: &[Programs; 2], model: &Path, ubatches: &[u32], options: &Options) -> Result<Vec<Test>> {
    let prompts = ubatches.iter().map(|ubatch| Job { ubatch: Some(*ubatch), tokens: options.prompt_for(*ubatch) });
    // Generation goes first: after the prompts, it would feel how hard each side has just worked the GPU.
    let jobs = [Job { ubatch: None, tokens: options.generate }].into_iter().chain(prompts).collect_vec();
    let mut speeds: [Vec<Vec<f32>>; 2] = Default::default();
    for round in 0..options.rounds as usize {
        note(&format!("  round {} of {}", round + 1, options.rounds));
        for side in [round % 2, 1 - round % 2] {
            speeds[side].push(sides[side].time(model, &jobs, options.repetitions)?);
        }
    }
    let test = |(index, job): (usize, Job)| {
        let [stock, patched] = speeds.each_ref().map(|rounds| rounds.iter().map(|round| round[index]).collect());
        Test { ubatch: job.ubatch, tokens: job.tokens, stock, patched }
    };
    Ok(jobs.into_iter().enumerate().map(test).sorted_by_key(|test| test.ubatch.is_none()).collect())
}
