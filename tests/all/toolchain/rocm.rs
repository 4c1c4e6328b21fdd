//! Which ROCm is used, where a machine has several.

use std::process::Command;

use super::amd::on_test_gpu;
use super::support::*;

#[test]
fn candidates_compile_with_rocm_7() {
    let line = "build --json --arch gfx1100 --levers table --no-grid --shape type_a=q4_K,m=256,n=16,k=256";
    let mut command = command(&format!("{line} --setting nthreads=64,I=32"));
    let built = run(command.env("ROCM_PATH", toolchains().join("rocm-7"))).json();
    has(built["compiler"].as_str().unwrap(), &["clang 22", "HIP 7."]);
    let rows = built["rows"].as_array().unwrap();
    assert!(rows.len() >= 2 && rows.iter().all(|row| row["registers"].as_u64() > Some(24)), "{rows:?}");
}

/// The compiler treats the folders of `CPLUS_INCLUDE_PATH` as it does `/usr/include`.
#[test]
fn a_distributions_headers_do_not_shadow_those_of_the_chosen_rocm() {
    let folder = scratch();
    let system = folder.path().join("include");
    for header in ["hip/hip_runtime.h", "hip/hip_runtime_api.h", "hip/hip_version.h", "hipblas/hipblas.h"] {
        std::fs::create_dir_all(system.join(header).parent().unwrap()).unwrap();
        std::fs::write(system.join(header), "#error the distribution's header\n").unwrap();
    }
    has(&run(on_test_gpu(&folder, "doctor", &[]).env("CPLUS_INCLUDE_PATH", system)).ok().out, &["Ready:"]);
}

/// Debian's packages are laid out so.
#[test]
fn the_device_libraries_may_lie_among_clangs_own_files() {
    let folder = scratch();
    let script = r#"
        set -e
        mkdir usr resources
        ln -s "$0/rocm/include" "$0/rocm/share" usr/
        ln -s "$0/clang/lib" usr/lib64
        ln -s "$("$0/clang/bin/clang++-19" -print-resource-dir)/include" "$0/clang/lib/amdgcn" resources/
        printf '#!/bin/sh\nexec "%s" -resource-dir "%s" "$@"' "$0/clang/bin/clang++-19" "$PWD/resources" >clang++
        chmod +x clang++
    "#;
    run(Command::new("bash").args(["-c", script]).arg(toolchains()).current_dir(&folder)).ok();
    let mut build = command("build --json --arch gfx1100 --stock --no-grid --shape type_a=q4_0,m=256,n=16,k=256");
    for (name, path) in [("ROCM_PATH", "usr"), ("HIPCXX", "clang++"), ("MMQ_TUNE_CACHE", "cache")] {
        build.env(name, folder.path().join(path));
    }
    assert!(run(&mut build).json()["rows"][0]["registers"].as_u64() > Some(24));
}

/// Links a program as the build script has ours linked, beside two ROCms that the loader does not know.
#[test]
fn the_binary_starts_with_the_rocm_that_hipconfig_names() {
    let folder = scratch();
    let script = r##"
        set -e
        for rocm in 'pip, é' variable; do
            mkdir -p "$rocm/lib"
            echo "const char * rocm = \"$rocm\";" | gcc -shared -fPIC -x c - -o "$rocm/lib/libruntime.so"
        done
        printf '#!/bin/sh\nprintf %%s "%s"' "$PWD/pip, é" >hipconfig
        chmod +x hipconfig
        echo "#[path = \"$0\"] mod rpath; fn main() { rpath::print_for_cargo() }" | rustc --edition 2024 - -o build-script
        mapfile -t flags < <(PATH=$PWD HIP_PATH=$PWD/variable ./build-script | sed -n 's/^cargo::rustc-link-arg=//p')
        echo 'extern const char * rocm; int puts(const char *); int main() { puts(rocm); }' |
            gcc -x c - -L'pip, é/lib' -lruntime "${flags[@]}" -o program
        ./program
    "##;
    let ran = run(Command::new("bash").args(["-c", script]).arg(repository("build/rpath.rs")).current_dir(&folder));
    assert_eq!(ran.ok().out, "pip, é\n");
}

/// In the bundled tree, the host code takes a gfx902 for GCN, and the device code does not know it.
#[test]
fn an_arch_that_the_trees_host_and_device_code_disagree_on_is_refused() {
    let build =
        |arch: &str| tool(&format!("build --arch {arch} --stock --no-grid --shape type_a=q4_0,m=256,n=16,k=256"));
    build("gfx902").fails(1, &["does not support gfx902", "config_gcn", "config_rdna2", "a newer llama.cpp"]);
    build("gfx1013").ok();
    build("gfx1037").fails(1, &["cannot compile for gfx1037: install a newer ROCm"]);
}
