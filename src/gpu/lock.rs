//! Keeps two runs on one machine from timing on the same GPU at once.

use std::fs::{File, TryLockError};
use std::time::Duration;

use super::Device;

/// Waits until no other run uses `device`, or `go_on` says no. Where no lock file can be had, the drift checks must do.
pub fn reserve(device: &Device, say: impl Fn(&str), go_on: impl Fn() -> bool) -> Option<File> {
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
