//! Built files by key. It holds no path of the machine, so it can be copied to another.
//!
//! Files are streamed: a hundred threads come by, and each one's heap would keep the room of the largest that it read.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest;
use crate::files::write_atomically;

pub struct Cache {
    folder: PathBuf,
}

/// `<key>.json`. Several keys may name one file, which is named after its content.
#[derive(Serialize, Deserialize)]
struct Entry<T> {
    file: String,
    facts: T,
}

impl Cache {
    pub fn open(folder: &Path) -> Result<Cache> {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create the cache {}; pass --cache DIR", folder.display()))?;
        Ok(Cache { folder: folder.to_owned() })
    }

    /// The file and facts under `key`. A damaged entry counts as missing, and so is built again.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<(PathBuf, T)> {
        let entry: Entry<T> =
            serde_json::from_slice(&std::fs::read(self.folder.join(format!("{key}.json"))).ok()?).ok()?;
        let path = self.folder.join(&entry.file);
        entry.file.starts_with(&digest::of_file(&path).ok()?).then_some((path, entry.facts))
    }

    /// Copies `built` in, under each of the keys.
    pub fn put<T: Serialize>(&self, built: &Path, keys: impl IntoIterator<Item = (String, T)>) -> Result<PathBuf> {
        let file = format!("{}.{}", digest::of_file(built)?, built.extension().unwrap_or_default().display());
        write_atomically(&self.folder.join(&file), File::open(built)?)?;
        for (key, facts) in keys {
            write_atomically(
                &self.folder.join(format!("{key}.json")),
                serde_json::to_vec(&Entry { file: file.clone(), facts })?.as_slice(),
            )?;
        }
        Ok(self.folder.join(file))
    }

    /// The same as `get`, built first if need be. `build` returns a scratch folder, the file's name in it, and the facts.
    pub fn get_or_build<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        build: impl FnOnce() -> Result<(tempfile::TempDir, &'static str, T)>,
    ) -> Result<(PathBuf, T)> {
        if let Some(found) = self.get(key) {
            return Ok(found);
        }
        let (folder, name, facts) = build()?;
        Ok((self.put(&folder.path().join(name), [(key.to_owned(), &facts)])?, facts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_in_and_out_without_being_held_in_memory() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, built) = (Cache::open(folder.path()).unwrap(), folder.path().join("large.so"));
        File::create(&built).unwrap().set_len(256 << 20).unwrap();
        let path = cache.put(&built, [("key".to_owned(), 7)]).unwrap();
        assert_eq!(cache.get("key"), Some((path, 7)));
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak_kib: u64 = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
        assert!(peak_kib < 200 << 10, "{peak_kib}");
    }
}
