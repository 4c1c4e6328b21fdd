//! `mmq-tune build`

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{columns, say};
use crate::cache::Root;
use crate::compile::{self, Builder, BuiltRow};
use crate::domain::{Candidate, QuantType, Role, Row};
use crate::journal::Job;
use crate::levers::{self, Space, Stock};
use crate::sweep::Options;
use crate::sweep::plan::{self, Work};
use crate::sweep::progress::Progress;
use crate::tune::Problem;
use crate::turns;
use crate::upstream::Target;

/// The keys of a row's JSON that the table shows.
const COLUMNS: [&str; 13] = [
    "type",
    "J",
    "fallback",
    "nthreads",
    "occupancy",
    "I",
    "stream_k",
    "fused",
    "stock",
    "registers",
    "spills",
    "shared_bytes",
    "error",
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Build only the stock rows that the points launch
    #[arg(long)]
    stock: bool,
    /// Also build the harness, the stock tables and MMVQ's blocks, which a sweep needs and which take minutes
    #[arg(long)]
    harness: bool,
    /// Print the rows as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = arguments.options.with_spec()?;
    let stock = Stock::new(options.tree()?);
    let arch = super::arch_of(&options).context("name the GPU to build for with --arch")?;
    let (target, tree) = (stock.target(arch, arch.nominal_limits())?, stock.bare);
    let job = options.job(&tree, &target, Vec::new())?;
    let compiler = compile::find_compiler(arch.vendor())?;
    let cache = Root::open(options.cache.as_deref())?;
    let builder = Builder::new(
        levers::instrumented(&tree, &target)?,
        &target,
        &*compiler,
        &cache,
        job.own_types(),
        options.jobs(),
    )?;
    let policy = levers::usable(&tree, &target, &job.policy).0;
    let space = Space { target: &target, policy: &policy };
    let types = job.own_types().into_iter().filter(|ty| target.types.contains_key(ty)).collect_vec();

    let expected = |ty: &QuantType| {
        if arguments.stock {
            stock_rows(&target, &job, *ty).len()
        } else {
            plan::of_type(space, &job, *ty).expected.kernels
        }
    };
    let progress = Progress::new(Work { kernels: types.iter().map(expected).sum(), timings: 0 });
    if arguments.harness {
        build_harness_and_tables(&builder, space, &job)?;
    }
    let build = |ty: &QuantType| Ok((*ty, rows_of(&builder, space, &job, *ty, arguments.stock, &progress)?));
    let built: Vec<(QuantType, BTreeMap<Candidate, BuiltRow>)> =
        turns::each(&types, build).into_iter().collect::<Result<_>>()?;
    drop(progress);

    let rows = built
        .iter()
        .flat_map(|(ty, rows)| rows.iter().filter_map(|(kernel, built)| built_json(&target, *ty, *kernel, built)))
        .collect_vec();
    if arguments.json {
        say(json!({ "arch": arch, "compiler": compiler.version(), "rows": rows }))?;
    } else {
        let failed = rows.iter().filter(|row| !row["error"].is_null()).count();
        say(columns(&COLUMNS, rows.iter().map(|row| COLUMNS.map(|key| cell(&row[key])).to_vec())))?;
        say(format!("{} rows for {arch} with {}; {failed} failed", rows.len(), compiler.version()))?;
    }
    // A candidate that does not compile is a result; a stock row that does not is a fault.
    let stock_failed = rows.iter().any(|row| row["stock"] == true && !row["error"].is_null());
    Ok(if stock_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn build_harness_and_tables(builder: &Builder, space: Space, job: &Job) -> Result<()> {
    let types = job.own_types();
    builder.harness()?;
    if types.iter().any(|ty| ty.is_float()) {
        builder.float_kernels()?;
    }
    let with_table = types.iter().filter(|ty| space.target.types.contains_key(ty));
    turns::each(with_table, |ty| builder.stock_table(*ty).map(drop)).into_iter().collect::<Result<()>>()?;
    let with_blocks = types.iter().filter(|ty| space.tunes_mmvq(**ty));
    turns::each(with_blocks, |ty| builder.mmvq_blocks(*ty).map(drop)).into_iter().collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn stock_rows(target: &Target, job: &Job, ty: QuantType) -> Vec<Candidate> {
    let points = job
        .workload
        .of_type(ty)
        .reported_points()
        .into_iter()
        .chain(job.workload.of_type(ty).points(Role::Guard).into_keys());
    points.filter_map(|point| target.stock_row(&point)).sorted().dedup().map(Candidate::Row).collect()
}

/// A sweep keeps the higher occupancies of the geometries that do well; with no timings, all are built.
fn rows_of(
    builder: &Builder,
    space: Space,
    job: &Job,
    ty: QuantType,
    stock: bool,
    progress: &Progress,
) -> Result<BTreeMap<Candidate, BuiltRow>> {
    let build = |kernels: &[Candidate]| {
        builder.rows(ty, kernels, &|kernels| {
            progress.advance(Work { kernels, timings: 0 });
            Ok(())
        })
    };
    if stock {
        return build(&stock_rows(space.target, job, ty));
    }
    let mut built = build(&plan::of_type(space, job, ty).first_kernels)?;
    let mut tighter = Vec::new();
    for race in plan::usual_races(space, &Problem::new(&job.workload, &job.strategy, ty)) {
        for kernel in race.first_kernels(&job.strategy) {
            let (Some(row), Some(Ok((_, resources)))) = (kernel.row(), built.get(&kernel)) else { continue };
            let settings = race.rows.occupancies(race.j, row.setting, resources.registers, &job.strategy);
            tighter.extend(settings.into_iter().map(|setting| kernel.with_setting(setting)));
        }
    }
    built.extend(build(&tighter)?);
    Ok(built)
}

/// `None` for a candidate that has no row.
pub fn row_json(target: &Target, ty: QuantType, kernel: Candidate) -> Option<Value> {
    let Row { fallback, j, setting } = kernel.row()?;
    Some(json!({
        "type": ty, "J": j, "fallback": fallback,
        "nthreads": setting.nthreads, "occupancy": setting.occupancy, "I": setting.i, "stream_k": setting.splits_k(),
        "fused": kernel.is_fused(),
        "stock": target.stock(ty, fallback).get(&j).is_some_and(|stock| kernel.with_setting(*stock) == kernel),
        "shared_bytes": target.shared_bytes(ty, j, setting),
    }))
}

fn built_json(target: &Target, ty: QuantType, kernel: Candidate, built: &BuiltRow) -> Option<Value> {
    let mut json = row_json(target, ty, kernel)?;
    match built {
        Ok((_, resources)) => {
            (json["registers"], json["spills"], json["code"]) =
                (resources.registers.into(), resources.spills.into(), resources.code.clone().into())
        }
        Err(complaint) => json["error"] = complaint.as_str().into(),
    }
    Some(json)
}
