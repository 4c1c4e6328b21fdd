//! Adds measurements to the outputs of a folder whose patches are not today's decision.

use std::path::Path;

use anyhow::Result;

use super::ownership::Found;
use super::plots::{self, Plot};
use super::{POLICY, PatchSet, REPORT, read, report};
use crate::domain::Patch;
use crate::files::write_atomically;
use crate::patterns::regex;

/// Fails if a file of the user's has the place of the report, so that this shows before any long work.
pub fn check_report(folder: &Path) -> Result<()> {
    Found::in_folder(folder)?.check_room(folder, &[REPORT.to_owned()])
}

/// The same for the plot of tokens per second.
pub fn check_plot(folder: &Path) -> Result<()> {
    Found::in_folder(folder)?.check_room(folder, &[Plot::Tokens.to_string()])
}

/// The same for the patches of `refine`.
pub fn check_patches(folder: &Path) -> Result<()> {
    Found::in_folder(folder)?.check_room(folder, &Vec::from_iter(Patch::of_refine().map(Patch::file_name)))
}

/// Writes the patches of `refine` that `set` has, and removes the others.
pub fn write_patches(set: PatchSet, folder: &Path) -> Result<()> {
    check_patches(folder)?;
    for patch in Patch::of_refine() {
        let path = folder.join(patch.file_name());
        match set.patches.get(&patch) {
            Some(text) => {
                add_to_list(folder, &patch.file_name()).and_then(|()| write_atomically(&path, text.as_bytes()))?
            }
            None if path.exists() => std::fs::remove_file(path)?,
            None => {}
        }
    }
    Ok(())
}

/// Writes the report and that plot. The patches and all other outputs stay.
pub fn write(set: PatchSet, folder: &Path) -> Result<()> {
    let path = folder.join(REPORT);
    let stored = path.exists().then(|| read(&path)).transpose()?;
    let mut files = vec![(REPORT.to_owned(), report::amend::amended(stored.as_deref(), set))];
    files.extend(plots::tokens(set)?.map(|plot| (Plot::Tokens.to_string(), plot)));
    Found::in_folder(folder)?.check_room(folder, files.iter().map(|(name, _)| name))?;
    for (name, text) in files {
        add_to_list(folder, &name)?;
        write_atomically(&folder.join(name), text.as_bytes())?;
    }
    Ok(())
}

/// Adds `name` to the list of our files, if `policy.json` keeps one. The rest of it stays as its release wrote it.
fn add_to_list(folder: &Path, name: &str) -> Result<()> {
    let path = folder.join(POLICY);
    let Some(policy) = path.exists().then(|| read(&path)).transpose()? else { return Ok(()) };
    if policy.contains(&format!("\"{name}\"")) {
        return Ok(());
    }
    let with_name = regex(r#""files":\s*\["#).replace(&policy, format!("$0\n    \"{name}\","));
    write_atomically(&path, with_name.as_bytes())
}
