//! Carries out a plan, one command at a time, so that the next command can go on wherever this one is killed.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::plan::Plan;
use super::record::Record;
use crate::upstream::Tree;
use crate::upstream::tree::CUDA_DIR;

/// A checkout that no other `apply` reads or writes meanwhile.
pub struct Locked {
    root: PathBuf,
    pub tree: Tree,
    pub(super) record: Record,
    _lock: Option<File>,
}

/// A file to write or to remove.
struct Step<'a> {
    /// Where a symlink leads, so that the link stays.
    target: PathBuf,
    text: Option<&'a str>,
}

impl Locked {
    /// Waits for its turn, and only then reads the files.
    pub fn open(root: &Path) -> Result<Locked> {
        let lock = lock(root)?;
        let tree = Tree::open(Some(root))?;
        Ok(Locked { root: root.to_owned(), record: Record::read(&tree)?, tree, _lock: lock })
    }

    pub fn has_record(&self) -> bool {
        self.record != Record::default()
    }

    /// Removes the staged files that a killed command has left.
    pub fn tidy(&self) -> Result<()> {
        self.remove_staged(&self.record)?;
        Record::tidy(&self.tree)
    }

    /// Fails where [`Locked::write`] would refuse the plan.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        self.steps(plan).map(drop)
    }

    /// Every file is staged beside its place before any takes it, so that a full disk changes nothing. Meanwhile
    /// the record lists both the old and the new patches, since each file may have either.
    pub fn write(&self, plan: &Plan) -> Result<()> {
        let steps = self.steps(plan)?;
        let finished = Record { patches: plan.record.clone(), writing: Vec::new() };
        if steps.is_empty() && finished == self.record {
            return Ok(());
        }
        if !steps.is_empty() {
            let meanwhile = self.record_during(plan);
            if let Err(error) = meanwhile.save(&self.tree).and_then(|()| steps.iter().try_for_each(Step::stage)) {
                // What cannot be tidied now is still in the record, for the next command.
                _ = self.remove_staged(&meanwhile).and_then(|()| self.record.save(&self.tree));
                return Err(error.context("nothing was changed"));
            }
            let finish = steps.iter().try_for_each(Step::finish);
            finish.context("the checkout is half changed; mend the cause and run this command again")?;
        }
        finished.save(&self.tree)
    }

    fn steps<'a>(&self, plan: &'a Plan) -> Result<Vec<Step<'a>>> {
        let mut steps = Vec::new();
        for (name, text) in &plan.changes {
            let path = self.root.join(name);
            let is_added = !self.tree.files.contains_key(self.below_ggml(name));
            ensure!(
                !(is_added && path.symlink_metadata().is_ok()),
                "nothing was changed: {name} is in the way of a file that a patch adds; move it"
            );
            ensure!(
                !(text.is_none() && path.is_symlink()),
                "nothing was changed: a patch added {name} as a file, and it is a symlink now; remove it yourself"
            );
            steps.push(Step { target: target_of(path), text: text.as_deref() });
        }
        Ok(steps)
    }

    fn record_during(&self, plan: &Plan) -> Record {
        let new = plan.record.iter().filter(|entry| !self.record.patches.contains(entry));
        Record {
            patches: self.record.patches.iter().chain(new).cloned().collect(),
            writing: plan.changes.keys().map(|name| self.below_ggml(name).to_owned()).collect(),
        }
    }

    fn remove_staged(&self, record: &Record) -> Result<()> {
        for name in &record.writing {
            let staged = staged_beside(&target_of(self.root.join(&self.tree.prefix).join(name)));
            if staged.is_file() {
                std::fs::remove_file(&staged).with_context(|| format!("cannot remove {}", staged.display()))?;
            }
        }
        Ok(())
    }

    fn below_ggml<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.tree.prefix).unwrap_or(name)
    }
}

impl Step<'_> {
    fn stage(&self) -> Result<()> {
        let Some(text) = self.text else { return Ok(()) };
        self.write_staged(text).with_context(|| format!("cannot write {}", staged_beside(&self.target).display()))
    }

    fn write_staged(&self, text: &str) -> std::io::Result<()> {
        let mut file = File::create(staged_beside(&self.target))?;
        file.write_all(text.as_bytes())?;
        if let Ok(old) = self.target.metadata() {
            file.set_permissions(old.permissions())?;
        }
        file.sync_all()
    }

    fn finish(&self) -> Result<()> {
        let done = match self.text {
            Some(_) => std::fs::rename(staged_beside(&self.target), &self.target),
            None => std::fs::remove_file(&self.target),
        };
        done.with_context(|| format!("cannot change {}", self.target.display()))
    }
}

/// Locks the folder of the kernels itself, which leaves no file behind. Without one, [`Tree::open`] has the error.
fn lock(root: &Path) -> Result<Option<File>> {
    let Ok(folder) = File::open(root.join("ggml").join(CUDA_DIR)).or_else(|_| File::open(root.join(CUDA_DIR))) else {
        return Ok(None);
    };
    // Not every cluster's file system can lock, so other errors are passed over.
    if let Err(TryLockError::WouldBlock) = folder.try_lock() {
        crate::note(&format!("waiting for another mmq-tune to finish with {}", root.display()));
        folder.lock().with_context(|| format!("cannot lock {}", root.display()))?;
    }
    Ok(Some(folder))
}

fn target_of(path: PathBuf) -> PathBuf {
    path.canonicalize().unwrap_or(path)
}

/// The name is fixed so that the next command finds it, and hidden so that no build does.
fn staged_beside(target: &Path) -> PathBuf {
    target.with_file_name(format!(".{}.mmq-tune-staged", target.file_name().unwrap_or_default().display()))
}
