//! The tuner's end of a worker: starts it, gives it tasks, and starts another when it dies, hangs or grows too large.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::Serialize;

use super::allowance::{Allowance, resident_mib};
use super::environment;
use super::protocol::{Outcome, Reply, Setup, Task};

/// Loading a BLAS library from a cold disk can take this long.
const START_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Answer {
    Done(Outcome),
    OutOfMemory {
        missing_bytes: u64,
    },
    /// The worker died or hung; `arm` is the one that it was checking.
    Died {
        arm: Option<usize>,
        reason: String,
    },
}

pub struct Client {
    setup: Setup,
    library_dirs: Vec<PathBuf>,
    /// A worker that is silent this long has hung.
    timeout: Duration,
    allowance: Allowance,
    process: Option<Process>,
}

struct Process {
    child: Child,
    tasks: ChildStdin,
    replies: Receiver<Reply>,
    log: File,
    started: Instant,
}

impl Client {
    pub fn new(setup: Setup, library_dirs: Vec<PathBuf>, timeout: Duration) -> Client {
        Client { setup, library_dirs, timeout, allowance: Allowance::new(), process: None }
    }

    /// Fails only if no worker can be started.
    pub fn run(&mut self, task: &Task) -> Result<Answer> {
        let has_room = |process: &Process| {
            resident_mib(process.child.id()).is_some_and(|mib| self.allowance.permits(process.started.elapsed(), mib))
        };
        let mut process = self.process.take().filter(has_room).map_or_else(|| self.start(), Ok)?;
        process.send(task);
        let mut arm = None;
        let answer = loop {
            match process.receive(self.timeout) {
                Ok(Reply::Ready | Reply::CannotStart(_)) => {}
                Ok(Reply::Running(index)) => arm = index,
                Ok(Reply::OutOfMemory { missing_bytes }) => break Answer::OutOfMemory { missing_bytes },
                Ok(Reply::Done(outcome)) => break Answer::Done(outcome),
                Err(reason) => return Ok(Answer::Died { arm, reason }),
            }
        };
        self.process = Some(process);
        Ok(answer)
    }

    /// Ends the worker, so that the next task starts with fresh memory.
    pub fn restart(&mut self) {
        self.process = None;
    }

    fn start(&self) -> Result<Process> {
        let log = tempfile::tempfile()?;
        let mut child =
            environment::command(&std::env::current_exe()?, &self.setup.visibility, None, &self.library_dirs)?
                .arg("worker")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(log.try_clone()?)
                .spawn()
                .context("cannot start the worker")?;
        let (tasks, output) = child.stdin.take().zip(child.stdout.take()).context("the worker has no pipes")?;
        let (sender, replies) = channel();
        std::thread::spawn(move || {
            let mut replies = BufReader::new(output).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
            replies.try_for_each(|reply| sender.send(reply).ok())
        });
        let mut process = Process { child, tasks, replies, log, started: Instant::now() };
        process.send(&self.setup);
        let reason = match process.receive(START_TIMEOUT) {
            Ok(Reply::CannotStart(error)) => format!("says: {error}"),
            Ok(_) => return Ok(process),
            Err(reason) => reason,
        };
        bail!("the GPU worker does not start (`mmq-tune doctor` checks the driver and toolkit); it {reason}")
    }
}

impl Process {
    /// A worker that cannot be written to is dead, which the next `receive` reports.
    fn send(&mut self, message: &impl Serialize) {
        _ = serde_json::to_string(message).map(|line| self.tasks.write_all((line + "\n").as_bytes()));
    }

    fn receive(&mut self, timeout: Duration) -> Result<Reply, String> {
        self.replies.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("hung for {} s", timeout.as_secs()),
            RecvTimeoutError::Disconnected => {
                let status = self.child.wait().map_or("unknown status".into(), |status| status.to_string());
                let mut log = Vec::new();
                _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut log));
                let log = String::from_utf8_lossy(&log);
                let cause = log.lines().find(|line| line.to_lowercase().contains("error")).or(log.lines().last());
                format!(
                    "crashed: {}",
                    cause.map_or(status, |line| line.split_whitespace().join(" ").chars().take(300).collect())
                )
            }
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
