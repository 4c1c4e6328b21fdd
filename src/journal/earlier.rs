//! Reads the lines of a journal of an earlier format as today's records.
//!
//! Only their jobs differ. In format 1, a model's shapes were points at n = 1, and a guard was a flag. In format 2,
//! a carried rule had another form. The digests by which their `done` lines name a job therefore differ too.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::earlier_changes;
use super::record::{FORMAT, Header};
use super::{Job, Record};
use crate::digest::digest;
use crate::domain::{Counted, Model, Point, QuantType, Recorded, Role, Routing, Workload, is_default};

#[derive(Serialize, Deserialize)]
struct OldOp {
    shape: String,
    count: u32,
}

#[derive(Serialize, Deserialize)]
struct OldModel {
    name: String,
    ops: Vec<OldOp>,
    ubatches: Vec<u32>,
    flops: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    guard: bool,
}

#[derive(Serialize, Deserialize)]
struct OldWorkload {
    types: Vec<QuantType>,
    models: Vec<OldModel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recorded: Option<Recorded>,
    notes: Vec<String>,
}

/// A digest is of the keys in the order in which they were written.
#[derive(Deserialize)]
struct AsWritten {
    job: JobAsWritten,
}

#[derive(Deserialize)]
struct JobAsWritten {
    strategy: Box<RawValue>,
}

pub struct Reader {
    format: u32,
    /// Today's digest of each job and type, by the one that it had then.
    digests: HashMap<String, String>,
}

impl Reader {
    pub fn new(format: u32) -> Reader {
        Reader { format, digests: HashMap::new() }
    }

    pub fn record(&mut self, line: &[u8]) -> serde_json::Result<Record> {
        let is_job = line.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\"job\""));
        if is_job {
            return if self.format == 1 { self.job_of_format_1(line) } else { self.job_of_format_2(line) }
                .map(Record::Job);
        }
        Ok(match Record::from_line(line)? {
            Record::Header(header) => Record::Header(Header { format: FORMAT, ..header }),
            Record::OtherCard(header) => Record::OtherCard(Header { format: FORMAT, ..header }),
            Record::Done { ty, job, gpu_seconds } => {
                Record::Done { ty, job: self.digests.get(&job).cloned().unwrap_or(job), gpu_seconds }
            }
            other => other,
        })
    }

    fn job_of_format_2(&mut self, line: &[u8]) -> serde_json::Result<Job> {
        let mut fields = serde_json::from_slice::<serde_json::Value>(line)?["job"].take();
        let AsWritten { job: JobAsWritten { strategy: old_strategy } } = serde_json::from_slice(line)?;
        fields.pointer_mut("/strategy/carried").into_iter().for_each(earlier_changes::upgrade);
        let job: Job = serde_json::from_value(fields)?;
        for &ty in &job.workload.types {
            let old_digest = digest(serde_json::to_vec(&(&job.policy, &old_strategy, job.workload.of_type(ty))));
            self.digests.insert(old_digest, job.digest(ty));
        }
        Ok(job)
    }

    fn job_of_format_1(&mut self, line: &[u8]) -> serde_json::Result<Job> {
        let mut fields = serde_json::from_slice::<serde_json::Value>(line)?["job"].take();
        let old: OldWorkload = serde_json::from_value(fields.get("workload").cloned().unwrap_or_default())?;
        fields["workload"] = serde_json::to_value(Workload::default())?;
        let job =
            Job { workload: new_workload(old).map_err(serde::de::Error::custom)?, ..serde_json::from_value(fields)? };
        for &ty in &job.workload.types {
            let old_digest =
                digest(serde_json::to_vec(&(&job.policy, &job.strategy, old_workload(job.workload.of_type(ty)))));
            self.digests.insert(old_digest, job.digest(ty));
        }
        Ok(job)
    }
}

fn new_workload(OldWorkload { types, models, recorded, notes }: OldWorkload) -> anyhow::Result<Workload> {
    let mut workload = Workload { types, models: Vec::new(), recorded, notes };
    for OldModel { name, ops, ubatches, flops, guard } in models {
        let ops = ops.iter().map(|op| Ok(Counted::new(op.shape.parse::<Point>()?.shape, op.count)));
        let role = if guard { Role::Guard } else { Role::Tuned };
        workload.models.push(Model {
            name,
            ops: ops.collect::<anyhow::Result<_>>()?,
            output: None,
            ubatches,
            flops,
            role,
        });
    }
    Ok(workload)
}

fn old_workload(Workload { types, models, recorded, notes }: Workload) -> OldWorkload {
    let models = models.into_iter().map(|Model { name, ops, ubatches, flops, role, .. }| OldModel {
        name,
        ops: ops.iter().map(old_op).collect(),
        ubatches,
        flops,
        guard: role == Role::Guard,
    });
    OldWorkload { types, models: models.collect(), recorded, notes }
}

fn old_op(Counted { shape, count, .. }: &Counted) -> OldOp {
    let experts = shape
        .op
        .experts()
        .map(|experts| format!(" e{}u{}b{} {}", experts.count, experts.used, experts.b(), Routing::Uniform));
    OldOp { shape: format!("{} {}x{} n1{}", shape.ty, shape.m, shape.k, experts.unwrap_or_default()), count: *count }
}
