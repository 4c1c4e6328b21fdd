//! Gives freed memory back to the system.
//!
//! glibc gives each thread a heap of its own, which keeps the room of the most that it ever held. A sweep has over a
//! hundred threads, so that room adds up to tens of MiB.

/// Does nothing with another C library.
pub fn trim() {
    // SAFETY: it takes no pointer, and any thread may call it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::os::unix::fs::FileExt;

    use itertools::Itertools;

    /// The top bit of a page's entry says that it is in memory.
    fn is_resident(address: usize) -> bool {
        // SAFETY: it takes no pointer.
        let page = address as u64 / unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let mut entry = [0; 8];
        std::fs::File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, page * 8).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    }

    #[test]
    fn blocks_that_were_freed_between_others_leave_memory() {
        const BYTES: usize = 96 << 10;
        let (kept, freed): (Vec<_>, Vec<_>) = (0..50).map(|_| (vec![1u8; BYTES], vec![1u8; BYTES])).unzip();
        let middles = |blocks: &[Vec<u8>]| blocks.iter().map(|block| block.as_ptr().addr() + BYTES / 2).collect_vec();
        let resident = |addresses: &[usize]| addresses.iter().filter(|address| is_resident(**address)).count();
        let of_freed = middles(&freed);
        drop(freed);
        assert!(resident(&of_freed) > 25);
        super::trim();
        assert!(resident(&of_freed) < 25);
        assert_eq!(resident(&middles(&kept)), 50);
    }
}
