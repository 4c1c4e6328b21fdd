//! A recorded run as a source of samples. It hands out what was measured, each sample once, and invents nothing.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use crate::domain::{Batch, Candidate, Fault, Point, QuantType, Row, Stage};
use crate::journal::{Record, Run};
use crate::tune::{Bench, Request};
use crate::upstream::tuning::TypeTuning;

const BUNDLED: &[u8] = include_bytes!("../../generated/recording/h100.jsonl.zst");

/// The exhaustive H100 run that ships in the binary.
pub fn bundled() -> Result<Run> {
    Run::read(zstd::Decoder::new(BUNDLED)?)?.context("the bundled recording is empty")
}

/// One type of a recording.
pub struct Replay<'a> {
    ty: QuantType,
    records: &'a [Record],
    /// Each batch, with the candidates that have not been handed out yet.
    unused: HashMap<Point, Vec<(&'a Batch, Vec<Candidate>)>>,
}

impl<'a> Replay<'a> {
    pub fn new(recording: &'a Run, ty: QuantType) -> Replay<'a> {
        let records = recording.records(ty);
        let mut unused: HashMap<Point, Vec<_>> = HashMap::new();
        for record in records {
            if let Record::Batch(batch) = record {
                unused
                    .entry(batch.point)
                    .or_default()
                    .push((batch, batch.ns.keys().chain(batch.faults.keys()).copied().collect()));
            }
        }
        Replay { ty, records, unused }
    }

    fn answer(&mut self, request: &Request) -> Vec<Record> {
        let Some(batches) = self.unused.get_mut(&request.point) else {
            return vec![Record::Skipped { point: request.point, reason: "it is not in the recording".into() }];
        };
        let mut wanted = request.candidates.clone();
        // A request with no candidates asks for stock's time, and so does one for a twin that the recording lacks.
        let has_twin = batches.iter().any(|(_, unused)| unused.contains(&Candidate::Twin));
        wanted.retain(|candidate| has_twin || *candidate != Candidate::Twin);
        if wanted.is_empty() {
            wanted.push(Candidate::Stock);
        }
        let mut answers = Vec::new();
        let stock_synchronizes =
            batches.iter().filter(|(batch, _)| batch.stage >= Stage::Screen).all(|(batch, _)| batch.direct);
        let fits = |batch: &Batch| {
            batch.stage == request.stage
                && (batch.direct == request.direct || stock_synchronizes || batch.stage < Stage::Screen)
        };
        for (batch, unused) in batches.iter_mut().filter(|(batch, _)| fits(batch)) {
            let taken: Vec<Candidate> = wanted.extract_if(.., |candidate| unused.contains(candidate)).collect();
            unused.retain(|candidate| !taken.contains(candidate));
            if !taken.is_empty() {
                let mut answer = (*batch).clone();
                let keep = |candidate: &Candidate| *candidate == Candidate::Stock || taken.contains(candidate);
                answer.ns.retain(|candidate, _| keep(candidate));
                answer.checks.retain(|candidate, _| keep(candidate));
                answer.faults.retain(|candidate, _| keep(candidate));
                answers.push(Record::Batch(answer));
            }
        }
        if !wanted.is_empty() {
            let faults = wanted.into_iter().map(|candidate| (candidate, Fault::NotRecorded)).collect();
            let empty = Batch::new(request.point, request.stage, batches[0].0.kernel);
            answers.push(Record::Batch(Batch { faults, direct: request.direct, ..empty }));
        }
        answers
    }
}

impl Bench for Replay<'_> {
    fn build(&mut self, wanted: &[Row]) -> Result<Vec<Record>> {
        let (mut found, mut complaints) = (BTreeMap::new(), BTreeMap::new());
        for record in self.records {
            if let Record::Built { rows, failed, .. } = record {
                found.extend(wanted.iter().filter_map(|row| Some((*row, rows.get(row)?.clone()))));
                complaints.extend(wanted.iter().filter_map(|row| Some((*row, failed.get(row)?.clone()))));
            }
        }
        Ok(vec![Record::Built { ty: self.ty, rows: found, failed: complaints }])
    }

    fn measure(&mut self, requests: &[Request]) -> Result<Vec<Record>> {
        Ok(requests.iter().flat_map(|request| self.answer(request)).collect())
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<Vec<Record>> {
        let digest = tuning.mmq_digest();
        Ok(self
            .records
            .iter()
            .filter(|record| matches!(record, Record::Audit(audit) if audit.tuning == digest))
            .take(1)
            .cloned()
            .collect())
    }
}
