//! A GPU's clock and temperature, and whether anything is disturbing it.

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};

use super::sysfs;
use crate::domain::Reading;

/// This close to its critical temperature, in thousandths of a degree, a Radeon is about to throttle.
const THERMAL_MARGIN: u64 = 3000;

pub struct Sensors {
    pci: String,
    nvml: Option<Nvml>,
}

pub fn nvidia_driver() -> Option<String> {
    Nvml::init().ok()?.sys_driver_version().ok()
}

impl Sensors {
    pub fn new(pci: &str) -> Sensors {
        Sensors { pci: pci.to_owned(), nvml: Nvml::init().ok() }
    }

    fn nvidia(&self) -> Option<nvml_wrapper::Device<'_>> {
        self.nvml.as_ref()?.device_by_pci_bus_id(self.pci.as_str()).ok()
    }

    pub fn read(&self) -> Option<Reading> {
        Some(match self.nvidia() {
            Some(device) => Reading {
                mhz: device.clock_info(Clock::SM).ok()?,
                celsius: device.temperature(TemperatureSensor::Gpu).ok()?,
            },
            None => Reading {
                mhz: (sysfs::hwmon(&self.pci, "freq1_input")? / 1_000_000) as u32,
                celsius: (sysfs::hwmon(&self.pci, "temp1_input")? / 1000) as u32,
            },
        })
    }

    /// The power cap is not a disturbance: a card under load runs at it.
    pub fn disturbance(&self) -> Option<&'static str> {
        let Some(device) = self.nvidia() else {
            let (now, critical) = (sysfs::hwmon(&self.pci, "temp1_input")?, sysfs::hwmon(&self.pci, "temp1_crit")?);
            return (now + THERMAL_MARGIN >= critical).then_some("the GPU was throttling");
        };
        let slowdowns =
            ThrottleReasons::HW_SLOWDOWN | ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        if device.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(slowdowns)) {
            return Some("the GPU was throttling");
        }
        device
            .running_compute_processes()
            .is_ok_and(|processes| processes.len() > 1)
            .then_some("another process was using the GPU")
    }
}
