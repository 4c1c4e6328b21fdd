//! AMD's runtime, through hip-runtime-sys. Only calls whose signatures are the same in HIP 5, 6 and 7 are used.

use std::ffi::CStr;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail, ensure};
use hip_runtime_sys::{self as sys, hipError_t};

use super::devices::BuildProbe;
use super::runtime::{Handle, Runtime};
use super::{Device, Visibility};
use crate::upstream::{Arch, Limits, Vendor};

/// `hipEventDisableSystemFence`, which is newer than the bindings. Any other event writes the caches back and
/// invalidates them, which costs time and takes the activations out of L2.
const TIMING_ONLY_EVENT: u32 = 0x2000_0000;

pub struct Hip;

/// `mt_hip_device` of `kernels/hip_probe.cpp`.
#[repr(C)]
struct Properties {
    name: [u8; 256],
    arch: [u8; 256],
    pci: [u8; 32],
    memory_bytes: u64,
    l2_bytes: u64,
    compute_units: u32,
    shared_per_block: u32,
    integrated: u32,
}

fn check(call: &str, status: hipError_t) -> Result<()> {
    if status == hipError_t::hipSuccess {
        return Ok(());
    }
    // SAFETY: HIP returns a static string for any code.
    bail!("{call} failed: {}", unsafe { CStr::from_ptr(sys::hipGetErrorString(status)) }.to_string_lossy())
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn describe(probe: &libloading::Library, ordinal: i32, driver: &str) -> Result<Device> {
    // SAFETY: all zeros is a valid `Properties`, and the probe that we just built has this signature.
    let (status, found) = unsafe {
        let mut found: Properties = std::mem::zeroed();
        (probe.get::<unsafe extern "C" fn(i32, *mut Properties) -> i32>("mt_hip_probe")?(ordinal, &mut found), found)
    };
    ensure!(status == 0, "hipGetDeviceProperties failed on device {ordinal} with code {status}");
    let arch_name = text(&found.arch);
    let infinity_cache = arch_name.parse().map_or(0, Arch::infinity_cache_bytes);
    Ok(Device {
        ordinal: ordinal as u32,
        visibility: Visibility::only(Vendor::Amd, ordinal as u32),
        name: text(&found.name),
        arch_name,
        pci: text(&found.pci),
        driver: driver.to_owned(),
        memory_bytes: found.memory_bytes,
        bandwidth: None,
        integrated: found.integrated != 0,
        limits: Limits {
            sms: found.compute_units,
            shared_per_block: found.shared_per_block,
            shared_per_sm: found.shared_per_block,
            cache_bytes: found.l2_bytes + infinity_cache,
        },
    })
}

// SAFETY, for each block below: results are written to live locals, and the handles are alive and
// this runtime's, as `Runtime` requires of its caller.
impl Runtime for Hip {
    fn devices(&self, build_probe: BuildProbe) -> Result<Vec<Device>> {
        let (mut count, mut version) = (0, 0);
        let status = unsafe { sys::hipGetDeviceCount(&mut count) };
        ensure!(
            status != hipError_t::hipErrorNoDevice && (count > 0 || status != hipError_t::hipSuccess),
            "no AMD GPU: HIP sees no device; check `rocminfo`, your access to /dev/kfd (groups render and video), \
             and HIP_VISIBLE_DEVICES"
        );
        check("hipGetDeviceCount", status)?;
        check("hipRuntimeGetVersion", unsafe { sys::hipRuntimeGetVersion(&mut version) })?;
        let driver = format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100);

        let folder = crate::children::scratch()?;
        let probe = build_probe(folder.path())?;
        let probe = unsafe { libloading::Library::new(&probe) }
            .context("cannot load ROCm's runtime; install mmq-tune again if ROCm's major version has changed")?;
        (0..count).map(|ordinal| describe(&probe, ordinal, &driver)).collect()
    }

    fn select(&self, ordinal: i32) -> Result<()> {
        check("hipSetDevice", unsafe { sys::hipSetDevice(ordinal) })
    }

    fn synchronize(&self, stream: Handle) -> Result<()> {
        check("hipStreamSynchronize", unsafe { sys::hipStreamSynchronize(stream.0.cast()) })
    }

    fn create_event(&self) -> Result<Handle> {
        let mut event = null_mut();
        check("hipEventCreateWithFlags", unsafe { sys::hipEventCreateWithFlags(&mut event, TIMING_ONLY_EVENT) })?;
        Ok(Handle(event.cast()))
    }

    fn record(&self, event: Handle, stream: Handle) -> Result<()> {
        check("hipEventRecord", unsafe { sys::hipEventRecord(event.0.cast(), stream.0.cast()) })
    }

    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut ms = 0.0;
        check("hipEventElapsedTime", unsafe { sys::hipEventElapsedTime(&mut ms, start.0.cast(), end.0.cast()) })
            .map(|()| ms)
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        let relaxed = sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed;
        check("hipStreamBeginCapture", unsafe { sys::hipStreamBeginCapture(stream.0.cast(), relaxed) })
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (mut captured, mut executable) = (null_mut(), null_mut());
        unsafe {
            check("hipStreamEndCapture", sys::hipStreamEndCapture(stream.0.cast(), &mut captured))?;
            check(
                "hipGraphInstantiate",
                sys::hipGraphInstantiate(&mut executable, captured, null_mut(), null_mut(), 0),
            )?;
            check("hipGraphDestroy", sys::hipGraphDestroy(captured))?;
        }
        Ok(Handle(executable.cast()))
    }

    fn launch(&self, graph: Handle, stream: Handle) -> Result<()> {
        check("hipGraphLaunch", unsafe { sys::hipGraphLaunch(graph.0.cast(), stream.0.cast()) })
    }

    fn destroy(&self, graph: Handle) -> Result<()> {
        check("hipGraphExecDestroy", unsafe { sys::hipGraphExecDestroy(graph.0.cast()) })
    }
}
