//! `table` and `stream-k`: the rows that all MMQ launches share, which J there are, and stream-k's blocks per SM.

mod patch;
mod stream_k;

use std::collections::BTreeSet;

use anyhow::Result;

use super::standing::{Mark, Standing};
use super::{Lever, Patcher, Reach, RowSpace, Space};
use crate::domain::{LeverName, Patch, Point, TableScope, select};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Vendor};

pub use patch::{check_are_apart, tuned_table};
pub use stream_k::STREAM_K;

pub struct Table;

impl Lever for Table {
    fn patch(&self) -> Patch {
        Patch::Table
    }

    /// A rule names one generation, so it cannot go with rows that a whole family takes.
    fn is_offered(&self, name: LeverName, Space { target, policy }: &Space) -> bool {
        let launches_one_block = target.arch.vendor() == Vendor::Nvidia && !target.fills_stream_k;
        name == LeverName::Table || (launches_one_block && policy.scope == TableScope::Generation)
    }

    fn anchors<'a>(&self, name: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        if name == LeverName::StreamK { stream_k::anchors(target) } else { patch::anchors(target) }
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMQ]
    }

    fn instrument(&self, name: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        if name == LeverName::StreamK { stream_k::instrument(target, source) } else { Ok(()) }
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        generations.iter().try_for_each(|patcher| patch::edit(patcher, source))?;
        stream_k::edit(generations, source)
    }

    /// Its rows stay, and are read like upstream's.
    fn mark(&self) -> Option<Mark> {
        Some(stream_k::MARK)
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        stream_k::take_out(source)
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
