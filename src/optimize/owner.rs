//! Chooses the settings and the patches for the owner's models, by what the built servers do.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::{Itertools, izip};

use super::choose::{Chosen, choose};
use super::outcome::Outcome;
use super::rounds::{Build, Contest, Setup, Timer};
use super::screening::{Choice, Screening};
use super::server::Failed;
use super::settings::OurSettings;
use super::verdict::{Objection, is_faster};
use crate::digest::digest;
use crate::domain::Patch;
use crate::journal::verification::Verification;
use crate::note;
use crate::verify::Unbuilt;

/// A build with some of the patches, and whether it computes what stock does, for each model.
#[derive(Clone)]
pub struct Checked {
    pub build: Build,
    pub verifications: Vec<Verification>,
}

/// A build that has passed so far, or what speaks against it.
type Tried = Result<Checked, Objection>;

/// A build that slows no model. Each verification has the tests of its model.
struct Timed {
    checked: Checked,
    /// Whether its patches are shown to gain in any test.
    is_faster: bool,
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
    /// What that has given, for each set of patches.
    pub checked: RefCell<BTreeMap<BTreeSet<Patch>, Tried>>,
}

/// A server that fails speaks against what was tried, since it has run as it was given.
fn objection_in(contest: &Contest) -> Result<Option<Objection>> {
    match contest.objection(&contest.timer.jobs) {
        Err(error) if error.is::<Failed>() => Ok(Some(format!("with it, the server fails: {error}").into())),
        objection => objection,
    }
}

impl Owner<'_> {
    /// All patches and settings are tried together. Only if that fails are the settings tried on stock, and the patches on top.
    pub fn decide(&self, patches: &BTreeSet<Patch>) -> Result<Decided> {
        let whole = (!patches.is_empty()).then(|| self.check(patches)).transpose()?.and_then(Result::ok);
        let proposed = self.propose(whole.as_ref().map_or(self.stock, |whole| &whole.build))?;
        let together = whole.as_ref().map(|_| self.try_patches(patches, &proposed)).transpose()?;
        if let Some(kept) = together.and_then(Result::ok).filter(|timed| timed.is_faster) {
            return self.decided(Chosen { kept: Some(kept), left_out: BTreeMap::new() }, proposed);
        }

        let on_stock = |(timer, proposed): (&Timer, Choice)| self.choose_settings(timer, proposed);
        let chosen: Vec<Choice> = self.timers.iter().zip(proposed).map(on_stock).try_collect()?;
        let Chosen { kept, left_out } = choose(patches, |patches| self.try_patches(patches, &chosen))?;
        self.decided(Chosen { kept: kept.filter(|timed| timed.is_faster), left_out }, chosen)
    }

    /// The best settings are those for the build that is `likely` to be installed.
    fn propose(&self, likely: &Build) -> Result<Vec<Choice>> {
        // A model's trials still count when another joins, and the patches change a little.
        let build = &Build { stamp: digest([&self.stock.stamp, likely.programs.side]), ..likely.clone() };
        self.timers.iter().map(|timer| Screening { timer, build }.propose(self.ubatches)).collect()
    }

    /// `choices` has one for each model.
    fn decided(&self, Chosen { kept, left_out }: Chosen<Patch, Timed>, choices: Vec<Choice>) -> Result<Decided> {
        let kept = kept.map(|timed| timed.checked);
        let installed = kept.as_ref().map_or(self.stock, |kept| &kept.build);
        let outcome =
            |(timer, choice): (&Timer, Choice)| Outcome::of(&self.contest(timer, &choice.settings, installed), choice);
        let outcomes = self.timers.iter().zip(choices).map(outcome).try_collect()?;
        Ok(Decided { kept, left_out, outcomes })
    }

    /// Of the three columns: stock as it is given, stock with `settings`, and `build` with them.
    fn contest<'s>(&'s self, timer: &'s Timer, settings: &OurSettings, build: &'s Build) -> Contest<'s> {
        let columns = [(self.stock, OurSettings::default()), (self.stock, settings.clone()), (build, settings.clone())];
        timer.contest(&columns.map(|(build, settings)| Setup { build, settings }))
    }

    /// Stock has been built, so a build that fails speaks against the patches: a tuned row is compiled here for the first
    /// time in the kernels that no model runs.
    fn check(&self, patches: &BTreeSet<Patch>) -> Result<Tried> {
        if let Some(known) = self.checked.borrow().get(patches) {
            return Ok(known.clone());
        }
        note(&format!("trying {}", patches.iter().map(|patch| patch.file_name()).join(", ")));
        let tried = match (self.build_and_check)(patches) {
            Err(error) if error.is::<Unbuilt>() => {
                let cause = error.root_cause().to_string();
                Err(format!("it does not compile: {}", cause.lines().skip(1).take(2).join("; ")).into())
            }
            checked => self.if_sound(checked?),
        };
        self.checked.borrow_mut().insert(patches.clone(), tried.clone());
        Ok(tried)
    }

    fn if_sound(&self, checked: Checked) -> Tried {
        let objection_for = |(timer, verification): (&Timer, &Verification)| {
            Some(format!("for {}, {}", timer.served.name, verification.faults().into_iter().next()?).into())
        };
        self.timers.iter().zip(&checked.verifications).find_map(objection_for).map_or(Ok(checked), Err)
    }

    fn choose_settings(&self, timer: &Timer, proposed: Choice) -> Result<Choice> {
        let Chosen { kept, mut left_out } = choose(&proposed.settings.0, |some| {
            let settings = OurSettings(some.clone());
            note(&format!("trying {} on stock", some.iter().join(" ")));
            let objection = objection_in(&self.contest(timer, &settings, self.stock))?;
            // Each is worth a try of its own, since it may not reach the noisy job.
            Ok(objection.map_or(Ok(settings), |objection| Err(Objection { is_noise: false, ..objection })))
        })?;
        left_out.extend(proposed.left_out);
        Ok(Choice { settings: kept.unwrap_or_default(), left_out })
    }

    fn try_patches(&self, patches: &BTreeSet<Patch>, choices: &[Choice]) -> Result<Result<Timed, Objection>> {
        let Checked { build, mut verifications } = match self.check(patches)? {
            Ok(checked) => checked,
            Err(objection) => return Ok(Err(objection)),
        };
        let mut of_patches = Vec::new();
        // The model that joined last is the likeliest to object, since the others have passed a build much like this one.
        for (timer, choice, verification) in izip!(self.timers, choices, &mut verifications).rev() {
            let (contest, name) = (self.contest(timer, &choice.settings, &build), &timer.served.name);
            if let Some(objection) = objection_in(&contest).context(name.clone())? {
                return Ok(Err(objection.after(&format!("for {name}"))));
            }
            (verification.tests, verification.server) = (contest.of_last_two(&timer.jobs)?, true);
            of_patches.extend(verification.tests.clone());
            if let Some(part) = contest.on_gpu_part() {
                of_patches.extend(part.of_last_two(&contest.jobs_for_gpu_part()?)?);
            }
        }
        Ok(Ok(Timed { checked: Checked { build, verifications }, is_faster: of_patches.iter().any(is_faster) }))
    }
}
