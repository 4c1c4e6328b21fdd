//! The structs of `kernels/abi.h`, which explains them.

use std::ffi::c_void;

use crate::domain::Numbers;

#[repr(C)]
pub struct Weights {
    pub ty: i32,
    pub gated: i32,
    pub m: i64,
    pub k: i64,
    pub experts: i64,
    pub heads: i64,
}

#[repr(C)]
pub struct Batch {
    pub n: i64,
    pub used: i64,
    pub shared: i32,
    pub outliers: i32,
    pub f32_precision: i32,
    pub has_sum: i32,
    pub has_scale: i32,
    pub routings: i32,
    pub ids: *const i32,
}

#[repr(i32)]
#[derive(Clone, Copy)]
pub enum Fusion {
    AsTheTableSays,
    Fused,
    Unfused,
}

/// A candidate with its modules loaded. They are never unloaded, so the pointers stay valid.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Choice {
    /// 0 leaves it to upstream.
    pub kernel: i32,
    pub fusion: Fusion,
    pub table: *mut c_void,
    pub row: *mut c_void,
    pub mmvq: *mut c_void,
    pub j: i32,
    pub numbers: Numbers,
}

#[repr(C)]
#[derive(Default)]
pub struct Launch {
    pub kernel: i32,
    pub synchronizes: i32,
    pub fused: i32,
    pub j: u32,
    pub fallback: i32,
    pub nthreads: u32,
    pub occupancy: u32,
    pub i: u32,
    pub stream_k: i32,
    pub shared_bytes: u32,
    pub numbers: Numbers,
    pub scratch_bytes: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    pub squared_error: f64,
    pub squared_reference: f64,
    pub largest_error: f64,
    pub not_finite: u64,
    pub stray_writes: u64,
}
