//! A tree as one architecture sees it: its stock rows, their sizes and the selector's inputs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::dialect::{Dialect, Padding};
use super::resolver::Resolver;
use super::small_batches::SmallBatches;
use super::table::{Layout, Table};
use super::{Arch, Limits, Tree};
use crate::domain::{MAX_J, Patch, Point, QuantType, Row, Rows, Setting, Shape, Tuning, TypeTuning, Width};

/// The bytes of one column's activation block in shared memory (`block_q8_1_mmq`).
const ACTIVATION_BLOCK_BYTES: u32 = 144;

/// What one type's rows have in common.
#[derive(Clone, Debug)]
pub struct TypeRows {
    pub layout: Layout,
    /// Without fallback.
    pub plain: Rows,
    pub fallback: Rows,
    /// The activations are FP4 too (Blackwell). Upstream's code then reads a second table, for padding
    /// and write-back, so these rows keep their widths.
    pub native_fp4: bool,
    /// Shared memory for 32 rows of the weight tile.
    pub(super) tile_bytes_per_32: u32,
}

#[derive(Clone, Debug)]
pub struct Target {
    pub arch: Arch,
    pub limits: Limits,
    /// The table that serves the architecture, then those that it falls back to.
    pub tables: Vec<Table>,
    /// Other generations' architectures that the same table serves, and whether each has matrix cores.
    pub shared_with: Vec<(Arch, bool)>,
    pub types: BTreeMap<QuantType, TypeRows>,
    pub matrix_cores: bool,
    pub has_bf16: bool,
    /// What stock sizes J against in MUL_MAT_ID.
    pub moe_width: Width,
    pub dialect: Dialect,
    /// The types whose rows without fallback also serve a fused launch of a gate and an up matrix.
    pub fused: BTreeSet<QuantType>,
    pub small_batches: SmallBatches,
    /// An earlier release's `table.patch` has stream-k launch as many blocks per SM as a row's occupancy, for any work.
    pub fills_stream_k: bool,
    /// What our merged patches have for this generation. `levers::Stock` fills this in, and the next.
    pub standing: Tuning,
    /// What is wrong with each merged patch that cannot be read.
    pub unreadable: BTreeMap<Patch, String>,
}

impl TypeRows {
    /// `mmq_get_nbytes_shared`
    pub fn shared_bytes(&self, j: u32, setting: Setting) -> u32 {
        4 * j
            + setting.i / 32 * self.tile_bytes_per_32
            + (j * ACTIVATION_BLOCK_BYTES).next_multiple_of(4 * setting.nthreads)
    }
}

impl Target {
    pub fn new(tree: &Tree, arch: Arch, limits: Limits) -> Result<Target> {
        let resolve = || Resolver::new(tree)?.target(arch, limits);
        resolve().with_context(|| format!("cannot read the MMQ tables of {}", tree.name()))
    }

    /// Whether the serving table is this generation's own, and so may be edited on one card's word.
    pub fn owns_table(&self) -> bool {
        self.shared_with.is_empty() || self.tables[0].name == self.arch.generation()
    }

    pub fn standing(&self, ty: QuantType) -> &TypeTuning {
        static NONE: TypeTuning = TypeTuning::STOCK;
        self.standing.get(&ty).unwrap_or(&NONE)
    }

    /// The stock rows of a type, with fallback or without; none for a float type.
    pub fn stock(&self, ty: QuantType, fallback: bool) -> &Rows {
        static NONE: Rows = Rows::new();
        self.types.get(&ty).map_or(&NONE, |rows| if fallback { &rows.fallback } else { &rows.plain })
    }

    pub fn shared_bytes(&self, ty: QuantType, j: u32, setting: Setting) -> u32 {
        self.types.get(&ty).map_or(0, |rows| rows.shared_bytes(j, setting))
    }

    pub fn fits(&self, ty: QuantType, j: u32, setting: Setting) -> bool {
        self.shared_bytes(ty, j, setting) <= self.limits.shared_per_block
    }

    pub fn native_fp4(&self, ty: QuantType) -> bool {
        self.types.get(&ty).is_some_and(|rows| rows.native_fp4)
    }

    /// The row that `mul_mat_q_switch_J` launches from `rows` for `width` columns.
    pub fn select(&self, ty: QuantType, fallback: bool, rows: &Rows, width: u32) -> Option<Row> {
        let of_type = self.types.get(&ty)?;
        let row = |(&j, &setting): (&u32, &Setting)| Row { fallback, j, setting };
        let fits = |row: &Row| of_type.shared_bytes(row.j, row.setting) <= self.limits.shared_per_block;
        let first_from = |least_j: u32| rows.range(least_j..).map(row).find(fits);
        // The decision asks this millions of times, so it does not try every J as upstream does.
        first_from(width).or_else(|| {
            let widest = rows.iter().rev().map(row).find(fits)?;
            first_from(width.div_ceil(width.div_ceil(widest.j)))
        })
    }

    /// The stock row for `point`, if MMQ runs it.
    pub fn stock_row(&self, point: &Point) -> Option<Row> {
        let Shape { ty, .. } = point.shape;
        self.select(ty, point.shape.fallback(), self.stock(ty, point.shape.fallback()), self.moe_width.of(point))
    }

    /// Whether MMQ has a fused kernel for `shape`.
    pub fn can_fuse(&self, shape: &Shape) -> bool {
        shape.op.is_gated() && !shape.op.has_sum() && !shape.fallback() && self.fused.contains(&shape.ty)
    }

    /// The first n at which `rows` would launch a J further past the activation buffer's padding than stock does.
    ///
    /// Padding by the largest J up to n can be less than the J that is launched.
    pub fn widens_padding_gap(&self, ty: QuantType, fallback: bool, rows: &Rows) -> Option<u32> {
        let gap = |rows: &Rows, n: u32, width: u32, moe: bool| {
            let padding = match self.dialect.padding {
                Padding::Tile => MAX_J,
                Padding::DenseTokens if moe => 0,
                _ => rows.range(..=n).next_back().map_or(0, |(j, _)| *j),
            };
            self.select(ty, fallback, rows, width).map_or(u32::MAX, |row| row.j.saturating_sub(padding))
        };
        let stock = self.stock(ty, fallback);
        // Past two of the widest tiles the padding is whole. A MoE's width is any value up to n.
        (1..=2 * MAX_J).find(|&n| {
            let narrowest = if self.moe_width == Width::Tokens { n } else { 1 };
            let wider = |width: u32, moe: bool| gap(rows, n, width, moe) > gap(stock, n, width, moe);
            wider(n, false) || (narrowest..=n).rev().step_by(8).any(|width| wider(width, true))
        })
    }
}
