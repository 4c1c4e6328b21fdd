//! The rules of format 2, as a carried job and `policy.json` list them, in today's form.

use serde_json::{Value, json};

/// `changes` maps each type to a list. What has today's form already, or none that we know, stays as it is.
pub fn upgrade(changes: &mut Value) {
    let lists = changes.as_object_mut().into_iter().flat_map(|by_type| by_type.values_mut());
    for list in lists.filter_map(Value::as_array_mut) {
        // A block for short rows went before the other, which is now said by the order.
        list.sort_by_key(|change| change.pointer("/rule/choice/mmvq-short-rows").is_none());
        for change in list {
            if let Some(upgraded) = upgraded(&change["rule"]) {
                *change = upgraded;
            }
        }
    }
}

fn upgraded(old: &Value) -> Option<Value> {
    let (choice, rule) = (old.get("choice")?, &old["rule"]);
    let knob = match choice.as_str() {
        Some("dequantize") => "dequantize-gathered".into(),
        Some(name) => name.to_owned(),
        None => mmvq_knob(choice.as_object()?.values().next()?),
    };
    Some(
        json!({ "rule": { "knob": knob, "rule": { "value": numbers(&knob, &rule["value"])?, "when": rule["when"] } } }),
    )
}

fn mmvq_knob(kernel: &Value) -> String {
    let tokens = kernel["tokens"].get("exactly").map_or("experts".into(), Value::to_string);
    format!("mmvq-{tokens}{}", if kernel["fused"] == true { "-fused" } else { "" })
}

fn numbers(knob: &str, value: &Value) -> Option<Value> {
    let percent = |width: &Value| width["mean"]["percent"].as_u64().unwrap_or(0);
    let Some((kind, inner)) = value.as_object().and_then(|value| value.iter().next()) else {
        return Some(json!([0, 0]));
    };
    Some(match kind.as_str() {
        "width" => json!([percent(inner), 0]),
        "capped-width" => json!([percent(&inner[0]), inner[1]]),
        "narrow" => json!([inner["work_per_sm"], inner["most_splits"]]),
        "block" => inner.as_str()?.parse().ok().map(|crate::domain::Block { warps, rows }| json!([warps, rows]))?,
        // Of the sizes of a thread block, only the one that gathers is left. Any other becomes a value that no knob has.
        "blocks" if knob == "dequantize-gathered" && *inner == 16 => json!([0, 0]),
        _ => json!([inner, 0]),
    })
}
