//! Puts a workload together from the models, shapes, types and ubatches that the user names.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::shape::NamedShape;
use super::{catalog, grid, imatrix, matrices, type_names, ubatch};
use crate::domain::{Counted, Family, Model, QuantType, Role, Shape, Workload};
use crate::upstream::{Target, Tree};

/// The default sweep has about 17,000 points.
const MAX_POINTS: usize = 200_000;

/// Rows shorter than MMQ's kernel for a few tokens takes, and the batches that it takes of longer ones.
const SHORT_ROW: u32 = 1024;
const FEW_TOKENS: [u32; 2] = [16, 24];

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
    /// The types that can be tuned, and those of them that were asked for.
    known: Vec<QuantType>,
    wanted: Vec<QuantType>,
    ubatches: Vec<u32>,
    workload: Workload,
}

pub fn assemble(request: &Request, tree: &Tree, target: &Target) -> Result<Workload> {
    let floats = tree.types.iter().map(|info| info.ty).filter(|ty| ty.is_float());
    let known = type_names::commonest_first(target.types.keys().copied().chain(floats));
    let ubatches = ubatch::distinct(request.ubatches)?;
    let wanted = type_names::resolve(request.types, &known)?;
    let mut assembler = Assembler { tree, known, wanted, ubatches, workload: Workload::default() };

    request.models.iter().unique().try_for_each(|name| assembler.model(name, Role::Tuned))?;
    // A shape that names its type adds that type, which a shape without one must not then take.
    for shape in request.shapes.iter().sorted_by_key(|shape| shape.type_name.is_some()) {
        assembler.shape(shape)?;
    }
    let present = |workload: &Workload, ty: &QuantType| {
        workload.models.iter().flat_map(|model| &model.ops).any(|op| op.shape.ty == *ty)
    };
    assembler.wanted.retain(|ty| present(&assembler.workload, ty));
    request.guards.iter().try_for_each(|name| assembler.model(name, Role::Guard))?;
    if target.dialect.has_few {
        assembler.guard_short_rows();
    }

    let mut workload = Workload { types: assembler.wanted, ..assembler.workload };
    let notes = workload.notes.iter().map(|note| format!(" ({note})")).join("");
    ensure!(
        !workload.types.is_empty(),
        "nothing to tune: the models and shapes have no matrix of the chosen types{notes}; check --types"
    );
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
        add_grid(&mut workload);
    }
    Ok(workload)
}

/// The k of the grid's shapes suit every type.
fn add_grid(workload: &mut Workload) {
    for ty in workload.types.clone() {
        let ops = workload.models.iter().flat_map(|model| &model.ops).filter(|op| op.shape.ty == ty);
        let models = grid::models(ty, ops.map(|op| op.shape.op));
        workload.models.extend(models);
    }
}

impl Assembler<'_> {
    fn model(&mut self, name: &str, role: Role) -> Result<()> {
        if let Some((name, dimensions)) = catalog::find(name) {
            let mut unfit = Vec::new();
            for ty in self.wanted.clone() {
                let ops = dimensions.ops(ty);
                unfit.extend(ops.iter().filter(|op| !self.fits(op)).map(|op| (op.shape.k, ty)));
                self.add(name, ops, None, role);
            }
            for (k, types) in
                unfit.into_iter().unique().into_group_map().into_iter().sorted().filter(|_| role == Role::Tuned)
            {
                self.workload
                    .notes
                    .push(format!("{name}: rows of {k} weights cannot be stored as {}", types.iter().join(", ")));
            }
            return Ok(());
        }
        let found = matrices::read(catalog::file(name)?, self.tree)?;
        self.workload.notes.extend(found.notes);
        for ty in found.ops.iter().map(|op| op.shape.ty).unique().filter(|ty| !self.known.contains(ty)) {
            self.workload.notes.push(format!("{}: skipped its {ty} tensors, which MMQ does not run", found.name));
        }
        self.add(&found.name, found.ops, None, role);
        Ok(())
    }

    fn shape(&mut self, shape: &NamedShape) -> Result<()> {
        let named = shape
            .type_name
            .as_ref()
            .map(|name| type_names::resolve_one(name, &self.known))
            .transpose()
            .context("in --shape")?;
        // A shape that names its type is run whatever the spec's types are.
        self.wanted.extend(named.filter(|ty| !self.wanted.contains(ty)));
        for ty in named.map_or(self.wanted.clone(), |ty| vec![ty]) {
            let op = Counted { shape: shape.of_type(ty), count: 1 };
            if !self.fits(&op) {
                let reason = format!("k = {} is no multiple of {}, the block size of {ty}", shape.k, self.block(ty));
                ensure!(named.is_none(), "{reason}; change k or the type in --shape");
                self.workload.notes.push(reason);
            }
            self.add(&shape.title(), vec![op], shape.n, Role::Tuned);
        }
        Ok(())
    }

    /// Where most dense matrices leave the narrowest tiles to MoE, those with short rows still launch them, and need a veto.
    fn guard_short_rows(&mut self) {
        let shapes = self.workload.models.iter().flat_map(|model| &model.ops).map(|op| op.shape);
        let dense = shapes.filter(|shape| shape.op.family() == Family::Dense && !shape.ty.is_float());
        for (_, class) in dense.into_group_map_by(|shape| (shape.ty, shape.fallback())).into_iter().sorted() {
            let ends = class.iter().map(|shape| Shape { k: SHORT_ROW, ..shape.lone() }).minmax_by_key(|shape| shape.m);
            let shapes = ends.into_option().into_iter().flat_map(<[Shape; 2]>::from).dedup();
            let (name, ops) = ("short rows".into(), shapes.map(|shape| Counted { shape, count: 1 }).collect_vec());
            let flops = ops.iter().map(Counted::flops_per_token).sum();
            self.workload.models.push(Model { name, ops, ubatches: FEW_TOKENS.into(), flops, role: Role::Guard });
        }
    }

    /// Float kernels read weights in pairs, and activations in fours.
    fn block(&self, ty: QuantType) -> u32 {
        self.tree.type_info(ty).map_or(1, |info| info.block).max(4)
    }

    fn fits(&self, op: &Counted) -> bool {
        op.shape.k.is_multiple_of(self.block(op.shape.ty))
    }

    /// A guard keeps only its experts: it is there to widen the range of expert counts.
    fn add(&mut self, name: &str, mut ops: Vec<Counted>, n: Option<u32>, role: Role) {
        let flops = ops.iter().map(Counted::flops_per_token).sum();
        ops.retain(|op| {
            self.wanted.contains(&op.shape.ty)
                && self.fits(op)
                && (role != Role::Guard || op.shape.op.family() == Family::Moe)
        });
        if !ops.is_empty() {
            let ubatches = n.map_or(self.ubatches.clone(), |n| vec![n]);
            self.workload.models.push(Model { name: name.to_owned(), ops, ubatches, flops, role });
        }
    }
}
