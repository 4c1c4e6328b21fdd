//! The search of model knobs: find where each is reached, screen its values, fit rules, and prove those afresh.
//!
//! Each knob is timed alone. It asks only for what the journal lacks, and so resumes.

mod evidence;
mod fit;
mod proof;
mod rounds;
mod screen;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use itertools::Itertools;

use crate::digest::digest;
use crate::domain::{Call, CallRule, ModelKnob, ModelObservation, RefinedKnob, Step};

pub use evidence::ModelEvidence;

/// The calls of one knob in one step, and how often each is made.
pub type Calls = Vec<(Call, u32)>;

/// What a step gave, or why it did not. The reason reads on from the name of what was tried.
pub type Outcome<T> = Result<T, String>;

/// A source of samples of whole models. A model is known by its place in the list.
pub trait ModelBench {
    /// For each knob. It fails as the unchanged build does, such as for lack of memory.
    fn calls(&mut self, model: usize, step: Step) -> Result<Outcome<Vec<Calls>>>;

    /// Compiles them side by side. One that does not compile fails when it is timed.
    fn prepare(&mut self, variants: &[&Variant]) -> Result<()>;

    /// Tokens per second, of the unchanged build or of a variant that is right.
    fn time(&mut self, reach: &Reach, variant: Option<&Variant>) -> Result<Outcome<f32>>;

    fn keep(&mut self, observation: &ModelObservation) -> Result<()>;

    fn say(&self, progress: &str);
}

pub struct Model {
    pub title: String,
    /// See [`ModelObservation`].
    pub stamp: String,
    /// The shallowest first, and at each depth the fewest tokens.
    pub steps: Vec<Step>,
}

/// A step of a model that comes to a knob's place.
#[derive(Clone, PartialEq)]
pub struct Reach {
    pub model: usize,
    pub step: Step,
    pub calls: Calls,
}

/// The build with one knob's rules.
#[derive(PartialEq)]
pub struct Variant {
    pub knob: usize,
    pub rules: Vec<CallRule>,
    /// Of all models.
    pub calls: BTreeSet<Call>,
}

pub struct Refining<'a> {
    pub knobs: &'a [ModelKnob],
    pub models: &'a [Model],
    pub evidence: ModelEvidence,
    pub bench: &'a mut dyn ModelBench,
}

pub struct Refined {
    /// One for each knob.
    pub knobs: Vec<RefinedKnob>,
    /// A sentence for each depth and cache that a model could not run with, and each knob that none reaches.
    pub skipped: Vec<String>,
}

/// For each knob, the steps on which it is timed.
type Reaches = Vec<Vec<Reach>>;

fn key_of(knob: &ModelKnob) -> String {
    digest(serde_json::to_vec(knob))
}

impl Refining<'_> {
    pub fn run(&mut self) -> Result<Refined> {
        let (reaches, skipped) = self.find_reaches()?;
        let screenings = self.screen(&reaches)?;
        Ok(Refined { knobs: self.prove(&reaches, screenings)?, skipped })
    }

    fn record(&mut self, observation: ModelObservation) -> Result<()> {
        self.bench.keep(&observation)?;
        self.evidence.add(&observation);
        Ok(())
    }

    fn find_reaches(&mut self) -> Result<(Reaches, Vec<String>)> {
        let (mut reaches, mut skipped): (Reaches, _) = (vec![Vec::new(); self.knobs.len()], Vec::new());
        for model in 0..self.models.len() {
            self.bench.say(&format!("{}: finding the knobs that it reaches", self.models[model].title));
            for steps in self.models[model].steps.chunk_by(|a, b| (a.cache, a.depth) == (b.cache, b.depth)) {
                for &step in steps {
                    let by_knob = match self.calls(model, step)? {
                        Ok(by_knob) => by_knob,
                        Err(reason) if step == self.models[model].steps[0] => {
                            bail!("{} {reason}; check the settings after `--`", self.models[model].title)
                        }
                        Err(reason) => {
                            skipped.push(format!("{} from {step} on, where it {reason}", self.models[model].title));
                            break;
                        }
                    };
                    for ((knob, reaches), calls) in self.knobs.iter().zip(&mut reaches).zip(by_knob) {
                        let reach = Reach { model, step, calls };
                        let is_covered = knob.has_features() && reaches.iter().any(|other| other.covers(&reach));
                        if !reach.calls.is_empty() && !is_covered {
                            reaches.push(reach);
                        }
                    }
                }
            }
        }
        let unreached = self.knobs.iter().zip(&reaches).filter(|(_, reaches)| reaches.is_empty());
        skipped.extend(unreached.map(|(knob, _)| format!("the knob {}, which no model reaches", knob.name)));
        Ok((reaches, skipped))
    }

    /// A step that failed is tried again in the next run, since the fault may have been the machine's.
    fn calls(&mut self, model: usize, step: Step) -> Result<Outcome<Vec<Calls>>> {
        let (stamp, keys) = (&self.models[model].stamp, self.knobs.iter().map(key_of).collect_vec());
        if let Some(known) = keys.iter().map(|knob| self.evidence.calls(stamp, step, knob).cloned()).collect() {
            return Ok(Ok(known));
        }
        let found = self.bench.calls(model, step)?;
        for (knob, calls) in keys.into_iter().zip(found.iter().flatten()) {
            self.record(ModelObservation::Calls { model: stamp.clone(), step, knob, calls: calls.clone() })?;
        }
        Ok(found)
    }
}

impl Reach {
    /// Whether `later` says nothing new of the knob: it only has another depth or cache, or it makes just a few of the
    /// same calls, as a prompt does for its last token.
    fn covers(&self, later: &Reach) -> bool {
        const FEW_IN: u32 = 4;
        let count = |reach: &Reach| reach.calls.iter().map(|(_, count)| count).sum::<u32>();
        let has_all = later.calls.iter().all(|(call, _)| self.calls.iter().any(|(own, _)| own == call));
        let is_alike = self.step.tokens == later.step.tokens && self.calls == later.calls;
        self.model == later.model && (is_alike || (has_all && FEW_IN * count(later) <= count(self)))
    }
}

impl Variant {
    fn new(knob: usize, rules: Vec<CallRule>, reaches: &[Reach]) -> Variant {
        let calls = reaches.iter().flat_map(|reach| &reach.calls).map(|(call, _)| call.clone());
        Variant { knob, rules, calls: calls.collect() }
    }
}
