//! Chooses the fields by which the rows of two files are matched. A row's values of them are its *key*.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::field::{self, MODEL, MODEL_FILE, MODEL_FOLDER, MODEL_PARAMETERS, MODEL_SIZE};
use super::results::Results;
use super::tool::Tool;

/// What tells apart two models that have one label.
const MODEL_DETAILS: [&str; 4] = [MODEL_SIZE, MODEL_PARAMETERS, MODEL_FILE, MODEL_FOLDER];

/// The key's fields, in the order of their columns.
pub fn fields<'a>(tool: Tool, base: &'a Results, new: &'a Results) -> Result<Vec<&'a str>> {
    // A tool that only one file has is listed with every field that it would be matched by.
    let sides = [base, new].into_iter().filter(|side| !side.speeds.is_empty()).collect_vec();
    let names = base.names().chain(new.names().filter(|name| base.column(name).is_none()));
    let mut fields = Vec::new();
    for name in names {
        if !all_have(&sides, name) {
            ensure!(
                MODEL_DETAILS.contains(&name) || !sides.iter().any(|side| states_several_values(side, name)),
                varies_on_one_side(name)
            );
        } else if tool.naming_fields().contains(&name) || tells_rows_apart(&sides, name) {
            fields.push(name);
        }
    }
    fields.sort_by_key(|name| (field::position(name), *name));
    Ok(fields)
}

pub fn varies_on_one_side(name: &str) -> String {
    format!("{name} varies in one file and is missing from the other; run both with the same settings and format")
}

fn tells_rows_apart(sides: &[&Results], name: &str) -> bool {
    match name {
        MODEL_SIZE | MODEL_PARAMETERS => varies_within(sides, &[MODEL], name),
        MODEL_FILE => varies_within(sides, &[MODEL, MODEL_SIZE, MODEL_PARAMETERS], name),
        // Two machines keep one file in different folders, so folders are compared only within a side.
        MODEL_FOLDER => {
            sides.iter().any(|side| varies_within(&[side], &[MODEL, MODEL_SIZE, MODEL_PARAMETERS, MODEL_FILE], name))
        }
        // A setting that is fixed on each side is what is being compared, or does not matter.
        _ => sides.iter().filter_map(|side| side.column(name)).any(|column| !column.values().all_equal()),
    }
}

/// Whether two rows of `sides` agree in the fields of `group` and differ in `name`.
fn varies_within(sides: &[&Results], group: &[&str], name: &str) -> bool {
    let group = group.iter().copied().filter(|member| all_have(sides, member)).collect_vec();
    let mut first_values = HashMap::new();
    for side in sides {
        for row in side.rows() {
            let value = side.value(name, row);
            let first_value = *first_values.entry(side.values(&group, row)).or_insert(value);
            if value != first_value {
                return true;
            }
        }
    }
    false
}

fn all_have(sides: &[&Results], name: &str) -> bool {
    sides.iter().all(|side| side.column(name).is_some())
}

/// llama-bench's markdown leaves out a setting that is at its default, so an empty value is not a second one.
fn states_several_values(side: &Results, name: &str) -> bool {
    side.column(name).is_some_and(|column| !column.values().filter(|value| !value.is_empty()).all_equal())
}
