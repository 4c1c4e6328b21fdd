//! A patch's cost to the build in words, for the terminal and the report.

use crate::journal::cost::PatchCost;

pub const COLUMNS: [&str; 3] = ["Kernels", "Compile time", "Library size"];

pub fn cells(PatchCost { stock, patched, .. }: &PatchCost) -> [String; 3] {
    [
        format!("{:+}", i64::from(patched.kernels) - i64::from(stock.kernels)),
        format!("{:+} s", (patched.seconds - stock.seconds).round() as i64),
        format!("{:+} KiB", (patched.bytes as i64 - stock.bytes as i64) / 1024),
    ]
}
