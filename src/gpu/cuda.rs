//! NVIDIA's runtime, through cudarc. The driver is loaded when first needed.

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::result::{self, DriverError, device, event, graph, stream};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::devices::BuildProbe;
use super::runtime::{Handle, Runtime};
use super::{Device, Visibility};
use crate::upstream::{Limits, Vendor};

/// Exists only once the driver is loaded and initialized.
pub struct Cuda(());

impl Cuda {
    pub fn open() -> Result<Cuda> {
        // SAFETY: this only tries to load the driver's library.
        let present = unsafe { sys::is_culib_present() };
        ensure!(
            present,
            "no NVIDIA driver: libcuda.so.1 is not installed; install the driver, or try `mmq-tune sweep --replay`"
        );
        match result::init() {
            Ok(()) => Ok(Cuda(())),
            Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => {
                bail!("no NVIDIA GPU: the driver sees none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
            }
            Err(DriverError(code)) => {
                bail!("the NVIDIA driver does not start ({code:?}); check `nvidia-smi`, or reinstall the driver")
            }
        }
    }
}

fn describe(ordinal: i32) -> Result<Device> {
    let handle = device::get(ordinal)?;
    // SAFETY: the handle is the driver's own.
    let get = |attribute: Attribute| unsafe { device::get_attribute(handle, attribute) }.map(|value| value as u32);
    let mut version = 0;
    // SAFETY: as above, and the version is written to a live integer.
    let memory_bytes = unsafe {
        sys::cuDriverGetVersion(&mut version).result()?;
        device::total_mem(handle)? as u64
    };
    let cuda = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    let (major, minor) = (
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    );
    let (domain, bus, slot) = (
        get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        get(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
    );
    let kilohertz = get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
    let bus_bits = get(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
    // The memory moves data on both edges of its clock.
    let bandwidth = (2 * u64::from(kilohertz) * u64::from(bus_bits / 8) / 1_000_000) as u32;
    Ok(Device {
        ordinal: ordinal as u32,
        visibility: Visibility::only(Vendor::Nvidia, ordinal as u32),
        name: device::get_name(handle)?,
        arch_name: format!("sm_{major}{minor}"),
        pci: format!("{domain:04x}:{bus:02x}:{slot:02x}.0"),
        driver: super::sensors::nvidia_driver().map_or(cuda.clone(), |driver| format!("{driver} ({cuda})")),
        memory_bytes,
        bandwidth: (bandwidth > 0).then_some(bandwidth),
        integrated: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        limits: Limits {
            sms: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_per_block: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            shared_per_sm: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            cache_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
        },
    })
}

// SAFETY, for each block below: the handles are alive and this driver's, as `Runtime` requires of its caller.
impl Runtime for Cuda {
    fn devices(&self, _: BuildProbe) -> Result<Vec<Device>> {
        (0..device::get_count()?)
            .map(|ordinal| describe(ordinal).with_context(|| format!("cannot read device {ordinal}")))
            .collect()
    }

    fn select(&self, ordinal: i32) -> Result<()> {
        let handle = device::get(ordinal)?;
        Ok(unsafe { result::ctx::set_current(result::primary_ctx::retain(handle)?) }?)
    }

    fn synchronize(&self, stream: Handle) -> Result<()> {
        Ok(unsafe { stream::synchronize(stream.0.cast()) }?)
    }

    fn create_event(&self) -> Result<Handle> {
        Ok(Handle(event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?.cast()))
    }

    fn record(&self, event: Handle, stream: Handle) -> Result<()> {
        Ok(unsafe { event::record(event.0.cast(), stream.0.cast()) }?)
    }

    fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32> {
        Ok(unsafe { event::elapsed(start.0.cast(), end.0.cast()) }?)
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        Ok(unsafe { stream::begin_capture(stream.0.cast(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED) }?)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        unsafe {
            let captured = stream::end_capture(stream.0.cast())?;
            let executable = graph::instantiate(captured, sys::CUgraphInstantiate_flags(0))?;
            graph::destroy(captured)?;
            Ok(Handle(executable.cast()))
        }
    }

    fn launch(&self, graph: Handle, stream: Handle) -> Result<()> {
        Ok(unsafe { graph::launch(graph.0.cast(), stream.0.cast()) }?)
    }

    fn destroy(&self, graph: Handle) -> Result<()> {
        Ok(unsafe { graph::exec_destroy(graph.0.cast()) }?)
    }
}
