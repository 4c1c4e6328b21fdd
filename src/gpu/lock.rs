//! Keeps two runs on one machine from timing on the same GPU at once.

use std::fs::{File, TryLockError};
use std::time::Duration;

use itertools::Itertools;

use super::Device;

/// Waits until no other run uses `devices`, or `go_on` says no. All runs take them in one order, so that none
/// holds a GPU that the run it waits for needs.
pub fn reserve<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
    say: impl Fn(&str),
    go_on: impl Fn() -> bool,
) -> Vec<File> {
    devices
        .into_iter()
        .sorted_by_key(|device| &device.pci)
        .filter_map(|device| reserve_one(device, &say, &go_on))
        .collect()
}

/// Where no lock file can be had, the drift checks must do.
fn reserve_one(device: &Device, say: impl Fn(&str), go_on: impl Fn() -> bool) -> Option<File> {
    let path = std::env::temp_dir().join(format!("mmq-tune-gpu-{}.lock", device.pci));
    let file = File::open(&path).or_else(|_| File::create_new(&path)).or_else(|_| File::open(&path)).ok()?;
    let busy = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if busy() {
        say(&format!("waiting for another mmq-tune to leave {device}"));
        while busy() && go_on() {
            std::thread::sleep(Duration::from_millis(200));
        }
    }
    Some(file)
}
