//! The matrices that prompt processing multiplies by, found among a GGUF's tensors.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::gguf::{Header, Tensor};
use crate::domain::{Activations, Counted, Experts, Op, Shape};
use crate::upstream::Tree;

/// Parts of the names of 2-D tensors that are looked up, added or convolved, not multiplied by.
const NOT_MULTIPLIED: [&str; 6] = ["embd", "norm", "conv.", "conv1d", "rope", "nextn"];

pub struct Matrices {
    pub name: String,
    pub ops: Vec<Counted>,
    pub notes: Vec<String>,
}

/// All the files of a split model, given any one of them.
pub fn parts(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let split = || {
        let (start, end) = name.rsplit_once("-of-")?;
        let (stem, part) = start.rsplit_once('-')?;
        let total: u32 = end.get(..5)?.parse().ok().filter(|total| *total > 0 && part.len() == 5)?;
        Some((1..=total).map(|part| path.with_file_name(format!("{stem}-{part:05}-of-{end}"))).collect())
    };
    split().unwrap_or_else(|| vec![path.to_owned()])
}

pub fn read(path: &Path, tree: &Tree) -> Result<Matrices> {
    let parts = parts(path);
    let mut header = Header::default();
    for part in &parts {
        ensure!(
            parts.len() == 1 || part.exists(),
            "{} is missing; put all {} parts of the model in one folder",
            part.display(),
            parts.len()
        );
        header.extend(Header::read(part)?);
    }
    let split_count = header.numbers.get("split.count").copied().unwrap_or(0);
    ensure!(
        split_count <= parts.len() as u64,
        "{} is one of {split_count} parts; name the parts NAME-00001-of-{split_count:05}.gguf and so on",
        path.display()
    );
    let stem = parts[0].file_stem().unwrap_or_default().to_string_lossy();
    let name = stem.rsplit_once("-00001-of-").map_or(&*stem, |(name, _)| name).to_owned();

    let (mut shapes, mut skipped) = (BTreeMap::<&str, Shape>::new(), BTreeMap::<String, u32>::new());
    for tensor in header.tensors.iter().filter(|tensor| is_multiplied(tensor)) {
        match shape(tensor, &header, tree).with_context(|| format!("{}: tensor {}", path.display(), tensor.name))? {
            Ok(shape) => _ = shapes.insert(&tensor.name, shape),
            Err(reason) => *skipped.entry(reason).or_default() += 1,
        }
    }
    pair_gates(&mut shapes, &header);
    let ops =
        shapes.into_values().counts().into_iter().sorted().map(|(shape, count)| Counted { shape, count: count as u32 });
    let notes = skipped.iter().map(|(reason, count)| format!("{name}: skipped {count} tensor(s) {reason}")).collect();
    Ok(Matrices { ops: ops.collect(), name, notes })
}

/// Makes one operation of each gate and up that can fuse: those of one type and size, with no bias before their GLU.
/// A merged `ffn_gate_up` has no partner, and stays one matrix.
fn pair_gates(shapes: &mut BTreeMap<&str, Shape>, header: &Header) {
    let biased: HashSet<&str> = header.tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".bias")).collect();
    let gates = shapes.keys().copied().filter(|name| name.contains("ffn_gate")).collect_vec();
    for gate in gates {
        let (up, shape) = (gate.replace("ffn_gate", "ffn_up"), shapes[gate]);
        let has_bias = [gate, &up].iter().any(|name| biased.contains(name.trim_end_matches(".weight")));
        if !has_bias && shapes.get(up.as_str()) == Some(&shape) {
            shapes.remove(up.as_str());
            shapes.insert(gate, Shape { op: shape.op.gated(), ..shape });
        }
    }
}

/// The output matrix sees one token in prompt processing, not n.
fn is_multiplied(tensor: &Tensor) -> bool {
    let name = tensor.name.as_str();
    tensor.dimensions.get(1).is_some_and(|rows| *rows > 1)
        && name.ends_with(".weight")
        && name != "output.weight"
        && !NOT_MULTIPLIED.iter().any(|part| name.contains(part))
}

/// A tensor's shape, or why it is skipped.
fn shape(tensor: &Tensor, header: &Header, tree: &Tree) -> Result<Result<Shape, String>> {
    let Some(info) = tree.types.iter().find(|info| info.id == tensor.type_id) else {
        return Ok(Err(format!("of unknown type {}", tensor.type_id)));
    };
    let size = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
    let (k, m) = (size(tensor.dimensions[0]), size(tensor.dimensions[1]));
    let matrices = size(tensor.dimensions[2..].iter().fold(1, |product: u64, next| product.saturating_mul(*next)));
    let op = if tensor.name.contains("_exps") {
        let used = header.numbers.iter().find(|(key, _)| key.ends_with(".expert_used_count"));
        let used = size(*used.context("it has experts, but the header has no expert_used_count")?.1);
        let activations = if tensor.name.contains("down_exps") { Activations::PerExpert } else { Activations::Shared };
        Op::MulMatId(Experts { count: matrices, used, activations })
    } else if matrices == 1 {
        Op::MulMat
    } else {
        return Ok(Err("with a matrix per attention head".into()));
    };
    let shape = Shape { ty: info.ty, m, k, op };
    shape.validate()?;
    Ok(Ok(shape))
}
