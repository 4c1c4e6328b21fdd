//! `mmq-tune plan`

use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanDuration;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{columns, say};
use crate::domain::Point;
use crate::journal::Job;
use crate::sweep::plan::{self, TypePlan};
use crate::sweep::{Options, replayed};
use crate::upstream::tuning::stock_row;
use crate::upstream::{Target, Tree};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Print every point and candidate as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { options, json }: Arguments) -> Result<ExitCode> {
    let full = options.clone().with_spec()?;
    let (target, mut job) = if full.replay.is_some() {
        let (_, _, target, job) = replayed::prepare(&options, Vec::new())?;
        (target, job)
    } else {
        let tree = Tree::open(full.llama_cpp.as_deref())?;
        let arch = super::arch_of(&full).or_else(|_| {
            crate::note("no GPU found, so this is the plan for sm_90; --arch names another");
            "sm_90".parse()
        })?;
        let target = Target::new(&tree, arch, arch.nominal_limits())?;
        let job = full.job(&tree, &target, Vec::new())?;
        (target, job)
    };
    // A shard's plan is of its own types.
    let own = job.own_types();
    job.workload.keep_types(&own);
    let plans = own.iter().map(|ty| plan::of_type(&target, &job, *ty)).collect_vec();
    let cores = full.jobs();
    if json {
        job.workload.notes.iter().for_each(|note| crate::note(&format!("note: {note}")));
        say(as_json(&target, &job, &plans, cores))?;
    } else {
        say(as_text(&target, &job, &plans, cores))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn as_json(target: &Target, job: &Job, plans: &[TypePlan], cores: usize) -> Value {
    let describe = |(point, count): (Point, u32)| {
        json!({
            "op": point.op(), "type": point.ty, "m": point.m, "k": point.k, "n": point.n,
            "experts": point.experts(), "used": point.used(), "b": point.moe.map(|moe| u8::from(moe.shared)),
            "routing": point.routing_name(), "count": count,
            "J": stock_row(target, &point).map(|row| row.j), "fallback": point.fallback(),
        })
    };
    let in_order = |guards: bool| {
        job.workload
            .points(guards)
            .into_iter()
            .sorted_by_key(|(point, _)| job.workload.types.iter().position(|ty| *ty == point.ty))
    };
    let (float_points, points): (Vec<_>, Vec<_>) = in_order(false).partition(|(point, _)| point.ty.is_float());
    let candidates =
        plans.iter().flat_map(|plan| plan.first_rows.iter().map(|row| super::build::row_json(target, plan.ty, *row)));
    json!({
        "arch": target.arch,
        "table": target.tables[0].name,
        "types": job.workload.types,
        "models": job.workload.models.iter().filter(|model| !model.guard).map(|model| &model.name).unique().collect_vec(),
        "levers": job.policy.levers,
        "points": points.into_iter().map(describe).collect_vec(),
        "float_points": float_points.into_iter().map(describe).collect_vec(),
        "guard_points": in_order(true).map(describe).collect_vec(),
        "candidates": candidates.collect_vec(),
        "expected_seconds": plan::expected_time(plans, cores).as_secs(),
        "notes": job.workload.notes,
    })
}

fn as_text(target: &Target, job: &Job, plans: &[TypePlan], cores: usize) -> String {
    let (workload, points) = (&job.workload, job.workload.points(false));
    let shape_line = |(_, of_shape): (_, Vec<(&Point, &u32)>)| {
        let (point, count) = of_shape[0];
        let experts = point
            .moe
            .map_or(String::new(), |moe| format!("{} of {}, b={}", moe.used, moe.experts, u8::from(moe.shared)));
        let of_routing = of_shape.iter().map(|(point, _)| point).unique_by(|point| point.n);
        let reached = of_routing
            .map(|point| stock_row(target, point).map_or(point.n.to_string(), |row| format!("{}:{}", point.n, row.j)))
            .join(" ");
        vec![
            point.ty.to_string(),
            point.m.to_string(),
            point.k.to_string(),
            experts,
            count.to_string(),
            if point.fallback() { "yes" } else { "" }.into(),
            reached,
        ]
    };
    let by_shape = points.iter().into_group_map_by(|(point, _)| {
        (
            workload.types.iter().position(|ty| *ty == point.ty),
            point.with_n(1).with_routing(crate::domain::Routing::Uniform),
        )
    });
    let shapes = columns(
        &["type", "m", "k", "experts", "count", "fallback", "n:J of the stock row"],
        by_shape.into_iter().sorted_by_key(|(key, _)| *key).map(shape_line),
    );
    let type_line = |plan: &TypePlan| {
        let widths = |fallback: bool| {
            plan.first_rows.iter().filter(|row| row.fallback == fallback).map(|row| row.j).dedup().join(" ")
        };
        let of_type = points.keys().filter(|point| point.ty == plan.ty).count();
        let counts = [of_type, plan.first_rows.len(), plan.expected.kernels, plan.expected.timings]
            .map(|count| count.to_string());
        [vec![plan.ty.to_string()], counts.to_vec(), vec![widths(false), widths(true)]].concat()
    };
    let types = columns(
        &["type", "points", "candidates", "with occupancies", "timings", "J in reach", "J in reach, fallback"],
        plans.iter().map(type_line),
    );
    let models = workload
        .models
        .iter()
        .map(|model| format!("{}{}", model.name, if model.guard { " (guard)" } else { "" }))
        .unique()
        .join(", ");
    let notes = workload.notes.iter().map(|note| format!("note: {note}\n")).join("");
    format!(
        "{shapes}\n\n{types}\n\n{notes}{} uses mmq-config-{}.cuh. Models: {models}\n{} points. With an empty cache, {cores} cores and a GPU as fast as an H100, expect about {}.",
        target.arch,
        target.tables[0].name,
        points.len(),
        HumanDuration(plan::expected_time(plans, cores))
    )
}
