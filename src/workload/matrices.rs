//! The matrices that a model multiplies by, found among a GGUF's tensors.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::file_kind::FileKind;
use super::gguf::{Header, Tensor};
use super::llama_sources::{TensorTable, Usage, pattern};
use crate::domain::{Activations, Counted, Experts, Op, Shape};
use crate::upstream::Tree;

const OUTPUT: &str = "output.weight";
const EMBEDDINGS: &str = "token_embd.weight";

/// The matrices whose product goes to the residual.
const LAST_OF_BLOCK: [&str; 4] = [".attn_output", ".ffn_down", ".ssm_out", ".shortconv.out_proj"];

/// A note names no more kinds of tensor than this.
const MAX_NAMES: usize = 6;

/// Why a tensor with several rows is not tuned for. It reads on from "skipped 3 tensor(s)".
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum Skipped {
    #[strum(to_string = "that this llama.cpp does not know (--llama-cpp takes a newer one)")]
    Unknown,
    #[strum(to_string = "of unknown type {id}")]
    UnknownType { id: u32 },
    #[strum(to_string = "of multi-token prediction (MTP) layers, which a prompt does not pass")]
    Mtp,
    #[strum(to_string = "with a matrix per attention head or group")]
    Batched,
    #[strum(to_string = "that are multiplied in {groups} groups")]
    Grouped { groups: u64 },
    #[strum(to_string = "of layers that share an earlier layer's keys and values")]
    SharedKeys,
    #[strum(to_string = "of the output, which sees one token of a prompt")]
    Output,
    #[strum(to_string = "that are looked up")]
    LookedUp,
    #[strum(to_string = "that no matmul reads")]
    NotMultiplied,
}

/// A GGUF's header, with what is needed to understand its tensors.
struct Reader<'a> {
    header: &'a Header,
    tree: &'a Tree,
    table: TensorTable,
    first_mtp_layer: Option<u64>,
    /// From this layer on, the keys and values are an earlier layer's.
    first_sharing_layer: Option<u64>,
}

pub struct Matrices {
    pub name: String,
    /// Those of its layers.
    pub ops: Vec<Counted>,
    pub output: Option<Shape>,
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

/// The headers of all the parts of a model, as one.
pub fn whole_header(path: &Path) -> Result<Header> {
    let parts = parts(path);
    let mut header = Header::default();
    for part in &parts {
        ensure!(
            parts.len() == 1 || part.exists(),
            "{} is missing; put all {} parts of the model in one folder",
            part.display(),
            parts.len()
        );
        header.extend(Header::read(part)?).with_context(|| format!("cannot read {}", part.display()))?;
    }
    let split_count = header.numbers.get("split.count").copied().unwrap_or(0);
    ensure!(
        split_count <= parts.len() as u64,
        "{} is one of {split_count} parts; name the parts NAME-00001-of-{split_count:05}.gguf and so on",
        path.display()
    );
    Ok(header)
}

/// Without a `name`, the model is called after its file.
pub fn read(path: &Path, name: Option<&str>, tree: &Tree) -> Result<Matrices> {
    let (header, parts) = (whole_header(path)?, parts(path));
    let stem = parts[0].file_stem().unwrap_or_default().to_string_lossy();
    let name = name.unwrap_or(stem.rsplit_once("-00001-of-").map_or(&*stem, |(name, _)| name)).to_owned();

    let kind = FileKind::of(&header);
    if let Some(refusal) = kind.refusal() {
        bail!("{} is {refusal}", path.display());
    }

    let file = Reader {
        header: &header,
        tree,
        table: TensorTable::read(tree)?,
        // A file that has no other layers runs them all.
        first_mtp_layer: header.first_of_last_layers(super::gguf::PREDICTING_LAYERS).filter(|first| *first > 0),
        first_sharing_layer: header.first_of_last_layers("attention.shared_kv_layers"),
    };
    let (mut shapes, mut skipped) = (BTreeMap::<&str, Shape>::new(), BTreeMap::<Skipped, Vec<&str>>::new());
    for tensor in header.tensors.iter().filter(|tensor| tensor.has_several_rows() && tensor.name != OUTPUT) {
        match file.shape(tensor).with_context(|| format!("{}: tensor {}", path.display(), tensor.name))? {
            Ok(shape) => _ = shapes.insert(&tensor.name, shape),
            Err(reason) => skipped.entry(reason).or_default().push(&tensor.name),
        }
    }
    pair_gates(&mut shapes, &header);
    let sums = Sums::of(&header);
    let ops = Counted::merge(
        shapes.into_iter().map(|(name, shape)| Counted::new(shape, 1).with_sums(sums.follow(name, shape.op))),
    );
    let mut notes = skipped.iter().map(|(reason, tensors)| skipped_note(&name, *reason, tensors)).collect_vec();
    notes.extend(
        (kind == FileKind::Draft).then(|| format!("{name} is a draft for speculative decoding, not a main model")),
    );
    Ok(Matrices { ops, output: file.output(), name, notes })
}

fn skipped_note(model: &str, reason: Skipped, tensors: &[&str]) -> String {
    let kinds = tensors.iter().map(|name| pattern(name).replace("%d", "N")).unique().collect_vec();
    let more = if kinds.len() > MAX_NAMES { " and others" } else { "" };
    format!("{model}: skipped {} tensor(s) {reason}: {}{more}", tensors.len(), kinds.iter().take(MAX_NAMES).join(", "))
}

/// The matrices that have a bias, without `.weight`.
fn biased(header: &Header) -> HashSet<&str> {
    header.tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".bias")).collect()
}

