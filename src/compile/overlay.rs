//! A scratch copy of the tree, with our edits and our own sources beside upstream's.

use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::upstream::dialect::{Dialect, HOST, PICKS_J, Selector};
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::tree::cuda_path;
use crate::upstream::{Arch, Tree};

/// Flags for every compiler and language. Paths are relative, so that no module depends on where it was built.
pub const COMMON_FLAGS: &[&str] =
    &["-DNDEBUG", "-D_GNU_SOURCE", "-Iinclude", "-Isrc", "-Isrc/ggml-cuda", "-include", "src/ggml-version.h"];

/// Our own sources, which go into the tree's kernel folder under `mmq-tune/`.
const KERNELS: &[(&str, &str)] = &[
    ("abi.h", include_str!("../../kernels/abi.h")),
    ("harness.cu", include_str!("../../kernels/harness.cu")),
    ("hooks.cuh", include_str!("../../kernels/hooks.cuh")),
    ("module.h", include_str!("../../kernels/module.h")),
    ("operands.cu", include_str!("../../kernels/operands.cu")),
    ("operands.cuh", include_str!("../../kernels/operands.cuh")),
    ("reference.cu", include_str!("../../kernels/reference.cu")),
    ("route.cu", include_str!("../../kernels/route.cu")),
    ("rows.cu", include_str!("../../kernels/rows.cu")),
    ("table.cu", include_str!("../../kernels/table.cu")),
];

const NOTE_LAUNCH: &str =
    "mt_note_launch(J, fallback, config.nthreads, config.occupancy, config.I, config.stream_k, nbytes_shared);";

pub fn own_path(name: &str) -> String {
    cuda_path(&format!("mmq-tune/{name}"))
}

/// The text of one of our sources and of those of ours that it can see, for a cache key.
pub fn own_texts(name: &str) -> impl Iterator<Item = &'static str> {
    let is_module = name == "rows.cu" || name == "table.cu";
    let seen = move |other: &str| other == name || other == "module.h" || !(is_module || other.ends_with(".cu"));
    KERNELS.iter().filter(move |(other, _)| seen(other)).map(|(_, text)| *text).chain([NOTE_LAUNCH])
}

/// Has `launch_mul_mat_q` tell the harness what it launches.
pub fn observe_launches(source: &mut Edited) -> Result<()> {
    source.insert_before("mmq.cuh", Scope::Function("launch_mul_mat_q"), "const dim3 block_dims(", NOTE_LAUNCH)?;
    let text = format!("#include \"mmq-tune/module.h\"\n{}", source.text("mmq.cuh")?.trim_start_matches('\u{feff}'));
    source.write("mmq.cuh", text);
    Ok(())
}

/// Some trees compile every row a second time for a launch that only GCN takes. Smaller waves rule GCN out.
pub fn skip_dead_kernels(source: &mut Edited, arch: Arch) -> Result<()> {
    let launch = Scope::Function("launch_mul_mat_q");
    if arch.warp_size() == 32 && source.has("mmq.cuh", launch, "force_tiling = GGML_CUDA_CC_IS_GCN(cc) && (…);") {
        source.replace(
            "mmq.cuh",
            launch,
            "if (force_tiling)",
            "GGML_ASSERT(!force_tiling);\n    if constexpr (false)",
        )?;
    }
    Ok(())
}

/// Has a tree that picks J in `mmq.cu` take the candidate's.
pub fn impose_width(source: &mut Edited, dialect: Dialect) -> Result<()> {
    if dialect.selector == Selector::Host {
        source.insert_after("mmq.cu", HOST, PICKS_J, "mt_impose_row(J_best, nthreads_best);")?;
    }
    Ok(())
}

/// Has `ggml-cuda.cu` tell the harness which kernel it picks.
pub fn observe_dispatch(source: &mut Edited) -> Result<()> {
    let anchor = "static void ggml_cuda_mul_mat(ggml_backend_cuda_context";
    source.insert_before("ggml-cuda.cu", Scope::File, anchor, "#include \"mmq-tune/hooks.cuh\"")
}

/// Refuses a tree that the harness cannot run.
pub fn check(tree: &Tree) -> Result<()> {
    let mut source = Edited::new(tree);
    observe_launches(&mut source).and_then(|()| observe_dispatch(&mut source)).with_context(|| {
        format!("mmq-tune's harness does not fit {}; try a newer mmq-tune or an older tree", tree.name())
    })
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
