//! Builds one type's whole MMQ into a module: its tables, its tile selector and its padding.
//!
//! The kernels of the shared table take over a minute together. So they are compiled in parts, side by side, and a tuned
//! table keeps stock's kernels for each J that it leaves alone.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::unit::Unit;
use super::{Builder, Language, overlay};
use crate::domain::{Candidate, QuantType, Resources, Row};
use crate::upstream::Anchor;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;

/// More parts, or parts with fewer J, would spend their time on the headers.
const MOST_PARTS: usize = 3;
const WIDTHS_PER_PART: usize = 3;

/// The sources that `moe.patch` and `fused.patch` add. A bare tree has them only if they could not be taken out.
pub const OWN_TABLES: [&str; 2] = ["mmq-moe.cu", "mmq-fused.cu"];

const SWITCH_ON_J: Anchor = Anchor::in_function("mmq.cuh", "mul_mat_q_switch_J", "switch (");

/// Stock's module, and the kernels that it also hands out one by one.
pub type StockTable = (PathBuf, BTreeMap<Candidate, Resources>);

pub struct TunedTable<'a> {
    pub whole: Edited<'a>,
    /// With only the edits that reach the kernels of the shared table.
    pub shared: Edited<'a>,
    /// The shared table's rows for each J whose kernels are not stock's.
    pub rebuilt_rows: Vec<Row>,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Stock,
    Tuned,
}

impl<'a> Builder<'a> {
    /// The kernels that [`Builder::stock_table`] hands out, and that so need no module of their own.
    pub fn stock_kernels(&self, ty: QuantType) -> Vec<Candidate> {
        self.kernels_of(ty, &self.stock_rows(ty))
    }

    pub fn stock_table(&self, ty: QuantType) -> Result<StockTable> {
        let mut units = self.stock_parts(ty)?;
        let kernels = units.iter().flat_map(|unit| &unit.kernels).map(|(_, kernel)| *kernel).collect_vec();
        units.extend(self.own_tables(Edited::new(self.tree))?);
        units.push(self.host(ty, Edited::new(self.tree))?);
        let (module, resources) = self.link_table(ty, &units)?;
        Ok((module, kernels.into_iter().zip(resources).collect()))
    }

    pub fn tuned_table(
        &self,
        ty: QuantType,
        TunedTable { whole, shared, rebuilt_rows }: TunedTable<'a>,
    ) -> Result<PathBuf> {
        let mut units = self.own_tables(whole.clone())?;
        units.extend(self.parts(ty, shared, &rebuilt_rows, Side::Tuned)?);
        units.extend(self.stock_parts(ty)?);
        units.push(self.host(ty, whole)?);
        Ok(self.link_table(ty, &units)?.0)
    }

    /// Those of [`OWN_TABLES`] that `source` has.
    fn own_tables(&self, source: Edited<'a>) -> Result<Vec<Unit<'a>>> {
        let source = overlay::for_modules(source, self.target)?;
        let present = OWN_TABLES.into_iter().filter(|name| source.text(name).is_ok());
        Ok(present.map(|name| Unit::new(cuda_path(name), source.clone())).collect())
    }

    fn link_table(&self, ty: QuantType, units: &[Unit]) -> Result<(PathBuf, Vec<Resources>)> {
        let linked = self.link_units(&format!("table-{ty}"), units, false, self.rank(ty));
        linked.with_context(|| format!("cannot build the {ty} table"))
    }

    fn stock_rows(&self, ty: QuantType) -> Vec<Row> {
        let of_set = |fallback: bool| {
            self.target.stock(ty, fallback).iter().map(move |(&j, &setting)| Row {
                fallback,
                j,
                setting: setting.in_table(),
            })
        };
        [false, true].into_iter().flat_map(of_set).collect()
    }

    /// A row without fallback also serves the fused launch, where the type has one.
    fn kernels_of(&self, ty: QuantType, rows: &[Row]) -> Vec<Candidate> {
        let fusing = rows.iter().filter(|row| !row.fallback && self.target.fused.contains(&ty));
        rows.iter().copied().map(Candidate::Row).chain(fusing.copied().map(Candidate::fused)).collect()
    }

    fn stock_parts(&self, ty: QuantType) -> Result<Vec<Unit<'a>>> {
        self.parts(ty, Edited::new(self.tree), &self.stock_rows(ty), Side::Stock)
    }

    /// Both fallback variants of a J are in one part, since on some trees they share their limit of shared memory.
    fn parts(&self, ty: QuantType, source: Edited<'a>, rows: &[Row], side: Side) -> Result<Vec<Unit<'a>>> {
        let widths = rows.iter().map(|row| row.j).sorted().dedup().collect_vec();
        let source = overlay::for_modules(source, self.target)?;
        let mut parts = Vec::new();
        let count = widths.len().div_ceil(WIDTHS_PER_PART).min(MOST_PARTS);
        for first in 0..count {
            let own_widths = widths[first..].iter().step_by(count).collect_vec();
            let own_rows = rows.iter().copied().filter(|row| own_widths.contains(&&row.j)).collect_vec();
            let kernels = self.kernels_of(ty, &own_rows).into_iter().map(|kernel| (ty, kernel)).collect_vec();
            let mut source = source.clone();
            self.export_rows(&mut source, &kernels);
            source.write("part.inc", format!("#define MT_IS_TUNED {}\n", side == Side::Tuned));
            let mut part = Unit::own("part.cu", source);
            (part.language, part.kernels) = (Language::GpuRows, kernels);
            parts.push(part);
        }
        Ok(parts)
    }

    fn host(&self, ty: QuantType, source: Edited<'a>) -> Result<Unit<'a>> {
        let mut source = overlay::for_modules(source, self.target)?;
        source.insert_before(SWITCH_ON_J, "#define launch_mul_mat_q mt_launch_from_part")?;
        let instances = format!("template-instances/mmq-instance-{}.cu", ty.name().to_lowercase());
        source.write("table.inc", format!("#include \"{instances}\"\n"));
        Ok(Unit::own("table.cu", source))
    }
}
