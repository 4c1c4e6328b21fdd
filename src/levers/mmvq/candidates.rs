//! The source of the kernels of all blocks that are tried.
//!
//! That source is the patched `mmvq.cu` over a table that has every block, and takes the one that the harness names.

use anyhow::Result;

use super::patch::{self, BLOCK, FILE, MOE_BLOCK, TUNED_BLOCK};
use super::{BLOCKS, table};
use crate::domain::{Rule, Tag};
use crate::levers::cpp;
use crate::upstream::Target;
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::MMVQ_BLOCKS_SOURCE;

fn note_block(warps: &str, rows: &str) -> String {
    format!("{} {}", cpp::note(Tag::WARPS, warps), cpp::note(Tag::ROWS, rows))
}

/// Has MMVQ tell the harness its block: upstream's, and then any that a table gives in its place.
pub fn note_blocks(source: &mut Edited) -> Result<()> {
    source.insert_before(BLOCK, &note_block("nwarps", "rpb"))?;
    source.insert_before(MOE_BLOCK, &note_block("1", "rows_per_block"))?;
    if source.has(TUNED_BLOCK) {
        source.insert_before(TUNED_BLOCK, &note_block("config.nwarps", "config.nrows"))?;
    }
    source.prepend(FILE, cpp::INCLUDE_HARNESS)
}

/// Adds the candidates' source.
pub fn instrument(target: &Target, source: &mut Edited) -> Result<()> {
    let (mut patched, mut rows) = (source.clone(), Vec::new());
    let is_chosen = format!("nwarps == {} && nrows == {}", cpp::number(Tag::WARPS), cpp::number(Tag::ROWS));
    patch::edit(&[target.arch], &is_chosen, &mut patched)?;
    note_blocks(&mut patched)?;
    source.write(MMVQ_BLOCKS_SOURCE, patched.text(FILE)?.to_owned());

    for knob in &BLOCKS {
        rows.extend(knob.values.iter().map(|block| table::row(knob, &Rule::always(*block), table::ALL_TYPES)));
    }
    source.write(&table::file_name(target.arch), table::file(target.arch, rows));
    note_blocks(source)
}
