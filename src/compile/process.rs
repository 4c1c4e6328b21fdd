//! Runs a compiler, and tells its refusal of the code from a failure of the machine.

use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use wait4::Wait4;

/// What marks the lines of a log that say why. GNU's linker does not call its complaints errors.
const COMPLAINTS: [&str; 5] = ["error", "fatal", "multiple definition", "undefined reference", "cannot find"];

/// The compiler ran and refused the code; any other failure is one of the machine.
#[derive(Debug)]
pub struct Rejected(pub String);

impl std::fmt::Display for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Rejected {}

pub struct Finished {
    pub log: String,
    /// It leaves out the time that the compiler waited for a core.
    pub cpu_time: Duration,
}

/// Returns the compiler's log.
pub fn run(compiler: &Path, folder: &Path, flags: &[String]) -> Result<String> {
    Ok(run_timed(compiler, folder, flags)?.log)
}

/// The compiler runs at low priority, so that it does not hold up the timing loop.
pub fn run_timed(compiler: &Path, folder: &Path, flags: &[String]) -> Result<Finished> {
    let (mut reader, writer) = std::io::pipe()?;
    let mut command = crate::children::command("nice")?;
    command.arg(compiler).args(flags).current_dir(folder).env("TMPDIR", folder).env("LC_ALL", "C");
    command.stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.spawn().with_context(|| format!("cannot run {}", compiler.display()))?;
    // The command holds the pipe open.
    drop(command);
    let mut printed = Vec::new();
    reader.read_to_end(&mut printed)?;
    let (ended, log) = (child.wait4()?, String::from_utf8_lossy(&printed).into_owned());
    if ended.status.success() {
        return Ok(Finished { log, cpu_time: ended.rusage.utime + ended.rusage.stime });
    }
    if let Some(cause) = super::too_new_for_nvcc(&log) {
        bail!(cause);
    }
    let errors = log
        .lines()
        .filter(|line| COMPLAINTS.iter().any(|words| line.contains(words)))
        .take(3)
        .map(str::trim)
        .join("; ");
    let machine_failed =
        ["No space left", "Cannot allocate", "Killed", "due to signal"].iter().any(|sign| log.contains(sign));
    if errors.is_empty() || machine_failed || ended.status.code().is_none() {
        bail!("{} failed ({}): {}", compiler.display(), ended.status, log.lines().tail(5).join("; "));
    }
    Err(Rejected(errors).into())
}

/// What a tool prints, if it runs.
pub fn ask(tool: &Path, flags: &[&str]) -> Result<String> {
    let output = Command::new(tool).args(flags).output().with_context(|| format!("cannot run {}", tool.display()))?;
    ensure!(output.status.success(), "`{} {}` failed", tool.display(), flags.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
