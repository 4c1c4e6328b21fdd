//! The harness library and the modules, behind safe calls. `kernels/abi.h` explains each.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};

use super::abi::{self, Choice, Comparison, Fusion};
use super::protocol::{Launch, Runnable, Setup, Task};
use super::runtime::Handle;
use super::visibility::ONLY_DEVICE;
use crate::domain::{Activations, Candidate, Family, Kernel, Numbers, Op, Row, Setting, Shape, Tag};

pub struct Harness {
    set_weights: unsafe extern "C" fn(&abi::Weights) -> u64,
    set_batch: unsafe extern "C" fn(&abi::Batch) -> u64,
    supports: unsafe extern "C" fn(i32) -> bool,
    run: unsafe extern "C" fn(&Choice, i32, &mut abi::Launch),
    evict: unsafe extern "C" fn(),
    poison: unsafe extern "C" fn(),
    compare: unsafe extern "C" fn(i32, *mut Comparison),
    libraries: HashMap<PathBuf, &'static Library>,
}

/// The harness with a point's operands in place.
#[derive(Clone, Copy)]
pub struct Loaded<'a>(&'a Harness);

/// Binding is lazy because upstream's code names operations that we do not build.
pub fn open(path: &Path, visibility: i32) -> Result<&'static Library> {
    // SAFETY: we built this library, and its initializers only register its kernels.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | visibility) };
    Ok(Box::leak(Box::new(library.with_context(|| format!("cannot load {}", path.display()))?)))
}

impl Harness {
    /// Also returns ggml's stream.
    pub fn open(setup: &Setup) -> Result<(Harness, Handle)> {
        let library = open(&setup.harness, RTLD_GLOBAL)?;
        let samples = CString::new(setup.samples.as_os_str().as_encoded_bytes())?;
        // SAFETY: the types are those of abi.h, from which the library was built.
        let (harness, stream) = unsafe {
            let init = library.get::<unsafe extern "C" fn(i32, u64, u64, *const c_char) -> *mut c_void>("mt_init")?;
            let harness = Harness {
                set_weights: *library.get("mt_set_weights")?,
                set_batch: *library.get("mt_set_batch")?,
                supports: *library.get("mt_supports")?,
                run: *library.get("mt_run")?,
                evict: *library.get("mt_evict")?,
                poison: *library.get("mt_poison")?,
                compare: *library.get("mt_compare")?,
                libraries: HashMap::new(),
            };
            (harness, init(ONLY_DEVICE, setup.cache_bytes, setup.memory_limit, samples.as_ptr()))
        };
        ensure!(
            !stream.is_null(),
            "too little GPU memory to start; close other programs that use the GPU, or raise --max-memory"
        );
        // SAFETY: the type is that of abi.h, which lets any thread call it.
        let (prepare, type_ids) =
            (unsafe { *library.get::<extern "C" fn(i32)>("mt_prepare")? }, setup.type_ids.clone());
        std::thread::spawn(move || type_ids.into_iter().for_each(|id| prepare(id as i32)));
        Ok((harness, Handle(stream)))
    }

