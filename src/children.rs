//! Child processes and scratch folders that do not outlive the tuner, however it ends.
//!
//! Every child joins the process group of a shell that waits for our end of a pipe to close. So even after
//! `kill -9`, the shell ends the group and removes the scratch folders. Ctrl-C does not reach that group.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

/// Build tools get a second to remove their half-written files.
const WATCH: &str = r#"trap '' TERM HUP; read -r _; kill -TERM 0; sleep 1; rm -rf "$0"; kill -KILL 0"#;

/// The shell that cleans up after us.
struct Cleaner {
    shell: Child,
    scratch: PathBuf,
}

static CLEANER: OnceLock<std::io::Result<Cleaner>> = OnceLock::new();

fn cleaner() -> Result<&'static Cleaner> {
    let start = || {
        let scratch = tempfile::Builder::new().prefix("mmq-tune-").tempdir()?.keep();
        let mut shell = Command::new("sh");
        shell.args(["-c", WATCH]).arg(&scratch).process_group(0);
        Ok(Cleaner { shell: shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, scratch })
    };
    CLEANER.get_or_init(start).as_ref().map_err(|error| anyhow!("cannot make a scratch folder; check TMPDIR: {error}"))
}

pub fn command(program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = Command::new(program);
    command.process_group(Pid::from_child(&cleaner()?.shell).as_raw_pid()).stdin(Stdio::null());
    Ok(command)
}

pub fn scratch() -> Result<TempDir> {
    tempfile::tempdir_in(&cleaner()?.scratch).context("cannot make a scratch folder; check TMPDIR")
}

/// Ends the children that run now.
pub fn end_all() {
    if let Some(Ok(cleaner)) = CLEANER.get() {
        _ = kill_process_group(Pid::from_child(&cleaner.shell), Signal::TERM);
    }
}
