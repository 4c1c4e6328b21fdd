//! Shows a child process one GPU and hides the others, so that to the child it is device 0.
//!
//! HIP refuses a library that lacks code for any GPU that it sees, and ours have code for one architecture. Also,
//! llama.cpp numbers its GPUs without the integrated ones, so its numbers are not the runtime's.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::upstream::Vendor;

/// The number that the child knows its GPU by.
pub const ONLY_DEVICE: i32 = 0;

/// An environment variable, and the value with which it names one GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Visibility {
    pub variable: String,
    pub value: String,
}

/// The variables that list the GPUs of a runtime. It obeys the first that is set.
/// `ROCR_VISIBLE_DEVICES` works a layer below HIP, whose numbers count what it leaves, so the child just inherits it.
fn variables(runtime: Vendor) -> &'static [&'static str] {
    match runtime {
        Vendor::Nvidia => &["CUDA_VISIBLE_DEVICES"],
        Vendor::Amd => &["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    }
}

impl Visibility {
    /// Of the GPU that `runtime` numbers `ordinal` in this process.
    pub fn only(runtime: Vendor, ordinal: u32) -> Visibility {
        let variables = variables(runtime);
        let users_list = variables.iter().filter_map(|name| std::env::var(name).ok()).find(|list| !list.is_empty());
        let value = users_list.and_then(|list| entry(&list, ordinal)).unwrap_or_else(|| ordinal.to_string());
        Visibility { variable: variables[0].to_owned(), value }
    }

    /// Of several GPUs of one runtime.
    pub fn of_all<'a>(each: impl Iterator<Item = &'a Visibility> + Clone) -> Visibility {
        let variable = each.clone().next().map_or(String::new(), |first| first.variable.clone());
        Visibility { variable, value: each.map(|one| &one.value).join(",") }
    }
}

/// An entry is a number or a UUID. HIP counts a repeated one once, and allows quotes around the list.
fn entry(list: &str, ordinal: u32) -> Option<String> {
    list.split(',').map(|entry| entry.trim_matches([' ', '"'])).unique().nth(ordinal as usize).map(str::to_owned)
}
