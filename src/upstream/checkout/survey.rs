//! Finds out from a checkout's files how much of each known patch they have.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::Files;
use super::diff::FileDiff;
use super::record::Entry;
use crate::upstream::Sources;

pub struct Survey {
    /// The files without the whole and the partial patches.
    pub base: Files,
    /// The recorded patches in their order, then the run's others.
    pub found: Vec<Found>,
    /// The recorded patches that count as part of the sources, because the run measured them too.
    pub beneath: Vec<Entry>,
}

pub struct Found {
    pub entry: Entry,
    pub state: State,
}

#[derive(PartialEq)]
pub enum State {
    Absent,
    Whole,
    /// Some files have the patch and the others have none of it, as after a kill or `git checkout .`.
    Partial,
    /// Someone has changed the patch's lines in these files, so it cannot be taken out.
    Edited {
        paths: Vec<String>,
    },
}

impl Survey {
    /// `of_run` are the patches in the run folder. They may have gone in with no record, by `git apply` for one.
    pub fn new(files: &Files, recorded: &[Entry], of_run: &[Entry]) -> Survey {
        let unrecorded = of_run.iter().filter(|entry| !recorded.iter().any(|other| other.is_same_patch(entry)));
        let entries = recorded.iter().chain(unrecorded).collect_vec();
        let mut rest = files.clone();
        let whole = take_whole_patches(&mut rest, &entries);
        let stripped = without(files, &entries);
        let mut found = Vec::new();
        for entry in entries {
            let state = if whole.contains(&entry) { State::Whole } else { state_of(entry, &rest, &stripped) };
            found.push(Found { entry: entry.clone(), state });
        }
        let removable = found.iter().filter(|one| !is_held_back(one, &found)).map(|one| &one.entry).collect_vec();
        Survey { base: without(files, &removable), found, beneath: Vec::new() }
    }

    /// As [`Survey::new`], but if `sources` were measured with the oldest recorded patches in, those stay in.
    pub fn above(sources: &Sources, files: &Files, recorded: &[Entry], of_run: &[Entry]) -> Survey {
        let mut surveys = (0..=recorded.len()).map(|count| {
            let (beneath, above) = recorded.split_at(count);
            Survey { beneath: beneath.to_vec(), ..Survey::new(files, above, of_run) }
        });
        let measured = surveys.find(|survey| sources.changed_in(&survey.base).is_empty());
        measured.unwrap_or_else(|| Survey::new(files, recorded, of_run))
    }
}

/// An edited patch stays in all of its files, since the tree would not build with a part of it. So do the files
/// that it shares with a later version of itself in the run folder.
fn is_held_back(one: &Found, all: &[Found]) -> bool {
    let mut edited = all.iter().filter(|other| matches!(other.state, State::Edited { .. }));
    match one.state {
        State::Whole => false,
        State::Edited { .. } => true,
        State::Absent | State::Partial => {
            !one.entry.is_recorded() && edited.any(|other| other.entry.patch == one.entry.patch)
        }
    }
}

/// Takes out those of `entries` that `files` have in full. Where two versions of a patch both fit, the recorded
/// one counts, or else the larger.
fn take_whole_patches<'a>(files: &mut Files, entries: &[&'a Entry]) -> Vec<&'a Entry> {
    let order = |entry: &&Entry| Reverse((entry.is_recorded(), height(entry, entries), entry.file.text.len()));
    let ordered = entries.iter().copied().sorted_by_key(order);
    take_all(ordered.collect(), |entry| entry.file.take_back(files))
}

/// `files` without whatever they have of `entries`, file by file. The largest diff goes first, because a smaller
/// version of it may fit as well, and would leave the rest behind.
fn without(files: &Files, entries: &[&Entry]) -> Files {
    let mut files = files.clone();
    let diffs = entries.iter().flat_map(|entry| entry.file.diffs.iter().map(|diff| (height(entry, entries), diff)));
    let ordered = diffs.sorted_by_key(|(height, diff)| Reverse((*height, diff.size()))).map(|(_, diff)| diff);
    take_all(ordered.collect(), |diff| diff.take_back(&mut files));
    files
}

/// How many other runs lie below a patch that was written again for them. It comes out before theirs.
fn height(entry: &Entry, all: &[&Entry]) -> usize {
    let mut origins = all.iter().map(|other| &other.origin).dedup();
    entry.original.as_ref().and_then(|_| origins.position(|origin| *origin == entry.origin)).unwrap_or(0)
}

/// Offers the items to `take` again and again until it takes no more, since one may lie on top of another.
/// Returns those that it took.
fn take_all<T: Copy>(mut left: Vec<T>, mut take: impl FnMut(T) -> bool) -> Vec<T> {
    let mut taken = Vec::new();
    loop {
        let (now, later): (Vec<T>, Vec<T>) = left.into_iter().partition(|item| take(*item));
        if now.is_empty() {
            return taken;
        }
        taken.extend(now);
        left = later;
    }
}

/// The state of a patch that is not whole. `rest` are the files without the whole patches, and `stripped` are
/// the files without all that could be taken out.
fn state_of(entry: &Entry, rest: &Files, stripped: &Files) -> State {
    let diffs = &entry.file.diffs;
    let is_in_some_file = diffs.iter().any(|diff| diff.is_applied_in(rest));
    let mut paths = Vec::new();
    for diff in diffs.iter().filter(|diff| diff.applied_to(stripped).is_err()) {
        // With no sign of the patch, the file has simply moved on, as it does in a pull.
        let Some(text) = stripped.get(&diff.path) else { continue };
        if has_traces(text, diff, &entry.new_lines) || (diff.adds_file && is_in_some_file) {
            paths.push(diff.path.clone());
        }
    }
    if !paths.is_empty() {
        State::Edited { paths }
    } else if is_in_some_file {
        State::Partial
    } else {
        State::Absent
    }
}

fn has_traces(text: &str, diff: &FileDiff, new_lines: &BTreeSet<String>) -> bool {
    let own_lines: BTreeSet<&str> =
        diff.added_lines().map(str::trim).filter(|line| new_lines.contains(*line)).collect();
    diff.has_a_hunk_in(text) || text.lines().any(|line| own_lines.contains(line.trim()))
}
