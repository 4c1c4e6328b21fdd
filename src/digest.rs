//! The hash behind cache keys, the fingerprints in a journal, and seeds.

use std::fs::File;
use std::path::Path;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;

/// A short hash of several texts.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.as_ref().len().to_le_bytes()).update(part.as_ref());
    }
    short(&hasher)
}

/// The [`digest`] of a file's content, which is never in memory as a whole.
pub fn of_file(path: &Path) -> std::io::Result<String> {
    let file = File::open(path)?;
    Ok(short(blake3::Hasher::new().update(&file.metadata()?.len().to_le_bytes()).update_reader(file)?))
}

/// Random numbers that are the same in every run for the same `purpose`.
pub fn random_for(purpose: &str) -> Pcg64Mcg {
    let seed = blake3::hash(purpose.as_bytes());
    Pcg64Mcg::from_seed(std::array::from_fn(|index| seed.as_bytes()[index]))
}

fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].to_owned()
}
