//! A recorded run as a source of samples. It hands out what was measured, each sample once, and invents nothing.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use crate::domain::{Batch, Candidate, Draw, Fault, Observation, Point, QuantType};
use crate::journal::Run;
use crate::tune::{AuditRequest, Bench, Request, tuning_key};

const BUNDLED: &[u8] = include_bytes!("../../generated/recording/h100.jsonl.zst");

/// The H100 run that ships in the binary.
pub fn bundled() -> Result<Run> {
    Run::read(zstd::Decoder::new(BUNDLED)?)?.context("the bundled recording is empty")
}

/// One type of a recording.
pub struct Replay<'a> {
    ty: QuantType,
    observations: Vec<&'a Observation>,
    /// Each batch, with the candidates that have not been handed out yet.
    unused: HashMap<Point, Vec<(&'a Batch, Vec<Candidate>)>>,
}

impl<'a> Replay<'a> {
    pub fn new(recording: &'a Run, ty: QuantType) -> Replay<'a> {
        let observations: Vec<&Observation> = recording.observations(ty).collect();
        let mut unused: HashMap<Point, Vec<_>> = HashMap::new();
        for batch in observations.iter().filter_map(|observation| observation.batch()) {
            unused
                .entry(batch.point)
                .or_default()
                .push((batch, batch.ns.keys().chain(batch.faults.keys()).copied().collect()));
        }
        Replay { ty, observations, unused }
    }

    fn answer(&mut self, request: &Request) -> Vec<Observation> {
        let Some(batches) = self.unused.get_mut(&request.point) else {
            return vec![Observation::Skipped { point: request.point, reason: "it is not in the recording".into() }];
        };
        let mut wanted = request.candidates.clone();
        // A request with no candidates asks for stock's time, and so does one for a twin that the recording lacks.
        let has_twin = batches.iter().any(|(_, unused)| unused.contains(&Candidate::Twin));
        wanted.retain(|candidate| has_twin || *candidate != Candidate::Twin);
        if wanted.is_empty() {
            wanted.push(Candidate::Stock);
        }
        let mut answers = Vec::new();
        for (batch, unused) in batches.iter_mut().filter(|(batch, _)| batch.stage == request.stage) {
            let taken: Vec<Candidate> = wanted.extract_if(.., |candidate| unused.contains(candidate)).collect();
            unused.retain(|candidate| !taken.contains(candidate));
            if !taken.is_empty() {
                let mut answer = (*batch).clone();
                let keep = |candidate: &Candidate| *candidate == Candidate::Stock || taken.contains(candidate);
                answer.ns.retain(|candidate, _| keep(candidate));
                answer.checks.retain(|candidate, _| keep(candidate));
                answer.faults.retain(|candidate, _| keep(candidate));
                answers.push(Observation::Batch(answer));
            }
        }
        if !wanted.is_empty() {
            let faults = wanted.into_iter().map(|candidate| (candidate, Fault::NotRecorded)).collect();
            let empty = Batch::new(request.point, request.stage, batches[0].0.pick());
            answers.push(Observation::Batch(Batch { faults, ..empty }));
        }
        answers
    }
}

impl Bench for Replay<'_> {
    fn build(&mut self, wanted: &[Candidate]) -> Result<Vec<Observation>> {
        let (mut found, mut complaints) = (BTreeMap::new(), BTreeMap::new());
        for observation in &self.observations {
            if let Observation::Built { rows, failed, .. } = observation {
                found.extend(wanted.iter().filter_map(|row| Some((*row, rows.get(row)?.clone()))));
                complaints.extend(wanted.iter().filter_map(|row| Some((*row, failed.get(row)?.clone()))));
            }
        }
        Ok(vec![Observation::Built { ty: self.ty, rows: found, failed: complaints }])
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Observation>> {
        Ok(requests.iter().flat_map(|request| self.answer(request)).collect())
    }

    fn draw(&mut self, wanted: Draw) -> Result<Vec<Observation>> {
        let is_for_it =
            |observation: &&Observation| matches!(observation, Observation::Draw(draw) if draw.tuning == wanted.tuning);
        Ok(Vec::from_iter(self.observations.iter().copied().find(is_for_it).cloned()))
    }

    fn audit(&mut self, request: &AuditRequest) -> Result<Vec<Observation>> {
        let digest = tuning_key(request.tuning_of(self.ty));
        let is_its_audit =
            |observation: &&Observation| matches!(observation, Observation::Audit(audit) if audit.tuning == digest);
        Ok(Vec::from_iter(self.observations.iter().copied().find(is_its_audit).cloned()))
    }
}
