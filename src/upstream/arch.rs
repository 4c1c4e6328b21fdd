//! GPU architectures: their names, generations and hardware limits.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::cpp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// One compiler target, such as `sm_90` or `gfx1100`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Arch {
    vendor: Vendor,
    /// The digits of the name: decimal for NVIDIA, hexadecimal for AMD.
    number: u32,
    /// Architectures of one generation share a result. The name is that of its table, if it has one.
    generation: &'static str,
    shared_kib_per_block: u32,
    shared_kib_per_sm: u32,
    /// NVIDIA: resident threads per SM. AMD: vector registers per SIMD lane.
    capacity: u32,
    infinity_cache_mib: u32,
}

/// The limits of a device that decide which rows can run and how they are timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub sms: u32,
    pub shared_per_block: u32,
    pub shared_per_sm: u32,
    /// The last-level cache, Infinity Cache included.
    pub cache_bytes: u64,
}

const fn sm(number: u32, generation: &'static str, block: u32, per_sm: u32, threads: u32) -> Arch {
    Arch {
        vendor: Vendor::Nvidia,
        number,
        generation,
        shared_kib_per_block: block,
        shared_kib_per_sm: per_sm,
        capacity: threads,
        infinity_cache_mib: 0,
    }
}

const fn gfx(number: u32, generation: &'static str, registers: u32, infinity_cache_mib: u32) -> Arch {
    let shared = if number == 0x950 { 160 } else { 64 };
    Arch { vendor: Vendor::Amd, infinity_cache_mib, ..sm(number, generation, shared, shared, registers) }
}

/// The architectures whose hardware we know; [`Arch::new`] also takes others.
/// Where the cards of one architecture differ in Infinity Cache, the largest is listed.
pub const ALL: &[Arch] = &[
    sm(60, "pascal-older", 48, 64, 2048),
    sm(61, "pascal-dp4a", 48, 96, 2048),
    sm(62, "pascal-dp4a", 48, 64, 2048),
    sm(70, "volta", 96, 96, 2048),
    sm(72, "xavier", 96, 96, 2048),
    sm(75, "turing", 64, 64, 1024),
    sm(80, "ampere-sm80", 163, 164, 2048),
    sm(86, "ampere-sm86", 99, 100, 1536),
    sm(87, "orin", 163, 164, 1536),
    sm(89, "ada", 99, 100, 1536),
    sm(90, "hopper", 227, 228, 2048),
    sm(100, "blackwell-sm100", 227, 228, 2048),
    sm(103, "blackwell-sm103", 227, 228, 2048),
    sm(110, "thor", 227, 228, 1536),
    sm(120, "blackwell", 99, 100, 1536),
    sm(121, "blackwell", 99, 100, 1536),
    gfx(0x803, "gcn4", 256, 0),
    gfx(0x900, "vega10", 256, 0),
    gfx(0x906, "vega20", 256, 0),
    gfx(0x908, "cdna1", 256, 0),
    gfx(0x909, "vega-apu", 256, 0),
    gfx(0x90a, "cdna2", 512, 0),
    gfx(0x90c, "vega-apu", 256, 0),
    gfx(0x942, "cdna3", 512, 256),
    gfx(0x950, "cdna4", 512, 256),
    gfx(0x1010, "rdna1", 1024, 0),
    gfx(0x1011, "rdna1", 1024, 0),
    gfx(0x1012, "rdna1", 1024, 0),
    gfx(0x1013, "rdna1", 1024, 0),
    gfx(0x1030, "rdna2", 1024, 128),
    gfx(0x1031, "rdna2", 1024, 96),
    gfx(0x1032, "rdna2", 1024, 32),
    gfx(0x1033, "rdna2", 1024, 0),
    gfx(0x1034, "rdna2", 1024, 16),
    gfx(0x1035, "rdna2", 1024, 0),
    gfx(0x1036, "rdna2", 1024, 0),
    gfx(0x1037, "rdna2", 1024, 0),
    gfx(0x1100, "rdna3", 1536, 96),
    gfx(0x1101, "rdna3", 1536, 64),
    gfx(0x1102, "rdna3", 1024, 32),
    gfx(0x1103, "rdna3", 1024, 0),
    gfx(0x1150, "rdna3-5", 1024, 0),
    gfx(0x1151, "rdna3-5", 1536, 32),
    gfx(0x1152, "rdna3-5", 1024, 0),
    gfx(0x1153, "rdna3-5", 1024, 0),
    gfx(0x1170, "rdna4-m", 1024, 0),
    gfx(0x1171, "rdna4-m", 1024, 0),
    gfx(0x1200, "rdna4", 1536, 32),
    gfx(0x1201, "rdna4", 1536, 64),
];

