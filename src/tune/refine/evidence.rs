//! What the journal knows of models, ready to look up.

use std::collections::BTreeMap;

use super::{Calls, Outcome};
use crate::domain::{ModelObservation, Speeds, Step};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    model: String,
    step: Step,
    /// The hash of a knob or a candidate.
    subject: String,
}

impl Key {
    fn new(model: &str, step: Step, subject: &str) -> Key {
        Key { model: model.to_owned(), step, subject: subject.to_owned() }
    }
}

#[derive(Default)]
pub struct ModelEvidence {
    calls: BTreeMap<Key, Calls>,
    rounds: BTreeMap<Key, Vec<Outcome<Speeds>>>,
}

impl ModelEvidence {
    pub fn new<'a>(observations: impl IntoIterator<Item = &'a ModelObservation>) -> ModelEvidence {
        let mut evidence = ModelEvidence::default();
        observations.into_iter().for_each(|observation| evidence.add(observation));
        evidence
    }

    pub(super) fn add(&mut self, observation: &ModelObservation) {
        match observation {
            ModelObservation::Calls { model, step, knob, calls } => {
                self.calls.insert(Key::new(model, *step, knob), calls.clone());
            }
            ModelObservation::Trial { model, step, candidate, outcome } => {
                self.rounds.entry(Key::new(model, *step, candidate)).or_default().push(outcome.clone());
            }
        }
    }

    pub(super) fn calls(&self, model: &str, step: Step, knob: &str) -> Option<&Calls> {
        self.calls.get(&Key::new(model, step, knob))
    }

    /// All rounds so far, or the fault of any.
    pub(super) fn rounds(&self, model: &str, step: Step, candidate: &str) -> Outcome<Vec<Speeds>> {
        self.rounds.get(&Key::new(model, step, candidate)).into_iter().flatten().cloned().collect()
    }
}
