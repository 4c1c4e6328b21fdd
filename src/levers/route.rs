//! Our model of upstream's dispatch: what a tree picks for a point, and what it launches with a tuning applied.

use super::knob::Effect;
use super::{KNOBS, reach};
use crate::domain::{
    Block, Candidate, Family, Kernel, MAX_SMALL_N, Numbers, Pick, Point, Row, RowSet, RowTable, Rows, StreamK,
    TypeTuning,
};
use crate::upstream::Target;

/// Upstream fuses where the tiles fill this share of their waves, counting one block per SM.
pub const FUSION_PERCENT: u64 = 90;

/// The decisions along upstream's dispatch. Each knob makes its own, whichever kernel runs in the end.
#[derive(Clone, Copy)]
pub struct Route {
    stock: Pick,
    /// The kernel that upstream gives the point unless MMQ fuses it.
    unfused: Kernel,
    pub(super) kernel: Kernel,
    pub(super) numbers: Numbers,
    /// For MMQ on one matrix at a time.
    pub(super) table: RowTable,
    pub(super) width: u32,
    /// Stream-k launches as many blocks per SM as the row's occupancy.
    pub(super) fills_occupancy: bool,
    /// If set, gate and up fuse and take the fused kernel's own rows for this width.
    pub(super) fused_width: Option<u32>,
}

/// What upstream picks if `kernel` runs `point`.
pub fn pick_with(target: &Target, point: &Point, kernel: Kernel) -> Pick {
    let (ty, can_fuse) = (point.shape.ty, asks_fusion(kernel, point) && target.can_fuse(&point.shape));
    let row = target.select(ty, false, target.stock(ty, false), point.n).filter(|_| can_fuse);
    let fused = row.is_some_and(|row| fusion_is_efficient(target, point, row));
    Pick { kernel: if fused { Kernel::Mmq } else { kernel }, fused, block: None }
}

/// What upstream usually picks, for a point that has not run yet.
pub fn usual_pick(target: &Target, point: &Point) -> Pick {
    let ty = point.shape.ty;
    let kernel = match target.small_batches.thresholds.get(&ty) {
        Some(thresholds) => thresholds.kernel(point),
        // MMF goes twice as far as MMVQ.
        None if ty.is_float() && point.n <= 2 * MAX_SMALL_N => Kernel::Mmf,
        None if !ty.is_float() && point.is_small_batch() => Kernel::Mmvq,
        None => Kernel::Mmq,
    };
    let lacks_mmq = kernel == Kernel::Mmq && !target.types.contains_key(&ty);
    pick_with(target, point, if lacks_mmq { Kernel::Blas } else { kernel })
}

/// Whether MMQ may fuse what `kernel` would run. Experts fuse before `mmq-few` is asked; dense matrices ask it first.
pub fn asks_fusion(kernel: Kernel, point: &Point) -> bool {
    kernel == Kernel::Mmq || (kernel == Kernel::MmqFew && point.family() == Family::Moe)
}

impl Route {
    /// Under the rules of `tuning`, where the unchanged tree picks `stock`.
    pub fn new(target: &Target, tuning: &TypeTuning, point: &Point, stock: Pick) -> Route {
        let thresholds = || target.small_batches.thresholds.get(&point.shape.ty);
        let hides_few = stock.fused && thresholds().is_some_and(|own| own.kernel(point) == Kernel::MmqFew);
        let unfused = if hides_few && point.family() == Family::Moe { Kernel::MmqFew } else { stock.kernel };
        let mut route = Route {
            stock,
            unfused,
            kernel: unfused,
            numbers: Numbers::NONE,
            table: RowTable::Shared,
            width: target.moe_width.of(point),
            fills_occupancy: false,
            fused_width: None,
        };
        if tuning.rules.is_empty() {
            return route;
        }
        for knob in KNOBS {
            if matches!(knob.effect, Effect::Runs { from, .. } if !from.contains(&route.kernel)) {
                continue;
            }
            let value = knob.value(tuning.rules_of(knob.name), target, point);
            let Some(value) = value.filter(|_| reach::reaches_kind(knob.name.patch(), point, stock)) else { continue };
            match knob.effect {
                Effect::Runs { to, numbers, .. } => route.run(to, numbers(value)),
                Effect::Steers(steer) => steer(&mut route, target, point, value),
            }
        }
        route
    }