impl Arch {
    /// One that is not in [`ALL`] gets the limits of the nearest that is, and the largest cache of any.
    /// Which table it reads is for the tree's code to say, as for all others.
    pub(super) fn new(vendor: Vendor, number: u32) -> Arch {
        let of_vendor = || ALL.iter().copied().filter(|arch| arch.vendor == vendor);
        let nearest = of_vendor().min_by_key(|arch| arch.number.abs_diff(number)).unwrap_or(ALL[0]);
        if nearest.number == number {
            return nearest;
        }
        let infinity_cache_mib = of_vendor().map(|arch| arch.infinity_cache_mib).max().unwrap_or(0);
        let unlisted = Arch { number, infinity_cache_mib, ..nearest };
        // Where names that differ only in their last digit have been one generation, a new one joins it.
        // Any other is a generation of its own, so that its patches reach no other GPU.
        let series = of_vendor().filter(|arch| arch.series() == unlisted.series()).collect_vec();
        let generation = match series.iter().map(|arch| arch.generation).all_equal_value() {
            Ok(generation) if series.len() > 1 => generation,
            _ => unlisted.to_string().replace('_', "").leak(),
        };
        Arch { generation, ..unlisted }
    }

    /// Its number without the last digit.
    fn series(self) -> u32 {
        self.number / if self.vendor == Vendor::Amd { 16 } else { 10 }
    }

    pub fn vendor(self) -> Vendor {
        self.vendor
    }

