//! A tuning as a list of what it changes, which says nothing of the tree that it was decided on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{QuantType, Row, RowTable, Rule};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// Of those for one knob, the first that holds decides.
    Rule {
        knob: String,
        rule: Rule,
    },
    Row {
        table: RowTable,
        row: Row,
    },
    /// The shared table loses upstream's row for this J.
    NoRow {
        fallback: bool,
        j: u32,
    },
}

pub type Changes = BTreeMap<QuantType, Vec<Change>>;
