//! The outputs of a run, one file each.

mod csv;
mod findings;
pub mod markdown;
mod plots;
mod report;
mod rust_table;
mod summary;
pub mod tokens;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use crate::domain::{Patch, Policy};
use crate::files;
use crate::levers::tuned_table;
use crate::upstream::table::file_name;

pub use findings::{Findings, TypeFindings};
pub use summary::summary;

/// The policy that a folder's outputs were decided under, which `emit` can set apart from the journal's.
const POLICY: &str = "policy.json";

/// Writes every output into `folder`, removes those of an earlier decision, and returns the names.
/// All are written beside their places first, so that a full disk leaves the earlier ones as they were.
pub fn write(findings: &Findings, folder: &Path) -> Result<Vec<String>> {
    let Findings { target, asked, .. } = findings;
    let mut outputs = vec![
        tuned_table(&findings.patcher()),
        ("mmq_config.rs".into(), rust_table::render(findings)),
        ("report.md".into(), report::render(findings)),
        (POLICY.into(), serde_json::to_string_pretty(asked)? + "\n"),
    ];
    for (index, card) in findings.cards().enumerate() {
        outputs.push((csv::file_name("results", index), csv::render(card.results())?));
        outputs.push((csv::file_name("probes", index), csv::render(card.probes())?));
    }
    outputs.extend(plots::render(findings)?);
    outputs.extend(findings.patches.iter().map(|(patch, text)| (patch.file_name(), text.clone())));

    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let staged: Vec<_> =
        outputs.iter().map(|(name, text)| files::stage(&folder.join(name), text.as_bytes())).collect::<Result<_>>()?;
    for (file, (name, _)) in staged.into_iter().zip(&outputs) {
        file.persist(folder.join(name)).with_context(|| format!("cannot write {}", folder.join(name).display()))?;
    }
    let names: Vec<String> = outputs.into_iter().map(|(name, _)| name).collect();
    let optional = [file_name(&target.tables[0].name), file_name(target.arch.generation()), plots::TOKENS.into()];
    for stale in
        Patch::VARIANTS.iter().map(|patch| patch.file_name()).chain(optional).filter(|name| !names.contains(name))
    {
        if folder.join(&stale).exists() {
            std::fs::remove_file(folder.join(&stale)).with_context(|| format!("cannot remove the outdated {stale}"))?;
        }
    }
    Ok(names)
}

/// The patch files of an output folder.
pub fn read_patches(folder: &Path) -> Result<BTreeMap<Patch, String>> {
    ensure!(folder.is_dir(), "{} is not a folder; pass the output folder of a sweep", folder.display());
    let present = Patch::VARIANTS.iter().filter(|patch| folder.join(patch.file_name()).exists());
    present.map(|patch| Ok((*patch, read_patch(&folder.join(patch.file_name()))?))).collect()
}

/// A patch for a CRLF checkout has CRLF in its hunks. In its first line, that comes from git's autocrlf or an editor.
fn read_patch(path: &Path) -> Result<String> {
    let text = read(path)?;
    let is_converted = text.split('\n').next().is_some_and(|line| line.ends_with('\r'));
    Ok(if is_converted { text.replace("\r\n", "\n") } else { text })
}

pub fn read_policy(folder: &Path) -> Result<Option<Policy>> {
    let path = folder.join(POLICY);
    let parse = || {
        serde_json::from_str(&read(&path)?)
            .with_context(|| format!("{} is damaged; `mmq-tune emit` writes it again", path.display()))
    };
    path.exists().then(parse).transpose()
}

fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