    pub fn generation(self) -> &'static str {
        self.generation
    }

    /// ggml's number for this architecture.
    pub fn cc(self) -> i64 {
        match self.vendor {
            Vendor::Nvidia => i64::from(self.number) * 10,
            Vendor::Amd => 0x100_0000 + i64::from(self.number),
        }
    }

    pub fn warp_size(self) -> u32 {
        if self.vendor == Vendor::Amd && self.number < 0x1000 { 64 } else { 32 }
    }

    /// [`Limits::sms`] as the vendor's data sheets count. On RDNA, HIP and so ggml count pairs of CUs.
    pub fn describe_sms(self, sms: u32) -> String {
        match (self.vendor, self.number) {
            (Vendor::Nvidia, _) => format!("{sms} SMs"),
            (Vendor::Amd, 0x1000..0x1250) => format!("{} CUs", 2 * u64::from(sms)),
            (Vendor::Amd, _) => format!("{sms} CUs"),
        }
    }

    pub fn infinity_cache_bytes(self) -> u64 {
        u64::from(self.infinity_cache_mib) << 20
    }

    /// Limits to plan with when no device is at hand. The SM count is that of a large card.
    pub fn nominal_limits(self) -> Limits {
        Limits {
            sms: 128,
            shared_per_block: self.shared_kib_per_block << 10,
            shared_per_sm: self.shared_kib_per_sm << 10,
            cache_bytes: self.infinity_cache_bytes(),
        }
    }

    /// The registers per thread that `occupancy` leaves, or `None` if the hardware cannot reach it.
    /// Occupancy counts blocks per SM in CUDA and waves per SIMD in HIP.
    pub fn register_cap(self, nthreads: u32, occupancy: u32) -> Option<u32> {
        match self.vendor {
            // Each quarter of an SM has 512 registers per lane for its share of the warps.
            Vendor::Nvidia => (nthreads * occupancy <= self.capacity)
                .then(|| (512 / (nthreads * occupancy).div_ceil(128) / 8 * 8).min(255)),
            Vendor::Amd => {
                let (granule, most) = match self.capacity {
                    256 => (4, 256),
                    512 => (8, 512),
                    1024 => (16, 256),
                    _ => (24, 256),
                };
                Some((self.capacity / occupancy / granule * granule).min(most))
            }
        }
    }

    /// The architectures of this one's generation, itself included.
    pub fn siblings(self) -> impl Iterator<Item = Arch> {
        let listed = ALL.iter().copied().filter(move |other| other.generation == self.generation);
        listed.chain((!ALL.contains(&self)).then_some(self))
    }

    /// A C++ test of `cc` that holds on this generation alone, and only while it runs code that was compiled for it.
    pub fn host_test(self) -> String {
        match self.vendor {
            Vendor::Nvidia => format!("{} && ggml_cuda_highest_compiled_arch(cc) == cc", self.generation_test()),
            Vendor::Amd => self.generation_test(),
        }
    }

    /// The same, whatever code it runs.
    pub fn generation_test(self) -> String {
        match self.generation {
            "hopper" => "cc == GGML_CUDA_CC_HOPPER".into(),
            "rdna2" => "GGML_CUDA_CC_IS_RDNA2(cc)".into(),
            "rdna3" => "GGML_CUDA_CC_IS_RDNA3_0(cc)".into(),
            "rdna3-5" => "GGML_CUDA_CC_IS_RDNA3_5(cc)".into(),
            "rdna4" => "GGML_CUDA_CC_IS_RDNA4(cc)".into(),
            _ => self.any_sibling(|arch| match arch.vendor {
                Vendor::Nvidia => format!("cc == {}", arch.cc()),
                Vendor::Amd => format!("cc == GGML_CUDA_CC_OFFSET_AMD + {:#x}", arch.number),
            }),
        }
    }

    /// The first architecture of the generation for which [`Arch::generation_test`] is `test`, spacing aside.
    pub fn of_generation_test(test: &str) -> Option<Arch> {
        let last_word = test.trim_end_matches(')').rsplit([' ', '=', '+']).next()?;
        let unlisted = match last_word.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok().map(|number| Arch::new(Vendor::Amd, number)),
            None => last_word.parse().ok().map(|cc: u32| Arch::new(Vendor::Nvidia, cc / 10)),
        };
        ALL.iter().copied().chain(unlisted).find(|arch| cpp::is_same_code(&arch.generation_test(), test))
    }

    /// The first architecture of the generation with this name.
    pub fn of_generation(name: &str) -> Option<Arch> {
        let unlisted = name.replace("sm", "sm_").parse().ok();
        ALL.iter().copied().chain(unlisted).find(|arch| arch.generation == name)
    }

    /// A C++ test of `cc` that holds where the device runs code built under [`Arch::device_test`].
    /// It must stand under [`Arch::build_macro`], without which CUDA's host code only guesses.
    pub fn compiled_test(self) -> String {
        match self.vendor {
            Vendor::Amd => self.host_test(),
            Vendor::Nvidia => {
                let test =
                    self.any_sibling(|arch| format!("ggml_cuda_highest_compiled_arch(cc) == {}", arch.c_number()));
                format!("GGML_CUDA_CC_IS_NVIDIA(cc) && {test}")
            }
        }
    }

    /// A preprocessor test that holds in device code for this generation alone.
    pub fn device_test(self) -> String {
        match (self.vendor, self.generation) {
            (Vendor::Nvidia, _) => {
                let test = self.any_sibling(|arch| format!("__CUDA_ARCH__ == {}", arch.c_number()));
                format!("defined(__CUDA_ARCH_LIST__) && {test}")
            }
            (_, "rdna3") => "defined(RDNA3) && !defined(RDNA3_5)".into(),
            (_, "rdna3-5") => "defined(RDNA3_5)".into(),
            (_, "rdna4") => "defined(RDNA4)".into(),
            _ => self.any_sibling(|arch| format!("defined(__{arch}__)")),
        }
    }

    /// A macro that only this vendor's compiler defines.
    pub fn build_macro(self) -> &'static str {
        if self.vendor == Vendor::Amd { "GGML_USE_HIP" } else { "__CUDA_ARCH_LIST__" }
    }

    /// Under [`Arch::build_macro`], a constant test of whether the build has code for this generation. HIP's host code
    /// cannot see the architectures, so it has none.
    pub fn build_test(self) -> Option<String> {
        let has_arch = |arch: Arch| format!("ggml_cuda_has_arch({})", arch.c_number());
        (self.vendor == Vendor::Nvidia).then(|| self.any_sibling(has_arch))
    }

    fn c_number(self) -> String {
        if self.generation == "hopper" { "GGML_CUDA_CC_HOPPER".into() } else { self.cc().to_string() }
    }

    fn any_sibling(self, test: impl Fn(Arch) -> String) -> String {
        let joined = self.siblings().map(test).join(" || ");
        if self.siblings().count() > 1 { format!("({joined})") } else { joined }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vendor {
            Vendor::Nvidia => f.pad(&format!("sm_{}", self.number)),
            Vendor::Amd => f.pad(&format!("gfx{:x}", self.number)),
        }
    }
}
