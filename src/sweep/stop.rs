//! Ending a sweep early, on Ctrl-C or when its budget is spent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// A handler cannot be taken back, so it must know when there is no sweep left to wind down.
static IS_OVER: AtomicBool = AtomicBool::new(false);

pub struct Stop {
    deadline: Option<Instant>,
    failed: AtomicBool,
}

impl Stop {
    /// A second Ctrl-C ends the process at once; the journal is whole at any moment.
    pub fn new(budget: Option<Duration>) -> Stop {
        _ = ctrlc::set_handler(|| {
            if INTERRUPTED.swap(true, Ordering::Relaxed) || IS_OVER.load(Ordering::Relaxed) {
                std::process::exit(130);
            }
        });
        Stop { deadline: budget.and_then(|budget| Instant::now().checked_add(budget)), failed: AtomicBool::new(false) }
    }

    pub fn interrupted(&self) -> bool {
        INTERRUPTED.load(Ordering::Relaxed)
    }

    /// Whether the user has asked for an end.
    pub fn requested(&self) -> bool {
        self.interrupted() || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Ends the other threads after one has failed. Says whether this is the first reason to stop.
    pub fn fail(&self) -> bool {
        !self.failed.swap(true, Ordering::Relaxed) && !self.requested()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.requested() && !self.failed.load(Ordering::Relaxed), "stopped");
        Ok(())
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        IS_OVER.store(true, Ordering::Relaxed);
    }
}
