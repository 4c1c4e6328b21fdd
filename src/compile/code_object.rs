//! Register counts and machine code, read from the AMD code object inside a module.

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSymbol};

use super::{KernelResources, kernel_key};
use crate::digest::digest;
use crate::domain::Resources;

/// The metadata note's sizes and type, then its name, `AMDGPU`, padded to 8 bytes.
const NOTE_HEADER_BYTES: usize = 20;

const BUNDLE: &str = ".hip_fatbin";

fn code_object<'a>(host: &object::File<'a>) -> Result<object::File<'a>> {
    let bundle = host.section_by_name(BUNDLE).with_context(|| format!("it has no {BUNDLE} section"))?.data()?;
    // We build for one architecture, so the bundle holds one ELF file.
    let start = bundle.windows(4).position(|bytes| bytes == b"\x7fELF").context("its bundle is compressed or empty")?;
    Ok(object::File::parse(&bundle[start..])?)
}

/// Each kernel has a descriptor. A source file with no kernel has no bundle.
pub fn count_kernels(module: &[u8]) -> Result<usize> {
    let host = object::File::parse(module)?;
    if host.section_by_name(BUNDLE).is_none() {
        return Ok(0);
    }
    Ok(code_object(&host)?.symbols().filter(|symbol| symbol.name().is_ok_and(|name| name.ends_with(".kd"))).count())
}

pub fn resources(module: &[u8]) -> Result<KernelResources> {
    let code = code_object(&object::File::parse(module)?)?;
    let note = code.section_by_name(".note").context("it has no metadata note")?.data()?;
    let metadata = rmpv::decode::read_value(&mut note.get(NOTE_HEADER_BYTES..).unwrap_or_default())?;
    let text = code.section_by_name(".text").context("it has no code")?;

    let mut found = KernelResources::new();
    for kernel in metadata["amdhsa.kernels"].as_array().context("its metadata lists no kernels")? {
        let name = kernel[".name"].as_str().unwrap_or_default();
        let Some(key) = kernel_key(name) else { continue };
        let count = |field: &str| kernel[field].as_u64().map(|count| count as u32);
        let registers = count(".vgpr_count").context("its metadata has no .vgpr_count")?;
        let symbol = code.symbol_by_name(name).with_context(|| format!("it has no symbol {name}"))?;
        let machine_code =
            text.data_range(symbol.address(), symbol.size())?.context("a kernel lies outside its code")?;
        let code = Some(digest([machine_code, &registers.to_le_bytes()]));
        found.insert(key, Resources { registers, spills: count(".vgpr_spill_count").unwrap_or(0), code });
    }
    Ok(found)
}
