//! `mmq-tune plan`

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanDuration;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{columns, say};
use crate::domain::{Point, Role, Shape, TypeTuning};
use crate::journal::Job;
use crate::levers::{self, Space, Stock};
use crate::sweep::plan::{self, TypePlan};
use crate::sweep::{Options, replayed};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Print every point and candidate as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { options, json }: Arguments) -> Result<ExitCode> {
    let options = options.with_spec()?;
    let (stock, target, mut job) = if options.replay.is_some() {
        let (_, stock, target, job) = replayed::prepare(&options, Vec::new())?;
        (stock, target, job)
    } else {
        let stock = Stock::new(options.tree()?);
        let arch = super::arch_of(&options).or_else(|_| {
            crate::note("no GPU found, so this is the plan for sm_90; --arch names another");
            "sm_90".parse()
        })?;
        let target = stock.target(arch, arch.nominal_limits())?;
        let job = options.job(&stock.bare, &target, Vec::new())?;
        (stock, target, job)
    };
    let tree = stock.bare;
    let (policy, left_out) = levers::usable(&tree, &target, &job.policy);
    job.workload.notes.extend(left_out.iter().map(ToString::to_string));
    let space = Space { target: &target, policy: &policy };
    let plans = plan::of_types(space, &job);
    // A shard's plan is of its own types.
    job.workload.keep_types(&job.own_types());
    let cores = options.jobs();
    if json {
        job.workload.notes.iter().for_each(|note| crate::note(&format!("note: {note}")));
        say(as_json(space, &job, &plans, cores))?;
    } else {
        say(as_text(space, &job, &plans, cores))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn point_json(space @ Space { target, .. }: Space, point: &Point, count: u32) -> Value {
    let shape = point.shape;
    json!({
        "op": shape.op.name(), "type": shape.ty, "m": shape.m, "k": shape.k, "n": point.n,
        "experts": shape.experts(), "used": shape.used(), "b": shape.op.experts().map(|experts| experts.b()),
        "routing": point.routing_name(), "count": count, "kernel": space.usual_pick(point).kernel,
        "J": target.stock_row(point).map(|row| row.j), "fallback": shape.fallback(),
    })
}

fn as_json(space @ Space { target, .. }: Space, job: &Job, plans: &[TypePlan], cores: usize) -> Value {
    let workload = &job.workload;
    let list = |points: BTreeMap<Point, u32>, keep: fn(&Shape) -> bool| {
        let kept = points.into_iter().filter(|(point, _)| keep(&point.shape));
        let in_order = kept.sorted_by_key(|(point, _)| workload.types.iter().position(|ty| *ty == point.shape.ty));
        in_order.map(|(point, count)| point_json(space, &point, count)).collect_vec()
    };
    let candidates = plans.iter().flat_map(|plan| {
        plan.first_kernels.iter().filter_map(|kernel| super::build::row_json(target, plan.ty, *kernel))
    });
    let (fused_candidates, candidates): (Vec<Value>, Vec<Value>) = candidates.partition(|row| row["fused"] == true);
    json!({
        "arch": target.arch,
        "table": target.tables[0].name,
        "types": workload.types,
        "models": workload.with_role(Role::Tuned).map(|model| &model.name).unique().collect_vec(),
        "levers": job.policy.levers,
        "points": list(workload.lone_points(Role::Tuned), |shape| !shape.ty.is_float()),
        "float_points": list(workload.lone_points(Role::Tuned), |shape| shape.ty.is_float()),
        "gated_points": list(workload.points(Role::Tuned), |shape| shape.op.is_gated()),
        "guard_points": list(workload.lone_points(Role::Guard), |_| true),
        "grid_points": list(workload.points(Role::Grid), |_| true),
        "held_out_points": list(workload.points(Role::Check), |_| true),
        "candidates": candidates,
        "fused_candidates": fused_candidates,
        "expected_seconds": plan::expected_time(plans, cores).as_secs(),
        "notes": workload.notes,
    })
}

/// MMQ's J, or another kernel's name.
fn stock_launch(space: Space, point: &Point) -> String {
    let launch = space.launch(&TypeTuning::STOCK, point, space.usual_pick(point));
    launch.row().map_or(launch.to_string(), |row| row.j.to_string())
}

/// `points` are those of one shape, with how often the models run each.
fn shape_line(space: Space, points: &[(Point, u32)]) -> Vec<String> {
    let (Point { shape, .. }, count) = points[0];
    let experts = shape
        .op
        .experts()
        .map_or(String::new(), |experts| format!("{} of {}, b={}", experts.used, experts.count, experts.b()));
    let each_n = points.iter().map(|(point, _)| point).unique_by(|point| point.n);
    let reached = each_n.map(|point| format!("{}:{}", point.n, stock_launch(space, point))).join(" ");
    let [gated, fallback] = [shape.op.is_gated(), shape.fallback()].map(|is| if is { "yes" } else { "" }.to_owned());
    vec![
        shape.ty.to_string(),
        shape.m.to_string(),
        shape.k.to_string(),
        experts,
        gated,
        count.to_string(),
        fallback,
        reached,
    ]
}

fn type_line(plan: &TypePlan, points: usize) -> Vec<String> {
    let rows = plan.first_kernels.iter().filter_map(|kernel| kernel.row());
    let widths = [false, true].map(|fallback| {
        rows.clone().filter(|row| row.fallback == fallback).map(|row| row.j).sorted().dedup().join(" ")
    });
    let counts =
        [points, plan.first_kernels.len(), plan.expected.kernels, plan.expected.timings].map(|count| count.to_string());
    [plan.ty.to_string()].into_iter().chain(counts).chain(widths).collect()
}

fn as_text(space @ Space { target, .. }: Space, job: &Job, plans: &[TypePlan], cores: usize) -> String {
    let workload = &job.workload;
    let points = workload.points(Role::Tuned).into_iter();
    let points =
        points.sorted_by_key(|(point, _)| workload.types.iter().position(|ty| *ty == point.shape.ty)).collect_vec();
    let shapes = columns(
        &["type", "m", "k", "experts", "gate and up", "count", "fallback", "n:stock's kernel, or the J of its MMQ row"],
        points.chunk_by(|a, b| a.0.shape == b.0.shape).map(|of_shape| shape_line(space, of_shape)),
    );
    let types = columns(
        &["type", "points", "candidates", "with occupancies", "timings", "J in reach", "J in reach, fallback"],
        plans.iter().map(|plan| type_line(plan, points.iter().filter(|(point, _)| point.shape.ty == plan.ty).count())),
    );
    let guards = workload.with_role(Role::Guard).map(|model| format!("{} (guard)", model.name));
    let models = workload.with_role(Role::Tuned).map(|model| model.name.clone()).chain(guards).unique().join(", ");
    let notes = workload.notes.iter().map(|note| format!("note: {note}\n")).join("");
    format!(
        "{shapes}\n\n{types}\n\n{notes}{} uses mmq-config-{}.cuh. Models: {models}\n{} points, and {} more to prove the rules on. \
         With an empty cache, {cores} cores and a GPU as fast as an H100, expect about {}.",
        target.arch,
        target.tables[0].name,
        points.len(),
        workload.all_points().len() - points.len(),
        HumanDuration(plan::expected_time(plans, cores))
    )
}
