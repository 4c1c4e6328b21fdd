//! The outputs of a run, one file each.

mod csv;
mod findings;
pub mod markdown;
mod report;
mod rust_table;
mod summary;

use std::path::Path;

use anyhow::{Context, Result};
use strum::VariantArray;

use crate::files;
use crate::upstream::patch::{Patcher, tuned_table};
use crate::upstream::table::file_name;
use crate::upstream::tuning::Patch;

pub use findings::{Findings, TypeFindings};
pub use summary::summary;

/// Writes every output into `folder`, removes those of an earlier decision, and returns the names.
/// All are written beside their places first, so that a full disk leaves the earlier ones as they were.
pub fn write(findings: &Findings, folder: &Path) -> Result<Vec<String>> {
    let Findings { tree, target, tuning, .. } = findings;
    let mut outputs = vec![
        tuned_table(&Patcher { tree, target, tuning, scope: findings.policy.scope }),
        ("mmq_config.rs".into(), rust_table::render(findings)),
        ("results.csv".into(), csv::render(findings.results())?),
        ("probes.csv".into(), csv::render(findings.probes())?),
        ("report.md".into(), report::render(findings)),
    ];
    outputs.extend(findings.patches.iter().map(|(patch, text)| (patch.file_name(), text.clone())));

    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let staged: Vec<_> =
        outputs.iter().map(|(name, text)| files::stage(&folder.join(name), text.as_bytes())).collect::<Result<_>>()?;
    for (file, (name, _)) in staged.into_iter().zip(&outputs) {
        file.persist(folder.join(name)).with_context(|| format!("cannot write {}", folder.join(name).display()))?;
    }
    let names: Vec<String> = outputs.into_iter().map(|(name, _)| name).collect();
    let tables = [file_name(&target.tables[0].name), file_name(target.arch.generation())];
    for stale in
        Patch::VARIANTS.iter().map(|patch| patch.file_name()).chain(tables).filter(|name| !names.contains(name))
    {
        if folder.join(&stale).exists() {
            std::fs::remove_file(folder.join(&stale)).with_context(|| format!("cannot remove the outdated {stale}"))?;
        }
    }
    Ok(names)
}
