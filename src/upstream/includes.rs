//! The files of a tree that a matmul's kernels are compiled from.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::resolver::Resolver;
use super::tree::{CUDA_DIR, cuda_path};
use super::{Arch, Tree, Vendor, table};
use crate::patterns::regex;

/// Beside the matmuls' own sources, whose names start with `mm`.
const OTHER_KERNELS: [&str; 3] = ["quantize.cu", "convert.cu", "unary.cu"];
/// It picks the kernel. It also includes the header of every other operation, none of which a matmul uses.
const DISPATCH: &str = "ggml-cuda.cu";
const INCLUDE_FOLDERS: [&str; 3] = [CUDA_DIR, "src", "include"];

impl Tree {
    /// The kernels' sources and all that they include, for any GPU, as paths below ggml's root.
    pub(super) fn matmul_files(&self) -> BTreeSet<&str> {
        let is_kernel = |path: &&str| {
            let name = path.strip_prefix(&cuda_path("")).unwrap_or_default();
            (name.starts_with("mm") && name.ends_with(".cu")) || OTHER_KERNELS.contains(&name)
        };
        let include = regex(r#"(?m)^\s*#\s*include\s*"([^"]+)""#);
        let (mut found, mut waiting) =
            (BTreeSet::new(), self.files.keys().map(String::as_str).filter(is_kernel).collect_vec());
        while let Some(path) = waiting.pop() {
            if found.insert(path) {
                waiting.extend(include.captures_iter(&self.files[path]).filter_map(|line| self.included(&line[1])));
            }
        }
        found.extend(self.included(DISPATCH));
        found
    }

    /// The file that `#include "name"` finds.
    fn included(&self, name: &str) -> Option<&str> {
        let in_folder = |folder: &&str| self.files.get_key_value(&format!("{folder}/{name}"));
        INCLUDE_FOLDERS.iter().find_map(in_folder).map(|(path, _)| path.as_str())
    }

    /// The files that are included only for other GPUs: their tables, and other vendors' headers.
    pub(super) fn files_of_other_gpus(&self, arch: Arch) -> Vec<String> {
        let other_vendor = if arch.vendor() == Vendor::Nvidia { "vendors/hip.h" } else { "vendors/cuda.h" };
        let mut names = vec![other_vendor.to_owned(), "vendors/musa.h".to_owned()];
        // Where the tables cannot be told apart, any of them may be this GPU's.
        if let Ok(own) = Resolver::new(self).and_then(|resolver| resolver.chain(arch)) {
            let others = self.table_names().filter(|name| own.iter().all(|table| table.name != *name));
            names.extend(others.map(table::file_name));
        }
        names.iter().map(|name| cuda_path(name)).collect()
    }
}
