//! `mmq_config.rs` as an engine uses it. `toolchain` holds its answers against the C++.

use std::process::Command;

use mmq_tune::domain::{TableScope, Tuning};
use mmq_tune::emit::rust_table;
use mmq_tune::journal::Run;
use mmq_tune::levers::Patcher;
use mmq_tune::upstream::{Target, Tree};

use crate::support::*;

/// Compiles and runs `program` beside `table`.
pub fn run_with(table: &str, program: &str) -> Ran {
    let folder = scratch();
    std::fs::write(folder.path().join("mmq_config.rs"), table).unwrap();
    std::fs::write(folder.path().join("main.rs"), program).unwrap();
    run(Command::new("rustc").args(["-Dwarnings", "--edition=2021", "main.rs"]).current_dir(&folder)).ok();
    run(&mut Command::new(folder.path().join("main"))).ok()
}

fn stock_table(tree: &Tree, arch: &str) -> String {
    let arch = arch.parse().unwrap();
    let target = Target::new(tree, arch, arch.nominal_limits()).unwrap();
    let patcher = Patcher { tree, target: &target, tuning: &Tuning::new(), scope: TableScope::default() };
    rust_table::render(&[(patcher, &Run::open(&REPLAYED).unwrap().header)])
}

#[test]
fn each_gpu_takes_blas_where_upstream_does() {
    let program = r#"
        #[allow(dead_code)]
        mod mmq_config;
        use mmq_config::*;
        fn main() {
            for (n, experts, used) in [(1, 0, 0), (128, 0, 0), (129, 0, 0), (512, 63, 2), (512, 64, 2)] {
                let launch = launch(WeightType::Q6_K, Operation::MulMat, Shape { m: 4096, k: 4096, n, experts, used });
                print!("{} ", format!("{launch:?}").split('(').next().unwrap());
            }
        }"#;
    let tree = Tree::open(None).unwrap();
    assert_eq!(run_with(&stock_table(&tree, "gfx1100"), program).out, "Mmvq Mmq Blas ByExpert Mmq ");
    assert_eq!(run_with(&stock_table(&tree, "sm_121"), program).out, "Mmvq Mmq Mmq Mmq Mmq ");
}

#[test]
fn launch_code_that_cannot_be_followed_costs_only_the_typed_function() {
    let folder = bundled_checkout();
    edit(folder.path().join(CUDA_DIR).join("mmq.cuh"), "xy_tiling(nty, ntx, ntzw)", "xy_tiling(ntzw, ntx, nty)");
    let table = stock_table(&Tree::open(Some(folder.path())).unwrap(), "sm_90");
    has(&table, &["This tree has no `launch`", "block_nums_xy_tiling"]);
    let program = r#"#[allow(dead_code)] mod mmq_config; fn main() { print!("{}", mmq_config::ARCH); }"#;
    assert_eq!(run_with(&table, program).out, "sm_90");
}
