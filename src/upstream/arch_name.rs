//! Reads an architecture's name, as compilers, CMake and the runtimes spell it.

use std::str::FromStr;

use anyhow::{Error, Result, anyhow, bail};
use itertools::Itertools;

use super::arch::ALL;
use super::{Arch, Vendor};
use crate::patterns::regex;

/// `sm_86`, `sm86`, `compute_86`, `8.6`, `8.6+ptx`, `89-real`, `120a-real`: from Maxwell on.
const NVIDIA: &str =
    r"^(?:(?:sm|compute)[-_]?)?(?<major>[5-9]|1[0-9])\.?(?<minor>[0-9])[af]?(?:-real|-virtual|\+ptx)?$";
/// `gfx90a`, `gfx90a:sramecc+:xnack-`, `gfx1100`: from GCN 3 on.
const AMD: &str = r"^gfx[-_]?(?<number>(?:[89]|1[0-9])[0-9][0-9a-f])(?::.*)?$";
/// `gfx11-generic`, `gfx10-3-generic`
const GENERIC: &str = r"^(?<family>gfx[0-9]+)(?:[-_](?<minor>[0-9]))?[-_]generic";

const HOW_TO_FIND: &str = "`mmq-tune doctor` names this machine's, which is also the default";

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Arch> {
        let name = text.trim().to_lowercase();
        if let Some(found) = regex(NVIDIA).captures(&name) {
            return Ok(Arch::new(Vendor::Nvidia, format!("{}{}", &found["major"], &found["minor"]).parse()?));
        }
        if let Some(found) = regex(AMD).captures(&name) {
            return Ok(Arch::new(Vendor::Amd, u32::from_str_radix(&found["number"], 16)?));
        }
        let listed = ALL.iter().map(Arch::to_string);
        if let Some(found) = regex(GENERIC).captures(&name) {
            let start = format!("{}{}", &found["family"], found.name("minor").map_or("", |minor| minor.as_str()));
            let members = listed.filter(|member| member.starts_with(&start)).join(", ");
            let examples = if members.is_empty() { members } else { format!(" ({members})") };
            bail!(
                "`{text}` stands for several GPUs, and llama.cpp picks its tables by the real one; \
                 name the real target{examples}: {HOW_TO_FIND}"
            );
        }
        // The nearest name to a card's, such as H100, is a wrong one.
        if !name.starts_with("sm") && !name.starts_with("gfx") {
            bail!("unknown arch `{text}`: name an architecture, as gfxNNNN or sm_NN, and not a card; {HOW_TO_FIND}");
        }
        Err(anyhow!(crate::names::unknown("arch", text, listed)))
    }
}
