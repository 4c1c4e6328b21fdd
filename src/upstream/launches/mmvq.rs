//! The blocks that a tree gives MMVQ.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::last_of_each_run;
use crate::domain::{Block, Family, MAX_SMALL_N, QuantType};
use crate::patterns::regex;
use crate::upstream::cpp::{self, Program, Value};
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::ByFamily;
use crate::upstream::{Anchor, Target, Tree};

const EXPERT_ROWS: Anchor =
    Anchor::in_function("mmvq.cu", "mul_mat_vec_q_moe_launch", "constexpr int rows_per_block = …;");

/// The two lambdas that change the block for one token, by the length of a row. Older trees lack the second.
const SMALL_K: &str = "should_use_small_k";
const HALVE_ITERS: &str = "should_halve_iters";
/// What they capture.
const CAPTURED: &str = "type, cc, table_id, ncols_dst, c_ncols_dst, has_ids, blocks_per_row_x, blocks_per_iter_1warp";

/// Neither changes its answer once a row takes one warp this many passes.
const MOST_PASSES: u32 = 40;

/// For a k above that of the range before, up to `max_k`.
#[derive(Clone, Copy, Debug)]
pub struct BlockRange {
    pub max_k: u32,
    pub block: Block,
}

pub struct MmvqBlocks {
    pub one_token: ByFamily<Vec<BlockRange>>,
    /// For a dense matrix, from two tokens on.
    pub several_tokens: Vec<Block>,
    /// For several tokens of experts.
    pub expert_rows: u32,
}

pub(super) struct Reader<'a> {
    tree: &'a Tree,
    target: &'a Target,
    program: Program,
    table: Value,
    expert_rows: u32,
}

/// `mmvq.cu` in the C++ that our evaluator knows: lambdas become functions, and a search of an array becomes tests.
fn simplified(text: &str) -> String {
    let array = regex(r"constexpr std::array<ggml_type, *\d+> +(\w+) *= *\{([^}]*)\};");
    let code = cpp::blank_comments(text);
    let mut simple = array.replace_all(&code, "").into_owned();
    for (_, [name, items]) in array.captures_iter(&code).map(|found| found.extract()) {
        let types = items.split(',').map(str::trim).filter(|item| !item.is_empty());
        let tests = types.map(|item| format!("type == {item}")).join(" || ");
        let search = format!("std::find({name}.begin(), {name}.end(), type) != {name}.end()");
        simple = simple.replace(&search, &format!("({tests})"));
    }
    let lambda = regex(r"const auto (should_\w+) = \[&\](\([^)]*\))?");
    // The device has a function of the host's name, and it comes first.
    lambda.replace_all(&simple, format!("bool $1({CAPTURED})")).replace("get_device_table_id()", "on_the_device()")
}

impl<'a> Reader<'a> {
    pub(super) fn new(tree: &'a Tree, target: &'a Target) -> Result<Reader<'a>> {
        let program = Program::new(&[
            tree.file("src/ggml-common.h")?,
            tree.cuda_file("common.cuh")?,
            tree.cuda_file("vecdotq.cuh")?,
            &simplified(tree.cuda_file("mmvq.cu")?),
            &format!("bool {HALVE_ITERS}() {{ return false; }}"),
        ]);
        let table = program.call("get_device_table_id", &[Value::Int(target.arch.cc())])?;
        let expert_rows = program.run(&(Edited::new(tree).quote(EXPERT_ROWS)? + "return rows_per_block;"), &[])?;
        Ok(Reader { tree, target, program, table, expert_rows: expert_rows.int()?.try_into()? })
    }

    pub(super) fn blocks(&self, ty: QuantType) -> Result<MmvqBlocks> {
        Ok(MmvqBlocks {
            one_token: ByFamily { dense: self.one_token(ty, Family::Dense)?, moe: self.one_token(ty, Family::Moe)? },
            several_tokens: (2..=MAX_SMALL_N).map(|n| self.block(ty, n, &[])).try_collect()?,
            expert_rows: self.expert_rows,
        })
    }

    /// `flags` are those of upstream's template arguments that are not left at their defaults.
    fn block(&self, ty: QuantType, n: u32, flags: &[(&str, Value)]) -> Result<Block> {
        let kernel = [("type", Value::Name(ty.enumerator())), ("ncols_dst", Value::Int(n.into()))];
        let mut arguments = [&kernel, flags, &[("table_id", self.table.clone())]].concat();
        let warps = self.program.call_by_names("calc_nwarps", &arguments)?;
        arguments.push(("nwarps", warps.clone()));
        let rows = self.program.call_by_names("calc_rows_per_block", &arguments)?;
        Ok(Block { warps: warps.int()?.try_into()?, rows: rows.int()?.try_into()? })
    }

    /// The quantized blocks that one warp reads in a pass.
    fn blocks_per_pass(&self, ty: QuantType) -> Result<u32> {
        let traits = regex(&format!(r"ggml_cuda_type_traits<{}> *\{{[^}}]*\bqi *=([^;]*);", ty.enumerator()));
        let traits = traits.captures(self.tree.cuda_file("common.cuh")?);
        let ints = self.program.number(&traits.with_context(|| format!("common.cuh has no traits for {ty}"))?[1])?;
        let ints_per_thread = self.program.call("get_vdr_mmvq", &[Value::Name(ty.enumerator())])?.int()?;
        Ok(u32::try_from(ints_per_thread)? * self.target.arch.warp_size() / ints.max(1))
    }

    /// The block can only change where a pass ends, so this asks there and just before.
    fn one_token(&self, ty: QuantType, family: Family) -> Result<Vec<BlockRange>> {
        let (per_pass, weights_per_block) = (self.blocks_per_pass(ty)?, self.tree.type_info(ty)?.block);
        let range = |row_blocks: u32| {
            let captured = [
                ("type", Value::Name(ty.enumerator())),
                ("cc", Value::Int(self.target.arch.cc())),
                ("table_id", self.table.clone()),
                ("ncols_dst", Value::Int(1)),
                ("c_ncols_dst", Value::Int(1)),
                ("has_ids", Value::Int((family == Family::Moe).into())),
                ("blocks_per_row_x", Value::Int(row_blocks.into())),
                ("blocks_per_iter_1warp", Value::Int(per_pass.into())),
            ];
            let flag = match self.program.call_by_names(SMALL_K, &captured)? {
                Value::Int(0) => ("halve_iters", self.program.call_by_names(HALVE_ITERS, &captured)?),
                yes => ("small_k", yes),
            };
            Ok(BlockRange { max_k: row_blocks * weights_per_block, block: self.block(ty, 1, &[flag])? })
        };
        let lengths = (1..=MOST_PASSES).flat_map(|passes| [(passes * per_pass).saturating_sub(1), passes * per_pass]);
        let each: Vec<BlockRange> = lengths.filter(|blocks| *blocks > 0).map(range).collect::<Result<_>>()?;
        let mut ranges = last_of_each_run(&each, |a, b| a.block == b.block);
        ranges.last_mut().with_context(|| format!("a warp reads no block of {ty}"))?.max_k = u32::MAX;
        Ok(ranges)
    }
}