    fn run(&mut self, kernel: Kernel, numbers: Numbers) {
        self.numbers = if kernel == self.kernel {
            self.numbers.and(numbers)
        } else if kernel == self.unfused {
            // One rule has undone another, so the kernel runs as upstream has it.
            Numbers::NONE
        } else {
            numbers
        };
        self.kernel = kernel;
    }

    /// What runs with the rows of `tuning`. It is never [`Candidate::Stock`], unless the tree has no row at all.
    pub fn launch(&self, target: &Target, tuning: &TypeTuning, point: &Point) -> Candidate {
        let selector = Selector { target, tuning, point };
        if asks_fusion(self.kernel, point)
            && target.can_fuse(&point.shape)
            && let Some(row) = selector.fused_row(self)
        {
            return Candidate::fused(row);
        }
        match self.kernel {
            Kernel::Mmq => selector.row(self.table, self.width).map_or(Candidate::Stock, |row| self.with_blocks(row)),
            Kernel::Mmvq if Block::among(self.numbers) == self.stock.block => Candidate::of_kernel(Kernel::Mmvq),
            other => Candidate::Kernel(other, self.numbers),
        }
    }

    fn with_blocks(&self, mut row: Row) -> Candidate {
        if self.fills_occupancy && row.setting.splits_k() && row.setting.occupancy > 1 {
            row.setting.stream_k = StreamK::Filled;
        }
        Candidate::Row(row)
    }
}

/// The candidate that runs at `point` under `tuning`, where the unchanged tree picks `stock`.
pub fn launch(target: &Target, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
    Route::new(target, tuning, point, stock).launch(target, tuning, point)
}

/// `ggml_cuda_mmq_fusion_is_efficient`, given the shared table's row for a width of n.
pub fn fusion_is_efficient(target: &Target, point: &Point, row: Row) -> bool {
    let row_tiles = point.shape.m.div_ceil(row.setting.i / 2);
    let tiles = u64::from(point.n.div_ceil(row.j)) * u64::from(row_tiles) * u64::from(point.shape.experts().max(1));
    100 * tiles / tiles.next_multiple_of(target.limits.sms.max(1).into()) >= FUSION_PERCENT
}

/// Picks rows for one point from the tables as a tuning leaves them.
struct Selector<'a> {
    target: &'a Target,
    tuning: &'a TypeTuning,
    point: &'a Point,
}

impl Selector<'_> {
    fn tuned(&self, table: RowTable) -> Option<&Rows> {
        self.tuning.rows.get(&RowSet { table, fallback: self.point.shape.fallback() })
    }

    fn stock(&self) -> &Rows {
        self.target.stock(self.point.shape.ty, self.point.shape.fallback())
    }

    fn select(&self, rows: &Rows, width: u32) -> Option<Row> {
        self.target.select(self.point.shape.ty, self.point.shape.fallback(), rows, width)
    }

    /// A table with no rows for this type and fallback leaves the point to the shared one.
    fn row(&self, table: RowTable, width: u32) -> Option<Row> {
        self.select(self.tuned(table).or(self.tuned(RowTable::Shared)).unwrap_or(self.stock()), width)
    }

    /// `None` if gate and up do not fuse.
    fn fused_row(&self, route: &Route) -> Option<Row> {
        if let Some((rows, width)) = self.tuned(RowTable::Fused).zip(route.fused_width) {
            return self.select(rows, width);
        }
        // Where nothing that upstream's test reads has changed, its own answer stands.
        let deciding_row = self.row(RowTable::Shared, self.point.n)?;
        let has_stock_row =
            self.tuned(RowTable::Shared).is_none() || Some(deciding_row) == self.select(self.stock(), self.point.n);
        let own_answer = (has_stock_row && route.kernel == route.unfused).then_some(route.stock.fused);
        let fuses = own_answer.unwrap_or_else(|| fusion_is_efficient(self.target, self.point, deciding_row));
        self.row(RowTable::Shared, self.target.moe_width.of(self.point)).filter(|_| fuses)
    }
}
