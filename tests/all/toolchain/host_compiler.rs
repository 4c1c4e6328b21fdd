//! nvcc with the host compiler that `CUDAHOSTCXX` names, and with one that is too new for it.

use std::os::unix::fs::PermissionsExt;

use super::cuda::on_test_cuda;
use super::support::*;

#[test]
fn cudahostcxx_is_used_and_a_gcc_or_glibc_that_is_too_new_is_named_with_the_remedy() {
    let folder = scratch();
    let doctor = |flags: &str| {
        let wrapper = folder.path().join("my-g++");
        std::fs::write(&wrapper, format!("#!/bin/sh\nexec g++ {flags} \"$@\"\n")).unwrap();
        std::fs::set_permissions(&wrapper, std::fs::Permissions::from_mode(0o755)).unwrap();
        run(on_test_cuda(&folder, "doctor").env("MMQ_TUNE_SYSFS", "none").env("CUDAHOSTCXX", "./my-g++"))
    };
    doctor("").ok();
    doctor("-w -U__GNUC__ -D__GNUC__=99").fails(1, &["gcc is too new for nvcc", "install g++-15 and set CUDAHOSTCXX"]);

    // A header that declares one of CUDA's functions as a newer glibc does.
    std::fs::create_dir(folder.path().join("bits")).unwrap();
    let header = "#include_next <bits/mathcalls.h>\nextern double rsqrt(double) noexcept(true);\n";
    std::fs::write(folder.path().join("bits/mathcalls.h"), header).unwrap();
    doctor(&format!("-I{}", folder.path().display())).fails(1, &["glibc is too new for nvcc", "newer CUDA toolkit"]);

    run(command("build --arch sm_90 --types q4_K --stock").env("CUDAHOSTCXX", "nowhere"))
        .fails(1, &["CUDAHOSTCXX names nowhere"]);
}
