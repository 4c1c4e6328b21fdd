//! Which GPU a sweep takes, what its worker sees, and what it reads of the card.

use std::collections::BTreeSet;
use std::path::Path;

use super::amd::sweep;
use super::support::*;

/// A Ryzen's integrated GPU, then two Radeons.
const DESKTOP: (&str, &str) = ("TEST_HIP_DEVICES", "gfx1036i,gfx1100,gfx1100");

/// Writes a file of the `/sys` that `MMQ_TUNE_SYSFS=sys` stands for.
fn write_sysfs(folder: impl AsRef<Path>, path: &str, text: &str) {
    let path = folder.as_ref().join("sys").join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// Has the kernel run the test runtime's first GPU, as this architecture.
pub fn write_silicon(folder: impl AsRef<Path>, version: u32) {
    let properties = format!("gfx_target_version {version}\nlocation_id 256\ndomain 0\n");
    write_sysfs(folder, "class/kfd/kfd/topology/nodes/1/properties", &properties);
}

#[test]
fn a_radeon_beside_other_gpus_is_measured_whichever_variable_lists_them() {
    for (lists, flags, ordinal, index) in [
        ("", "", 1, 1),
        ("", "--device 2", 2, 2),
        ("HIP_VISIBLE_DEVICES=2,0", "", 0, 2),
        ("HIP_VISIBLE_DEVICES=0,0,GPU-2", "", 1, 2),
        ("CUDA_VISIBLE_DEVICES=0,2", "", 1, 2),
        ("HIP_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES=0,2", "", 1, 1),
        ("ROCR_VISIBLE_DEVICES=0,2", "", 1, 2),
        ("ROCR_VISIBLE_DEVICES=2,1,0 HIP_VISIBLE_DEVICES=2,0", "", 1, 2),
    ] {
        let folder = scratch();
        let lists = lists.split(' ').filter_map(|list| list.split_once('='));
        let environment: Vec<(&str, &str)> = lists.chain([DESKTOP]).collect();
        let ran = sweep(&folder, &format!("--arch gfx1100 --null-test {flags}"), &environment).ok();
        has(&ran.err, &[&format!("device {ordinal}: Test runtime gfx1100")]);
        let used: BTreeSet<u32> = read(folder.path().join("workers")).lines().flat_map(str::parse).collect();
        assert_eq!(used, [index].into(), "{environment:?}");
    }
}

#[test]
fn the_discrete_gpu_is_taken_and_a_wrong_arch_is_refused() {
    has(&sweep(scratch(), "--null-test", &[DESKTOP]).ok().err, &["device 1: Test runtime gfx1100"]);
    let refused = |flags: &str, words: &[&str]| sweep(scratch(), flags, &[DESKTOP]).fails(1, words);
    refused("--arch gfx1151", &["gfx1151 is wanted", "gfx1036, integrated", "gfx1100"]);
    refused("--arch gfx1100 --device 0", &["gfx1100 is wanted, but device 0"]);
    refused("--device 0,1", &["the chosen devices differ"]);
    refused("--device 7", &["no device 7"]);
    refused("--arch sm_90", &["sm_90 is wanted, but this machine has"]);
}

#[test]
fn a_device_that_reports_too_little_shared_memory_is_refused_in_those_words() {
    for bytes in ["28672", "1"] {
        let folder = scratch();
        sweep(&folder, "", &[("TEST_HIP_SHARED", bytes)])
            .fails(1, &[&format!("too little shared memory: {bytes} B a block"), "gfx1100 has 65536", "HIP 6.4"]);
        assert!(!folder.path().join("out").exists());
    }
}

#[test]
fn an_override_is_noted_within_a_generation_and_refused_across() {
    let folder = scratch();
    let environment = [("HSA_OVERRIDE_GFX_VERSION", "11.0.0"), ("MMQ_TUNE_SYSFS", "sys")];
    write_silicon(&folder, 110501);
    sweep(&folder, "", &environment).fails(1, &["HSA_OVERRIDE_GFX_VERSION makes this gfx1151 pass for a gfx1100"]);
    write_silicon(&folder, 110002);
    sweep(&folder, "--null-test", &environment).ok();
    has(&read(folder.path().join("out/report.md")), &["a gfx1102 under HSA"]);
}

/// Sensor 1 is the edge, 2 the junction and 3 the memory. Each has a temperature and a limit.
#[test]
fn each_sensor_is_held_against_its_own_limit() {
    for (sensors, hottest, throttles) in [
        (&[(1, 70, 100), (2, 109, 110), (3, 80, 108)][..], 109, true),
        (&[(1, 70, 100), (2, 90, 110), (3, 106, 108)], 106, true),
        (&[(1, 99, 100)], 99, true),
        (&[(1, 70, 100), (2, 102, 110), (3, 80, 108)], 102, false),
        (&[(2, 60, 0)], 60, false),
    ] {
        let folder = scratch();
        let write = |name: &str, value: u64| {
            write_sysfs(&folder, &format!("bus/pci/devices/0000:01:00.0/hwmon/hwmon3/{name}"), &format!("{value}\n"));
        };
        write("freq1_input", 2_400_000_000);
        for (sensor, celsius, limit) in sensors {
            write(&format!("temp{sensor}_input"), 1000 * celsius);
            write(&format!("temp{sensor}_crit"), 1000 * limit);
        }
        sweep(&folder, "--null-test", &[("MMQ_TUNE_SYSFS", "sys")]).ok();
        let report = read(folder.path().join("out/report.md"));
        has(&report, &[&format!("2400 to 2400 MHz, at up to {hottest} °C")]);
        assert_eq!(report.contains("the GPU was throttling"), throttles, "{sensors:?}");
    }
}
