//! Progress on standard error: bars on a terminal, a plain line now and then elsewhere.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressState, ProgressStyle};

use super::plan::Work;
use crate::turns::lock;

const LINE_INTERVAL: Duration = Duration::from_secs(15);

pub struct Progress {
    bars: MultiProgress,
    kernels: ProgressBar,
    timings: ProgressBar,
    last_line: Mutex<Instant>,
}

/// By the mean rate so far. The recent rate says nothing: compiling and timing take turns.
/// Nor does the rate of the first fifth, which waits for the harness. Past the expected work, the end is unknown.
fn time_left(done: u64, all: Option<u64>, elapsed: Duration) -> Option<Duration> {
    let all = all.filter(|all| 5 * done >= *all && done < *all)?;
    Duration::try_from_secs_f64(elapsed.as_secs_f64() * (all - done) as f64 / done as f64).ok()
}

fn in_words(left: Option<Duration>) -> String {
    left.map_or("no estimate".into(), |left| format!("{} left", HumanDuration(left)))
}

impl Progress {
    pub fn new(expected: Work) -> Progress {
        let bars = MultiProgress::new();
        let bar = |name: &'static str, length: usize| {
            let template = "{prefix:>8} [{wide_bar}] {human_pos} of about {human_len}, {left}";
            let style = ProgressStyle::with_template(template)
                .expect("the template is valid")
                .progress_chars("=> ")
                .with_key("left", |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                    _ = out.write_str(&in_words(time_left(state.pos(), state.len(), state.elapsed())));
                });
            let bar = ProgressBar::new(length as u64).with_style(style).with_prefix(name);
            if length == 0 { ProgressBar::hidden() } else { bars.add(bar) }
        };
        let (kernels, timings) = (bar("kernels", expected.kernels), bar("timings", expected.timings));
        Progress { bars, kernels, timings, last_line: Mutex::new(Instant::now()) }
    }

    pub fn say(&self, line: &str) {
        self.bars.suspend(|| _ = writeln!(std::io::stderr(), "{line}"));
    }

    pub fn advance(&self, done: Work) {
        for (bar, count) in [(&self.kernels, done.kernels), (&self.timings, done.timings)] {
            bar.inc(count as u64);
            bar.set_length(bar.length().unwrap_or(0).max(bar.position()));
        }
        let mut last_line = lock(&self.last_line);
        if !std::io::stderr().is_terminal() && last_line.elapsed() >= LINE_INTERVAL {
            *last_line = Instant::now();
            let count = |bar: &ProgressBar| format!("{} of about {}", bar.position(), bar.length().unwrap_or(0));
            let last = if self.timings.length().unwrap_or(0) > 0 { &self.timings } else { &self.kernels };
            let left = in_words(time_left(last.position(), last.length(), last.elapsed()));
            self.say(&format!("kernels {}, timings {}; {left}", count(&self.kernels), count(&self.timings)));
        }
    }

    /// Replaces what a finished type was expected to take by what it took.
    pub fn settle(&self, expected: Work, done: Work) {
        for (bar, expected, done) in
            [(&self.kernels, expected.kernels, done.kernels), (&self.timings, expected.timings, done.timings)]
        {
            bar.set_length(
                (bar.length().unwrap_or(0) + done as u64).saturating_sub(expected as u64).max(bar.position()),
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.kernels.finish_and_clear();
        self.timings.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_mean_rate_and_is_unknown_at_first() {
        let minute = Duration::from_secs(60);
        assert_eq!(time_left(25, Some(100), minute), Some(3 * minute));
        assert_eq!(time_left(0, Some(100), minute), None);
        assert_eq!(time_left(0, Some(0), minute), None);
        assert_eq!(time_left(100, Some(100), minute), None);
        assert_eq!(time_left(51, Some(180_000), 2 * minute), None);
    }
}
