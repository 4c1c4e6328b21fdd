//! Real candidates through the real compilers.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::support::*;

fn rows(ran: Ran) -> Vec<Value> {
    ran.json()["rows"].as_array().unwrap().clone()
}

#[test]
fn register_counts_come_from_the_code_object() {
    let rows =
        rows(tool("build --json --no-grid --arch gfx1100 --stock --types q4_K --model Llama-3-8B --ubatch 16,64,128"));
    let counts: Vec<String> = rows
        .iter()
        .map(|row| format!("{} {} {} {}", row["J"], row["registers"], row["spills"], row["shared_bytes"]))
        .collect();
    assert_eq!(counts, ["16 193 0 22080", "64 159 0 28928", "128 250 0 38400"]);
}

#[test]
fn candidates_compile_for_every_family() {
    for (arch, ty, cuda) in [
        ("gfx803", "q4_0", 13),
        ("gfx906", "q4_K", 13),
        ("gfx942", "q4_K", 13),
        ("gfx1030", "q6_K", 13),
        ("gfx1151", "q8_0", 13),
        ("gfx1201", "iq4_xs", 13),
        ("sm_61", "q4_K", 12),
        ("sm_70", "q8_0", 12),
        ("sm_75", "q2_K", 13),
        ("sm_120", "mxfp4", 13),
    ] {
        let setting = match arch {
            "gfx942" => "nthreads=256,I=64",
            _ => "nthreads=128,I=64",
        };
        let line = format!(
            "build --json --no-grid --arch {arch} --levers table --setting {setting} --shape type_a={ty},m=256,n=16,k=256"
        );
        let rows = rows(run(command(&line).env("CUDACXX", toolchains().join(format!("cuda-{cuda}/bin/nvcc")))));
        assert_eq!(rows.iter().filter(|row| row["J"] == 16).count(), 2, "{arch}: {rows:?}");
        assert!(rows.iter().all(|row| row["registers"].as_u64() > Some(24)), "{arch}: {rows:?}");
    }
}

#[test]
fn a_fused_row_is_found_in_its_module_on_a_tree_whose_kernel_has_fewer_arguments() {
    let line = "build --json --no-grid --arch sm_90 --levers fused --setting nthreads=128,I=64";
    let mut build = command(&format!("{line} --shape type_a=q4_K,m=256,n=32,k=256,glu=1 --llama-cpp"));
    let rows = rows(run(build.arg(tree(NEWER_TREE))));
    assert!(rows.iter().any(|row| row["fused"] == true && row["registers"].as_u64() > Some(24)), "{rows:?}");
}

#[test]
fn an_occupancy_is_built_only_if_its_cap_binds() {
    // Each row of a J is a compile of its own, and this GPU's shared memory leaves few of them.
    let rows = rows(tool("build --json --no-grid --arch sm_86 --levers table --shape type_a=q8_0,m=256,n=32,k=256"));
    let number = |row: &Value, key: &str| row[key].as_u64().unwrap();
    let tighter: Vec<&Value> = rows.iter().filter(|row| row["occupancy"] != 1).collect();
    assert!(!tighter.is_empty());
    for row in tighter {
        let loosest = rows
            .iter()
            .find(|other| other["occupancy"] == 1 && ["nthreads", "stream_k"].iter().all(|key| other[key] == row[key]))
            .unwrap();
        assert!(number(row, "registers") < number(loosest, "registers"), "{row}");
        assert!(number(row, "registers") * number(row, "nthreads") * number(row, "occupancy") <= 65536);
    }
}

#[test]
fn a_row_that_does_not_compile_is_recorded_and_the_others_are_built() {
    let rows = rows(tool(
        "build --json --no-grid --arch sm_90 --levers table --setting nthreads=1024,I=128 --shape type_a=q4_K,m=256,n=16,k=256",
    ));
    assert!(rows[0]["registers"].is_u64() && rows[1]["error"].as_str().unwrap().contains("bad nthreads"), "{rows:?}");
}

