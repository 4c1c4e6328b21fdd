//! Puts a workload together from the models, shapes, types and ubatches that the user names.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::model_file::ModelFile;
use super::shape::NamedShape;
use super::type_names::{Fallback, Selection, Types};
use super::{catalog, grid, imatrix, matrices, ubatch};
use crate::domain::{Counted, Family, MAX_SMALL_N, Model, QuantType, Role, Shape, Workload};
use crate::upstream::{Target, Tree};

/// The default sweep has about 25,000 points.
const MAX_POINTS: usize = 200_000;

/// Rows shorter than MMQ's kernel for a few tokens takes, and the batches that it takes of longer ones.
const SHORT_ROW: u32 = 1024;
const FEW_TOKENS: [u32; 2] = [16, 24];
/// The name of the guard that has such rows.
pub const SHORT_ROWS: &str = "short rows";

pub struct Request<'a> {
    /// Names from the catalog, and paths of GGUF files.
    pub models: &'a [String],
    pub guards: &'a [String],
    pub shapes: &'a [NamedShape],
    pub types: &'a [String],
    pub ubatches: &'a [u32],
    pub imatrix: Option<&'a Path>,
    pub with_grid: bool,
}

struct Assembler<'a> {
    tree: &'a Tree,
    types: Types<'a>,
    /// The types that every matrix is taken in.
    wanted: Vec<QuantType>,
    /// The types of mixes that only some matrices have; see [`Selection`].
    fallbacks: Vec<Fallback>,
    in_files: Vec<QuantType>,
    ubatches: Vec<u32>,
    workload: Workload,
}

pub fn assemble(request: &Request, tree: &Tree, target: &Target) -> Result<Workload> {
    let types = Types::new(tree, target);
    let ubatches = ubatch::distinct(request.ubatches)?;
    let Selection { types: wanted, fallbacks, in_files, notes } = types.select(request.types)?;
    let workload = Workload { notes, ..Workload::default() };
    let mut assembler = Assembler { tree, types, wanted, fallbacks, in_files, ubatches, workload };

    request.models.iter().unique().try_for_each(|name| assembler.model(name, Role::Tuned))?;
    // A shape that names its type adds that type, which a shape without one must not then take.
    for shape in request.shapes.iter().sorted_by_key(|shape| shape.type_name.is_some()) {
        assembler.shape(shape)?;
    }
    assembler.settle_types();
    request.guards.iter().unique().try_for_each(|name| assembler.model(name, Role::Guard))?;
    if target.dialect.has_few {
        assembler.guard_short_rows(target);
    }

    let mut workload = Workload { types: assembler.wanted, ..assembler.workload };
    let notes = workload.notes.iter().map(|note| format!(" ({note})")).join("");
    if workload.types.is_empty() {
        let tunable = assembler.types.tunable.iter().join(", ");
        ensure!(
            !request.types.iter().any(|name| name.eq_ignore_ascii_case("all")),
            "nothing to tune: the models and shapes have no matrix that is tuned{notes}; take a model in one of {tunable}"
        );
        bail!("nothing to tune: the models and shapes have no matrix of the chosen types{notes}; check --types");
    }
    let points: usize = workload.models.iter().map(|model| model.ops.len() * model.ubatches.len()).sum();
    ensure!(
        points <= MAX_POINTS,
        "{points} points are past the limit of {MAX_POINTS}; name fewer models, types or ubatches"
    );
    if let Some(path) = request.imatrix {
        let recorded = imatrix::read(path)?;
        let experts = recorded.experts();
        let fits = workload.models.iter().flat_map(|model| &model.ops).any(|op| op.shape.experts() == experts);
        ensure!(
            fits,
            "{} is for a model with {experts} experts, and the sweep has none; add it with --model",
            path.display()
        );
        workload.recorded = Some(recorded);
    }
    if request.with_grid {
        add_grid(&mut workload, target);
    }
    Ok(workload)
}

