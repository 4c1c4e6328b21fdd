//! Tells whether two trees have the same kernels.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::checkout::line_ends::LineEnds;
use super::{Arch, Tree};
use crate::digest::digest;
use crate::patterns::regex;

/// What a journal records of the sources that were measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub fingerprint: String,
    pub ggml_version: String,
    pub prefix: String,
    /// The hash of each file that a matmul's kernels are compiled from, by path below ggml's root.
    pub kernel_files: BTreeMap<String, String>,
}

impl Sources {
    /// The kernel files that both have, and that differ, as paths from the tree's root. A file that only one has is
    /// included by one that differs, or is for another GPU, or was not hashed by an earlier release.
    pub fn changed_files(&self, other: &Sources) -> Vec<String> {
        let differs = |(path, hash): &(&String, &String)| other.kernel_files.get(*path).is_some_and(|own| own != *hash);
        self.kernel_files.iter().filter(differs).map(|(path, _)| format!("{}{path}", other.prefix)).collect()
    }

    /// The kernel files that `files` lack, or that differ there in more than their line ends, below ggml's root.
    pub fn changed_in(&self, files: &BTreeMap<String, String>) -> Vec<String> {
        let is_changed = |path: &&String| files.get(*path).and_then(|text| self.as_measured(path, text)).is_none();
        self.kernel_files.keys().filter(is_changed).cloned().collect()
    }

    /// What the user should know if these are the bundled sources.
    pub fn age_of_bundled(&self) -> String {
        format!(
            "The bundled sources are ggml {}, as packaged on 3 November 2026, and llama.cpp has since reached 1.0. \
             Their patches may not fit master; a sweep with --llama-cpp master tunes that.",
            self.ggml_version
        )
    }

    /// Without the files that `tree` includes only for other GPUs than `arch`.
    pub fn read_by(&self, arch: Arch, tree: &Tree) -> Sources {
        let (mut own, others) = (self.clone(), tree.files_of_other_gpus(arch));
        own.kernel_files.retain(|path, _| !others.contains(path));
        own
    }

    /// The file at `path` as it was measured, if `text` differs from that in its line ends at most.
    fn as_measured(&self, path: &str, text: &str) -> Option<String> {
        let hash = self.kernel_files.get(path)?;
        let converted = LineEnds::VARIANTS.iter().map(|line_ends| line_ends.convert(text));
        std::iter::once(text.to_owned()).chain(converted).find(|text| digest([text]) == *hash)
    }
}

impl Tree {
    /// The name and number of each part of ggml's version, from its CMake file.
    pub fn version(&self) -> Vec<[&str; 2]> {
        let part = regex(r"set\((GGML_VERSION_(?:MAJOR|MINOR|PATCH)) ([0-9]+)\)");
        part.captures_iter(self.file("CMakeLists.txt").unwrap_or_default()).map(|found| found.extract().1).collect()
    }

    /// This tree, with the line ends that its kernel files had when `sources` were measured.
    pub fn with_line_ends_of(mut self, sources: &Sources) -> Tree {
        for (path, text) in &mut self.files {
            if let Some(measured) = sources.as_measured(path, text) {
                *text = measured;
            }
        }
        self
    }

    pub fn sources(&self) -> Sources {
        let version = self.version().into_iter().map(|[_, number]| number).join(".");
        let kernel_files = self.matmul_files().into_iter().map(|path| (path.to_owned(), digest([&self.files[path]])));
        Sources {
            fingerprint: digest(self.files.iter().flat_map(|(path, text)| [path, text])),
            ggml_version: if version.is_empty() { "unknown".into() } else { version },
            prefix: self.prefix.clone(),
            kernel_files: kernel_files.collect(),
        }
    }
}
