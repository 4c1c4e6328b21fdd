//! The tuner's end of a worker: starts it, gives it tasks, and starts another when it dies, hangs or grows too large.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::Visibility;
use super::allowance::{Allowance, Sizes};
use super::process::Process;
use super::protocol::{Outcome, Purpose, Reply, SelfTest, Setup, Task};

/// Loading a BLAS library from a cold disk can take this long.
const START_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Answer {
    Done(Outcome),
    OutOfMemory {
        missing_bytes: u64,
    },
    /// The worker died or hung; `suspect` is the index of the candidate that it was checking.
    Died {
        suspect: Option<usize>,
        reason: String,
    },
}

pub struct Client {
    setup: Setup,
    library_dirs: Vec<PathBuf>,
    /// A worker that is silent this long has hung.
    timeout: Duration,
    /// That of `process`.
    allowance: Allowance,
    process: Option<Process<Reply>>,
}

impl Client {
    pub fn new(setup: Setup, library_dirs: Vec<PathBuf>, timeout: Duration) -> Client {
        Client { setup, library_dirs, timeout, allowance: Allowance::default(), process: None }
    }

    /// Fails only if no worker can be started.
    pub fn run(&mut self, task: &Task) -> Result<Answer> {
        let has_room = |process: &Process<Reply>| {
            Sizes::now(process.id()).is_some_and(|sizes| self.allowance.permits(process.started.elapsed(), sizes))
        };
        let mut process = self.process.take().filter(has_room).map_or_else(|| self.start(), Ok)?;
        process.send(task);
        let mut suspect = None;
        let answer = loop {
            match process.receive(self.timeout) {
                Ok(Reply::Ready | Reply::CannotStart(_)) => {}
                Ok(Reply::Running(index)) => suspect = index,
                Ok(Reply::OutOfMemory { missing_bytes }) => break Answer::OutOfMemory { missing_bytes },
                Ok(Reply::Done(outcome)) => break Answer::Done(outcome),
                Err(reason) => return Ok(Answer::Died { suspect, reason }),
            }
        };
        self.process = Some(process);
        Ok(answer)
    }

    /// Ends the worker, so that the next task starts with fresh memory.
    pub fn restart(&mut self) {
        self.process = None;
    }

    /// Has the next task run on `harness`. A worker holds one, so another takes a new worker.
    pub fn take_harness(&mut self, harness: &Path) {
        if self.setup.harness != harness {
            self.setup.harness = harness.to_owned();
            self.restart();
        }
    }

    fn start(&mut self) -> Result<Process<Reply>> {
        self.allowance = Allowance::default();
        let mut process = Process::spawn(&self.setup.visibility, &self.library_dirs)?;
        process.begin(&Purpose::Measure(self.setup.clone()), START_TIMEOUT).map_err(|reason| {
            anyhow!("the GPU worker does not start (`mmq-tune doctor` checks the driver and toolkit); it {reason}")
        })?;
        Ok(process)
    }
}

pub struct FailedSelfTest {
    /// Reads on from "the worker".
    pub reason: String,
    /// All that the worker printed.
    pub log: String,
}

/// Runs `test` in a worker of its own. The outer error is that no process could be started.
pub fn self_test(test: SelfTest, gpu: &Visibility, library_dirs: &[PathBuf]) -> Result<Result<(), FailedSelfTest>> {
    let mut process = Process::spawn(gpu, library_dirs)?;
    let verdict = process.begin(&Purpose::SelfTest(test), START_TIMEOUT);
    Ok(verdict.map_err(|reason| FailedSelfTest { reason, log: process.end_and_read_log() }))
}
