//! How large a worker may grow. It unloads neither our modules nor the kernels that BLAS loads on demand,
//! so only a new worker gives their memory back.

use std::time::Duration;

/// For the tuner and a worker. The tuner grows with each type's samples, and one task may add tens of MiB to the worker.
const TOGETHER_MIB: u64 = 880;

/// What a worker takes at this age, its successor would take again, so it may always grow `HEADROOM_MIB` past that.
/// Otherwise a runtime with larger libraries than CUDA's would get a new worker for every task.
const YOUNG: Duration = Duration::from_secs(10);
const HEADROOM_MIB: u64 = 48;

/// Resident sizes.
#[derive(Clone, Copy)]
pub struct Sizes {
    tuner_mib: u64,
    worker_mib: u64,
}

impl Sizes {
    /// `None` if the worker has ended.
    pub fn now(worker: u32) -> Option<Sizes> {
        Some(Sizes { tuner_mib: resident_mib(std::process::id())?, worker_mib: resident_mib(worker)? })
    }
}

/// Of one worker.
#[derive(Default)]
pub struct Allowance {
    /// Its size when it was last young or, if it was slow to start, after its first task.
    young_mib: Option<u64>,
}

impl Allowance {
    /// Whether the worker may go on.
    pub fn permits(&mut self, age: Duration, Sizes { tuner_mib, worker_mib }: Sizes) -> bool {
        let young_mib = self.young_mib.filter(|_| age >= YOUNG).unwrap_or(worker_mib);
        self.young_mib = Some(young_mib);
        tuner_mib + worker_mib <= TOGETHER_MIB || worker_mib <= young_mib + HEADROOM_MIB
    }
}

fn resident_mib(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers started and the largest size together with the tuner, over 600 tasks of a second each.
    fn sweep(tuner_mib: u64, libraries_mib: u64, mib_per_task: u64) -> (u32, u64) {
        let (mut allowance, mut workers, mut peak, mut age) = (Allowance::default(), 1, 0, 0);
        for _ in 0..600 {
            age += 1;
            let worker_mib = libraries_mib + age * mib_per_task;
            peak = peak.max(tuner_mib + worker_mib);
            if !allowance.permits(Duration::from_secs(age), Sizes { tuner_mib, worker_mib }) {
                (allowance, workers, age) = (Allowance::default(), workers + 1, 0);
            }
        }
        (workers, peak)
    }

    #[test]
    fn a_growing_worker_is_replaced_and_a_steady_one_is_not() {
        assert_eq!(sweep(100, 570, 2), (6, 882));
        assert_eq!(sweep(100, 570, 0), (1, 670));
    }

    #[test]
    fn a_larger_tuner_leaves_less_to_its_worker() {
        assert_eq!(sweep(230, 570, 2), (15, 882));
    }

    #[test]
    fn large_libraries_do_not_cost_a_worker_per_task() {
        assert_eq!(sweep(100, 2000, 0), (1, 2100));
        assert_eq!(sweep(100, 2000, 2), (18, 2168));
    }

    #[test]
    fn a_large_worker_that_was_slow_to_start_goes_on() {
        assert!(Allowance::default().permits(3 * YOUNG, Sizes { tuner_mib: 100, worker_mib: 2000 }));
    }

    #[test]
    fn the_resident_size_counts_touched_memory() {
        let touched = std::hint::black_box(vec![1u8; 64 << 20]);
        assert!((64..1024).contains(&resident_mib(std::process::id()).unwrap()), "{}", touched.len());
    }
}
