//! `mmq-tune doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::say;
use crate::compile;
use crate::gpu::{Device, devices};
use crate::upstream::{Tree, Vendor};

#[derive(clap::Args)]
pub struct Arguments {
    /// A llama.cpp or ggml checkout [default: the bundled sources]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
}

/// Says what is there and what is missing. It fails only on a tree that cannot be read.
pub fn run(arguments: Arguments) -> Result<ExitCode> {
    say(format!(
        "mmq-tune {}, built {} AMD support",
        env!("CARGO_PKG_VERSION"),
        if cfg!(feature = "hip") { "with" } else { "without" }
    ))?;
    let mut ready = Vec::new();
    for (vendor, name) in [(Vendor::Nvidia, "NVIDIA"), (Vendor::Amd, "AMD")] {
        let compiler = compile::find_compiler(vendor);
        match &compiler {
            Ok(compiler) => say(format!("{name} compiler: {} ({})", compiler.version(), compiler.path().display()))?,
            Err(error) => say(format!("{name} compiler: {error:#}"))?,
        }
        let found = devices::list(vendor, compile::build_hip_probe)
            .or_else(|error| say(format!("{name} GPU: {error:#}")).map(|()| Vec::new()))?;
        for device in found {
            say(format!(
                "{name} GPU: {device}, {}, driver {}{}",
                bytesize::ByteSize(device.memory_bytes),
                device.driver,
                sensors(&device)
            ))?;
            let usable = device.arch().and_then(|arch| {
                devices::choose(Some(arch), &[device.ordinal], compile::build_hip_probe)?;
                compiler.as_ref().map_err(|_| anyhow::anyhow!("it has no compiler"))?.supports(arch).map(|()| arch)
            });
            match usable {
                Ok(arch) => ready.push(format!("mmq-tune sweep --arch {arch} --device {}", device.ordinal)),
                Err(error) => say(format!("  cannot be measured: {error:#}"))?,
            }
        }
    }
    say(format!(
        "Cache: {}",
        crate::cache::location(std::env::var_os("MMQ_TUNE_CACHE").map(PathBuf::from).as_deref())?.display()
    ))?;
    let tree = Tree::open(arguments.llama_cpp.as_deref())?;
    let sources = tree.sources();
    say(format!(
        "Sources: {}, ggml {}, {} tables, fingerprint {}",
        tree.name(),
        sources.ggml_version,
        tree.table_names().count(),
        sources.fingerprint
    ))?;
    match ready.first() {
        Some(command) => say(format!("Ready: {command}"))?,
        None => say("No GPU is ready to measure on. `mmq-tune sweep --replay` runs anywhere.")?,
    }
    Ok(ExitCode::SUCCESS)
}

fn sensors(device: &Device) -> String {
    device.reading().map_or(String::new(), |reading| format!(", {} MHz, {} °C", reading.mhz, reading.celsius))
}
