//! How large a worker may grow. It unloads neither our modules nor the kernels that BLAS loads on demand,
//! so only a new worker gives their memory back.

use std::time::Duration;

const USUAL_MIB: u64 = 720;

/// What a worker takes at this age, its successor would take again, so the allowance stays `HEADROOM_MIB` above it.
/// Otherwise a runtime with larger libraries than CUDA's would get a new worker for every task.
const YOUNG: Duration = Duration::from_secs(10);
const HEADROOM_MIB: u64 = 96;

pub struct Allowance {
    mib: u64,
}

impl Allowance {
    pub fn new() -> Allowance {
        Allowance { mib: USUAL_MIB }
    }

    /// Whether a worker of this age and size may go on.
    pub fn permits(&mut self, age: Duration, resident_mib: u64) -> bool {
        if age < YOUNG {
            self.mib = self.mib.max(resident_mib + HEADROOM_MIB);
        }
        resident_mib <= self.mib
    }
}

/// `None` for a process that has ended.
pub fn resident_mib(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers started and the largest size, over 600 tasks of a second each.
    fn sweep(libraries_mib: u64, mib_per_task: u64) -> (u32, u64) {
        let (mut allowance, mut workers, mut peak, mut age) = (Allowance::new(), 1, 0, 0);
        for _ in 0..600 {
            age += 1;
            let resident = libraries_mib + age * mib_per_task;
            peak = peak.max(resident);
            if !allowance.permits(Duration::from_secs(age), resident) {
                (workers, age) = (workers + 1, 0);
            }
        }
        (workers, peak)
    }

    #[test]
    fn a_growing_worker_is_replaced_and_a_steady_one_is_not() {
        assert_eq!(sweep(570, 2), (8, 722));
        assert_eq!(sweep(570, 0), (1, 570));
    }

    #[test]
    fn large_libraries_do_not_cost_a_worker_per_task() {
        assert_eq!(sweep(2000, 0), (1, 2000));
        assert_eq!(sweep(2000, 2), (11, 2116));
    }

    #[test]
    fn the_resident_size_counts_touched_memory() {
        let touched = std::hint::black_box(vec![1u8; 64 << 20]);
        assert!((64..1024).contains(&resident_mib(std::process::id()).unwrap()), "{}", touched.len());
    }
}
