//! A journal in memory, and reading one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::cost::PatchCost;
use super::earlier;
use super::file::{self, FILE_NAME};
use super::record::{FORMAT, Header, Job, Record};
use super::refinement::{self, Refinement};
use super::verification::Verification;
use crate::domain::{ModelObservation, Observation, QuantType};
use crate::upstream::{Sources, Tree};

/// A job with the most points that a sweep takes is shorter than this.
const MAX_LINE_BYTES: u64 = 64 << 20;

const NO_JOB: &str = "the journal has no job; run the sweep again";

#[derive(Clone, Debug)]
pub struct Run {
    pub header: Header,
    /// Oldest first.
    pub jobs: Vec<Job>,
    /// In the order of the file.
    pub by_type: BTreeMap<QuantType, Vec<Record>>,
    /// Oldest first.
    pub of_models: Vec<ModelObservation>,
    /// Oldest first.
    pub refinements: Vec<Refinement>,
    /// Oldest first.
    pub verifications: Vec<Verification>,
    /// Oldest first.
    pub costs: Vec<PatchCost>,
    /// The runs of other cards that `merge` has joined to this one.
    pub others: Vec<Run>,
    /// The format of the file that it was read from. In memory, it has today's.
    pub stored_format: u32,
    /// The bytes of that file up to the end of the last whole record.
    pub(super) length: u64,
    /// The records being pushed are those of a null test that followed a real sweep.
    skips_null_test: bool,
}

impl Run {
    /// Reads the journal of an output folder, or a journal file, which may be compressed with zstd.
    pub fn open(path: &Path) -> Result<Run> {
        if !path.is_dir() {
            return Run::open_file(path);
        }
        file::newest(path)?.map_or_else(|| Run::open_file(&path.join(FILE_NAME)), |newest| Ok(newest.run))
    }

