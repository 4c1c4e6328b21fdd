//! Decides what `apply` and `apply --revert` do to a checkout.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;

use super::record::{Entry, Origin};
use super::stack::{Layer, Restacker, shares_generation, stacked};
use super::survey::{Found, State, Survey};
use super::{Changes, Locked, changes_to, patched};
use crate::domain::Patch;
use crate::upstream::{Sources, Tree};

/// What `apply` needs of a run folder.
pub struct RunPatches {
    origin: Origin,
    sources: Sources,
    entries: Vec<Entry>,
    /// The patches that the folder has, or may have had before an `emit`.
    possible: BTreeSet<Patch>,
}

#[derive(Default)]
pub struct Plan {
    pub changes: Changes,
    pub adds_or_removes_files: bool,
    pub applied: BTreeSet<Patch>,
    pub reverted: BTreeSet<Patch>,
    /// Patches of which only some files were there, and are taken out.
    pub cleared: BTreeSet<Patch>,
    /// Patches of other runs that stay in the checkout.
    pub of_other_runs: BTreeSet<Patch>,
    /// A sentence for each thing that a revert has to leave behind.
    pub remains: Vec<String>,
    /// The patches that the record lists afterwards.
    pub(super) record: Vec<Entry>,
}

impl RunPatches {
    /// `searched` are the patches that the sweep's levers could give.
    pub fn new(
        origin: Origin,
        sources: Sources,
        patches: &BTreeMap<Patch, String>,
        searched: BTreeSet<Patch>,
    ) -> Result<RunPatches> {
        let entries = patches.iter().map(|(patch, text)| Entry::unrecorded(*patch, text)).try_collect()?;
        Ok(RunPatches { origin, sources, entries, possible: patches.keys().copied().chain(searched).collect() })
    }

    pub fn has(&self, patch: Patch) -> bool {
        self.entries.iter().any(|entry| entry.patch == patch)
    }

    /// Whether the folder has this very patch.
    fn holds(&self, entry: &Entry) -> bool {
        self.entries.iter().any(|own| own.is_same_patch(entry))
    }
}

impl Plan {
    /// Gives the checkout the run's patches, in place of any earlier versions. An empty `only` means all.
    pub fn apply(checkout: &Locked, run: &RunPatches, only: &[Patch], force: bool, restack: Restacker) -> Result<Plan> {
        let tree = &checkout.tree;
        let survey = Survey::above(&run.sources, &tree.files, &checkout.record.patches, &run.entries);
        let (mut plan, mut own, mut others) = (Plan::default(), Vec::new(), Vec::new());
        for Found { entry, state } in &survey.found {
            let is_own = entry.is_from(&run.origin) || run.holds(entry);
            let is_affected = is_own && is_chosen(entry.patch, only);
            match state {
                State::Edited { paths } if is_affected => bail!("nothing was changed: {}", edited(tree, entry, paths)),
                State::Whole if is_affected && !run.holds(entry) => _ = plan.reverted.insert(entry.patch),
                State::Whole if is_own => own.push(entry.as_in_run(&survey.base)?),
                State::Whole => others.push(entry.clone()),
                _ => {}
            }
        }
        for entry in run.entries.iter().filter(|entry| is_chosen(entry.patch, only)) {
            if !own.iter().any(|present| present.is_same_patch(entry)) {
                plan.applied.insert(entry.patch);
                own.push(entry.clone());
            }
        }
        own.sort_by_key(|entry| entry.patch);

        let changed = paths_in(tree, &run.sources.changed_in(&survey.base));
        let with_what_fits = |error: anyhow::Error| anyhow!("{error:#}\n{}", what_fits(&survey, run));
        let (mut layers, own_archs) = (layers_of(&survey, &others), run.origin.archs());
        let is_rival = |entry: &&Entry| entry.origin.iter().any(|other| shares_generation(&other.archs(), &own_archs));
        let rivals = others.iter().filter(is_rival).cloned().collect_vec();
        if !plan.applied.is_empty() && !force {
            ensure!(
                rivals.is_empty(),
                "the checkout has {} of another run for this generation; take that out with --revert, or pass --force to apply on top",
                names(&kinds(&rivals))
            );
            ensure_measured(&changed).map_err(with_what_fits)?;
        }
        // A record claims to be complete, so patches get none where unknown ones may have gone in with them.
        if changed.is_empty() || force {
            for entry in own.iter_mut().filter(|entry| entry.origin.as_ref() != Some(&run.origin)) {
                *entry = entry.clone().recorded(&run.origin, &survey.base);
            }
        }
        patched(&survey.base, &own).context("nothing was changed").map_err(with_what_fits)?;
        layers.push(Layer { origin: Some(run.origin.clone()), entries: own, before: survey.base.clone() });
        // So the order in which they were applied leaves no trace.
        if rivals.is_empty() {
            layers.sort_by_key(|layer| layer.archs().iter().map(|arch| arch.cc()).min());
        }
        plan.leaving(tree, &survey, &layers, restack)
    }