#[test]
fn a_copied_cache_needs_no_compiling_and_a_damaged_entry_is_built_again() {
    let folder = scratch();
    let build = |cache: &str| {
        rows(tool_in(
            &folder,
            &format!(
                "build --json --no-grid --arch gfx1030 --stock --shape type_a=q4_0,m=256,n=8,k=256 --cache '{cache}'"
            ),
        ))
    };
    let first = build("a");
    std::fs::rename(folder.path().join("a"), folder.path().join("b é")).unwrap();
    let module = walkdir::WalkDir::new(&folder)
        .into_iter()
        .flatten()
        .find(|entry| entry.path().extension().is_some_and(|end| end == "so"))
        .unwrap()
        .into_path();
    let written = || module.metadata().unwrap().modified().unwrap();
    let before = written();
    assert_eq!((build("b é"), written()), (first.clone(), before));

    let whole = std::fs::read(&module).unwrap().len();
    std::fs::write(&module, "torn").unwrap();
    assert_eq!(build("b é"), first);
    let sizes: Vec<usize> = std::fs::read_dir(module.parent().unwrap())
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().len() as usize)
        .collect();
    assert!(sizes.contains(&whole));
}

#[test]
fn the_harness_builds_with_nvcc_on_the_oldest_tree_which_stays_untouched() {
    let folder = checkout(OLD_TREE);
    let listing = || {
        walkdir::WalkDir::new(&folder)
            .sort_by_file_name()
            .into_iter()
            .map(|entry| entry.unwrap().metadata().unwrap().modified().unwrap())
            .collect::<Vec<_>>()
    };
    let before = listing();
    let line =
        "build --json --no-grid --arch sm_90 --llama-cpp . --harness --stock --shape type_a=q8_0,m=256,n=16,k=256";
    assert_eq!(rows(run(command(line).current_dir(&folder).envs(UNOPTIMIZED))).len(), 1);
    assert_eq!(listing(), before);
}

#[test]
fn a_compiler_is_looked_for_in_the_documented_order_and_a_missing_one_is_named_with_the_remedy() {
    let bare = |line: &str| {
        let mut command = command(line);
        for name in ["CUDACXX", "CUDA_PATH", "CUDA_HOME", "ROCM_PATH", "HIP_PATH", "HIPCXX", "HIP_CLANG_PATH"] {
            command.env_remove(name);
        }
        command.env("PATH", "");
        command
    };
    let [old, new, rocm] = ["cuda-12", "cuda-13", "rocm"].map(|name| toolchains().join(name));
    let finds = |command: &mut Command, root: &Path| has(&run(command).ok().out, &[&format!("({}/", root.display())]);
    finds(bare("doctor").env("PATH", old.join("bin")), &old);
    finds(bare("doctor").env("PATH", old.join("bin")).env("CUDA_HOME", &new), &new);
    finds(bare("doctor").env("CUDA_HOME", &new).env("CUDA_PATH", &old), &old);
    finds(bare("doctor").env("CUDA_PATH", &old).env("CUDACXX", new.join("bin/nvcc")), &new);
    finds(bare("doctor").env("HIP_PATH", &rocm), &rocm);

    // With nothing set, a toolkit in a usual place must be found, and a machine that has none must be told so.
    let first_with = |roots: Vec<PathBuf>, file: &str| roots.into_iter().find(|root| root.join(file).exists());
    match first_with(vec!["/usr/local/cuda".into(), "/opt/cuda".into()], "bin/nvcc") {
        Some(root) => finds(&mut bare("doctor"), &root),
        None => _ = run(&mut bare("build --arch sm_90")).fails(1, &["no CUDA compiler", "CUDACXX"]),
    }
    let in_opt = std::fs::read_dir("/opt").into_iter().flatten().flatten().map(|entry| entry.path());
    let roots = in_opt.filter(|path| path.to_string_lossy().starts_with("/opt/rocm")).chain(["/usr".into()]);
    match first_with(roots.collect(), "include/hip/hip_runtime.h") {
        Some(_) => assert!(!run(&mut bare("doctor")).ok().out.contains("install ROCm")),
        None => _ = run(&mut bare("build --arch gfx1100")).fails(1, &["no HIP compiler", "ROCM_PATH"]),
    }
}

#[test]
fn an_unfit_compiler_is_named_with_the_remedy() {
    run(command("build --arch sm_90").env("CUDACXX", "/nowhere/nvcc")).fails(1, &["CUDACXX names /nowhere/nvcc"]);
    run(command("build --arch gfx1100").env("HIPCXX", "/nowhere/clang")).fails(1, &["HIPCXX names /nowhere/clang"]);
    tool("build --arch sm_61").fails(1, &["cannot compile for sm_61", "CUDA 12"]);
}