/// Which of a model's products have a bias or the residual added to them at once.
struct Sums<'a> {
    biased: HashSet<&'a str>,
    /// A norm stands between the last matrix of a block and the residual.
    has_norms_between: bool,
}

impl Sums<'_> {
    fn of(header: &Header) -> Sums<'_> {
        let has_norms_between = header.tensors.iter().any(|tensor| tensor.name.contains(".post_ffw_norm"));
        Sums { biased: biased(header), has_norms_between }
    }

    fn follow(&self, tensor: &str, op: Op) -> bool {
        let matrix = tensor.trim_end_matches(".weight");
        let ends_block = op == Op::MulMat && LAST_OF_BLOCK.iter().any(|last| matrix.ends_with(last));
        op.with_sum().is_some() && (self.biased.contains(matrix) || (ends_block && !self.has_norms_between))
    }
}

/// Makes one operation of each gate and up that can fuse: those of one type and size. Only experts may have a bias.
/// A merged `ffn_gate_up` has no partner, and stays one matrix.
fn pair_gates(shapes: &mut BTreeMap<&str, Shape>, header: &Header) {
    let biased = biased(header);
    let gates = shapes.keys().copied().filter(|name| name.contains("ffn_gate")).collect_vec();
    for gate in gates {
        let (up, shape) = (gate.replace("ffn_gate", "ffn_up"), shapes[gate]);
        let has_bias = [gate, &up].iter().any(|name| biased.contains(name.trim_end_matches(".weight")));
        if (!has_bias || shape.op.experts().is_some()) && shapes.get(up.as_str()) == Some(&shape) {
            shapes.remove(up.as_str());
            shapes.insert(gate, Shape { op: shape.op.gated(), ..shape });
        }
    }
}

impl Reader<'_> {
    fn is_in_mtp_layer(&self, tensor: &Tensor) -> bool {
        tensor.name.contains(".nextn.") || is_from_layer(tensor, self.first_mtp_layer)
    }

    /// A file may have the key and value matrices of a layer that never computes its own.
    fn is_for_shared_keys(&self, tensor: &Tensor) -> bool {
        [".attn_k.", ".attn_v."].iter().any(|name| tensor.name.contains(name))
            && is_from_layer(tensor, self.first_sharing_layer)
    }

    /// The groups that llama.cpp cuts a matrix into when it loads it, if there are several. The file has them as one.
    fn groups(&self, tensor: &Tensor) -> Option<u64> {
        let groups = self.header.model_number("attention.output_group_count").filter(|groups| *groups > 1);
        groups.filter(|_| tensor.name.contains(".attn_output_a."))
    }

    /// A model without an output matrix multiplies by its embeddings.
    fn output(&self) -> Option<Shape> {
        let named = |name: &str| self.header.tensors.iter().find(|tensor| tensor.name == name);
        let tensor = named(OUTPUT).or(named(EMBEDDINGS)).filter(|tensor| tensor.has_several_rows())?;
        let ty = self.tree.types.iter().find(|info| info.id == tensor.type_id)?.ty;
        let shape = Shape { ty, m: size(tensor.dimensions[1]), k: size(tensor.dimensions[0]), op: Op::MulMat };
        shape.validate().is_ok().then_some(shape)
    }

    /// A tensor's shape, or why it is skipped.
    fn shape(&self, tensor: &Tensor) -> Result<Result<Shape, Skipped>> {
        let matrices = size(tensor.dimensions[2..].iter().fold(1, |product: u64, next| product.saturating_mul(*next)));
        if let Some(groups) = self.groups(tensor) {
            return Ok(Err(Skipped::Grouped { groups }));
        }
        let op = match self.table.usage(&tensor.name) {
            _ if self.is_in_mtp_layer(tensor) => return Ok(Err(Skipped::Mtp)),
            _ if self.is_for_shared_keys(tensor) => return Ok(Err(Skipped::SharedKeys)),
            Some(Usage::MulMat) if matrices == 1 => Op::MulMat,
            Some(Usage::MulMatId) => Op::MulMatId(self.experts(tensor, matrices)?),
            Some(Usage::MulMat) => return Ok(Err(Skipped::Batched)),
            Some(Usage::Output) => return Ok(Err(Skipped::Output)),
            Some(Usage::LookedUp) => return Ok(Err(Skipped::LookedUp)),
            Some(Usage::Other) => return Ok(Err(Skipped::NotMultiplied)),
            None => return Ok(Err(Skipped::Unknown)),
        };
        let Some(info) = self.tree.types.iter().find(|info| info.id == tensor.type_id) else {
            return Ok(Err(Skipped::UnknownType { id: tensor.type_id }));
        };
        let shape = Shape { ty: info.ty, m: size(tensor.dimensions[1]), k: size(tensor.dimensions[0]), op };
        shape.validate()?;
        Ok(Ok(shape))
    }

    fn experts(&self, tensor: &Tensor, count: u32) -> Result<Experts> {
        let key = if tensor.name.contains(".attn_v_") { "value_expert_used_count" } else { "expert_used_count" };
        let used =
            self.header.model_number(key).with_context(|| format!("it has experts, but the header has no {key}"))?;
        let activations = if tensor.name.contains(".ffn_down") { Activations::PerExpert } else { Activations::Shared };
        Ok(Experts { count, used: size(used), activations })
    }
}

fn is_from_layer(tensor: &Tensor, first: Option<u64>) -> bool {
    tensor.layer().zip(first).is_some_and(|(layer, first)| layer >= first)
}

/// A value that does not fit is past every limit.
fn size(value: u64) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}
