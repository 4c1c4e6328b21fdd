//! Reading a journal, and appending to one.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};

use super::record::{FORMAT, Header, Job, Record};
use super::verification::Verification;
use crate::domain::QuantType;
use crate::turns::lock;

pub const FILE_NAME: &str = "run.jsonl";

/// A job with the most points that a sweep takes is shorter than this.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// A journal in memory.
#[derive(Clone, Debug)]
pub struct Run {
    pub header: Header,
    /// Oldest first.
    pub jobs: Vec<Job>,
    /// In the order of the file.
    pub by_type: BTreeMap<QuantType, Vec<Record>>,
    /// Oldest first.
    pub verifications: Vec<Verification>,
    /// The runs of other cards that `merge` has joined to this one.
    pub others: Vec<Run>,
    /// The bytes up to the end of the last whole record.
    length: u64,
}

impl Run {
    /// Reads the journal of an output folder, or a journal file, which may be compressed with zstd.
    pub fn open(path: &Path) -> Result<Run> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        let file = File::open(&path)
            .with_context(|| format!("cannot open {}; pass the output folder of a sweep", path.display()))?;
        let compressed = path.extension().is_some_and(|extension| extension == "zst");
        let run = if compressed { Run::read(zstd::Decoder::new(file)?) } else { Run::read(file) };
        run.and_then(|run| run.context("it is empty; run the sweep again"))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// `None` if there is no whole record. A last line that a kill or a full disk tore is left out.
    pub fn read(input: impl Read) -> Result<Option<Run>> {
        let (mut input, mut line) = (BufReader::new(input), Vec::new());
        let (mut run, mut length): (Option<Run>, u64) = (None, 0);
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
            if run.is_none() {
                check_format(text)?;
            }
            match (Record::from_line(text), &mut run) {
                (Err(error), _) if error.is_eof() && !line.ends_with(b"\n") => break,
                (Err(error), _) => bail!("line {number} is damaged ({error}); delete that line to keep the rest"),
                (Ok(Record::Header(header)), None) => run = Some(Run::new(header)),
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
            verifications: Vec::new(),
            others: Vec::new(),
            length: 0,
        }
    }

    pub fn push(&mut self, record: Record) {
        match (record, self.others.last_mut()) {
            (Record::Verified(verification), _) => self.verifications.push(verification),
            (Record::OtherCard(header), _) => self.others.push(Run::new(header)),
            (record, Some(other)) => other.push(record),
            (Record::Job(job), None) => self.jobs.push(job),
            (record, None) => record
                .ty()
                .into_iter()
                .zip([record])
                .for_each(|(ty, record)| self.by_type.entry(ty).or_default().push(record)),
        }
    }

    /// This run, then those of the other cards.
    pub fn cards(&self) -> impl Iterator<Item = &Run> {
        [self].into_iter().chain(&self.others)
    }

    /// Whether `other` has all the samples of this run.
    pub fn is_within(&self, other: &Run) -> bool {
        let has = |own: &Run, other: &Run| {
            own.header == other.header
                && own.by_type.iter().all(|(ty, records)| other.records(*ty).starts_with(records))
        };
        self.cards().all(|own| other.cards().any(|other| has(own, other)))
    }

    /// Writes it as the journal of `folder`, whole or not at all.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let mut text = String::new();
        let mut put = |record: &Record| record.to_line().map(|line| text += &line);
        for (index, run) in self.cards().enumerate() {
            put(&if index == 0 { Record::Header } else { Record::OtherCard }(run.header.clone()))?;
            run.jobs.iter().try_for_each(|job| put(&Record::Job(job.clone())))?;
            run.by_type.values().flatten().try_for_each(&mut put)?;
        }
        self.verifications.iter().try_for_each(|verification| put(&Record::Verified(verification.clone())))?;
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        crate::files::write_atomically(&folder.join(FILE_NAME), text.as_bytes())
    }

    pub fn job(&self) -> Result<&Job> {
        self.jobs.last().context("the journal has no job; run the sweep again")
    }

    pub fn records(&self, ty: QuantType) -> &[Record] {
        self.by_type.get(&ty).map_or(&[], Vec::as_slice)
    }

    /// Whether the search of `ty` has ended for `job`.
    pub fn is_done(&self, job: &Job, ty: QuantType) -> bool {
        let digest = job.digest(ty);
        self.records(ty).iter().any(|record| matches!(record, Record::Done { job, .. } if *job == digest))
    }
}

/// Looks at the version before anything else, since a later format may not parse at all.
fn check_format(first_line: &[u8]) -> Result<()> {
    let format =
        serde_json::from_slice::<serde_json::Value>(first_line).ok().and_then(|line| line["header"]["format"].as_u64());
    match format {
        Some(format) if format != u64::from(FORMAT) => {
            bail!("its format is version {format}, and this mmq-tune reads version {FORMAT}; upgrade it")
        }
        _ => Ok(()),
    }
}

/// A journal open for appending. It locks its folder against other sweeps.
pub struct Journal {
    path: PathBuf,
    file: Mutex<File>,
}

impl Journal {
    /// Opens or creates the folder's journal, and returns what it holds. Nothing is written yet.
    pub fn lock(folder: &Path) -> Result<(Journal, Option<Run>)> {
        let path = folder.join(FILE_NAME);
        let open = || {
            std::fs::create_dir_all(folder)
                .and_then(|()| File::options().read(true).append(true).create(true).open(&path))
        };
        let file =
            open().with_context(|| format!("cannot write {}; choose another folder with --out", path.display()))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(
                "another mmq-tune is writing to {}; wait for it, or choose another folder with --out",
                folder.display()
            );
        }
        let run = Run::read(&file).with_context(|| format!("cannot resume from {}", path.display()))?;
        Ok((Journal { path, file: Mutex::new(file) }, run))
    }

    /// Cuts the file back to `kept`, or to nothing.
    pub fn keep(&self, kept: Option<&Run>) -> Result<()> {
        use std::os::unix::fs::FileExt;
        let mut file = lock(&self.file);
        let (length, mut last) = (kept.map_or(0, |run| run.length), [b'\n']);
        file.set_len(length)?;
        file.read_at(&mut last, length.saturating_sub(1))?;
        Ok(file.write_all(if last == [b'\n'] { b"" } else { b"\n" })?)
    }

    /// A record is written whole or not at all, so that a full disk leaves no torn line between others.
    pub fn append(&self, record: &Record) -> Result<()> {
        let line = record.to_line()?;
        let mut file = lock(&self.file);
        let length = file.metadata()?.len();
        let written = file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(length));
        written.with_context(|| {
            format!("cannot write {}; free some space and run the same command to resume", self.path.display())
        })
    }
}
