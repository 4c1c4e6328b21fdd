//! The run folder of a prefix: a sweep for each architecture, carried along from commit to commit, and refined.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::{Options, Wishes};
use crate::digest::digest;
use crate::emit;
use crate::gpu::Device;
use crate::journal::refinement::{self, Refinement};
use crate::journal::{Run, file};
use crate::sweep::stored::Opened;
use crate::sweep::{self, conclude, measured, merged};
use crate::upstream::Tree;
use crate::{arguments, files, note, shareable};

/// Within a run folder: the decision that its sweep carries along.
const CARRIED: &str = "carried";
const MERGED: &str = "merged";

/// The sweep of one architecture.
pub struct Part {
    pub device: Device,
    pub folder: PathBuf,
}

pub struct Tuning<'a> {
    pub options: &'a Options,
    pub parts: Vec<Part>,
    /// Of the patches for all architectures.
    pub folder: PathBuf,
    pub jobs: usize,
}

impl<'a> Tuning<'a> {
    pub fn new(options: &'a Options, devices: &[Device], jobs: usize) -> Result<Tuning<'a>> {
        let (top, mut parts) = (options.run_folder(), Vec::new());
        for device in devices {
            parts.push(Part { device: device.clone(), folder: top.join(device.arch()?.generation()) });
        }
        let mut parts = parts.into_iter().unique_by(|part| part.folder.clone()).collect_vec();
        let folder = if let [only] = &mut parts[..] {
            only.folder.clone_from(&top);
            top
        } else {
            top.join(MERGED)
        };
        Ok(Tuning { options, parts, folder, jobs })
    }

    fn words(&self, wishes: &Wishes, part: &Part) -> Result<Vec<String>> {
        let carried = part.folder.join(CARRIED);
        self.options.sweep_words(wishes, &part.folder, (wishes.is_carried && carried.exists()).then_some(&carried))
    }

    pub fn sweep_options(&self, wishes: &Wishes, part: &Part) -> Result<sweep::Options> {
        let words = [self.words(wishes, part)?, self.options.machine_words(&part.device, self.jobs)?].concat();
        let sweep = arguments::parse::<sweep::Options>(&words)?.with_spec()?;
        ensure!(sweep.replay.is_none(), "a replay's patches are another card's; take `replay` out of the spec");
        Ok(sweep)
    }

    /// A prefix of an earlier release has no list of its models, so they cannot be joined.
    pub fn check_has_no_other_model(&self, wishes: &Wishes) -> Result<()> {
        let Ok(run) = Run::open(&self.options.run_folder()) else { return Ok(()) };
        let models = run.last_job()?.arguments.iter().filter_map(|word| word.strip_prefix("--model="));
        let is_named = |model: &&str| {
            let file = Path::new(model).file_name();
            wishes.models.iter().any(|served| served.file.file_name() == file)
                || self.options.model.contains(&model.to_string())
        };
        if let Some(other) = models.into_iter().find(|model| !is_named(model)).filter(|_| !self.options.fresh) {
            bail!("the prefix is tuned for {other}; name that with --model too, or pass --fresh to tune without it");
        }
        Ok(())
    }

    /// Whether a sweep has measured other kernels than `tree` has.
    pub fn is_outdated(&self, part: &Part, tree: &Tree) -> bool {
        Run::open(&part.folder).is_ok_and(|run| !run.sources_in(tree).changed_in(&tree.files).is_empty())
    }

    /// Keeps what each outdated sweep has decided, for the next to carry.
    pub fn set_aside(&self, tree: &Tree) -> Result<bool> {
        let mut is_carried = false;
        for Part { folder, .. } in self.parts.iter().filter(|part| self.is_outdated(part, tree)) {
            if emit::read_changes(folder)?.is_some_and(|changes| !changes.is_empty()) {
                let (copy, run) = (folder.join(CARRIED), Run::open(folder)?);
                ensure!(!copy.exists() || file::has_journal(&copy), "{} is in the way; move it", copy.display());
                run.save(&copy)?;
                files::write_atomically(&copy.join(emit::POLICY), File::open(folder.join(emit::POLICY))?)?;
                is_carried = true;
            }
        }
        Ok(is_carried)
    }

    /// Sweeps what is left to sweep, and merges. A refinement goes along while the files that it edits stay the same.
    pub fn sweep(&self, wishes: &Wishes, tree: &Tree) -> Result<()> {
        let earlier = Run::open(&self.folder).map_or(Vec::new(), |run| run.refinements);
        for part in &self.parts {
            let mut sweep = self.sweep_options(wishes, part)?;
            sweep.fresh |= self.options.update && self.is_outdated(part, tree);
            let arguments = shareable::words([vec!["sweep".to_owned()], self.words(wishes, part)?].concat());
            let written = measured::sweep_tree(sweep, tree.clone(), arguments)?;
            ensure!(!written.interrupted, "stopped; the same command resumes");
            note(&written.summary);
        }
        if self.parts.len() > 1 {
            let folders = self.parts.iter().map(|part| part.folder.clone()).collect_vec();
            let takes_the_place = self.options.fresh || self.options.update;
            merged::merge_into(&folders, &self.folder, tree.root.as_deref(), &Default::default(), takes_the_place)?;
        }
        let is_unchanged = |(path, hash): (&String, &String)| tree.file(path).is_ok_and(|text| digest([text]) == *hash);
        for of in refinement::latest(&earlier).into_iter().map(|one| one.of).dedup().filter(|_| self.options.update) {
            let mut opened = Opened::new(&self.folder)?;
            if of.files.iter().all(is_unchanged) && !opened.run.refinements.contains(of) {
                let measured = conclude::as_measured(&opened.run, tree, &opened.patches)?;
                opened.add_refinement(of.clone(), &measured)?;
            }
        }
        Ok(())
    }

    /// Whether the last refinement for `device` was asked for in the same words.
    pub fn is_refined(&self, device: &Device, arguments: &[String]) -> Result<bool> {
        let (run, generation) =
            (Run::open(&self.folder).context("the sweep has left no run")?, device.arch()?.generation());
        let last: Option<&Refinement> = run.refinements.iter().rfind(|one| one.arch.generation() == generation);
        Ok(last.is_some_and(|one| one.arguments == arguments))
    }
}
