//! The outputs of a run, one file each.

pub mod amend;
mod carried;
mod conclusion;
pub mod costs;
mod csv;
mod earlier;
mod findings;
mod generation;
mod ownership;
mod patch_set;
mod plots;
pub mod refined;
mod report;
pub mod rust_table;
mod summary;
pub mod tokens;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::domain::{Changes, Patch, Policy};
use crate::files;
use crate::levers::tuned_table;
use ownership::Found;

pub use conclusion::Conclusion;
pub use earlier::Earlier;
pub use findings::{Findings, TypeFindings};
pub use ownership::check_folder;
pub use patch_set::PatchSet;
pub use summary::summary;

/// The policy that a folder's outputs were decided under, which `emit` can set apart from the journal's.
pub const POLICY: &str = "policy.json";
pub const REPORT: &str = "report.md";
const RUST_TABLE: &str = "mmq_config.rs";

/// Our largest patches have some tens of KiB.
const MAX_FILE_MIB: u64 = 16;

/// The content of [`POLICY`].
#[derive(Serialize)]
struct Decided<'a> {
    #[serde(flatten)]
    policy: &'a Policy,
    /// The outputs of this decision, which the next one may replace or remove.
    files: Vec<&'a str>,
    /// For `sweep --from`.
    changes: Changes,
}

/// A run's outputs, ready for a folder in which no file of the user's is in their way.
pub struct Outputs {
    folder: PathBuf,
    /// Each one's name and text.
    files: Vec<(String, String)>,
    found: Found,
}

impl Outputs {
    pub fn new(conclusion: &Conclusion, folder: &Path) -> Result<Outputs> {
        let generations = &conclusion.generations;
        let mut files = generations.iter().map(|findings| tuned_table(&findings.patcher())).collect_vec();
        let tables = generations.iter().map(|findings| (findings.patcher(), &findings.run.header)).collect_vec();
        files.extend([(RUST_TABLE.into(), rust_table::render(&tables)), (REPORT.into(), report::render(conclusion))]);
        for card in generations.iter().flat_map(Findings::cards) {
            files.push((csv::file_name("results", card.card_index), csv::render(card, card.results())?));
            files.push((csv::file_name("probes", card.card_index), csv::render(card, card.probes())?));
        }
        files.extend(plots::render(conclusion)?);
        files.extend(conclusion.patches.iter().map(|(patch, text)| (patch.file_name(), text.clone())));
        let names = std::iter::once(POLICY).chain(files.iter().map(|(name, _)| name.as_str())).collect();
        let decided = serde_json::to_string_pretty(&Decided {
            policy: &generations[0].asked,
            files: names,
            changes: if let [only] = &generations[..] { only.changes() } else { Changes::new() },
        })?;
        // It is written first, so that a kill leaves no file of ours that it does not list.
        files.insert(0, (POLICY.into(), decided + "\n"));

        let found = Found::in_folder(folder)?;
        found.check_room(folder, files.iter().map(|(name, _)| name))?;
        Ok(Outputs { folder: folder.to_owned(), files, found })
    }

    /// Tells the user how these outputs differ from the folder's, and first copies those aside if anything would be
    /// lost. `earlier` is asked for only if a patch changes.
    pub fn keep_earlier(
        &self,
        conclusion: &Conclusion,
        earlier: impl FnOnce() -> Result<Option<Earlier>>,
    ) -> Result<()> {
        let mut patches = read_patches(&self.folder).unwrap_or_default();
        patches.retain(|patch, _| self.found.ours.contains(&patch.file_name()));
        if patches.is_empty() || patches == conclusion.patches {
            return Ok(());
        }
        earlier()?.map_or(Ok(()), |earlier| earlier.give_way(&patches, conclusion, self))
    }

    /// Writes them, removes those of an earlier decision, and returns the names.
    /// All are written beside their places first, so that a full disk leaves the earlier ones as they were.
    pub fn write(self) -> Result<Vec<String>> {
        let Outputs { folder, files, found } = self;
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let staged: Vec<_> = files
            .iter()
            .map(|(name, text)| files::stage(&folder.join(name), text.as_bytes()))
            .collect::<Result<_>>()?;
        let names: Vec<String> = files.into_iter().map(|(name, _)| name).collect();
        for stale in found.ours.iter().filter(|name| !names.contains(name)) {
            std::fs::remove_file(folder.join(stale)).with_context(|| format!("cannot remove the outdated {stale}"))?;
        }
        for (file, name) in staged.into_iter().zip(&names) {
            file.persist(folder.join(name)).with_context(|| format!("cannot write {}", folder.join(name).display()))?;
        }
        for patch in Patch::VARIANTS.iter().filter_map(|patch| found.users.get(&patch.file_name())) {
            crate::note(&format!(
                "warning: {} is not this run's, and stays; move it away, or `apply` and `verify` will take it for the run's",
                folder.join(patch).display()
            ));
        }
        Ok(names)
    }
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
    read_decided(folder)
}

/// `None` if the folder has no list of them, as those of the first release have not.
pub fn read_changes(folder: &Path) -> Result<Option<Changes>> {
    #[derive(Deserialize)]
    struct Listed {
        #[serde(default, deserialize_with = "upgraded")]
        changes: Option<Changes>,
    }
    fn upgraded<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Option<Changes>, D::Error> {
        let mut changes = serde_json::Value::deserialize(json)?;
        crate::journal::earlier_changes::upgrade(&mut changes);
        serde_json::from_value(changes).map_err(serde::de::Error::custom)
    }
    Ok(read_decided::<Listed>(folder)?.and_then(|listed| listed.changes))
}

/// Some of the keys of [`POLICY`], if the folder has that file.
fn read_decided<T: DeserializeOwned>(folder: &Path) -> Result<Option<T>> {
    let path = folder.join(POLICY);
    let parse = || {
        serde_json::from_str(&read(&path)?)
            .with_context(|| format!("{} is damaged; delete it, and `mmq-tune emit` writes it again", path.display()))
    };
    path.exists().then(parse).transpose()
}

fn read(path: &Path) -> Result<String> {
    files::read_text(path, MAX_FILE_MIB).with_context(|| format!("cannot read {}", path.display()))
}
