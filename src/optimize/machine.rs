//! Whether this machine has the memory and the disk for the builds, and how long they will take.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

/// Most of llama.cpp's files take a compiler less, and a few take twice as much.
const COMPILER_BYTES: u64 = 1 << 30;

/// With room to spare: a build folder with two builds kept beside it, one more build, and one installed.
const FIRST_BUILDS_BYTES: u64 = 4 << 30;
pub const BUILD_BYTES: u64 = 1 << 30;

/// What a host showed with ggml 1.0: see docs/figures.md. The first is what is left of that build after the sweep.
const STOCK_CORE_SECONDS: u64 = 5300;
const PATCHED_CORE_SECONDS: u64 = 3400;
/// For `refine`, the checks and the servers of one small model, with some tests in doubt.
const MODEL_SECONDS: u64 = 460;

/// Whether an earlier run, for any model, has built this stock llama.cpp.
#[derive(Clone, Copy)]
pub enum StockBuild {
    Cached,
    ToDo,
}

pub fn cache_bytes(stock: StockBuild) -> u64 {
    match stock {
        StockBuild::Cached => BUILD_BYTES,
        StockBuild::ToDo => FIRST_BUILDS_BYTES,
    }
}

/// The compilers that the sweep may run at once. llama.cpp's build runs as many again beside them.
pub fn jobs(asked: Option<u16>, free_bytes: Option<u64>) -> Result<usize> {
    let cores = crate::arguments::jobs(asked);
    let Some(free) = free_bytes.filter(|_| asked.is_none()) else { return Ok(cores) };
    let pairs = usize::try_from(free / (2 * COMPILER_BYTES))?;
    ensure!(
        pairs > 0,
        "{} of memory are free, and the compilers need {}; close other programs, or pass --jobs 1 to try anyway",
        ByteSize(free),
        ByteSize(2 * COMPILER_BYTES)
    );
    Ok(cores.min(pairs))
}

/// `folder` need not exist yet. `flag` is the one that names another.
pub fn check_disk(folder: &Path, bytes: u64, flag: &str) -> Result<()> {
    let Some(disk) = folder.ancestors().find_map(|existing| rustix::fs::statvfs(existing).ok()) else { return Ok(()) };
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    ensure!(
        free >= bytes,
        "{} needs about {}, and its disk has {} free; free some, or name another folder with {flag}",
        folder.display(),
        ByteSize(bytes),
        ByteSize(free)
    );
    Ok(())
}

/// The sweep and the stock build share the cores.
pub fn expected_time(sweep: Duration, stock: StockBuild, models: usize, jobs: usize) -> Duration {
    let of_stock = match stock {
        StockBuild::Cached => 0,
        StockBuild::ToDo => STOCK_CORE_SECONDS,
    };
    let core_seconds = of_stock + PATCHED_CORE_SECONDS;
    sweep + Duration::from_secs(core_seconds / jobs as u64 + MODEL_SECONDS * models as u64)
}
