//! Tells whether two trees have the same kernels.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::checkout::line_ends::LineEnds;
use super::cpp;
use super::tree::{Tree, cuda_path};
use crate::digest::digest;

/// What a journal records of the sources that were measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub fingerprint: String,
    pub ggml_version: String,
    pub prefix: String,
    /// The hash of each file that decides a matmul's speed, by path below ggml's root.
    pub kernel_files: BTreeMap<String, String>,
}

impl Sources {
    /// The kernel files that differ in `other`, or that only one of the two has, as paths from the tree's root.
    pub fn changed_files(&self, other: &Sources) -> Vec<String> {
        let paths: BTreeSet<&String> = self.kernel_files.keys().chain(other.kernel_files.keys()).collect();
        let differs = |path: &&String| self.kernel_files.get(*path) != other.kernel_files.get(*path);
        paths.into_iter().filter(differs).map(|path| format!("{}{path}", other.prefix)).collect()
    }

    /// The kernel files that differ in more than their line ends, or that only one side has, below ggml's root.
    pub(super) fn changed_in(&self, files: &BTreeMap<String, String>) -> Vec<String> {
        let paths = self.kernel_files.keys().merge(files.keys().filter(|path| decides_speed(path))).dedup();
        paths.filter(|path| files.get(*path).and_then(|text| self.as_measured(path, text)).is_none()).cloned().collect()
    }

    /// The file at `path` as it was measured, if `text` differs from that in its line ends at most.
    fn as_measured(&self, path: &str, text: &str) -> Option<String> {
        let hash = self.kernel_files.get(path)?;
        let converted = LineEnds::VARIANTS.iter().map(|line_ends| line_ends.convert(text));
        std::iter::once(text.to_owned()).chain(converted).find(|text| digest([text]) == *hash)
    }
}

/// Whether the file at `path`, below ggml's root, has a part in a matmul's speed.
fn decides_speed(path: &str) -> bool {
    const KERNEL_FILES: [&str; 9] = [
        "mm",
        "common.cuh",
        "ggml-cuda.cu",
        "quantize.",
        "convert.",
        "dequantize.",
        "vecdotq.",
        "vendors/",
        "ggml-common.h",
    ];
    let name = path.trim_start_matches(&cuda_path("")).trim_start_matches("src/");
    KERNEL_FILES.iter().any(|start| name.starts_with(start))
}

impl Tree {
    /// The name and number of each part of ggml's version, from its CMake file.
    pub fn version(&self) -> Vec<[&str; 2]> {
        let part = cpp::regex(r"set\((GGML_VERSION_(?:MAJOR|MINOR|PATCH)) ([0-9]+)\)");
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
        let kernel_files = self.files.iter().filter(|(path, _)| decides_speed(path));
        Sources {
            fingerprint: digest(self.files.iter().flat_map(|(path, text)| [path, text])),
            ggml_version: if version.is_empty() { "unknown".into() } else { version },
            prefix: self.prefix.clone(),
            kernel_files: kernel_files.map(|(path, text)| (path.clone(), digest([text]))).collect(),
        }
    }
}
