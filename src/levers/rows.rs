//! The rows that a table may hold: which J a point can come to launch, and which settings are worth compiling.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{Space, fused, moe, route, table};
use crate::domain::{
    Candidate, LeverName, MAX_J, Pick, Point, QuantType, Resources, Row, RowSet, RowTable, Rows, Rule, Setting,
    Strategy, StreamK, TableScope, TypeTuning, Value, changed_widths,
};
use crate::upstream::{Vendor, legal};

/// The J that MoE's table may have. Finer steps cost kernels in every build, and gain nothing when the tokens per
/// expert vary as they do.
const MOE_J: [u32; 8] = [8, 16, 24, 32, 48, 64, 96, 128];
/// The fused kernel also serves dense matrices, where a tile that is too wide for n loses to upstream's that fits.
const FUSED_J: [u32; 11] = [8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128];
/// Upstream's AMD CI fails a kernel whose vector registers and spills add up to more.
const VGPR_BUDGET: u32 = 256;

/// The J of one table that a point can come to launch.
#[derive(Clone, Debug, Default)]
pub struct Reach {
    /// Those that it most likely launches. Their settings are raced on such points.
    pub typical: BTreeSet<u32>,
    pub all: BTreeSet<u32>,
}

/// The rows of one set of one type.
#[derive(Clone)]
pub struct RowSpace<'a> {
    pub space: Space<'a>,
    pub ty: QuantType,
    pub set: RowSet,
    /// The J that the set may have a new row for.
    pub(super) widths: BTreeSet<u32>,
}

