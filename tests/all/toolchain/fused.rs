//! The fit of the fused kernel's rules and rows, on invented samples. The bundled sources lack that kernel.

use mmq_tune::domain::{Candidate, Family, Point, RowSet, RowTable, Stage, Value, Width};
use mmq_tune::upstream::Tree;

use super::support::*;
use crate::support::model_gpu::{ModelGpu, job_on, rules, target, values};

/// Tiles cost by their width. Small fused blocks gain, except on experts with wide tiles.
fn time(point: &Point, launch: Candidate, _: Stage) -> Option<f64> {
    let Some(row) = launch.row() else { return Some(if point.n <= 24 { 1.0 } else { 1e6 }) };
    let factor = match (launch.is_fused() && row.setting.nthreads == 128, point.family()) {
        (false, _) => 1.0,
        (true, Family::Dense) => 0.7,
        (true, Family::Moe) if row.j <= 48 => 0.5,
        (true, Family::Moe) => 1.2,
    };
    let columns = Width::Mean { percent: 100 }.of(point);
    Some(f64::from(columns.div_ceil(row.j) * (row.j + 16)) * factor)
}

#[test]
fn dense_matrices_get_wide_fused_rows_and_experts_stay_on_narrow_ones() {
    let tree = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let target = target(&tree, "sm_90");
    let models = "--model Llama-3-8B --model Qwen3-30B-A3B --no-grid";
    let job = job_on(&tree, &target, &format!("--types q4_K {models} --levers fused"));
    let tuning = ModelGpu::new(&target, &time).sweep(&job).tuning;
    assert!(!rules(&tuning, "fuse-dense").is_empty(), "{tuning:?}");
    assert!(matches!(values(&tuning, "fuse-moe")[..], [Value(_, 48)]), "{tuning:?}");
    assert!(tuning.rows[&RowSet { table: RowTable::Fused, fallback: false }].contains_key(&128), "{tuning:?}");
}