    pub(super) fn open_file(path: &Path) -> Result<Run> {
        let file = File::open(path)
            .with_context(|| format!("cannot open {}; pass the output folder of a sweep", path.display()))?;
        let run = file::Text::of(path, file).and_then(Run::read);
        run.and_then(|run| run.context("it is empty; run the sweep again"))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// `None` if there is no whole record. A last line that a kill or a full disk tore is left out.
    pub fn read(input: impl Read) -> Result<Option<Run>> {
        let (mut input, mut line) = (BufReader::new(input), Vec::new());
        let (mut run, mut length): (Option<Run>, u64) = (None, 0);
        let (mut format, mut earlier) = (FORMAT, None);
        for number in 1.. {
            line.clear();
            length += input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            ensure!(
                (line.len() as u64) < MAX_LINE_BYTES,
                "line {number} is longer than {MAX_LINE_BYTES} bytes, so this is no journal"
            );
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            match (text.is_empty(), line.ends_with(b"\n")) {
                (true, true) => continue,
                (true, false) => break,
                _ => {}
            }
            // An earlier release wrote paths and credentials.
            let shareable = text.contains(&b'/').then(|| crate::shareable::restorable(&String::from_utf8_lossy(text)));
            let text = shareable.as_ref().map_or(text, String::as_bytes);
            if run.is_none() {
                format = format_of(text)?;
                earlier = (format < FORMAT).then(|| earlier::Reader::new(format));
            }
            let record = earlier.as_mut().map_or_else(|| Record::from_line(text), |reader| reader.record(text));
            match (record, &mut run) {
                (Err(error), _) if error.is_eof() && !line.ends_with(b"\n") => break,
                (Err(error), _) => bail!("line {number} is damaged ({error}); delete that line to keep the rest"),
                (Ok(Record::Header(header)), None) => run = Some(Run { stored_format: format, ..Run::new(header) }),
                (Ok(Record::Header(_)), Some(_)) => {
                    bail!("line {number} starts a second journal; split the file there")
                }
                (Ok(_), None) => bail!("it does not start with a header, so it is no journal"),
                (Ok(record), Some(run)) => run.push(record),
            }
            run.iter_mut().for_each(|run| run.length = length);
        }
        Ok(run)
    }

    pub fn new(header: Header) -> Run {
        Run {
            header,
            jobs: Vec::new(),
            by_type: BTreeMap::new(),
            of_models: Vec::new(),
            refinements: Vec::new(),
            verifications: Vec::new(),
            costs: Vec::new(),
            others: Vec::new(),
            stored_format: FORMAT,
            length: 0,
            skips_null_test: false,
        }
    }

    pub fn push(&mut self, record: Record) {
        match (record, self.others.last_mut()) {
            (Record::OfModel(observation), _) => self.of_models.push(observation),
            (Record::Refined(refinement), _) => self.refinements.push(refinement),
            (Record::Verified(verification), _) => self.verifications.push(verification),
            (Record::Cost(cost), _) => self.costs.push(cost),
            (Record::OtherCard(header), _) => self.others.push(Run::new(header)),
            (record, Some(other)) => other.push(record),
            (Record::Job(job), None) => self.start(job),
            (record, None) => {
                if let Some(ty) = record.ty().filter(|_| !self.skips_null_test) {
                    self.by_type.entry(ty).or_default().push(record);
                }
            }
        }
    }

    /// A null test times stock's code under the names of real rows, so its records never stand beside a real sweep's.
    fn start(&mut self, job: Job) {
        self.skips_null_test = job.strategy.null_test && !self.is_null_test() && !self.jobs.is_empty();
        if self.is_null_test() && !job.strategy.null_test {
            self.jobs.clear();
            self.by_type.clear();
        }
        self.jobs.extend(Some(job).filter(|_| !self.skips_null_test));
    }

    pub fn is_null_test(&self) -> bool {
        self.jobs.last().is_some_and(|job| job.strategy.null_test)
    }

    /// This run, then those of the other cards.
    pub fn cards(&self) -> impl Iterator<Item = &Run> {
        [self].into_iter().chain(&self.others)
    }

    /// Whether `other` has all the samples of this run.
    pub fn is_within(&self, other: &Run) -> bool {
        let has = |own: &Run, other: &Run| {
            own.header.difference(&other.header).is_none()
                && own.header.replay == other.header.replay
                && own.by_type.iter().all(|(ty, records)| other.records(*ty).starts_with(records))
        };
        self.cards().all(|own| other.cards().any(|other| has(own, other)))
            && self.of_models.iter().all(|one| other.of_models.contains(one))
            && self.refinements.iter().all(|one| other.refinements.contains(one))
    }

    /// Whether `other` has all that this run has, as it does if it went on from this one.
    pub(super) fn is_continued_by(&self, other: &Run) -> bool {
        // A real sweep takes the place of a null test.
        let is_replaced = self.is_null_test() && !other.is_null_test();
        let has_the_sweep = self.is_within(other) && self.jobs.iter().all(|job| other.jobs.contains(job));
        (has_the_sweep || (is_replaced && self.header.difference(&other.header).is_none()))
            && self.verifications.iter().all(|one| other.verifications.contains(one))
            && self.costs.iter().all(|one| other.costs.contains(one))
    }

    /// Its journal, as [`file::COMPRESSED_NAME`] holds one.
    pub fn compressed(&self) -> Result<Vec<u8>> {
        Ok(zstd::encode_all(self.to_text()?.as_bytes(), zstd::DEFAULT_COMPRESSION_LEVEL)?)
    }

    /// Writes it as the journal of `folder`, whole or not at all.
    pub fn save(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        crate::files::write_atomically(&folder.join(FILE_NAME), self.to_text()?.as_bytes())
    }

    pub(super) fn to_text(&self) -> Result<String> {
        let mut text = String::new();
        let mut put = |record: &Record| record.to_line().map(|line| text += &line);
        for (index, run) in self.cards().enumerate() {
            put(&if index == 0 { Record::Header } else { Record::OtherCard }(run.header.clone()))?;
            run.jobs.iter().try_for_each(|job| put(&Record::Job(job.clone())))?;
            run.by_type.values().flatten().try_for_each(&mut put)?;
        }
        self.of_models.iter().try_for_each(|observation| put(&Record::OfModel(observation.clone())))?;
        self.refinements.iter().try_for_each(|refinement| put(&Record::Refined(refinement.clone())))?;
        self.verifications.iter().try_for_each(|verification| put(&Record::Verified(verification.clone())))?;
        self.costs.iter().try_for_each(|cost| put(&Record::Cost(cost.clone())))?;
        Ok(text)
    }

    /// The job that the outputs are for. A later job counts only once it can take an earlier one's place, so that
    /// a finished run stays finished while a sweep adds to it.
    pub fn job(&self) -> Result<&Job> {
        let counting =
            self.jobs.iter().reduce(|earlier, later| if self.replaces(later, earlier) { later } else { earlier });
        counting.context(NO_JOB)
    }

    /// What the latest sweep was asked for, however far it came.
    pub fn last_job(&self) -> Result<&Job> {
        self.jobs.last().context(NO_JOB)
    }

    fn replaces(&self, later: &Job, earlier: &Job) -> bool {
        let done = |job: &Job| job.own_types().into_iter().filter(|ty| self.is_done(job, *ty)).collect::<Vec<_>>();
        let (done_later, done_earlier) = (done(later), done(earlier));
        if done_later.is_empty() {
            return done_earlier.is_empty();
        }
        let mut pending = later.own_types().into_iter().filter(|ty| !done_later.contains(ty));
        !pending.any(|ty| done_earlier.contains(&ty))
    }

    /// The measured files that the GPUs of its cards read in `tree`, and those that `refine` has rules for.
    pub fn sources_in(&self, tree: &Tree) -> Sources {
        let of_card = |Run { header, .. }: &Run| header.sources.read_by(header.card.arch, tree).kernel_files;
        let refined = refinement::latest(&self.refinements).into_iter().flat_map(|one| one.of.files.clone());
        Sources { kernel_files: refined.chain(self.cards().flat_map(of_card)).collect(), ..self.header.sources.clone() }
    }

    pub fn records(&self, ty: QuantType) -> &[Record] {
        self.by_type.get(&ty).map_or(&[], Vec::as_slice)
    }

    pub fn observations(&self, ty: QuantType) -> impl Iterator<Item = &Observation> {
        self.records(ty)
            .iter()
            .filter_map(|record| if let Record::Observed(observation) = record { Some(observation) } else { None })
    }

    /// Whether the search of `ty` has ended for `job`.
    pub fn is_done(&self, job: &Job, ty: QuantType) -> bool {
        let digest = job.digest(ty);
        self.records(ty).iter().any(|record| matches!(record, Record::Done { job, .. } if *job == digest))
    }
}

/// Looks at the version before anything else, since a later format may not parse at all.
fn format_of(first_line: &[u8]) -> Result<u32> {
    let line = serde_json::from_slice::<serde_json::Value>(first_line).unwrap_or_default();
    let format = line["header"]["format"].as_u64().unwrap_or(FORMAT.into());
    u32::try_from(format).ok().filter(|format| (1..=FORMAT).contains(format)).with_context(|| {
        format!("its format is version {format}, and this mmq-tune reads versions 1 to {FORMAT}; upgrade it")
    })
}
