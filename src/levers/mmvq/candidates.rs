//! The blocks that are tried, and the sources of their kernels.
//!
//! A candidate is the patched `mmvq.cu` over a table that has its block alone. One source file includes that many
//! times, each in a namespace of its own, and so parses the headers once for all of them.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::EVERY_N;
use super::patch::{self, BLOCK_SIZE, FIRST_ROW, LAST_INCLUDE, MOE_FIRST_LINE, MOE_GRID};
use super::table::{self, TableRow};
use crate::domain::{Block, Choice};
use crate::levers::cpp;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

/// The patched file without its includes.
const BODY: &str = "mmq-tune/mmvq-body.cuh";
/// The blocks are spread over this many sources, which compile side by side.
const SOURCES: usize = 2;

/// The grid of the experts' kernel, once it is patched.
const PATCHED_MOE_GRID: Anchor = Anchor::in_file("mmvq.cu", "const int64_t nblocks_rows = …;");

/// With several tokens, each further row costs a register per token, so large blocks are not tried there.
pub fn blocks(choice: Choice) -> Vec<Block> {
    let (warps, rows): (&[u32], &[u32]) = match choice {
        Choice::MmvqBlock(1) | Choice::MmvqShortRows => (&[1, 2, 4, 8], &[1, 2, 4, 8]),
        Choice::MmvqExperts => (&[1], &[1, 2, 4, 8]),
        _ => (&[1, 2, 4], &[1, 2, 4]),
    };
    iproduct!(warps, rows).map(|(&warps, &rows)| Block { warps, rows }).collect()
}

/// Has upstream's MMVQ tell the harness its block, and adds the candidates' sources.
pub fn instrument(target: &Target, source: &mut Edited) -> Result<()> {
    let mut patched = Edited::new(source.tree);
    patch::edit(target, &mut patched)?;
    note_blocks(&mut patched, PATCHED_MOE_GRID, "rpb")?;
    note_blocks(source, MOE_GRID, "rows_per_block")?;

    // A kernel that the candidate has no block for is never launched, and need not take time to compile.
    let is_unused = "mmvq_get_config(type, table_id).block(ncols_dst, small_k).nrows == 0 || halve_iters";
    patched.insert_before(FIRST_ROW, &format!("if constexpr ({is_unused}) {{\n    return;\n}}"))?;
    patched.insert_before(MOE_FIRST_LINE, "if constexpr (nrows_moe == 0) {\n    return;\n}")?;

    let text = patched.text(LAST_INCLUDE.file)?;
    let (includes, body) = text.split_at(patched.find(LAST_INCLUDE)?.end);
    source.write(BODY, body.to_owned());
    source.write(&table::file_name(target), table::file(target, "case MT_TYPE: return MT_CONFIG;"));
    let all = blocks(Choice::MmvqBlock(1));
    for index in 0..SOURCES {
        let own = all.iter().skip(index).step_by(SOURCES).map(|block| namespace(*block)).join("");
        let text = cpp::fill(include_str!("candidates.cu.in"), &[("BLOCKS", &own), ("INCLUDES", includes)]);
        source.write(&format!("mmq-tune/mmvq-blocks-{index}.cu"), text);
    }
    Ok(())
}

/// `moe_rows` is the variable that the experts' grid is sized by.
fn note_blocks(source: &mut Edited, moe_grid: Anchor, moe_rows: &str) -> Result<()> {
    source.insert_before(BLOCK_SIZE, "mt_note_block(nwarps, rpb);")?;
    source.insert_before(moe_grid, &format!("mt_note_block(1, {moe_rows});"))?;
    source.prepend("mmvq.cu", "#include \"mmq-tune/module.h\"")
}

/// MMVQ with `block` wherever that is tried.
fn namespace(block: Block) -> String {
    let if_tried = |choice: Choice| blocks(choice).contains(&block).then_some(block);
    let row = TableRow {
        by_n: EVERY_N.map(|n| if_tried(Choice::MmvqBlock(n))),
        short_rows: None,
        experts: if_tried(Choice::MmvqExperts),
    };
    let fields = [("NAME", &*block.to_string()), ("CONFIG", &row.initializer()), ("BODY", BODY)];
    cpp::fill(include_str!("candidate.cu.in"), &fields)
}