    fn library(&mut self, path: &Path, visibility: i32) -> Result<&'static Library> {
        if !self.libraries.contains_key(path) {
            self.libraries.insert(path.to_owned(), open(path, visibility)?);
        }
        Ok(self.libraries[path])
    }

    /// Loads the modules of a candidate.
    pub fn choice(&mut self, task: &Task, runnable: &Runnable) -> Result<Choice> {
        let mut choice = choice_of(runnable.candidate, task.point.family());
        if let Some(path) = runnable.module.as_ref().filter(|_| runnable.candidate.row().is_none()) {
            let module = self.library(path, RTLD_LOCAL)?;
            // SAFETY: the type is that of the function in `compile/mmvq.rs`.
            choice.mmvq = unsafe { module.get::<unsafe extern "C" fn() -> *mut c_void>("mt_mmvq_entry")?() };
        }
        let Some(table) = &task.table else { return Ok(choice) };
        if task.point.shape.ty.is_float() {
            return self.library(table, RTLD_GLOBAL).map(|_| choice);
        }
        let table = self.library(table, RTLD_LOCAL)?;
        // SAFETY: the type is that of module.h.
        choice.table = unsafe { table.get::<unsafe extern "C" fn() -> *mut c_void>("mt_table_entry")?() };
        if let Some((row, path)) = runnable.candidate.row().zip(runnable.module.as_ref()) {
            let module = self.library(path, RTLD_LOCAL)?;
            // SAFETY: the type is that of module.h.
            choice.row = unsafe {
                let entry = module.get::<unsafe extern "C" fn(i32, i32, bool, bool) -> *mut c_void>("mt_row_entry")?;
                entry(task.type_id as i32, choice.j, row.fallback, runnable.candidate.is_fused())
            };
            ensure!(!choice.row.is_null(), "{} has no row {}", path.display(), runnable.candidate);
        }
        Ok(choice)
    }

    /// Returns the bytes that could not be allocated, as an error.
    pub fn set_weights(&mut self, type_id: u32, shape: &Shape) -> Result<(), u64> {
        let weights = abi::Weights {
            ty: type_id as i32,
            gated: shape.op.is_gated().into(),
            m: shape.m.into(),
            k: shape.k.into(),
            experts: shape.experts().into(),
            heads: shape.op.heads().unwrap_or(0).into(),
        };
        // SAFETY: these are plain numbers, within the limits of `Shape`.
        match unsafe { (self.set_weights)(&weights) } {
            0 => Ok(()),
            missing => Err(missing),
        }
    }

    /// Follows a `set_weights` that succeeded. `ids` holds whole routings of the point.
    pub fn set_batch(&mut self, Task { point, outliers, .. }: &Task, ids: &[i32]) -> Result<Loaded<'_>, u64> {
        let shape = point.shape;
        let batch = abi::Batch {
            n: point.n.into(),
            used: shape.used().into(),
            shared: shape.op.experts().is_some_and(|experts| experts.activations == Activations::Shared).into(),
            outliers: (*outliers).into(),
            f32_precision: (shape.op == Op::MulMatF32).into(),
            has_sum: shape.op.has_sum().into(),
            has_scale: shape.op.is_scaled().into(),
            routings: ids.len().checked_div((point.n * shape.used()) as usize).unwrap_or(0) as i32,
            ids: ids.as_ptr(),
        };
        // SAFETY: the harness reads `routings * n * used` ids, and no more.
        match unsafe { (self.set_batch)(&batch) } {
            0 => Ok(Loaded(self)),
            missing => Err(missing),
        }
    }
}

/// All but the pointers.
fn choice_of(candidate: Candidate, family: Family) -> Choice {
    let of_row = |row: Row| Numbers::NONE.with(Tag::STREAM_K_BLOCKS, row.setting.stream_k_blocks());
    // Upstream's way of one matmul per expert picks a kernel for each, and only upstream ever sends experts that way.
    let kernel = candidate.kernel().filter(|kernel| (*kernel, family) != (Kernel::Blas, Family::Moe));
    Choice {
        kernel: kernel.map_or(0, |kernel| kernel as i32),
        fusion: match candidate {
            Candidate::Row(_) => Fusion::Unfused,
            Candidate::Fused(_) => Fusion::Fused,
            _ => Fusion::AsTheTableSays,
        },
        table: null_mut(),
        row: null_mut(),
        mmvq: null_mut(),
        j: candidate.row().map_or(0, |row| row.j as i32),
        numbers: candidate.row().map_or(candidate.numbers(), of_row),
    }
}

// SAFETY, for each block below: the operands are in place, and results are written to live locals.
impl Loaded<'_> {
    pub fn supports(self, choice: Choice) -> bool {
        unsafe { (self.0.supports)(choice.kernel) }
    }

    /// `None` if a kernel ran that the harness does not know.
    pub fn run(self, choice: Choice, rotation: u32) -> Option<Launch> {
        let mut raw = abi::Launch::default();
        unsafe { (self.0.run)(&choice, rotation as i32, &mut raw) };
        let setting = Setting {
            nthreads: raw.nthreads,
            occupancy: raw.occupancy,
            i: raw.i,
            stream_k: (raw.stream_k != 0).into(),
        };
        let kernel = Kernel::from_repr(raw.kernel)?;
        Some(Launch {
            kernel,
            fused: raw.fused != 0,
            synchronizes: raw.synchronizes != 0,
            row: (kernel == Kernel::Mmq).then_some(Row { fallback: raw.fallback != 0, j: raw.j, setting }),
            shared_bytes: raw.shared_bytes,
            // The harness has them in the order in which they were told.
            numbers: Numbers::NONE.and(raw.numbers),
            scratch_bytes: raw.scratch_bytes,
        })
    }

    pub fn evict(self) {
        unsafe { (self.0.evict)() }
    }

    /// Runs on poisoned output, and compares the result with the reference.
    pub fn check(self, choice: Choice, rotation: u32) -> (Option<Launch>, Comparison) {
        let mut comparison = Comparison::default();
        unsafe { (self.0.poison)() };
        let launch = self.run(choice, rotation);
        unsafe { (self.0.compare)(rotation as i32, &mut comparison) };
        (launch, comparison)
    }
}
