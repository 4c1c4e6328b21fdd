//! `table` and `stream-k`: the rows that all MMQ launches share, which J there are, and stream-k's blocks per SM.

mod patch;

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Lever, Part, Patcher, Reach, RowSpace, Space};
use crate::domain::{Kernel, LeverName, Patch, Point, RowTable, TableScope, select};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Vendor};

pub use patch::{check_are_apart, tuned_table};

pub struct Table;

impl Lever for Table {
    fn patch(&self) -> Patch {
        Patch::Table
    }

    /// On NVIDIA, upstream launches one stream-k block per SM. Launching as many as the occupancy leaves stock as it
    /// is only while all its stream-k rows have occupancy 1, and other generations only if they keep their table.
    fn is_offered(&self, name: LeverName, Space { target, policy }: &Space) -> bool {
        let shared = target.types.values().flat_map(|rows| [&rows.plain, &rows.fallback]);
        let standing = target.standing.values().flat_map(|tuned| tuned.rows.values());
        let mut stock = shared.chain(standing).flat_map(|rows| rows.values());
        name == LeverName::Table
            || (target.arch.vendor() == Vendor::Nvidia
                && policy.scope == TableScope::Generation
                && (target.fills_stream_k || stock.all(|setting| setting.occupancy == 1 || !setting.splits_k())))
    }

    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        if name == LeverName::StreamK { vec![patch::stream_k_blocks(target)] } else { patch::anchors(target) }
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMQ]
    }

    fn parts(&self, space: &Space) -> Vec<Part> {
        let part = Part {
            patch: Patch::Table,
            types: space.mmq_types(),
            rules: Vec::new(),
            rows: Some(RowTable::Shared),
            reaches: Box::new(|_, stock| stock.kernel == Kernel::Mmq),
            extra_n: &[],
            most_rules: None,
        };
        Vec::from_iter(space.allows(LeverName::Table).then_some(part))
    }

    fn instrument(&self, name: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        if name != LeverName::StreamK || target.fills_stream_k {
            return Ok(());
        }
        patch::multiply_blocks(target, source, "mt_stream_k_blocks()")
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        generations.iter().try_for_each(|patcher| patch::edit(patcher, source))
    }
}

/// A point typically launches stock's J, or a new one that fits it better. It comes to others when its own is dropped,
/// or when all above half of the widest are.
pub(super) fn reach(rows: &RowSpace, point: &Point) -> Reach {
    let (stock, width) = (rows.stock_widths(), rows.space.target.moe_width.of(point));
    let own = select(stock.iter().copied(), width);
    let typical: BTreeSet<u32> = own.into_iter().chain(select(rows.widths.iter().copied(), width)).collect();
    let mut all = typical.clone();
    if !rows.widths.is_empty() {
        let half = stock.last().map_or(0, |widest| widest / 2);
        all.extend(select(stock.iter().copied().filter(|j| Some(*j) != own), width));
        all.extend(select(stock.range(..=half).copied(), width));
    }
    Reach { typical, all }
}
