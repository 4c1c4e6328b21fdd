//! A comparison as markdown, CSV or JSON.

mod csv;
mod json;
mod markdown;

pub use csv::csv;
pub use json::Json;
pub use markdown::{SideNames, markdown};
