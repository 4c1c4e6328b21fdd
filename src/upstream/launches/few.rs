//! The shared memory of `mmq-few`, and how it divides a matrix.

use anyhow::Result;
use itertools::Itertools;

use crate::domain::QuantType;
use crate::upstream::Tree;
use crate::upstream::cpp::{Program, Value};
use crate::upstream::small_batches::FEW_UNIT;

/// No tree gives a warp this many units of an expert's row before the warps share it.
const MOST_UNITS: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub struct FewShapes {
    pub warps: u32,
    /// Of one tile.
    pub rows: u32,
    /// From this k on, the warps of a block share one tile of an expert. Below it, each has its own.
    pub experts_split_from: u32,
    /// For one, two and three groups of tokens.
    pub shared_bytes: [u32; 3],
    pub tall_shared_bytes: u32,
}

pub(super) struct Reader(Program);

impl Reader {
    pub(super) fn new(tree: &Tree) -> Reader {
        // Upstream gets these sizes from templates, which our evaluator cannot run.
        let mut cases = tree.types.iter().filter_map(|info| {
            Some(format!("case {}: return {};", info.ty.enumerator(), FEW_UNIT / info.block * info.block_bytes?))
        });
        let unit_sizes = format!("int mmq_few_unit_size(type) {{ switch (type) {{ {} }} }}", cases.join(" "));
        Reader(Program::new(&[&unit_sizes, tree.cuda_file("mmq-few.cu").unwrap_or_default()]))
    }

    pub(super) fn shapes(&self, ty: QuantType) -> Result<FewShapes> {
        let Reader(program) = self;
        let shared_bytes = |groups: i64, height: i64| -> Result<u32> {
            let arguments = [Value::Name(ty.enumerator()), Value::Int(groups), Value::Int(height)];
            Ok(program.call("mmq_few_nbytes_shared", &arguments)?.int()?.try_into()?)
        };
        let splits = |units: u32| program.call("mmq_few_ksplit", &[Value::Int(1), Value::Int(units.into())])?.int();
        let mut units = 1;
        while units < MOST_UNITS && splits(units)? == 0 {
            units += 1;
        }
        Ok(FewShapes {
            warps: program.number("MMQ_FEW_NWARPS")?,
            rows: program.number("MMQ_FEW_NROWS")?,
            experts_split_from: units * FEW_UNIT,
            shared_bytes: [shared_bytes(1, 1)?, shared_bytes(2, 1)?, shared_bytes(3, 1)?],
            tall_shared_bytes: shared_bytes(2, 2)?,
        })
    }
}
