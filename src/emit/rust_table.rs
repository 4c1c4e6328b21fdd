//! `mmq_config.rs`: the decisions as a `const` table with no dependencies.

use super::Findings;
use crate::domain::{QuantType, Rows};

pub fn render(Findings { run, target, tuning, .. }: &Findings) -> String {
    let row_lines = |ty: QuantType, fallback: bool, rows: &Rows| -> String {
        let line = |(j, setting): (&u32, &crate::domain::Setting)| {
            let crate::domain::Setting { nthreads, occupancy, i, stream_k } = setting;
            let shared_bytes = target.shared_bytes(ty, *j, *setting);
            format!("    row(\"{ty}\", {nthreads}, {occupancy}, {i}, {j}, {stream_k}, {fallback}, {shared_bytes}),\n")
        };
        rows.iter().map(line).collect()
    };
    let [mut rows, mut moe_rows, mut moe_rules, mut dense_rules, mut dispatch_rules]: [String; 5] = Default::default();
    for (&ty, fallback) in target.types.keys().flat_map(|ty| [(ty, false), (ty, true)]) {
        let class = tuning.get(&ty).map(|tuned| tuned.classes[usize::from(fallback)].clone()).unwrap_or_default();
        rows += &row_lines(ty, fallback, class.table.as_ref().unwrap_or(target.stock(ty, fallback)));
        if let Some(rule) = &class.moe {
            let (fewest, most, own_rows) = (rule.experts.start(), rule.experts.end(), rule.rows.is_some());
            moe_rules += &format!(
                "    MoeRule {{ ty: \"{ty}\", fallback: {fallback}, experts: ({fewest}, {most}), max_n: {}, min_k: {}, width_percent: {}, own_rows: {own_rows} }},\n",
                rule.max_n,
                rule.min_k,
                rule.width.percent()
            );
            moe_rows.extend(rule.rows.iter().map(|own| row_lines(ty, fallback, own)));
        }
        if let Some(rule) = class.dense {
            dense_rules += &format!(
                "    DenseRule {{ ty: \"{ty}\", fallback: {fallback}, sms_per_tile: {} }},\n",
                rule.sms_per_tile
            );
        }
    }
    for (ty, rule) in tuning.iter().flat_map(|(ty, tuned)| tuned.dispatch.iter().map(move |rule| (ty, rule))) {
        let experts = rule.experts.clone().map_or((0, 0), |range| range.into_inner());
        let (size, n) = (rule.size.clone().into_inner(), rule.n.clone().into_inner());
        dispatch_rules += &format!(
            "    DispatchRule {{ ty: \"{ty}\", experts: {experts:?}, size: {size:?}, n: {n:?}, kernel: Kernel::{:?} }},\n",
            rule.kernel
        );
    }
    let fields = [
        ("ARCH", target.arch.to_string()),
        ("FINGERPRINT", format!("{:?}", run.header.sources.fingerprint)),
        ("SMS", target.limits.sms.to_string()),
        ("SHARED", target.limits.shared_per_block.to_string()),
        ("STOCK_WIDTH", target.moe_width.percent().to_string()),
        ("ROWS", rows),
        ("MOE_ROWS", moe_rows),
        ("MOE_RULES", moe_rules),
        ("DENSE_RULES", dense_rules),
        ("DISPATCH_RULES", dispatch_rules),
        ("CARD", format!("{:?}", run.header.card.name)),
    ];
    fields.iter().fold(include_str!("mmq_config.rs.in").to_owned(), |text, (name, value)| {
        text.replace(&format!("@{name}@"), value)
    })
}
