//! Describes a llama-bench model in one way, whichever format it was read from.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{field, number};

/// The two units in which llama-bench's markdown prints a quantity. The other formats print a bare count.
struct Units {
    small: Unit,
    large: Unit,
}

struct Unit {
    name: &'static str,
    size: f64,
}

const BYTES: Units =
    Units { small: Unit { name: "MiB", size: 1_048_576.0 }, large: Unit { name: "GiB", size: 1_073_741_824.0 } };

const PARAMETERS: Units = Units { small: Unit { name: "M", size: 1e6 }, large: Unit { name: "B", size: 1e9 } };

impl Units {
    /// `text` as markdown prints it, or `None` if it is no quantity.
    fn rounded(&self, text: &str) -> Option<String> {
        if let Some((amount, unit)) = text.split_once(' ') {
            return Some(format!("{:.2} {}", number::parse(amount).ok()?, unit.trim()));
        }
        let count = number::parse(text).ok()?;
        let unit = if count < self.large.size { &self.small } else { &self.large };
        Some(format!("{:.2} {}", count / unit.size, unit.name))
    }
}

/// Shortens the label, rounds the size and the parameters, and splits the file's path into its folder and its name.
pub fn describe(fields: &mut BTreeMap<&str, Cow<str>>) {
    if let Some(label) = fields.get_mut(field::MODEL) {
        *label = label.replace(" - Small", "_S").replace(" - Medium", "_M").replace(" - Large", "_L").into();
    }
    for (name, units) in [(field::MODEL_SIZE, BYTES), (field::MODEL_PARAMETERS, PARAMETERS)] {
        if let Some(rounded) = fields.get(name).and_then(|text| units.rounded(text)) {
            fields.insert(name, rounded.into());
        }
    }
    if let Some(path) = fields.remove(field::MODEL_FILE) {
        let (folder, file) = path.rsplit_once(['/', '\\']).unwrap_or((".", &path));
        fields.insert(field::MODEL_FOLDER, folder.to_owned().into());
        fields.insert(field::MODEL_FILE, file.to_owned().into());
    }
}
