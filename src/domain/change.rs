//! A tuning as a list of what it changes, which says nothing of the tree that it was decided on.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Choice, QuantType, Row, RowTable, Rule};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Rule {
        choice: Choice,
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

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Change::Rule { choice, rule } => f.write_str(&choice.describe(rule)),
            Change::Row { table, row } => write!(f, "the {table} row {}", row.describe()),
            Change::NoRow { fallback, j } => {
                write!(f, "doing without J = {j}{}", if *fallback { " (fallback)" } else { "" })
            }
        }
    }
}
