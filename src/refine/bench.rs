//! The model bench on a GPU: it compiles variants, runs them, and holds them against the unchanged build.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::libraries::{Libraries, Library};
use super::loaded::{Loaded, Sample};
use crate::domain::{Call, MAX_EXTRA_MEBIBYTES, ModelKnob, ModelObservation, Step};
use crate::journal::Record;
use crate::sweep::stored::Opened;
use crate::tune::refine::{Calls, ModelBench, Outcome, Reach, Variant};
use crate::turns;
use crate::verify::{Programs, logits};

/// The least tolerance for the logits. `verify` has a higher one, for BLAS, which no knob here brings in.
const LEAST_TOLERANCE: f32 = 2e-4;

/// A model's file, and the build with its settings.
pub struct Runnable {
    pub build: Programs,
    pub file: PathBuf,
}

pub struct LiveBench<'a> {
    pub opened: &'a mut Opened,
    pub libraries: &'a Libraries<'a>,
    pub knobs: &'a [ModelKnob],
    /// In the order in which they are loaded.
    pub probes: Vec<PathBuf>,
    /// One for each model.
    pub runs: &'a [Runnable],
    pub state: State<'a>,
}

#[derive(Default)]
pub struct State<'a> {
    /// With its place in the list.
    loaded: Option<(usize, Loaded<'a>)>,
    /// What the unchanged build gives for the loaded model.
    unchanged: BTreeMap<Step, Sample>,
    tolerances: BTreeMap<usize, f32>,
    /// By the knob and its rules.
    built: BTreeMap<String, Vec<Library>>,
}

fn name_of(variant: &Variant) -> String {
    format!("{} {:?}", variant.knob, variant.rules)
}

/// `told` is what a probe has said: the knob's name, its kinds and its sizes.
fn call_of(knob: &ModelKnob, told: &str) -> Option<Call> {
    let mut words = told.split(' ');
    words.next().filter(|name| *name == knob.name)?;
    let kind = words.by_ref().take(knob.kinds.len()).map(str::to_owned).collect();
    Some(Call { kind, sizes: words.map(|size| size.parse().unwrap_or(0)).collect() })
}

/// That of the middle step. Any rounding can flip one token's choice of expert, which changes its logits as a wrong
/// kernel would. Logits that are not finite count at any step.
fn usual_error(expected: &Sample, found: &Sample) -> f32 {
    let errors = expected.logits.iter().zip(&found.logits).map(|(expected, found)| logits::nmse(expected, found));
    let errors = errors.sorted_by(f32::total_cmp).collect_vec();
    errors
        .get(errors.len().saturating_sub(1) / 2)
        .filter(|_| !errors.contains(&f32::MAX))
        .map_or(f32::MAX, |error| *error)
}

impl<'a> LiveBench<'a> {
    /// The GPU holds one model at a time.
    fn load(&mut self, model: usize) -> Result<&mut Loaded<'a>> {
        let loaded = match self.state.loaded.take().filter(|(index, _)| *index == model) {
            Some((_, loaded)) => loaded,
            None => {
                self.state.unchanged.clear();
                Loaded::new(&self.runs[model].build, self.libraries.tree, &self.runs[model].file)?
            }
        };
        Ok(&mut self.state.loaded.insert((model, loaded)).1)
    }

    fn time_unchanged(&mut self, model: usize, step: Step) -> Result<Outcome<f32>> {
        if !self.state.tolerances.contains_key(&model) {
            self.state.loaded = None;
            let Runnable { build, file } = &self.runs[model];
            let tolerance = logits::tolerance(build, file, LEAST_TOLERANCE)?;
            self.state.tolerances.insert(model, tolerance);
        }
        Ok(self.load(model)?.time(step, &[])?.map(|sample| {
            let speed = sample.speed;
            self.state.unchanged.insert(step, sample);
            speed
        }))
    }

    /// All of the variant's that were built, unless one that `reach` needs was not.
    fn libraries_for(&self, reach: &Reach, variant: &Variant) -> Outcome<Vec<PathBuf>> {
        let all = &self.state.built[&name_of(variant)];
        for library in all.iter().filter(|one| reach.calls.iter().any(|(call, _)| one.calls.contains(call))) {
            library.path.as_ref().map_err(String::clone)?;
        }
        Ok(all.iter().flat_map(|library| library.path.clone()).collect())
    }

    fn judge(&self, reach: &Reach, sample: Sample) -> Outcome<f32> {
        let (unchanged, tolerance) = (&self.state.unchanged[&reach.step], self.state.tolerances[&reach.model]);
        let error = usual_error(unchanged, &sample);
        let extra_mebibytes = sample.gpu_bytes.saturating_sub(unchanged.gpu_bytes) >> 20;
        if error > tolerance {
            Err(format!("changes the logits: NMSE {error:.1e}, above {tolerance:.1e}"))
        } else if extra_mebibytes > MAX_EXTRA_MEBIBYTES.into() {
            Err(format!("takes {extra_mebibytes} MiB more, above {MAX_EXTRA_MEBIBYTES} MiB"))
        } else {
            Ok(sample.speed)
        }
    }
}

impl ModelBench for LiveBench<'_> {
    fn calls(&mut self, model: usize, step: Step) -> Result<Outcome<Vec<Calls>>> {
        let probes = self.probes.clone();
        let told = self.load(model)?.probe(step, &probes)?;
        let calls_of = |told: &BTreeMap<String, u32>, knob: &ModelKnob| -> Calls {
            if !knob.has_features() {
                return vec![(Call::default(), 1)];
            }
            told.iter().filter_map(|(line, count)| Some((call_of(knob, line)?, *count))).collect()
        };
        Ok(told.map(|told| self.knobs.iter().map(|knob| calls_of(&told, knob)).collect()))
    }

    fn prepare(&mut self, variants: &[&Variant]) -> Result<()> {
        let is_new = |variant: &&&Variant| !self.state.built.contains_key(&name_of(variant));
        let (new, libraries, knobs) = (variants.iter().filter(is_new).collect_vec(), self.libraries, self.knobs);
        if !new.is_empty() {
            self.say(&format!("compiling {} variants", new.len()));
        }
        for (variant, built) in new.iter().zip(turns::each(&new, |one| libraries.of_variant(&knobs[one.knob], one))) {
            self.state.built.insert(name_of(variant), built?);
        }
        Ok(())
    }

    fn time(&mut self, reach: &Reach, variant: Option<&Variant>) -> Result<Outcome<f32>> {
        let Some(variant) = variant else { return self.time_unchanged(reach.model, reach.step) };
        let libraries = match self.libraries_for(reach, variant) {
            Ok(libraries) => libraries,
            Err(complaint) => return Ok(Err(complaint)),
        };
        self.load(reach.model)?;
        if !self.state.unchanged.contains_key(&reach.step) {
            self.time_unchanged(reach.model, reach.step)?.map_err(|reason| anyhow!("the unchanged build {reason}"))?;
        }
        Ok(self.load(reach.model)?.time(reach.step, &libraries)?.and_then(|sample| self.judge(reach, sample)))
    }

    fn keep(&mut self, observation: &ModelObservation) -> Result<()> {
        self.opened.append(Record::OfModel(observation.clone()))
    }

    fn say(&self, progress: &str) {
        crate::note(progress);
    }
}
