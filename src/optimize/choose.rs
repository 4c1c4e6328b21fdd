//! Which of some changes to keep: patches, or settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::verdict::Objection;

pub struct Chosen<Change, Trial> {
    /// The trial of those that are kept. `None` if there is none.
    pub kept: Option<Trial>,
    /// Each with what spoke against it.
    pub left_out: BTreeMap<Change, String>,
}

/// Tries all changes together, which is one trial. Only on an objection are they added one by one, to find those that
/// bring it; noise would leave each in doubt, and so leaves all out. `try_with` gives a trial, or the objection.
pub fn choose<Change: Copy + Ord, Trial>(
    changes: &BTreeSet<Change>,
    try_with: impl Fn(&BTreeSet<Change>) -> Result<Result<Trial, Objection>>,
) -> Result<Chosen<Change, Trial>> {
    let mut chosen = Chosen { kept: None, left_out: BTreeMap::new() };
    if changes.len() > 1 {
        match try_with(changes)? {
            Ok(trial) => return Ok(Chosen { kept: Some(trial), ..chosen }),
            Err(Objection { words, is_noise: true }) => {
                return Ok(Chosen {
                    left_out: changes.iter().map(|change| (*change, words.clone())).collect(),
                    ..chosen
                });
            }
            Err(_) => {}
        }
    }
    let mut sound = BTreeSet::new();
    for &change in changes {
        let with_it = sound.iter().copied().chain([change]).collect();
        match try_with(&with_it)? {
            Ok(trial) => (sound, chosen.kept) = (with_it, Some(trial)),
            Err(objection) => _ = chosen.left_out.insert(change, objection.words),
        }
    }
    Ok(chosen)
}
