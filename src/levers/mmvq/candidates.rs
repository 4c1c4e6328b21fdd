//! The blocks that are tried, and the source of their kernels.
//!
//! That source is the patched `mmvq.cu` over a table that has every block, and takes the one that the harness names.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::patch::{self, BLOCK, FILE, MOE_BLOCK, TUNED_BLOCK};
use super::table;
use crate::domain::{Block, MmvqKernel, Rule, Tokens, Value};
use crate::upstream::Target;
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::MMVQ_BLOCKS_SOURCE;

/// With several tokens, each further row costs a register per token, so large blocks are not tried there.
pub fn blocks(tokens: Tokens) -> Vec<Block> {
    let (warps, rows): (&[u32], &[u32]) = match tokens {
        Tokens::Exactly(1) => (&[1, 2, 4, 8], &[1, 2, 4, 8]),
        Tokens::Exactly(_) => (&[1, 2, 4], &[1, 2, 4]),
        Tokens::OfExperts => (&[1], &[1, 2, 4, 8]),
    };
    iproduct!(warps, rows).map(|(&warps, &rows)| Block { warps, rows }).collect()
}

/// Has MMVQ tell the harness its block: upstream's, and then any that `mmvq.patch` takes in its place.
pub fn note_blocks(source: &mut Edited) -> Result<()> {
    source.insert_before(BLOCK, "mt_note_block(nwarps, rpb);")?;
    source.insert_before(MOE_BLOCK, "mt_note_block(1, rows_per_block);")?;
    if source.has(TUNED_BLOCK) {
        source.insert_before(TUNED_BLOCK, "mt_note_block(config.nwarps, config.nrows);")?;
    }
    source.prepend(FILE, "#include \"mmq-tune/module.h\"")
}

/// Adds the candidates' source.
pub fn instrument(target: &Target, source: &mut Edited) -> Result<()> {
    note_blocks(source)?;
    let mut patched = source.clone();
    patch::edit(&[target.arch], "mt_takes_block(nwarps, nrows)", &mut patched)?;
    source.write(MMVQ_BLOCKS_SOURCE, patched.text(FILE)?.to_owned());

    let rows_of = |kernel: MmvqKernel| {
        let rules = blocks(kernel.tokens).into_iter().map(|block| Rule::always(Value::Block(block)));
        rules.filter_map(|rule| table::row("type", kernel, &rule)).collect_vec()
    };
    source.write(&table::file_name(target.arch), table::file(target.arch, MmvqKernel::all().flat_map(rows_of)));
    Ok(())
}