/// The k of the grid's shapes suit every type.
fn add_grid(workload: &mut Workload, target: &Target) {
    let points = [Role::Tuned, Role::Guard].into_iter().flat_map(|role| workload.points(role).into_keys());
    let by_type = points.into_group_map_by(|point| point.shape.ty);
    for ty in &workload.types {
        workload.models.extend(grid::models(*ty, by_type.get(ty).map_or(&[], Vec::as_slice), target.dialect));
    }
}

/// Some or all of a model's matrices.
struct Taken {
    ops: Vec<Counted>,
    output: Option<Shape>,
    /// If it is for one n alone.
    n: Option<u32>,
}

impl Assembler<'_> {
    /// Keeps the types that the models so far have. A guard is then taken in each of those, and in no other.
    fn settle_types(&mut self) {
        let present = self.workload.models.iter().flat_map(Model::shapes).map(|shape| shape.ty).unique().collect_vec();
        self.wanted =
            self.wanted.iter().chain(&self.in_files).copied().unique().filter(|ty| present.contains(ty)).collect();
        self.fallbacks.clear();
        self.in_files.clear();
    }

    fn model(&mut self, name: &str, role: Role) -> Result<()> {
        match catalog::find(name) {
            Some((name, dimensions)) => self.named_model(name, dimensions, role),
            None => self.model_file(ModelFile::find(name)?.matrices(self.tree)?, role),
        }
        Ok(())
    }

    fn named_model(&mut self, name: &str, dimensions: &catalog::Dimensions, role: Role) {
        let mut unfit = Vec::new();
        for ty in self.wanted_and_fallbacks() {
            let ops = dimensions.ops(ty);
            unfit
                .extend(ops.iter().filter(|op| self.wanted.contains(&ty) && !self.fits(op)).map(|op| (op.shape.k, ty)));
            let taken = ops.iter().copied().filter(|op| self.takes(op)).collect();
            let output = Some(dimensions.output(ty)).filter(|&shape| self.takes(&Counted::new(shape, 1)));
            self.add(name, &ops, Taken { ops: taken, output, n: None }, role);
        }
        for (k, types) in
            unfit.into_iter().unique().into_group_map().into_iter().sorted().filter(|_| role == Role::Tuned)
        {
            let instead = self.fallbacks.iter().filter(|fallback| types.contains(&fallback.from));
            let instead =
                instead.map(|fallback| fallback.to).filter(|to| k.is_multiple_of(self.block(*to))).unique().join(", ");
            let remedy = if instead.is_empty() { instead } else { format!("; the mix has them in {instead}") };
            self.workload
                .notes
                .push(format!("{name}: rows of {k} weights cannot be stored as {}{remedy}", types.iter().join(", ")));
        }
    }

    fn model_file(&mut self, matrices::Matrices { name, ops, output, notes }: matrices::Matrices, role: Role) {
        self.workload.notes.extend(notes);
        let is_taken = |op: &Counted| {
            (self.wanted.contains(&op.shape.ty) || self.in_files.contains(&op.shape.ty)) && self.fits(op)
        };
        let (taken, left): (Vec<Counted>, Vec<Counted>) = ops.iter().copied().partition(is_taken);
        let output = output.filter(|&shape| is_taken(&Counted::new(shape, 1)));
        for (ty, left) in left.into_iter().into_group_map_by(|op| op.shape.ty).into_iter().sorted_by_key(|(ty, _)| *ty)
        {
            let reason = if !self.types.tunable.contains(&ty) {
                format!("{ty} weights are not tuned, since {}", self.types.without_rows(ty))
            } else if left.iter().all(|op| !self.fits(op)) {
                format!("their rows are no multiple of {} weights", self.block(ty))
            } else {
                "it is not among the sweep's --types".to_owned()
            };
            let count: u32 = left.iter().map(|op| op.count * op.shape.op.tensors()).sum();
            self.workload.notes.push(format!("{name}: skipped {count} tensor(s) of type {ty}: {reason}"));
        }
        self.add(&name, &ops, Taken { ops: taken, output, n: None }, role);
    }

    fn shape(&mut self, shape: &NamedShape) -> Result<()> {
        let named = shape.type_name.as_ref().map(|name| self.types.one(name)).transpose().context("in --shape")?;
        // A shape that names its type is run whatever the spec's types are.
        self.wanted.extend(named.filter(|ty| !self.wanted.contains(ty)));
        for ty in named.map_or(self.wanted_and_fallbacks(), |ty| vec![ty]) {
            let op = Counted::new(shape.of_type(ty), 1);
            if self.takes(&op) {
                self.add(&shape.title(), &[op], Taken { ops: vec![op], output: None, n: shape.n }, Role::Tuned);
            } else if self.wanted.contains(&ty) {
                let reason = format!("k = {} is no multiple of {}, the block size of {ty}", shape.k, self.block(ty));
                ensure!(named.is_none(), "{reason}; change k or the type in --shape");
                self.workload.notes.push(reason);
            }
        }
        Ok(())
    }

    fn wanted_and_fallbacks(&self) -> Vec<QuantType> {
        self.wanted.iter().copied().chain(self.fallbacks.iter().map(|fallback| fallback.to)).unique().collect()
    }

    /// Whether a matrix that could have any type is taken in the one that it has in `op`.
    fn takes(&self, op: &Counted) -> bool {
        let Shape { ty, k, .. } = op.shape;
        let stands_in = |fallback: &Fallback| fallback.to == ty && !k.is_multiple_of(self.block(fallback.from));
        self.fits(op) && (self.wanted.contains(&ty) || self.fallbacks.iter().any(stands_in))
    }

    /// Where most dense matrices leave the narrowest tiles to MoE, those with short rows still launch them, and need a veto.
    fn guard_short_rows(&mut self, target: &Target) {
        let with_prompts = self.workload.models.iter().filter(|model| model.ubatches.iter().any(|n| *n > MAX_SMALL_N));
        let shapes = with_prompts.flat_map(|model| &model.ops).map(|op| op.shape);
        let dense = shapes.filter(|shape| shape.op.family() == Family::Dense && target.types.contains_key(&shape.ty));
        for (_, alike) in dense.into_group_map_by(|shape| (shape.ty, shape.fallback())).into_iter().sorted() {
            let ends = alike.iter().map(|shape| Shape { k: SHORT_ROW, ..shape.lone() }).minmax_by_key(|shape| shape.m);
            let shapes = ends.into_option().into_iter().flat_map(<[Shape; 2]>::from).dedup();
            let (name, ops) = (SHORT_ROWS.into(), shapes.map(|shape| Counted::new(shape, 1)).collect_vec());
            let flops = ops.iter().map(Counted::flops_per_token).sum();
            self.workload.models.push(Model {
                name,
                ops,
                output: None,
                ubatches: FEW_TOKENS.into(),
                flops,
                role: Role::Guard,
            });
        }
    }

    /// Float kernels read weights in pairs, and activations in fours.
    fn block(&self, ty: QuantType) -> u32 {
        self.tree.type_info(ty).map_or(1, |info| info.block).max(4)
    }

    fn fits(&self, op: &Counted) -> bool {
        op.shape.k.is_multiple_of(self.block(op.shape.ty))
    }

    /// Adds what is taken of a model whose layers have `all`. A guard keeps only its experts: it is there to widen the
    /// range of expert counts.
    fn add(&mut self, name: &str, all: &[Counted], Taken { mut ops, output, n }: Taken, role: Role) {
        ops.retain(|op| role != Role::Guard || op.shape.op.family() == Family::Moe);
        let mut ubatches = n.map_or(self.ubatches.clone(), |n| vec![n]);
        if ops.iter().all(|op| self.types.is_for_small_batches(op.shape.ty)) {
            ubatches.retain(|n| *n <= MAX_SMALL_N);
        }
        // As floats, an output matrix takes gigabytes, and its kernel has no block to tune.
        let runs_output = role == Role::Tuned && ubatches.iter().any(|n| *n <= MAX_SMALL_N);
        let output = output.filter(|shape| runs_output && !shape.ty.is_float());
        if !ops.is_empty() && !ubatches.is_empty() {
            let flops = all.iter().map(Counted::flops_per_token).sum();
            self.workload.models.push(Model { name: name.to_owned(), ops, output, ubatches, flops, role });
        }
    }
}
