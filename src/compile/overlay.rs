//! A scratch copy of the tree, with our edits and our own sources beside upstream's.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use tempfile::TempDir;

use crate::domain::{QuantType, RowTable};
use crate::patterns::regex;
use crate::upstream::dialect::{LAUNCH, PICKS_J, Selector};
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::instantiated;
use crate::upstream::table::file_name;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Anchor, Target};

/// Flags for every compiler and language. Paths are relative, so that no module depends on where it was built.
pub const COMMON_FLAGS: &[&str] =
    &["-DNDEBUG", "-D_GNU_SOURCE", "-Iinclude", "-Isrc", "-Isrc/ggml-cuda", "-include", "src/ggml-version.h"];

/// The one header of ours that upstream's files come to include.
pub const MODULE_H: &str = include_str!("../../kernels/module.h");

/// Our own sources, which go into the tree's kernel folder under `mmq-tune/`.
const KERNELS: &[(&str, &str)] = &[
    ("abi.h", include_str!("../../kernels/abi.h")),
    ("harness.cu", include_str!("../../kernels/harness.cu")),
    ("hooks.cuh", include_str!("../../kernels/hooks.cuh")),
    ("module.h", MODULE_H),
    ("operands.cu", include_str!("../../kernels/operands.cu")),
    ("operands.cuh", include_str!("../../kernels/operands.cuh")),
    ("part.cu", include_str!("../../kernels/part.cu")),
    ("reference.cu", include_str!("../../kernels/reference.cu")),
    ("route.cu", include_str!("../../kernels/route.cu")),
    ("rows.cu", include_str!("../../kernels/rows.cu")),
    ("rows.cuh", include_str!("../../kernels/rows.cuh")),
    ("table.cu", include_str!("../../kernels/table.cu")),
];

const NOTE_LAUNCH: &str =
    "mt_note_launch(J, fallback, config.nthreads, config.occupancy, config.I, config.stream_k, nbytes_shared);";

const BLOCK_SIZE: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "const dim3 block_dims(");
const GCN_TILING: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "force_tiling = GGML_CUDA_CC_IS_GCN(cc) && (…);");
const TILED_LAUNCH: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "if (force_tiling)");
/// The first statement of `ggml-cuda.cu` below its includes.
const BELOW_INCLUDES: Anchor = Anchor::in_file("ggml-cuda.cu", "static_assert(sizeof(half) == sizeof(ggml_fp16_t)");
const BLAS: Anchor = Anchor::in_file("ggml-cuda.cu", "static void ggml_cuda_mul_mat_cublas(…) {");

pub fn own_path(name: &str) -> String {
    cuda_path(&format!("mmq-tune/{name}"))
}

/// The text of one of our sources and of those of ours that it can see, for a cache key.
pub fn own_texts(name: &str) -> impl Iterator<Item = &'static str> {
    let is_module = ["rows.cu", "part.cu", "table.cu"].contains(&name);
    let is_seen = move |other: &str| match other {
        "module.h" => true,
        "rows.cuh" => is_module,
        _ => other == name || !(is_module || other.ends_with(".cu")),
    };
    KERNELS.iter().filter(move |(other, _)| is_seen(other)).map(|(_, text)| *text)
}

/// The names and texts of the files that `source` changes, for a cache key.
pub fn edits<'a>(source: &'a Edited) -> impl Iterator<Item = &'a str> {
    source.changed.iter().flat_map(|(name, text)| [name.as_str(), text])
}

/// `source` with MMQ's kernels as a module has them: `launch_mul_mat_q` tells the harness what it launches.
pub fn for_modules<'a>(mut source: Edited<'a>, target: &Target) -> Result<Edited<'a>> {
    source.insert_before(BLOCK_SIZE, NOTE_LAUNCH)?;
    source.prepend("mmq.cuh", "#include \"mmq-tune/module.h\"")?;
    // Some trees compile every row a second time for a launch that only GCN takes. Smaller waves rule GCN out.
    if target.arch.warp_size() == 32 && source.has(GCN_TILING) {
        source.replace(TILED_LAUNCH, "GGML_ASSERT(!force_tiling);\n    if constexpr (false)")?;
    }
    empty_other_tables(&mut source, target)?;
    Ok(source)
}

/// Other GPUs' rows are never looked up, and would take a third of the time that a module spends on its headers.
fn empty_other_tables(source: &mut Edited, target: &Target) -> Result<()> {
    let row = regex(r"(?m)^[ \t]*CASE\(.*\);");
    let of_own_kinds = [RowTable::Moe, RowTable::Fused].map(|which| format!("{}-{which}", target.arch.generation()));
    let own = target.tables.iter().map(|table| &table.name).chain(&of_own_kinds).collect_vec();
    for name in source.tree.table_names().filter(|name| own.iter().all(|own| own != name)) {
        let emptied = row.replace_all(source.text(&file_name(name))?, "").into_owned();
        source.write(&file_name(name), emptied);
    }
    Ok(())
}

/// Has the switch on the type in `file` instantiate `template` for `types` alone. The other cases are never taken.
pub fn keep_types(source: &mut Edited, file: &str, template: &str, types: &[QuantType]) {
    let Ok(mut text) = source.text(file).map(str::to_owned) else { return };
    let is_kept = |enumerator: &String| types.iter().any(|ty| ty.enumerator() == *enumerator);
    let all = instantiated(&text, template).into_iter().map(str::to_owned).collect_vec();
    let Some(stand_in) = all.iter().find(|enumerator| is_kept(enumerator)).or(all.first()) else { return };
    for enumerator in all.iter().filter(|enumerator| !is_kept(enumerator)) {
        text = text.replace(&format!("{template}<{enumerator}>"), &format!("{template}<{stand_in}>"));
    }
    source.write(file, text);
}

/// [`for_modules`], with `ggml-cuda.cu` telling the harness which kernel it picks, and `mmq.cu` taking a candidate's J.
pub fn for_harness<'a>(source: Edited<'a>, target: &Target) -> Result<Edited<'a>> {
    let mut source = for_modules(source, target)?;
    source.insert_before(BELOW_INCLUDES, "#include \"mmq-tune/hooks.cuh\"")?;
    source.insert_inside(BLAS, "mt_seen.kernel = MT_BLAS;")?;
    if target.dialect.selector == Selector::Host {
        source.insert_after(PICKS_J, "mt_impose_row(J_best, nthreads_best);")?;
    }
    Ok(source)
}

/// Writes the edited tree to a new scratch folder.
pub fn write(source: &Edited) -> Result<TempDir> {
    let folder = crate::children::scratch()?;
    let put = |path: &str, text: &str| -> Result<()> {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))?;
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    source.tree.files.iter().try_for_each(|(path, text)| put(path, text))?;
    source.changed.iter().try_for_each(|(name, text)| put(&cuda_path(name), text))?;
    KERNELS.iter().try_for_each(|(name, text)| put(&own_path(name), text))?;
    let texts = [["GGML_VERSION", "\"unknown\""], ["GGML_COMMIT", "\"unknown\""]];
    let defines =
        texts.into_iter().chain(source.tree.version()).map(|[name, value]| format!("#define {name} {value}\n"));
    put("src/ggml-version.h", &format!("#pragma once\n{}", defines.collect::<String>()))?;
    Ok(folder)
}
