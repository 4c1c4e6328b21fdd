//! The grid of shapes in `sweeps/grid.toml`, on which rules are fitted and checked beside the user's models.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use itertools::Itertools;
use serde::Deserialize;

use crate::domain::{Counted, Family, MAX_SMALL_N, Model, Op, Point, QuantType, Role, Shape, mmvq_can_fuse};
use crate::upstream::dialect::Dialect;

#[derive(Deserialize)]
struct Grid {
    fitted: Vec<Group>,
    checks: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    n: Vec<u32>,
    /// Without their type.
    shapes: Vec<String>,
}

static GRID: LazyLock<Grid> =
    LazyLock::new(|| toml::from_str(include_str!("../../sweeps/grid.toml")).expect("the embedded grid is valid"));

/// What sets operations apart so far that no rule for the one reaches the other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    family: Family,
    is_gated: bool,
    has_sum: bool,
}

/// The grid in type `ty`, as models. It has only the kinds of operation that are among `points`, and small
/// batches or larger ones only if they are.
pub fn models(ty: QuantType, points: &[Point], dialect: Dialect) -> Vec<Model> {
    let has_batch = |n: &u32| points.iter().any(|point| point.is_small_batch() == (*n <= MAX_SMALL_N));
    let ops = points.iter().map(|point| point.shape.op);
    let kind = |op: Op| Kind { family: op.family(), is_gated: op.is_gated(), has_sum: op.has_sum() };
    // A pair that does not fuse runs as two lone matmuls.
    let mut kinds: BTreeSet<Kind> = ops.flat_map(|op| [kind(op), kind(op.lone())]).collect();
    // At one token, a pair and a sum take the same kernel.
    if !ty.is_float() && points.iter().any(|point| point.n == 1 && mmvq_can_fuse(point)) {
        kinds.extend([Op::MulMatAdd, Op::MulMatGlu].map(kind));
        let of_experts = points.iter().map(|point| point.shape.op).filter(|op| op.experts().is_some());
        kinds.extend(of_experts.filter_map(Op::with_sum).map(kind));
    }
    let mut models = Vec::new();
    for (name, role, groups) in [("grid", Role::Grid, &GRID.fitted), ("checks", Role::Check, &GRID.checks)] {
        for group in groups {
            let shapes = group
                .shapes
                .iter()
                .map(|text| format!("{ty} {text}").parse::<Shape>().expect("the grid's shapes are valid"));
            let ops = shapes
                .filter(|shape| kinds.contains(&kind(shape.op)))
                .filter(|shape| !shape.op.is_scaled() || (ty.can_have_scale() && dialect.fuses_scales))
                .map(|shape| Counted::new(shape, 1))
                .collect_vec();
            let flops = ops.iter().map(Counted::flops_per_token).sum();
            models.extend((!ops.is_empty()).then(|| Model {
                name: name.into(),
                ops,
                output: None,
                ubatches: group.n.iter().copied().filter(has_batch).collect(),
                flops,
                role,
            }));
        }
    }
    models
}
