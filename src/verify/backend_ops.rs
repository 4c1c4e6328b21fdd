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

/// Runs every test of a matmul, alone or fused, in one of `types`. `source` is the text of the program.
pub fn run(patched: &Programs, source: &str, types: &[QuantType]) -> Result<BackendOps> {
    let quoted = regex(r#""(MUL_MAT\w+)""#);
    let fused = quoted.captures_iter(source).map(|found| found.extract::<1>().1[0]);
    let operations = ["MUL_MAT", "MUL_MAT_ID"].into_iter().chain(fused).unique().join(",");
    let parameters = format!("type(_a)?=({})(,|$)", types.iter().join("|"));
    let output = patched.output(BACKEND_OPS, ["test", "-o", &operations, "-p", &parameters])?;
    let printed = String::from_utf8_lossy(&output.stdout);
    read(&printed, types).with_context(|| {
        let log = String::from_utf8_lossy(&output.stderr);
        let last_lines = printed.lines().tail(2).chain(log.lines().tail(4)).join("\n");
        format!("the patched {BACKEND_OPS} did not finish a test on the GPU ({}):\n{last_lines}", output.status)
    })
}

fn read(printed: &str, types: &[QuantType]) -> Option<BackendOps> {
    let plain = regex("\x1b\\[[0-9;]*m").replace_all(printed, "");
    let (_, [passed, total]) = regex(r"(\d+)/(\d+) tests passed").captures(&plain)?.extract();
    let failure = regex(r"(?m)(MUL_MAT\w*\(.*\)):.*FAIL");
    let failed = failure.captures_iter(&plain).map(|found| found[1].to_owned()).unique().take(MOST_NAMED);
    let (passed, total) = (passed.parse().ok()?, total.parse().ok().filter(|total| *total > 0)?);
    Some(BackendOps { types: types.to_vec(), passed, total, failed: failed.collect() })
}
