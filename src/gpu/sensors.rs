//! A GPU's clock and temperature, and whether anything is disturbing it.

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};

use super::sysfs;
use crate::domain::Reading;

/// This close to its critical temperature, in thousandths of a degree, a Radeon is about to throttle.
const THERMAL_MARGIN: u64 = 3000;

/// hwmon's names for the edge, the junction and the memory. An APU has only the first, and an MI300 lacks it.
const RADEON_SENSORS: [&str; 3] = ["temp1", "temp2", "temp3"];

/// In thousandths of a degree.
struct Temperature {
    now: u64,
    critical: Option<u64>,
}

impl Temperature {
    fn is_near_its_limit(&self) -> bool {
        self.critical.is_some_and(|critical| self.now + THERMAL_MARGIN >= critical)
    }
}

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

    fn radeon_temperatures(&self) -> impl Iterator<Item = Temperature> {
        RADEON_SENSORS.into_iter().filter_map(|sensor| {
            Some(Temperature {
                now: sysfs::hwmon(&self.pci, &format!("{sensor}_input"))?,
                // A limit that the driver does not know reads as 0.
                critical: sysfs::hwmon(&self.pci, &format!("{sensor}_crit")).filter(|limit| *limit > 0),
            })
        })
    }

    /// The clock, and the temperature of the hottest sensor.
    pub fn read(&self) -> Option<Reading> {
        Some(match self.nvidia() {
            Some(device) => Reading {
                mhz: device.clock_info(Clock::SM).ok()?,
                celsius: device.temperature(TemperatureSensor::Gpu).ok()?,
            },
            None => Reading {
                mhz: (sysfs::hwmon(&self.pci, "freq1_input")? / 1_000_000) as u32,
                celsius: (self.radeon_temperatures().map(|temperature| temperature.now).max()? / 1000) as u32,
            },
        })
    }

    /// The power cap is not a disturbance: a card under load runs at it.
    pub fn disturbance(&self) -> Option<&'static str> {
        let Some(device) = self.nvidia() else {
            return self
                .radeon_temperatures()
                .any(|temperature| temperature.is_near_its_limit())
                .then_some("the GPU was throttling");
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
