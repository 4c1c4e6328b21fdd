//! One JSON object for all tools.

use std::fmt::{self, Display};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::compare::comparison::{Comparison, Key, Pair, Section, geometric_mean, worst};

/// Prints row by row, because a tree of the whole document would take many times the memory of its text.
pub struct Json<'a>(pub &'a Comparison<'a>);

impl Display for Json<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Json(comparison) = self;
        let sections = &comparison.sections;
        let compared = sections.iter().filter(|section| !section.pairs.is_empty());
        let unit = compared.map(|section| section.tool.unit()).unique().join(", ");
        let rows = sections.iter().flat_map(|section| section.pairs.iter().map(|pair| row(section, pair)));
        let only_base = sections.iter().flat_map(|section| section.only_base.iter().map(|one| key(section, one)));
        let only_new = sections.iter().flat_map(|section| section.only_new.iter().map(|one| key(section, one)));
        write!(
            out,
            r#"{{"geometric_mean":{},"only_base":[{}],"only_new":[{}],"rows":[{}],"unit":{},"worst":{}}}"#,
            json!(geometric_mean(comparison.pairs())),
            only_base.format(","),
            only_new.format(","),
            rows.format(","),
            json!(unit),
            json!(worst_row(sections)),
        )
    }
}

fn worst_row(sections: &[Section]) -> Option<Value> {
    let worst_of_each = sections.iter().filter_map(|section| Some((section, worst(&section.pairs)?)));
    let (section, pair) = worst_of_each.min_by(|(_, a), (_, b)| a.speedup().total_cmp(&b.speedup()))?;
    Some(row(section, pair))
}

fn key(section: &Section, key: &Key) -> Value {
    section.columns.iter().copied().zip(key.iter().copied()).collect()
}

fn row(section: &Section, pair: &Pair) -> Value {
    json!({
        "tool": section.tool.to_string(),
        "key": key(section, &pair.key),
        "base": pair.base,
        "new": pair.new,
        "speedup": pair.speedup(),
        "ci_low": pair.low(),
        "ci_high": pair.high(),
        "verdict": pair.verdict(),
    })
}
