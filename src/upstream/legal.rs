//! Which rows are legal. Upstream's `static_assert`s accept rows that give wrong output or crash.

use itertools::iproduct;

use super::target::TypeRows;
use super::{Arch, Target, Vendor};
use crate::domain::{MAX_J, QuantType, Row, Rows, Setting, StreamK};

pub const MAX_OCCUPANCY: u32 = 8;

/// The requirements that `row` breaks on `arch`.
pub fn faults(arch: Arch, matrix_cores: bool, ty: QuantType, row: Row) -> Vec<String> {
    let Row { fallback, j, setting: Setting { nthreads, occupancy, i, .. } } = row;
    let warp = arch.warp_size();
    let warps = nthreads / warp;
    let mut faults = Vec::new();
    let mut require =
        |holds: bool, requirement: std::fmt::Arguments| faults.extend((!holds).then(|| requirement.to_string()));

    require(nthreads.is_multiple_of(warp), format_args!("nthreads must be a multiple of the warp size, {warp}"));
    require(warps >= 2 && nthreads <= 512, format_args!("nthreads must be from two warps ({}) to 512", 2 * warp));
    require(occupancy <= MAX_OCCUPANCY, format_args!("occupancy must be at most {MAX_OCCUPANCY}"));
    require(i.is_multiple_of(32), format_args!("I must be a multiple of 32"));
    require(j.is_multiple_of(8) && j <= MAX_J, format_args!("J must be a multiple of 8, at most {MAX_J}"));
    require(j >= warps, format_args!("J must be at least the {warps} warps"));
    require(fallback || 128u32.is_multiple_of(i), format_args!("without fallback, I must divide 128"));
    if matrix_cores {
        require(
            i == 16 * warps,
            format_args!("on matrix cores, I must be 16 per warp: {} for {nthreads} threads", 16 * warps),
        );
        require(
            arch.vendor() != Vendor::Amd || j.is_multiple_of(16),
            format_args!("on AMD matrix cores, J must be a multiple of 16"),
        );
    } else {
        let rows_per_pass = nthreads / threads_per_row(ty);
        require(j.is_multiple_of(warps), format_args!("with dp4a, J must be a multiple of the {warps} warps"));
        require(i.is_multiple_of(warp), format_args!("with dp4a, I must be a multiple of the warp size, {warp}"));
        require(
            i.is_multiple_of(rows_per_pass),
            format_args!("with dp4a, I must be a multiple of the {rows_per_pass} rows loaded at once"),
        );
    }
    if row.setting.splits_k() {
        require(warps.is_multiple_of(2), format_args!("stream-k needs an even number of warps"));
        require(i.is_multiple_of(warp), format_args!("with stream-k, I must be a multiple of the warp size, {warp}"));
        require(
            j.is_multiple_of(warps / 2),
            format_args!("with stream-k, J must be a multiple of half the {warps} warps"),
        );
    }
    faults
}

/// The fewest threads that share a weight row in the dp4a tile loaders.
fn threads_per_row(ty: QuantType) -> u32 {
    match ty.name() {
        "q3_K" | "nvfp4" => 4,
        "q2_K" => 16,
        "q4_K" | "q5_K" | "q6_K" => 32,
        _ => 8,
    }
}

pub fn is_legal(target: &Target, ty: QuantType, row: Row) -> bool {
    faults(target.arch, target.matrix_cores, ty, row).is_empty()
}

/// Whether `row` is also legal on the other generations that the same table serves.
pub fn is_legal_in_family(target: &Target, ty: QuantType, row: Row) -> bool {
    target.shared_with.iter().all(|(arch, matrix_cores)| faults(*arch, *matrix_cores, ty, row).is_empty())
}

/// The shared memory, in KiB, that one row of each type must fit, with fallback and without: the 48 that upstream
/// asks of a device. Q2_K's stock tile of 128 rows is larger by itself, and serves only devices with 64.
pub fn portable_kib(of_type: &TypeRows) -> u32 {
    let stock_tile = Setting { nthreads: 256, occupancy: 1, i: 128, stream_k: StreamK::Off };
    if of_type.shared_bytes(16, stock_tile) > 48 << 10 { 64 } else { 48 }
}

pub fn has_portable_row(of_type: &TypeRows, rows: &Rows) -> bool {
    rows.iter().any(|(j, setting)| of_type.shared_bytes(*j, *setting) <= portable_kib(of_type) << 10)
}

/// The legal settings for a key that fit the device, at occupancy 1.
///
/// Threads and I are powers of two: the tile loaders step through I in such strides.
pub fn geometries(target: &Target, ty: QuantType, fallback: bool, j: u32) -> Vec<Setting> {
    iproduct!([64, 128, 256, 512], [32, 64, 128, 256], [StreamK::Off, StreamK::On])
        .map(|(nthreads, i, stream_k)| Setting { nthreads, occupancy: 1, i, stream_k })
        .filter(|&setting| is_legal(target, ty, Row { fallback, j, setting }) && target.fits(ty, j, setting))
        .collect()
}

/// The higher occupancies that can change `row`'s code, given the registers that it takes at occupancy 1.
///
/// The others leave a cap that cannot bind, repeat a cap, leave no room beside the accumulators, or ask
/// for more blocks than shared memory holds.
pub fn binding_occupancies(target: &Target, ty: QuantType, row: Row, registers: u32) -> Vec<u32> {
    let Setting { nthreads, i, .. } = row.setting;
    let accumulators = i * row.j / nthreads;
    let blocks = match target.arch.vendor() {
        Vendor::Nvidia => target.limits.shared_per_sm / target.shared_bytes(ty, row.j, row.setting).max(1),
        Vendor::Amd => MAX_OCCUPANCY,
    };
    let mut last_cap = registers;
    let binds = |occupancy: &u32| match target.arch.register_cap(nthreads, *occupancy) {
        Some(cap) if cap < last_cap && cap > accumulators => {
            last_cap = cap;
            true
        }
        _ => false,
    };
    (2..=blocks.min(MAX_OCCUPANCY)).filter(binds).collect()
}