impl<'a> RowSpace<'a> {
    pub fn new(space: Space<'a>, ty: QuantType, set: RowSet) -> RowSpace<'a> {
        let is_possible = |j: &u32| {
            let is_offered = match set.table {
                RowTable::Shared => true,
                RowTable::Moe => MOE_J.contains(j),
                RowTable::Fused => FUSED_J.contains(j),
            };
            is_offered && !legal::geometries(space.target, ty, set.fallback, *j).is_empty()
        };
        // Upstream reads a second table for native FP4 rows, so they keep their J.
        let widths = (8..=MAX_J).step_by(8).filter(|_| !space.target.native_fp4(ty)).filter(is_possible).collect();
        RowSpace { space, ty, set, widths }
    }

    /// What the set holds with no patch: upstream's rows, or none in a table of our own.
    pub fn stock(&self) -> Rows {
        match self.set.table {
            RowTable::Shared => self.space.target.stock(self.ty, self.set.fallback).clone(),
            RowTable::Moe | RowTable::Fused => Rows::new(),
        }
    }

    /// The J of upstream's rows that fit this device.
    pub(super) fn stock_widths(&self) -> BTreeSet<u32> {
        let stock = self.space.target.stock(self.ty, self.set.fallback).keys();
        stock.copied().filter(|j| self.stock_setting(*j).is_some()).collect()
    }

    /// Upstream's setting for `j`, if it has one that fits this device.
    pub fn stock_setting(&self, j: u32) -> Option<Setting> {
        let setting = self.space.target.stock(self.ty, self.set.fallback).get(&j).copied();
        setting.filter(|setting| self.space.target.fits(self.ty, j, *setting))
    }

    pub fn reach(&self, point: &Point) -> Reach {
        match self.set.table {
            RowTable::Shared => table::reach(self, point),
            RowTable::Moe => moe::reach(self, point),
            RowTable::Fused => fused::reach(self, point),
        }
    }

    /// The kernel that a row of this set is compiled to.
    pub fn kernel(&self, j: u32, setting: Setting) -> Candidate {
        let row = Row { fallback: self.set.fallback, j, setting };
        if self.set.table == RowTable::Fused { Candidate::fused(row) } else { Candidate::Row(row) }
    }

    /// What can run at `point` when it takes this row. The shared table also serves the launches that upstream fuses,
    /// and its stream-k rows may launch more blocks.
    pub fn launches(&self, j: u32, setting: Setting, point: &Point, stock: Pick) -> Vec<Candidate> {
        if self.set.table != RowTable::Shared {
            return vec![self.kernel(j, setting)];
        }
        let only_this = TypeTuning { rows: [(self.set, Rows::from([(j, setting)]))].into(), ..TypeTuning::STOCK };
        let may_fill = self.space.allows(LeverName::StreamK);
        let filled = may_fill.then(|| only_this.with_rules(table::STREAM_K.name, vec![Rule::always(Value::YES)]));
        let tunings = [only_this].into_iter().chain(filled);
        tunings.map(|tuning| route::launch(self.space.target, &tuning, point, stock)).dedup().collect()
    }

    /// The settings that the race of a J starts with.
    pub fn first_settings(&self, j: u32, strategy: &Strategy) -> Vec<Setting> {
        let target = self.space.target;
        let settings = if strategy.null_test {
            // The bench builds stock's code under this name.
            let renamed =
                |setting: Setting| Setting { occupancy: setting.occupancy % legal::MAX_OCCUPANCY + 1, ..setting };
            Vec::from_iter(self.stock_setting(j).map(renamed))
        } else if strategy.settings.is_empty() {
            legal::geometries(target, self.ty, self.set.fallback, j)
        } else {
            strategy.settings.iter().copied().filter(|setting| target.fits(self.ty, j, *setting)).collect()
        };
        settings.into_iter().filter_map(|setting| self.as_launched(setting)).unique().collect()
    }

    /// The settings that differ from `geometry`, which takes `registers` at occupancy 1, by a register cap that binds.
    pub fn occupancies(&self, j: u32, geometry: Setting, registers: u32, strategy: &Strategy) -> Vec<Setting> {
        if strategy.null_test || !strategy.settings.is_empty() {
            return Vec::new();
        }
        let (target, row) = (self.space.target, Row { fallback: self.set.fallback, j, setting: geometry });
        let mut occupancies = legal::binding_occupancies(target, self.ty, row, registers);
        // With less than half of its registers, a kernel spills too much to win.
        occupancies.retain(|occupancy| {
            strategy.exhaustive
                || target.arch.register_cap(geometry.nthreads, *occupancy).is_some_and(|cap| 2 * cap >= registers)
        });
        occupancies.into_iter().filter_map(|occupancy| self.as_launched(Setting { occupancy, ..geometry })).collect()
    }

    /// Of one geometry's `occupancies`, loosest first, those that win on a charted GPU.
    pub fn likely(&self, j: u32, mut occupancies: Vec<Setting>) -> Vec<Setting> {
        match self.set.table {
            // Only the loosest cap loses on no dense matrix.
            RowTable::Shared => occupancies.truncate(1),
            RowTable::Fused => occupancies.truncate(2),
            // The fastest cap lies near 64 registers and two per accumulator.
            RowTable::Moe => {
                occupancies.sort_by_key(|setting| {
                    let cap = self.space.target.arch.register_cap(setting.nthreads, setting.occupancy).unwrap_or(0);
                    cap.abs_diff(64 + 2 * setting.i * j / setting.nthreads)
                });
                occupancies.truncate(2);
            }
        }
        occupancies
    }

    /// How the tree launches a row with this setting; `None` if our model of it cannot tell.
    fn as_launched(&self, setting: Setting) -> Option<Setting> {
        let fills = self.space.target.fills_stream_k && setting.splits_k() && setting.occupancy > 1;
        match self.set.table {
            RowTable::Fused => Some(Setting { stream_k: StreamK::Off, ..setting }),
            RowTable::Shared if fills => Some(Setting { stream_k: StreamK::Filled, ..setting }),
            RowTable::Moe if fills => None,
            RowTable::Shared | RowTable::Moe => Some(setting.in_table()),
        }
    }

    pub fn launches_as_is(&self, setting: Setting) -> bool {
        self.as_launched(setting) == Some(setting)
    }

    /// Whether a row must need as much shared memory as the row of the same J without fallback.
    pub fn must_match_plain_rows(&self) -> bool {
        self.set.fallback && self.set.table != RowTable::Shared && self.space.target.dialect.pairs_share_limit
    }

    /// Whether the set may hold the row that `kernel` was compiled from.
    pub fn may_hold(&self, kernel: Candidate) -> bool {
        let Some(row) = kernel.row().filter(|row| self.kernel(row.j, row.setting) == kernel) else { return false };
        let (target, is_shared) = (self.space.target, self.set.table == RowTable::Shared);
        let in_family = is_shared && (self.space.policy.scope == TableScope::Family || target.owns_table());
        (self.widths.contains(&row.j) || (is_shared && self.stock_setting(row.j).is_some()))
            && self.launches_as_is(row.setting)
            && target.fits(self.ty, row.j, row.setting)
            && legal::is_legal(target, self.ty, row)
            && (!in_family || legal::is_legal_in_family(target, self.ty, row))
    }

    /// Whether the set's rows in `tuning`, each of which it may hold, are also legal together.
    pub fn is_legal(&self, tuning: &TypeTuning) -> bool {
        let (target, Some(rows)) = (self.space.target, tuning.rows.get(&self.set)) else { return true };
        if self.set.table == RowTable::Shared {
            let stock = self.stock();
            let same_widths = changed_widths(&stock, rows).all(|j| stock.contains_key(&j) && rows.contains_key(&j));
            let keeps_padding =
                || !self.widths.is_empty() && target.widens_padding_gap(self.ty, self.set.fallback, rows).is_none();
            return legal::has_portable_row(&target.types[&self.ty], rows) && (same_widths || keeps_padding());
        }
        // Both fallback variants of a J share one limit of shared memory, so they must need the same.
        let others = tuning.rows.get(&RowSet { fallback: !self.set.fallback, ..self.set });
        let bytes = |j: u32, setting: &Setting| target.shared_bytes(self.ty, j, *setting);
        let mut pairs = rows.iter().filter_map(|(j, setting)| Some((bytes(*j, setting), bytes(*j, others?.get(j)?))));
        !target.dialect.pairs_share_limit || pairs.all(|(own, other)| own == other)
    }
}

impl Space<'_> {
    /// Whether exhaustive runs have shown where the winners lie on such a GPU, so that fewer rows need a try.
    /// On NVIDIA's matrix cores, the geometry that leads at occupancy 1 keeps its lead, and does so in every type.
    pub fn is_charted(&self) -> bool {
        self.target.arch.vendor() == Vendor::Nvidia && self.target.matrix_cores
    }

