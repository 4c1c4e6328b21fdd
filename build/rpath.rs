//! Has the binary find ROCm's runtime where it was linked. ROCm from pip or a tarball is unknown to the loader.

use std::path::PathBuf;
use std::process::Command;

const VARIABLES: [&str; 2] = ["HIP_PATH", "ROCM_PATH"];

fn named_by_hipconfig() -> Option<PathBuf> {
    let output = Command::new("hipconfig").arg("-p").output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

/// Lists the folders in the order in which hip-runtime-sys looks for the ROCm that it links.
pub fn print_for_cargo() {
    for name in VARIABLES {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let named = VARIABLES.into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let roots = named_by_hipconfig().into_iter().chain(named).chain(["/opt/rocm".into()]);
    // A relative entry would load libraries from wherever the binary is run.
    for root in roots.filter(|root| root.is_absolute()) {
        // `-Wl,` would split the path at its commas.
        println!("cargo::rustc-link-arg=-Xlinker");
        println!("cargo::rustc-link-arg=-rpath={}", root.join("lib").display());
    }
}
