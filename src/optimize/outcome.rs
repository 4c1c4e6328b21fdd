//! What became of one model: its settings, and its speeds before and after.

use anyhow::Result;
use itertools::Itertools;

use super::jobs::Job;
use super::rounds::Contest;
use super::screening::Choice;
use crate::journal::verification::Test;

pub struct Outcome {
    pub choice: Choice,
    pub rows: Vec<Row>,
    /// The name of its GPU part, if the model does not fit.
    pub gpu_part: Option<String>,
}

/// One job. What cannot change it has not been timed on it.
pub struct Row {
    pub name: String,
    /// Tokens per second of stock as it is given.
    pub given: f64,
    /// Those of stock with our settings.
    pub with_settings: Option<f64>,
    /// Those of the patched build with our settings, if that is installed.
    pub patched: Option<f64>,
    /// Stock as it is given, against what is installed.
    pub installed: Option<Test>,
    /// The same on the model's GPU part, if it took that to rule out a loss.
    pub on_gpu_part: Option<Test>,
}

impl Outcome {
    /// `contest` has three setups, the last of which has been cleared and is installed.
    pub fn of(contest: &Contest, choice: Choice) -> Result<Outcome> {
        let (timer, part) = (contest.timer, contest.on_gpu_part());
        let for_gpu_part = contest.jobs_for_gpu_part()?;
        let is_patched = !contest.setups.iter().map(|setup| &setup.build.stamp).all_equal();
        (1..=timer.least_rounds).try_for_each(|round| contest.take_turns(&timer.jobs, round))?;
        let row = |job: &Job| -> Result<Row> {
            let (whole, of_neighbours) = (contest.whole(*job)?, contest.of_neighbours(*job)?);
            let settings_reach_it = !choice.settings.reaching(*job, &timer.served.line).is_empty();
            let deciding_part = part.as_ref().filter(|_| for_gpu_part.contains(job));
            Ok(Row {
                name: whole.name(),
                given: whole.speeds()[0],
                with_settings: of_neighbours.first().filter(|_| settings_reach_it).map(|test| test.speeds()[1]),
                patched: is_patched.then(|| whole.speeds()[1]),
                installed: (!of_neighbours.is_empty()).then_some(whole),
                on_gpu_part: deciding_part.map(|part| part.whole(*job)).transpose()?,
            })
        };
        let gpu_part = part.as_ref().map(|part| part.timer.served.name.clone());
        let rows = timer.jobs.iter().map(row).collect::<Result<_>>()?;
        Ok(Outcome { choice, rows, gpu_part })
    }
}
