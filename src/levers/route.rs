//! What a tuned tree launches for a point. This is our model of upstream's dispatch, with the patches applied.

use std::collections::BTreeMap;

use super::{ALL, reach};
use crate::domain::{
    Blas, Block, Candidate, Family, Kernel, Pick, Point, QuantType, Row, RowSet, RowTable, Rows, TypeTuning,
};
use crate::upstream::Target;
use crate::upstream::small_batches::Thresholds;

/// Upstream fuses where the tiles fill this share of their waves, counting one block per SM.
pub const FUSION_PERCENT: u64 = 90;

/// The choices along upstream's dispatch. Each lever sets its own, whichever kernel runs in the end.
pub struct Route {
    pub kernel: Kernel,
    /// For MMQ on one matrix at a time.
    pub table: RowTable,
    pub width: u32,
    /// If set, gate and up fuse and take the fused kernel's own rows for this width.
    pub fused_width: Option<u32>,
    pub blas: Blas,
    /// For MMVQ, in place of upstream's.
    pub block: Option<Block>,
}

/// The kernel that upstream gives `point` unless MMQ fuses it. Experts fuse before `mmq-few` is asked.
pub fn unfused_kernel(thresholds: &BTreeMap<QuantType, Thresholds>, point: &Point, stock: Pick) -> Kernel {
    let few_takes = || thresholds.get(&point.shape.ty).is_some_and(|own| own.kernel(point) == Kernel::MmqFew);
    if stock.fused && point.family() == Family::Moe && few_takes() { Kernel::MmqFew } else { stock.kernel }
}

/// The candidate that runs at `point` under `tuning`, where the unchanged tree picks `stock`. It is never
/// [`Candidate::Stock`], unless the tree has no row at all.
pub fn launch(target: &Target, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
    let unfused = unfused_kernel(&target.small_batches.thresholds, point, stock);
    let mut route = Route {
        kernel: unfused,
        table: RowTable::Shared,
        width: target.moe_width.of(point),
        fused_width: None,
        blas: Blas::STOCK,
        block: None,
    };
    if !tuning.rules.is_empty() {
        let reaching = ALL.iter().filter(|lever| reach::reaches_kind(lever.patch(), point, stock));
        reaching.for_each(|lever| lever.steer(tuning, point, target, &mut route));
    }
    let selector = Selector { target, tuning, point };
    // Experts fuse in MMQ before `mmq-few` is asked; dense matrices ask it first.
    let reaches_fusion =
        route.kernel == Kernel::Mmq || (route.kernel == Kernel::MmqFew && point.family() == Family::Moe);
    if reaches_fusion
        && target.can_fuse(&point.shape)
        && let Some(row) = selector.fused_row(&route, (route.kernel == unfused).then_some(stock))
    {
        return Candidate::fused(row);
    }
    match route.kernel {
        Kernel::Mmq => selector.row(route.table, route.width).map_or(Candidate::Stock, Candidate::Row),
        Kernel::Blas => Candidate::Blas(route.blas),
        Kernel::Mmvq => {
            let changed = route.block.filter(|block| Some(*block) != stock.block);
            changed.map_or(Candidate::Kernel(Kernel::Mmvq), Candidate::Mmvq)
        }
        other => Candidate::Kernel(other),
    }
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

    /// `None` if gate and up do not fuse. `stock` is upstream's pick, unless a rule has changed the kernel.
    fn fused_row(&self, route: &Route, stock: Option<Pick>) -> Option<Row> {
        if let Some((rows, width)) = self.tuned(RowTable::Fused).zip(route.fused_width) {
            return self.select(rows, width);
        }
        // Where nothing that upstream's test reads has changed, its own answer stands.
        let deciding_row = self.row(RowTable::Shared, self.point.n)?;
        let has_stock_row =
            self.tuned(RowTable::Shared).is_none() || Some(deciding_row) == self.select(self.stock(), self.point.n);
        let own_answer = stock.filter(|_| has_stock_row).map(|stock| stock.fused);
        let fuses = own_answer.unwrap_or_else(|| fusion_is_efficient(self.target, self.point, deciding_row));
        self.row(RowTable::Shared, self.target.moe_width.of(self.point)).filter(|_| fuses)
    }
}