    /// Whether `ty` has MMQ rows, and runs them on the same instructions as the other types.
    pub fn has_usual_rows(&self, ty: QuantType) -> bool {
        self.target.types.contains_key(&ty) && !self.target.native_fp4(ty)
    }

    /// The kernel that upstream's table gives the J of `kernel`.
    pub fn stock_kernel(&self, ty: QuantType, kernel: Candidate) -> Option<Candidate> {
        let row = kernel.row()?;
        Some(kernel.with_setting(*self.target.stock(ty, row.fallback).get(&row.j)?))
    }

    /// Whether this GPU can run what another has.
    pub fn can_run(&self, ty: QuantType, candidate: Candidate) -> bool {
        let row_fits = |row: Row| self.target.fits(ty, row.j, row.setting) && legal::is_legal(self.target, ty, row);
        candidate.row().is_none_or(row_fits) && (!candidate.is_fused() || self.target.fused.contains(&ty))
    }

    /// Why a kernel that takes `own` may not be used, given what upstream's row for its J takes.
    pub fn over_budget(&self, own: &Resources, stock: Option<&Resources>) -> Option<String> {
        let used = |resources: &Resources| resources.registers + resources.spills;
        let has_budget = self.target.arch.vendor() == Vendor::Amd && !self.policy.allow_vgpr_overrun;
        let stock_keeps_it = stock.is_none_or(|stock| used(stock) <= VGPR_BUDGET);
        (has_budget && stock_keeps_it && used(own) > VGPR_BUDGET).then(|| {
            format!(
                "needs {} VGPRs with its spills, past upstream's budget of {VGPR_BUDGET}; see --allow-vgpr-overrun",
                used(own)
            )
        })
    }
}
