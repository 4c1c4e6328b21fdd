//! Chooses the settings and the patches for the owner's models, by what the built servers do.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use itertools::{Itertools, izip};

use super::choose::{Chosen, choose};
use super::rounds::{Build, Contest, Setup, Timer};
use super::server::Failed;
use super::settings::{OurSettings, Screening, Setting};
use super::verdict::{self, Objection};
use crate::domain::Patch;
use crate::journal::verification::{Test, Verification};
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
    /// What that has given, for each set of patches.
    pub checked: RefCell<BTreeMap<BTreeSet<Patch>, Tried>>,
}

/// A server that fails speaks against what was tried, since it has run as it was given.
fn objection_in(contest: &Contest, setups: &[&Setup]) -> Result<Option<Objection>> {
    match contest.objection(setups) {
        Err(error) if error.is::<Failed>() => Ok(Some(format!("with it, the server fails: {error}").into())),
        objection => objection,
    }
}

impl Checked {
    fn is_faster(&self) -> bool {
        self.verifications.iter().flat_map(|one| &one.tests).any(verdict::is_faster)
    }
}

impl Owner<'_> {
    /// All patches and settings are tried together. Only if that fails are the settings tried on stock, and the patches on top.
    pub fn decide(&self, patches: &BTreeSet<Patch>) -> Result<Decided> {
        // The best settings are those for the build that is likely to be installed.
        let whole = (!patches.is_empty()).then(|| self.check(patches)).transpose()?.and_then(Result::ok);
        let likely = whole.as_ref().map_or(self.stock, |whole| &whole.build);
        let propose = |timer: &Timer| {
            note(&format!("{}: choosing the settings", timer.served.name));
            Screening { timer, build: likely }.propose(self.ubatches)
        };
        let proposed: Vec<OurSettings> = self.timers.iter().map(propose).try_collect()?;

        let together = whole.as_ref().map(|_| self.try_patches(patches, &proposed)).transpose()?;
        if let Some(kept) = together.and_then(Result::ok).filter(Checked::is_faster) {
            let all = |settings: OurSettings| Chosen { kept: Some(settings), left_out: BTreeMap::new() };
            let settings = proposed.into_iter().map(all).collect();
            return self.decided(Chosen { kept: Some(kept), left_out: BTreeMap::new() }, settings);
        }

        let on_stock = |(timer, proposed): (&Timer, &OurSettings)| self.choose_settings(timer, proposed);
        let chosen: Vec<_> = self.timers.iter().zip(&proposed).map(on_stock).try_collect()?;
        let settings = chosen.iter().map(|one| one.kept.clone().unwrap_or_default()).collect_vec();
        let Chosen { kept, left_out } = choose(patches, |patches| self.try_patches(patches, &settings))?;
        self.decided(Chosen { kept: kept.filter(Checked::is_faster), left_out }, chosen)
    }

    /// `settings` has those of each model.
    fn decided(&self, patches: Chosen<Patch, Checked>, settings: Vec<Chosen<Setting, OurSettings>>) -> Result<Decided> {
        let (installed, mut outcomes) = (patches.kept.as_ref().map_or(self.stock, |kept| &kept.build), Vec::new());
        for (timer, Chosen { kept, left_out }) in self.timers.iter().zip(settings) {
            let settings = kept.unwrap_or_default();
            let [given, ours, last] = self.setups(&settings, installed);
            let contest = timer.contest_for(&last)?;
            contest.take_first_rounds(&[&given, &ours, &last])?;
            let (of_settings, of_both) = (contest.tests(&given, &ours)?, contest.tests(&given, &last)?);
            outcomes.push(Outcome { settings, left_out, of_settings, of_both });
        }
        Ok(Decided { kept: patches.kept, left_out: patches.left_out, outcomes })
    }

    /// The three columns: stock as it is given, stock with `settings`, and `build` with them.
    fn setups<'s>(&'s self, settings: &OurSettings, build: &'s Build) -> [Setup<'s>; 3] {
        [(self.stock, OurSettings::default()), (self.stock, settings.clone()), (build, settings.clone())]
            .map(|(build, settings)| Setup { build, settings })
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

    fn choose_settings(&self, timer: &Timer, proposed: &OurSettings) -> Result<Chosen<Setting, OurSettings>> {
        choose(&proposed.0, |some| {
            let settings = OurSettings(some.clone());
            note(&format!("trying {} on stock", some.iter().join(" ")));
            let [given, ours, _] = self.setups(&settings, self.stock);
            let objection = objection_in(&timer.contest_for(&ours)?, &[&given, &ours])?;
            // Each is worth a try of its own, since it may not reach the noisy job.
            Ok(objection.map_or(Ok(settings), |objection| Err(Objection { is_noise: false, ..objection })))
        })
    }

    /// Each verification gets the tests of its model.
    fn try_patches(&self, patches: &BTreeSet<Patch>, settings: &[OurSettings]) -> Result<Tried> {
        let Checked { build, mut verifications } = match self.check(patches)? {
            Ok(checked) => checked,
            objection => return Ok(objection),
        };
        for (timer, settings, verification) in izip!(self.timers, settings, &mut verifications) {
            let [given, ours, last] = self.setups(settings, &build);
            let (contest, name) = (timer.contest_for(&last)?, &timer.served.name);
            if let Some(objection) = objection_in(&contest, &[&given, &ours, &last]).context(name.clone())? {
                return Ok(Err(Objection { words: format!("for {name}, {}", objection.words), ..objection }));
            }
            (verification.tests, verification.server) = (contest.tests(&ours, &last)?, true);
        }
        Ok(Ok(Checked { build, verifications }))
    }
}
