//! Chooses the settings and the patches for the owner's models, by what the built servers do.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::{Itertools, izip};

use super::choose::{Chosen, choose};
use super::rounds::{self, Build, Setup, Timer};
use super::server::Failed;
use super::settings::{OurSettings, Screening, Setting};
use crate::domain::Patch;
use crate::journal::verification::{Test, Verification};
use crate::note;
use crate::verify::Unbuilt;

/// A build with some of the patches, and whether it computes what stock does, for each model.
pub struct Checked {
    pub build: Build,
    pub verifications: Vec<Verification>,
}

/// What became of one model.
pub struct Outcome {
    pub settings: OurSettings,
    pub left_out: BTreeMap<Setting, String>,
    /// Stock as it is given, against stock with our settings.
    pub of_settings: Vec<Test>,
    /// The same, against the installed build with our settings.
    pub of_both: Vec<Test>,
}

pub struct Decided {
    /// `None` if stock is to be installed.
    pub kept: Option<Checked>,
    pub left_out: BTreeMap<Patch, String>,
    /// One for each model.
    pub outcomes: Vec<Outcome>,
}

pub struct Owner<'a> {
    pub stock: &'a Build,
    /// One for each model.
    pub timers: &'a [Timer<'a>],
    pub ubatches: &'a [u32],
    pub build_and_check: &'a dyn Fn(&BTreeSet<Patch>) -> Result<Checked>,
}

/// A server that fails is a fault of what was tried, since it has run as it was given.
fn fault_of(compared: Result<Vec<Test>>) -> Result<Result<Vec<Test>, String>> {
    match compared {
        Err(error) if error.is::<Failed>() => Ok(Err(format!("with it, the server fails: {error}"))),
        Err(error) => Err(error),
        Ok(tests) => Ok(rounds::fault(&tests).map_or(Ok(tests), Err)),
    }
}

impl Owner<'_> {
    pub fn decide(&self, patches: &BTreeSet<Patch>) -> Result<Decided> {
        // The best settings are those for the build that is likely to be installed.
        let whole = (!patches.is_empty()).then(|| self.checked(patches)).transpose()?.and_then(Result::ok);
        let sound = whole.as_ref().filter(|whole| whole.verifications.iter().all(|one| one.faults().is_empty()));
        let likely = sound.map_or(self.stock, |whole| &whole.build);
        let chosen: Vec<_> = self.timers.iter().map(|timer| self.choose_settings(timer, likely)).try_collect()?;
        let settings = chosen.iter().map(|one| one.kept.clone().unwrap_or_default()).collect_vec();

        let Chosen { kept, left_out } = choose(patches, |patches| self.try_patches(patches, &settings))?;
        let kept = kept.filter(|kept| kept.verifications.iter().flat_map(|one| &one.tests).any(rounds::is_faster));
        let installed = kept.as_ref().map_or(self.stock, |kept| &kept.build);
        let mut outcomes = Vec::new();
        for (timer, settings, Chosen { left_out, .. }) in izip!(self.timers, settings, chosen) {
            let given = Setup { build: self.stock, settings: OurSettings::default() };
            let [ours, last] = [self.stock, installed].map(|build| Setup { build, settings: settings.clone() });
            let tried = kept.as_ref().map_or(likely, |kept| &kept.build);
            let contest = timer.contest_for(&Setup { build: tried, settings: settings.clone() })?;
            contest.take_first_rounds(&[&given, &ours, &last])?;
            let (of_settings, of_both) = (contest.tests(&given, &ours)?, contest.tests(&given, &last)?);
            outcomes.push(Outcome { settings, left_out, of_settings, of_both });
        }
        Ok(Decided { kept, left_out, outcomes })
    }

    /// Stock has been built, so a build that fails is a fault of the patches: a tuned row is compiled here for the first
    /// time in the kernels that no model runs.
    fn checked(&self, patches: &BTreeSet<Patch>) -> Result<Result<Checked, String>> {
        match (self.build_and_check)(patches) {
            Err(error) if error.is::<Unbuilt>() => {
                let cause = error.root_cause().to_string();
                Ok(Err(format!("it does not compile: {}", cause.lines().skip(1).take(2).join("; "))))
            }
            checked => checked.map(Ok),
        }
    }

    fn choose_settings(&self, timer: &Timer, likely: &Build) -> Result<Chosen<Setting, OurSettings>> {
        note(&format!("{}: choosing the settings", timer.served.name));
        let proposed = Screening { timer, build: likely }.propose(self.ubatches)?;
        let given = Setup { build: self.stock, settings: OurSettings::default() };
        choose(&proposed.0, |some| {
            let settings = OurSettings(some.clone());
            let [ours, last] = [self.stock, likely].map(|build| Setup { build, settings: settings.clone() });
            let contest = timer.contest_for(&last)?;
            // These rounds serve the patches too. A failure shows again in the comparison that it belongs to.
            _ = fault_of(contest.take_first_rounds(&[&given, &ours, &last]).map(|()| Vec::new()))?;
            Ok(fault_of(contest.compare(&given, &ours))?.map(|_| settings))
        })
    }

    /// Each verification gets the tests of its model.
    fn try_patches(&self, patches: &BTreeSet<Patch>, settings: &[OurSettings]) -> Result<Result<Checked, String>> {
        note(&format!("trying {}", patches.iter().map(|patch| patch.file_name()).join(", ")));
        let Checked { build, mut verifications } = match self.checked(patches)? {
            Ok(checked) => checked,
            Err(fault) => return Ok(Err(fault)),
        };
        for (timer, settings, verification) in izip!(self.timers, settings, &mut verifications) {
            let [before, after] = [self.stock, &build].map(|build| Setup { build, settings: settings.clone() });
            let tried = match verification.faults().into_iter().next() {
                Some(fault) => Err(fault),
                None => {
                    fault_of(timer.contest_for(&after)?.compare(&before, &after)).context(timer.served.name.clone())?
                }
            };
            match tried {
                Ok(tests) => (verification.tests, verification.server) = (tests, true),
                Err(fault) => return Ok(Err(format!("for {}, {fault}", timer.served.name))),
            }
        }
        Ok(Ok(Checked { build, verifications }))
    }
}
