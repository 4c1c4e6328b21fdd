//! A run folder as it is. Its patches may be those of another release, or edited, and are taken as they are.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::conclude::{Basis, Decided, conclude, conclude_from, with_refined};
use crate::domain::{Patch, Policy};
use crate::emit::{self, Conclusion, Earlier, Outputs, PatchSet};
use crate::journal::refinement::Refinement;
use crate::journal::{Journal, Record, Run, file};
use crate::upstream::Tree;

/// An output folder, locked so that a command can add to its journal.
pub struct Opened {
    folder: PathBuf,
    journal: Journal,
    /// Whether the journal's file is ready for more records.
    is_appending: bool,
    pub run: Run,
    /// The folder's files.
    pub patches: BTreeMap<Patch, String>,
    /// What they were decided under.
    pub policy: Policy,
    decided: RefCell<Decided>,
}

impl Opened {
    pub fn new(folder: &Path) -> Result<Opened> {
        let patches = emit::read_patches(folder)?;
        let empty = || format!("{} holds no run; pass the output folder of a sweep", folder.display());
        // Locking would create a journal where there is none.
        ensure!(file::in_folder(folder).exists(), empty());
        let (journal, run) = Journal::lock(folder)?;
        let run = run.with_context(empty)?;
        let policy = policy_of(folder, &run)?;
        emit::amend::check_report(folder)?;
        let decided = RefCell::default();
        Ok(Opened { folder: folder.to_owned(), journal, is_appending: false, run, patches, policy, decided })
    }

    /// Today's decision, if it comes to the folder's patches. `basis` is of the tree that the run measured.
    pub fn conclusion<'a>(&'a self, basis: &'a Basis) -> Option<Conclusion<'a>> {
        let conclusion = conclude_from(&self.run, basis, &self.policy, &mut self.decided.borrow_mut());
        conclusion.ok().filter(|conclusion| conclusion.patches == self.patches)
    }

    /// Adds a record to the journal alone.
    pub fn append(&mut self, record: Record) -> Result<()> {
        if !std::mem::replace(&mut self.is_appending, true) {
            self.journal.keep(Some(&self.run))?;
        }
        self.journal.append(&record)?;
        self.run.push(record);
        Ok(())
    }

    /// Adds it to the journal, and its patches to the sweep's, which stay as they are. `tree` is the one that the run measured.
    pub fn add_refinement(&mut self, refinement: Refinement, tree: &Tree) -> Result<()> {
        let mut of_sweep = self.patches.clone();
        of_sweep.retain(|patch, _| patch.is_of_sweep());
        if self.run.refinements.last() != Some(&refinement) {
            self.append(Record::Refined(refinement))?;
        }
        self.patches = with_refined(of_sweep, &self.run, tree, &self.policy, |_| true)?;
        emit::amend::write_patches(PatchSet::new(&self.run, &self.patches), &self.folder)?;
        self.add([], tree)
    }

    /// Adds measurements of the folder's patches to its journal and its report. `tree` is the one that the run measured.
    pub fn add(&mut self, records: impl IntoIterator<Item = Record>, tree: &Tree) -> Result<()> {
        records.into_iter().try_for_each(|record| self.append(record))?;
        match self.conclusion(&Basis::new(&self.run, tree.clone())?) {
            Some(conclusion) => Outputs::new(&conclusion, &self.folder)?.write().map(drop),
            None => emit::amend::write(PatchSet::new(&self.run, &self.patches), &self.folder),
        }
    }
}

fn policy_of(folder: &Path, run: &Run) -> Result<Policy> {
    emit::read_policy(folder)?.map_or_else(|| run.job().map(|job| job.policy.clone()), Ok)
}

/// What must be known of `held`, the run in `folder`, before its patches are replaced. `None` if it has none.
pub fn earlier(held: Option<&Run>, tree: &Tree, folder: &Path) -> Result<Option<Earlier>> {
    let patches = emit::read_patches(folder).unwrap_or_default();
    let Some(run) = held.filter(|_| !patches.is_empty()) else { return Ok(None) };
    let decide = || -> Result<BTreeMap<Patch, String>> {
        Ok(conclude(run, &Basis::new(run, tree.clone())?, &policy_of(folder, run)?)?.patches)
    };
    let is_decided_again = decide().is_ok_and(|decided| decided == patches);
    Earlier::new(run, is_decided_again).map(Some)
}
