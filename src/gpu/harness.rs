//! The harness library and the modules, behind safe calls. `kernels/abi.h` explains each.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};

use super::protocol::{Arm, Launch, Setup, Task};
use super::runtime::Handle;
use crate::domain::{Kernel, Point, Row, Setting};

#[repr(C)]
#[derive(Default)]
struct RawLaunch {
    kernel: i32,
    synchronizes: i32,
    j: u32,
    fallback: i32,
    nthreads: u32,
    occupancy: u32,
    i: u32,
    stream_k: i32,
    shared_bytes: u32,
    scratch_bytes: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    pub squared_error: f64,
    pub squared_reference: f64,
    pub largest_error: f64,
    pub not_finite: u64,
    pub guards_hit: u64,
}

/// An arm with its modules loaded. They are never unloaded, so the pointers stay valid.
#[derive(Clone, Copy)]
pub struct Entry {
    kernel: i32,
    table: *mut c_void,
    row: *mut c_void,
    j: i32,
}

pub struct Harness {
    set_weights: unsafe extern "C" fn(i32, i64, i64, i64) -> u64,
    set_batch: unsafe extern "C" fn(i64, i64, bool, bool, bool, *const i32, i32) -> u64,
    supports: unsafe extern "C" fn(i32) -> bool,
    run: unsafe extern "C" fn(i32, *mut c_void, *mut c_void, i32, i32, *mut RawLaunch),
    evict: unsafe extern "C" fn(),
    poison: unsafe extern "C" fn(),
    compare: unsafe extern "C" fn(i32, *mut Comparison),
    libraries: HashMap<PathBuf, &'static Library>,
}

/// The harness with a point's operands in place.
#[derive(Clone, Copy)]
pub struct Loaded<'a>(&'a Harness);

/// Binding is lazy because upstream's code names operations that we do not build.
fn open(path: &Path, visibility: i32) -> Result<&'static Library> {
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
            (harness, init(setup.ordinal as i32, setup.cache_bytes, setup.memory_limit, samples.as_ptr()))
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

    pub fn entry(&mut self, task: &Task, arm: &Arm) -> Result<Entry> {
        let mut entry =
            Entry { kernel: arm.kernel.map_or(0, |kernel| kernel as i32), table: null_mut(), row: null_mut(), j: 0 };
        if task.point.ty.is_float() {
            return self.library(&task.table, RTLD_GLOBAL).map(|_| entry);
        }
        let table = self.library(&task.table, RTLD_LOCAL)?;
        // SAFETY: the type is that of module.h.
        entry.table = unsafe { table.get::<unsafe extern "C" fn() -> *mut c_void>("mt_table_entry")?() };
        if let Some((row, path)) = &arm.row {
            let module = self.library(path, RTLD_LOCAL)?;
            entry.j = row.j as i32;
            // SAFETY: the type is that of module.h.
            entry.row = unsafe {
                module.get::<unsafe extern "C" fn(i32, i32, bool) -> *mut c_void>("mt_row_entry")?(
                    task.type_id as i32,
                    entry.j,
                    row.fallback,
                )
            };
            ensure!(!entry.row.is_null(), "{} has no row {row}", path.display());
        }
        Ok(entry)
    }

    /// Returns the bytes that could not be allocated, as an error.
    pub fn set_weights(&mut self, type_id: u32, point: &Point) -> Result<(), u64> {
        // SAFETY: the arguments are plain numbers, within the limits of `Point`.
        match unsafe { (self.set_weights)(type_id as i32, point.m.into(), point.k.into(), point.experts().into()) } {
            0 => Ok(()),
            missing => Err(missing),
        }
    }

    /// Follows a `set_weights` that succeeded. `ids` holds whole routings of the point.
    pub fn set_batch(&mut self, task: &Task, ids: &[i32]) -> Result<Loaded<'_>, u64> {
        let Task { point, outliers, gated, .. } = *task;
        let routings = ids.len().checked_div((point.n * point.used()) as usize).unwrap_or(0) as i32;
        let shared = point.moe.is_some_and(|moe| moe.shared);
        // SAFETY: the harness reads `routings * n * used` ids, and no more.
        match unsafe {
            (self.set_batch)(point.n.into(), point.used().into(), shared, outliers, gated, ids.as_ptr(), routings)
        } {
            0 => Ok(Loaded(self)),
            missing => Err(missing),
        }
    }
}

// SAFETY, for each block below: the operands are in place, and results are written to live locals.
impl Loaded<'_> {
    pub fn supports(self, entry: Entry) -> bool {
        unsafe { (self.0.supports)(entry.kernel) }
    }

    pub fn run(self, entry: Entry, turn: u32) -> Launch {
        let mut raw = RawLaunch::default();
        unsafe { (self.0.run)(entry.kernel, entry.table, entry.row, entry.j, turn as i32, &mut raw) };
        let setting =
            Setting { nthreads: raw.nthreads, occupancy: raw.occupancy, i: raw.i, stream_k: raw.stream_k != 0 };
        let kernel = Kernel::from_repr(raw.kernel).unwrap_or(Kernel::Blas);
        let row = (kernel == Kernel::Mmq)
            .then_some((Row { fallback: raw.fallback != 0, j: raw.j, setting }, raw.shared_bytes));
        Launch { kernel, synchronizes: raw.synchronizes != 0, row, scratch_bytes: raw.scratch_bytes }
    }

    pub fn evict(self) {
        unsafe { (self.0.evict)() }
    }

    /// Runs on poisoned output, and compares the result with the reference.
    pub fn check(self, entry: Entry, turn: u32) -> (Launch, Comparison) {
        let mut comparison = Comparison::default();
        unsafe { (self.0.poison)() };
        let launch = self.run(entry, turn);
        unsafe { (self.0.compare)(turn as i32, &mut comparison) };
        (launch, comparison)
    }
}
