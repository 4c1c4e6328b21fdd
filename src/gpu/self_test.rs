//! The worker's side of `doctor`: takes the kernel of `kernels/self_test.cu` through each step that a candidate takes.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::RTLD_LOCAL;

use super::ONLY_DEVICE;
use super::protocol::SelfTest;
use super::runtime::{self, Handle, Stream};

/// As in `kernels/self_test.cu`.
const THREADS: usize = 256;
/// One from the host, and one from a graph.
const LAUNCHES: usize = 2;

fn check(error: *const c_char) -> Result<()> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the library returns null, or a static string of the runtime.
    bail!("{}", unsafe { CStr::from_ptr(error) }.to_string_lossy())
}

pub fn run(test: &SelfTest) -> Result<()> {
    // As in a sweep, the runtime has started before the library is loaded.
    let runtime = runtime::open(test.runtime)?;
    runtime.select(ONLY_DEVICE)?;
    let library = super::harness::open(&test.library, RTLD_LOCAL)?;
    // SAFETY: the types are those of self_test.cu, from which the library was built.
    let (start, launch, read) = unsafe {
        (
            *library.get::<extern "C" fn(&mut *mut c_void) -> *const c_char>("mt_test_start")?,
            *library.get::<extern "C" fn() -> *const c_char>("mt_test_launch")?,
            *library.get::<extern "C" fn(&mut [u32; THREADS]) -> *const c_char>("mt_test_read")?,
        )
    };

    let mut handle = null_mut();
    check(start(&mut handle)).context("cannot get a stream and memory")?;
    let mut stream = Stream::new(runtime, Handle(handle));
    check(launch()).context("cannot launch the kernel")?;

    let mut captured = Ok(());
    let graph = stream.capture(|| captured = check(launch()));
    let graph = captured.and(graph).context("cannot capture the kernel in a graph")?;
    stream.timed(|stream| stream.launch(graph)).context("cannot launch the graph")?;
    let ns = stream.collect().context("cannot time the graph")?;
    ensure!(ns.iter().all(|ns| *ns > 0.0), "the GPU's clock gave the kernel {ns:?} ns");

    let mut sums = [0; THREADS];
    check(read(&mut sums)).context("cannot read the kernel's result")?;
    let expected = (0..THREADS).rev().map(|thread| (LAUNCHES * thread * thread) as u32);
    let wrong = expected.zip(sums).filter(|(expected, sum)| expected != sum).count();
    ensure!(wrong == 0, "the kernel got {wrong} of {THREADS} values wrong");
    Ok(())
}
