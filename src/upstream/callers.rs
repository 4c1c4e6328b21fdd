//! Who calls the functions that our rules go into.
//!
//! A rule reaches whatever a caller brings, and each caller below has been read to see what that is: `docs/reach.md`.
//! So a tree with one more stops the levers that depend on the function. An older tree may have fewer.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use itertools::Itertools;
use regex::Regex;

use super::tree::cuda_path;
use super::{Tree, cpp};
use crate::patterns::regex;

/// A function of upstream's, and the calls of it that we know.
#[derive(Clone, Copy)]
pub struct Callers {
    pub function: &'static str,
    known: &'static [Calls],
}

/// So many calls within one function of one file.
struct Calls {
    file: &'static str,
    within: &'static str,
    count: usize,
}

const BACK_END: &str = "ggml-cuda.cu";

pub const MUL_MAT: &str = "ggml_cuda_mul_mat";
pub const MUL_MAT_ID: &str = "ggml_cuda_mul_mat_id";
pub const NEEDS_SYNC: &str = "ggml_cuda_mul_mat_id_needs_sync";
pub const SHOULD_FUSE_MMQ: &str = "ggml_cuda_should_fuse_mul_mat_q";
const SHOULD_FUSE_MMVQ: &str = "ggml_cuda_should_fuse_mul_mat_vec_q";
const TRY_FUSE: &str = "ggml_cuda_try_fuse";

const fn calls(within: &'static str, count: usize) -> Calls {
    Calls { file: BACK_END, within, count }
}

const fn calls_in(file: &'static str, within: &'static str, count: usize) -> Calls {
    Calls { file, within, count }
}

pub const MMQ: Callers =
    Callers { function: "ggml_cuda_mul_mat_q", known: &[calls(MUL_MAT, 1), calls(MUL_MAT_ID, 1), calls(TRY_FUSE, 4)] };

pub const MMVQ: Callers = Callers {
    function: "ggml_cuda_mul_mat_vec_q",
    known: &[calls(MUL_MAT, 1), calls(MUL_MAT_ID, 1), calls(TRY_FUSE, 7)],
};

/// MMVQ on some of a matrix's rows. Upstream still defines it.
pub const MMVQ_ON_A_SLICE: Callers = Callers { function: "ggml_cuda_op_mul_mat_vec_q", known: &[] };

pub const BLAS: Callers = Callers { function: "ggml_cuda_mul_mat_cublas", known: &[calls(MUL_MAT, 2)] };

pub const FUSION_IS_EFFICIENT: Callers =
    Callers { function: "ggml_cuda_mmq_fusion_is_efficient", known: &[calls(SHOULD_FUSE_MMQ, 1)] };

pub const SHOULD_USE_MMQ: Callers = Callers {
    function: "ggml_cuda_should_use_mmq",
    known: &[
        calls(MUL_MAT, 1),
        calls(MUL_MAT_ID, 1),
        calls(NEEDS_SYNC, 1),
        calls(SHOULD_FUSE_MMQ, 1),
        calls(TRY_FUSE, 1),
        // These are `dispatch.patch`'s own.
        calls(BLAS.function, 2),
    ],
};

pub const SHOULD_USE_FEW: Callers = Callers {
    function: "ggml_cuda_should_use_mmq_few",
    known: &[
        calls(MUL_MAT, 1),
        calls(MUL_MAT_ID, 1),
        calls(NEEDS_SYNC, 1),
        calls(SHOULD_FUSE_MMQ, 1),
        calls(SHOULD_FUSE_MMVQ, 1),
    ],
};

pub const SHOULD_USE_MMVQ: Callers = Callers {
    function: "ggml_cuda_should_use_mmvq",
    known: &[calls(MUL_MAT, 1), calls(SHOULD_FUSE_MMQ, 1), calls(SHOULD_FUSE_MMVQ, 1), calls(TRY_FUSE, 1)],
};

pub const MMVQ_MAX_BATCH_OF_EXPERTS: Callers = Callers {
    function: "get_mmvq_mmid_max_batch",
    known: &[
        calls(MUL_MAT_ID, 1),
        calls(NEEDS_SYNC, 1),
        calls(SHOULD_FUSE_MMQ, 1),
        calls(SHOULD_FUSE_MMVQ, 1),
        calls(TRY_FUSE, 1),
        calls_in("mmq-few.cu", "ggml_cuda_mmq_few_min_ncols", 1),
        calls_in("mmvq.cu", "ggml_cuda_mul_mat_vec_q", 1),
    ],
};

pub const SHOULD_USE_MMVF: Callers = Callers {
    function: "ggml_cuda_should_use_mmvf",
    known: &[
        calls(MUL_MAT, 2),
        calls(MUL_MAT_ID, 1),
        calls(NEEDS_SYNC, 1),
        calls("ggml_cuda_should_fuse_mul_mat_vec_f", 2),
        calls("ggml_backend_cuda_device_supports_op", 1),
    ],
};

pub const SHOULD_USE_MMF: Callers = Callers {
    function: "ggml_cuda_should_use_mmf",
    known: &[
        calls(MUL_MAT, 1),
        calls(MUL_MAT_ID, 1),
        calls(NEEDS_SYNC, 1),
        calls_in("mmvf.cu", "ggml_cuda_should_use_mmvf", 4),
    ],
};

impl Callers {
    /// Fails if `tree` has a call that we do not know.
    pub fn check(&self, tree: &Tree) -> Result<()> {
        let (function, folder) = (self.function, cuda_path(""));
        for (path, text) in tree.files.iter().filter(|(_, text)| text.contains(function)) {
            let Some(file) = path.strip_prefix(&folder) else { continue };
            let code = cpp::blank_comments(text);
            for (count, within) in callers_of(function, &code).into_iter().dedup_with_count() {
                let known = self.known.iter().find(|calls| (calls.file, calls.within) == (file, within));
                ensure!(
                    count <= known.map_or(0, |calls| calls.count),
                    "{file} has a new call of `{function}`, in `{within}`, whose operations no sweep measures"
                );
            }
        }
        Ok(())
    }

    /// The files that may call it.
    pub fn files(&self) -> impl Iterator<Item = &'static str> {
        self.known.iter().map(|calls| calls.file)
    }
}

/// For each call of `function`, the function that it stands in. Upstream starts a definition, and no statement, in the
/// first column.
fn callers_of<'a>(function: &str, code: &'a str) -> Vec<&'a str> {
    static DEFINITION: LazyLock<Regex> = LazyLock::new(|| regex(r"^[A-Za-z_][^(]*?\b(\w+)\("));
    let call = regex(&format!(r"\b{function}\s*\("));
    let (mut callers, mut within) = (Vec::new(), "");
    for line in code.lines() {
        let mut rest = line;
        if let Some(found) = DEFINITION.captures(line) {
            let (start, [name]) = found.extract();
            (within, rest) = (name, &line[start.len()..]);
        }
        // A function may ask itself, as our rules do about one token.
        callers.extend(call.find_iter(rest).filter(|_| within != function).map(|_| within));
    }
    callers
}
