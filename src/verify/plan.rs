//! What `verify` will build and measure. All of it is checked before any long step, and with no GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::builds::Sides;
use super::cmake::PERPLEXITY;
use super::programs::Flags;
use super::weights::{FALLBACK_TYPE, Weights};
use super::{Models, Options, Settings, Sources, Subject, Timing, backend_ops, perplexity, uses};
use crate::digest::digest;
use crate::domain::{Patch, QuantType};
use crate::emit::PatchSet;
use crate::journal::Run;
use crate::sweep::conclude::{self, Basis};
use crate::sweep::stored::Opened;
use crate::upstream::Tree;
use crate::upstream::checkout::Checkout;
use crate::workload::catalog;

pub struct Plan {
    /// The tree that the sweep measured, which the report is written from.
    pub measured: Tree,
    /// Of the stock side's kernels.
    pub fingerprint: String,
    /// A hash of the stock side's whole tree.
    pub tree: String,
    /// Of each patch that the patched side has.
    pub hashes: BTreeMap<Patch, String>,
    /// What `test-backend-ops` is to cover: the matmuls of these types, and these other operations.
    pub touched_types: Vec<QuantType>,
    pub touched_operations: Vec<String>,
    /// The text of `test-backend-ops`, if that is to run.
    pub backend_ops_source: Option<String>,
    /// Empty if the unusual uses are left out.
    pub uses: Vec<uses::Bench>,
    pub subjects: Vec<Subject>,
    /// For the perplexity.
    pub text: Option<PathBuf>,
    pub flags: Flags,
    pub timing: Timing,
}

impl Plan {
    /// The sources are large and needed only for the builds, so they come apart from the plan.
    pub fn new(
        options: &Options,
        opened: &Opened,
        settings: &Settings,
        timing: Timing,
    ) -> Result<(Plan, Sides<Sources>)> {
        let Opened { run, patches, .. } = opened;
        let cache = options.machine.cache.as_deref();
        // The checkout may have the patches applied already, or have moved on since the sweep.
        let tree = conclude::tree_of(run, options.machine.llama_cpp.as_deref(), cache)?;
        let checkout = Checkout::new(&tree, patches).measured_as(&run.sources_in(&tree));
        let fingerprint = checkout.unpatched()?.sources().fingerprint;
        let measured = conclude::as_measured(run, &tree, patches)
            .or_else(|error| conclude::measured_tree(run, None, cache, patches).map_err(|_| error))?;

        let basis = Basis::new(run, measured.clone())?;
        let conclusion = opened.conclusion(&basis);
        crate::emit::amend::check_plot(&options.run)?;
        let chosen = Patch::chosen(patches.keys(), &options.only);
        ensure!(!chosen.is_empty(), "{} has no such patch, so there is nothing to verify", options.run.display());

        let types = tuned_types(opened, &tree);
        // Patches that are not today's decision may touch any of the run's types.
        let is_touched = |ty: &QuantType| {
            let Some(conclusion) = &conclusion else { return true };
            let of_types = conclusion.generations.iter().flat_map(|findings| &findings.types);
            of_types
                .filter(|one| one.problem.ty == *ty)
                .flat_map(|one| &one.patches)
                .any(|patch| chosen.contains(patch))
        };
        let refined = PatchSet::new(run, patches).refined().into_iter().map(|one| one.refined);
        let refined = refined.filter(|one| !one.rules.is_empty() && chosen.contains(&one.knob.patch));
        let operations = refined.map(|one| one.knob.operation.clone().unwrap_or_else(|| backend_ops::ALL.to_owned()));
        let (matmuls, touched_operations): (Vec<String>, _) =
            operations.unique().partition(|name| name.starts_with("MUL_MAT"));
        let touched_types = types.iter().copied().filter(|ty| !matmuls.is_empty() || is_touched(ty)).collect_vec();
        let uses = if options.no_uses { Vec::new() } else { uses::all(type_for_uses(run, &touched_types)?, &tree)? };
        let subjects = options.models.subjects(opened, &tree)?;

        let whole = Sources::open(tree.root.as_deref())?;
        let stock = whole.clone().with(checkout.changes(&BTreeSet::new())?);
        let patched = whole.with(checkout.changes(&chosen)?);
        let deep = stock.has_llama_bench().then(|| settings.deep_test(options.depth, timing.generate)).transpose()?;
        let timing = Timing { deep: deep.flatten(), ..timing };
        let plan = Plan {
            measured,
            fingerprint,
            tree: stock.digest(),
            hashes: chosen.iter().map(|patch| (*patch, digest([&patches[patch]]))).collect(),
            touched_types,
            touched_operations,
            backend_ops_source: patched.text(backend_ops::SOURCE).filter(|_| !options.no_backend_ops).map(String::from),
            text: options.text.as_deref().map(|text| usable_text(text, &subjects, &stock)).transpose()?,
            uses,
            subjects,
            flags: flags(settings, &timing, &tree, &stock)?,
            timing,
        };
        Ok((plan, Sides { stock, patched }))
    }
}

/// The commonest quantized type that the patches touch.
fn type_for_uses(run: &Run, touched: &[QuantType]) -> Result<QuantType> {
    let first = run.job()?.workload.types.iter().copied().find(|ty| touched.contains(ty) && !ty.is_float());
    first.map_or_else(|| FALLBACK_TYPE.parse(), Ok)
}

fn tuned_types(Opened { run, policy, .. }: &Opened, tree: &Tree) -> Vec<QuantType> {
    let all = tree.types.iter().map(|info| info.ty);
    all.filter(|ty| run.cards().any(|card| card.by_type.contains_key(ty)) && policy.writes(*ty)).collect()
}

impl Models {
    pub fn subjects(&self, opened: &Opened, tree: &Tree) -> Result<Vec<Subject>> {
        let types = tuned_types(opened, tree);
        let first =
            opened.run.job()?.workload.types.iter().find(|ty| types.contains(ty)).context("the run has no type")?;
        let named = |name: &str| Weights::named(name.trim(), &types, tree).map(Rc::new);
        let mut weights: Vec<Rc<Weights>> = self.types.iter().map(|name| named(name)).try_collect()?;
        if weights.is_empty() {
            weights.push(Rc::new(Weights::plain(*first, tree)));
        }
        let weights = weights.into_iter().unique_by(|one| one.name().to_owned()).collect_vec();
        let find = |model: &String| match model.split_once('=').filter(|(name, _)| catalog::find(name).is_some()) {
            Some((name, own_type)) => Subject::find(name, &[named(own_type)?], self.layers, tree),
            None => Subject::find(model, &weights, self.layers, tree),
        };
        self.model.iter().unique().map(find).flatten_ok().collect()
    }
}

/// The user's settings, as each program of a build of `sources` spells them.
fn flags(settings: &Settings, timing: &Timing, tree: &Tree, sources: &Sources) -> Result<Flags> {
    ensure!(
        settings.depth == 0 || sources.has_llama_bench(),
        "-d needs llama-bench, which these sources lack; pass a whole checkout with --llama-cpp"
    );
    Ok(Flags {
        driver: settings.for_driver(timing.longest_prompt(), tree)?,
        llama_bench: settings.for_llama_bench(),
        deep: timing.deep.map_or(Vec::new(), |deep| settings.at(deep).for_llama_bench()),
        perplexity: settings.without_context(),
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