    /// Takes out the patches of `run`, or if the checkout has none of those, all that its record lists.
    pub fn revert(checkout: &Locked, run: Option<&RunPatches>, only: &[Patch], restack: Restacker) -> Result<Plan> {
        let tree = &checkout.tree;
        let survey = Survey::new(&tree.files, &checkout.record.patches, run.map_or(&[], |run| &run.entries));
        let present = survey.found.iter().filter(|found| found.state != State::Absent).collect_vec();
        let origin = run.map(|run| &run.origin);
        let origin = origin.filter(|origin| present.iter().any(|found| found.entry.is_from(origin)));
        let is_own = |entry: &Entry| origin.is_none_or(|origin| entry.is_from(origin));

        let (mut plan, mut staying, mut stuck) = (Plan::default(), Vec::new(), BTreeMap::new());
        for Found { entry, state } in present {
            let is_affected = is_own(entry) && is_chosen(entry.patch, only);
            match state {
                State::Edited { paths } if is_affected => {
                    stuck.entry(entry.patch).or_insert_with(|| edited(tree, entry, paths));
                }
                State::Whole if is_affected => _ = plan.reverted.insert(entry.patch),
                State::Whole => staying.push(entry.clone()),
                _ => {}
            }
        }
        plan.of_other_runs = staying.iter().filter(|entry| !is_own(entry)).map(|entry| entry.patch).collect();
        plan.remains = stuck.into_values().collect();
        if let Some(run) = run.filter(|_| !checkout.record.patches.iter().any(is_own)) {
            plan.remains.extend(unexplained(tree, &survey, run, only, &plan.reverted));
        }
        plan.leaving(tree, &survey, &layers_of(&survey, &staying), restack)
    }

    /// Completes the plan, so that the checkout ends up with `layers` and with no partial patch.
    fn leaving(mut self, tree: &Tree, survey: &Survey, layers: &[Layer], restack: Restacker) -> Result<Plan> {
        let found = survey.found.iter().flat_map(|found| &found.entry.origin).flat_map(Origin::archs);
        let archs = found.chain(layers.iter().flat_map(Layer::archs)).collect_vec();
        let whole = stacked(tree, &survey.base, layers, &archs, restack).context("nothing was changed")?;
        let files = patched(&survey.base, &whole)?;
        self.changes = changes_to(tree, &files);
        self.adds_or_removes_files = !files.keys().eq(tree.files.keys());
        self.record = survey.beneath.clone();
        let mut accounted_for = &kinds(&whole) | &self.reverted;
        for Found { entry, state } in &survey.found {
            match state {
                State::Partial => _ = self.cleared.insert(entry.patch),
                State::Edited { .. } => {
                    accounted_for.insert(entry.patch);
                    self.record.push(entry.clone());
                }
                State::Absent | State::Whole => {}
            }
        }
        self.cleared.retain(|patch| !accounted_for.contains(patch));
        self.record.extend(whole);
        self.record.retain(Entry::is_recorded);
        Ok(self)
    }
}

/// The checkout's whole patches by run, with only those that are `staying`.
fn layers_of(survey: &Survey, staying: &[Entry]) -> Vec<Layer> {
    let whole = survey.found.iter().filter(|found| found.state == State::Whole).map(|found| found.entry.clone());
    let mut layers = Layer::all(&survey.base, &whole.collect_vec());
    layers.iter_mut().for_each(|layer| layer.entries.retain(|entry| staying.contains(entry)));
    layers
}

/// `changed` lists the files that differ from the measured ones.
fn ensure_measured(changed: &str) -> Result<()> {
    ensure!(
        changed.is_empty(),
        "the kernel sources are not those that were measured: {changed}; sweep this checkout, or pass --force"
    );
    Ok(())
}

/// Says which of the run's patches apply to the sources as they are now, each by itself.
fn what_fits(survey: &Survey, run: &RunPatches) -> String {
    let fits = |entry: &Entry| patched(&survey.base, std::slice::from_ref(entry)).is_ok();
    let (fitting, others): (Vec<Entry>, Vec<Entry>) = run.entries.iter().cloned().partition(fits);
    match (names(&kinds(&fitting)), names(&kinds(&others))) {
        (_, others) if others.is_empty() => "All of the run's patches still fit.".into(),
        (fitting, _) if fitting.is_empty() => "None of the run's patches fits any more.".into(),
        (fitting, others) => format!("These still fit, and --only takes them: {fitting}. These do not: {others}."),
    }
}

/// With no record, only the journal's hashes can show a patch that the run folder no longer has. If each patch
/// that the run could give was found whole, any other difference is the user's own.
fn unexplained(
    tree: &Tree,
    survey: &Survey,
    run: &RunPatches,
    only: &[Patch],
    reverted: &BTreeSet<Patch>,
) -> Option<String> {
    let not_found = &Patch::chosen(&run.possible, only) - reverted;
    let changed = paths_in(tree, &run.sources.changed_in(&survey.base));
    (!not_found.is_empty() && !changed.is_empty()).then(|| {
        format!(
            "the checkout has no record of what was applied, and these files differ from the measured sources: {changed}; if they have another version of {}, restore them with git",
            names(&not_found)
        )
    })
}

/// Says which `paths` keep a patch from being taken out, and what to do.
fn edited(tree: &Tree, entry: &Entry, paths: &[String]) -> String {
    let (name, paths) = (entry.patch.file_name(), paths_in(tree, paths));
    let all = entry.file.diffs.iter().map(|diff| diff.path.clone()).filter(|path| tree.files.contains_key(path));
    let by_git = format!("restore or remove its files with git ({})", paths_in(tree, &all.collect_vec()));
    if entry.is_recorded() {
        format!("{name} is in the checkout, but was edited in {paths}; undo that edit, or {by_git}")
    } else {
        format!("the checkout has a {name} that differs from the run's in {paths}; {by_git}")
    }
}

fn is_chosen(patch: Patch, only: &[Patch]) -> bool {
    only.is_empty() || only.contains(&patch)
}

fn kinds(entries: &[Entry]) -> BTreeSet<Patch> {
    entries.iter().map(|entry| entry.patch).collect()
}

/// The patches' file names, as a list for a message.
pub fn names(patches: &BTreeSet<Patch>) -> String {
    patches.iter().map(|patch| patch.file_name()).join(", ")
}

/// Paths below ggml's root, as a list for a message.
fn paths_in(tree: &Tree, paths: &[String]) -> String {
    paths.iter().map(|path| format!("{}{path}", tree.prefix)).join(", ")
}
