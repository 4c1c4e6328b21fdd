//! The typed part of `mmq_config.rs`: `launch`, and what it must know of the unchanged tree.

use anyhow::Result;
use itertools::Itertools;

use super::rules::number;
use crate::domain::{Block, QuantType};
use crate::levers::fill;
use crate::upstream::launches::{BlockRange, FewShapes, Launches, MmqRange, TypeLaunches};
use crate::upstream::small_batches::{ByFamily, FEW_MAX_N, Few, Thresholds};
use crate::upstream::{Target, Tree, Vendor};

pub fn render(tree: &Tree, targets: &[&Target]) -> Result<String> {
    let all: Vec<Launches> = targets.iter().map(|target| Launches::read(tree, target)).try_collect()?;
    let types = all.iter().flat_map(|launches| launches.types.keys().copied()).sorted().dedup().collect_vec();
    Ok(fill(
        include_str!("launch.rs.in"),
        &[
            ("VARIANTS", &types.iter().map(|ty| format!("    {},\n", variant(*ty))).join("")),
            ("ALL", &types.iter().map(|ty| format!("WeightType::{}", variant(*ty))).join(", ")),
            ("NAMES", &super::quoted(&types)),
            ("FEW_MAX_N", &FEW_MAX_N.to_string()),
            ("BACK_ENDS", &targets.iter().zip(&all).map(|(target, launches)| back_end(target, launches)).join("")),
        ],
    ))
}

fn back_end(target: &Target, Launches { mmq_grid, types }: &Launches) -> String {
    let stock = types.iter().map(|(ty, launches)| stock_line(*ty, &target.small_batches.thresholds[ty], launches));
    fill(
        include_str!("back_end.rs.in"),
        &[
            ("WARP_SIZE", &target.arch.warp_size().to_string()),
            ("IS_NVIDIA", &(target.arch.vendor() == Vendor::Nvidia).to_string()),
            ("MMVQ_FUSES", &target.small_batches.mmvq_fuses.to_string()),
            ("MMVQ_FUSES_EXPERTS", &target.small_batches.mmvq_fuses_experts.to_string()),
            ("TILE_ORDER", &format!("{:?}", mmq_grid.order)),
            ("LISTS_EXPERT_TILES", &mmq_grid.lists_expert_tiles.to_string()),
            ("COUNTS_WORK", &mmq_grid.counts_work.to_string()),
            ("HAS_GCN_RULES", &mmq_grid.has_gcn_rules.to_string()),
            ("STOCK", &stock.collect::<String>()),
        ],
    )
}

/// As in ggml's enumerator: `Q4_K`.
fn variant(ty: QuantType) -> String {
    ty.name().to_uppercase()
}

fn block(Block { warps, rows }: &Block) -> String {
    format!("block({warps}, {rows})")
}

fn block_ranges(ranges: &[BlockRange]) -> String {
    let mut each = ranges.iter().map(|range| format!("({}, {})", number(range.max_k), block(&range.block)));
    format!("&[{}]", each.join(", "))
}

fn by_family(dense: impl std::fmt::Display, experts: impl std::fmt::Display) -> String {
    format!("ByFamily {{ dense: {dense}, experts: {experts} }}")
}

fn few(Few { min_n, min_k, k_steps, tall }: Few, shapes: FewShapes) -> String {
    let FewShapes { warps, rows, experts_split_from, shared_bytes, tall_shared_bytes } = shapes;
    let tall = tall.map_or("None".into(), |tall| {
        format!("Some(Tall {{ min_m: {}, k_step: {}, shared_bytes: {tall_shared_bytes} }})", tall.min_m, tall.k_step)
    });
    format!(
        "Some(Few {{ min_n: {}, min_k: {min_k}, k_steps: {k_steps:?}, warps: {warps}, rows: {rows}, \
         experts_split_from: {experts_split_from}, shared_bytes: {shared_bytes:?}, tall: {tall} }})",
        by_family(min_n.dense, min_n.moe)
    )
}

fn stock_line(ty: QuantType, thresholds: &Thresholds, launches: &TypeLaunches) -> String {
    let ByFamily { dense, moe } = &launches.mmvq.one_token;
    let mmq_range =
        |MmqRange { max_experts, max_n }: &MmqRange| format!("({}, {})", number(*max_experts), number(*max_n));
    let fields = [
        format!("name: \"{ty}\""),
        format!("mmvq_max_n: {}", by_family(thresholds.mmvq_max_n.dense, thresholds.mmvq_max_n.moe)),
        format!("one_token: {}", by_family(block_ranges(dense), block_ranges(moe))),
        format!("several_tokens: &[{}]", launches.mmvq.several_tokens.iter().map(block).join(", ")),
        format!("expert_rows: {}", launches.mmvq.expert_rows),
        format!("few: {}", thresholds.few.zip(launches.few).map_or("None".into(), |(own, shapes)| few(own, shapes))),
        format!("mmq_max_n: &[{}]", launches.mmq.iter().map(mmq_range).join(", ")),
        format!("mmq_k_step: {}", launches.mmq_k_step),
    ];
    format!("            Stock {{ {} }},\n", fields.join(", "))
}
