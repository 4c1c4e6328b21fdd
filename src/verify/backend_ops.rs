//! The tree's own test of its kernels against the CPU's, `test-backend-ops`, which reviewers ask for.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::cmake::BACKEND_OPS;
use super::programs::Programs;
use crate::domain::QuantType;
use crate::journal::verification::BackendOps;
use crate::patterns::regex;

pub const SOURCE: &str = "tests/test-backend-ops.cpp";

/// A report names no more of the tests that failed.
const MOST_NAMED: usize = 5;

/// Stands for the operations of a knob that does not name its own.
pub const ALL: &str = "every operation";

/// Runs every test of a matmul, alone or fused, in one of `types`, and every test of `operations`. `source` is the text of
/// the program.
pub fn run(patched: &Programs, source: &str, types: &[QuantType], operations: &[String]) -> Result<BackendOps> {
    // A test of several operations is named after the first.
    let with_fused = |operation: &str| {
        let quoted = regex(&format!(r#""({operation}_\w+)""#));
        let fused = quoted.captures_iter(source).map(|found| found[1].to_owned());
        [operation.to_owned()].into_iter().chain(fused).collect_vec()
    };
    let mut filters: Vec<Vec<String>> = Vec::new();
    if operations.iter().any(|name| name == ALL) {
        filters.push(Vec::new());
    } else {
        let matmuls =
            ["MUL_MAT", "MUL_MAT_ID"].map(String::from).into_iter().chain(with_fused("MUL_MAT")).unique().join(",");
        let of_types = format!("type(_a)?=({})(,|$)", types.iter().join("|"));
        filters.extend((!types.is_empty()).then(|| vec!["-o".into(), matmuls, "-p".into(), of_types]));
        let others = operations.iter().flat_map(|name| with_fused(name)).unique().join(",");
        filters.extend((!others.is_empty()).then(|| vec!["-o".into(), others]));
    }
    let mut all =
        BackendOps { types: types.to_vec(), operations: operations.to_vec(), passed: 0, total: 0, failed: Vec::new() };
    for filter in filters {
        let Counted { passed, total, failed } = run_some(patched, filter)?;
        (all.passed, all.total) = (all.passed + passed, all.total + total);
        all.failed.extend(failed);
    }
    Ok(all)
}

struct Counted {
    passed: u32,
    total: u32,
    failed: Vec<String>,
}

fn run_some(patched: &Programs, filter: Vec<String>) -> Result<Counted> {
    let output = patched.output(BACKEND_OPS, ["test".to_owned()].into_iter().chain(filter))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    read(&printed).with_context(|| {
        let log = String::from_utf8_lossy(&output.stderr);
        let last_lines = printed.lines().tail(2).chain(log.lines().tail(4)).join("\n");
        format!("the patched {BACKEND_OPS} did not finish a test on the GPU ({}):\n{last_lines}", output.status)
    })
}

fn read(printed: &str) -> Option<Counted> {
    let plain = regex("\x1b\\[[0-9;]*m").replace_all(printed, "");
    let (_, [passed, total]) = regex(r"(\d+)/(\d+) tests passed").captures(&plain)?.extract();
    let failure = regex(r"(?m)([A-Z][A-Z_0-9]+\(.*\)):.*FAIL");
    let failed = failure.captures_iter(&plain).map(|found| found[1].to_owned()).unique().take(MOST_NAMED);
    let (passed, total) = (passed.parse().ok()?, total.parse().ok().filter(|total| *total > 0)?);
    Some(Counted { passed, total, failed: failed.collect() })
}
