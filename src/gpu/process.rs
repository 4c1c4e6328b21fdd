//! One process that runs kernels and answers in lines of JSON: its pipes, its log, and how it ended.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Purpose, Reply};
use super::{Visibility, environment};

pub struct Process<R> {
    child: Child,
    tasks: ChildStdin,
    replies: Receiver<R>,
    log: File,
    pub started: Instant,
}

impl Process<Reply> {
    /// A worker.
    pub fn spawn(gpu: &Visibility, library_dirs: &[PathBuf]) -> Result<Process<Reply>> {
        let mut command = environment::command(&std::env::current_exe()?, gpu, None, library_dirs)?;
        command.arg("worker");
        Process::start(command)
    }

    /// Tells a new worker what it is for, and waits until it is ready. An error reads on from "the worker".
    pub fn begin(&mut self, purpose: &Purpose, timeout: Duration) -> Result<(), String> {
        self.send(purpose);
        match self.receive(timeout)? {
            Reply::CannotStart(error) => Err(format!("says: {error}")),
            _ => Ok(()),
        }
    }

    pub fn send(&mut self, message: &impl Serialize) {
        _ = serde_json::to_string(message).map(|line| self.send_line(&line));
    }
}

impl<R: DeserializeOwned + Send + 'static> Process<R> {
    pub fn start(mut command: Command) -> Result<Process<R>> {
        let log = tempfile::tempfile()?;
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let (tasks, output) = child.stdin.take().zip(child.stdout.take()).context("the worker has no pipes")?;
        let (sender, replies) = channel();
        std::thread::spawn(move || {
            let mut replies = BufReader::new(output).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
            replies.try_for_each(|reply| sender.send(reply).ok())
        });
        Ok(Process { child, tasks, replies, log, started: Instant::now() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A process that cannot be written to is dead, which the next `receive` reports.
    pub fn send_line(&mut self, line: &str) {
        _ = self.tasks.write_all(format!("{line}\n").as_bytes());
    }

    pub fn receive(&mut self, timeout: Duration) -> Result<R, String> {
        self.replies.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("hung for {} s", timeout.as_secs()),
            RecvTimeoutError::Disconnected => {
                let status = self.child.wait().map_or("unknown status".into(), |status| status.to_string());
                let log = self.end_and_read_log();
                let cause = log.lines().find(|line| line.to_lowercase().contains("error")).or(log.lines().last());
                format!(
                    "crashed: {}",
                    cause.map_or(status, |line| line.split_whitespace().join(" ").chars().take(300).collect())
                )
            }
        })
    }
}

impl<R> Process<R> {
    pub fn end_and_read_log(&mut self) -> String {
        self.end();
        let mut log = Vec::new();
        _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut log));
        String::from_utf8_lossy(&log).into_owned()
    }

    fn end(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl<R> Drop for Process<R> {
    fn drop(&mut self) {
        self.end();
    }
}
