//! The commands: arguments in, a library call, words out.

mod apply;
mod build;
mod cache;
mod check;
mod compare;
mod cost;
mod doctor;
mod emit;
mod manual;
mod merge;
mod optimize;
mod plan;
mod refine;
mod sweep;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::sweep::Options;
use crate::upstream::Arch;

const LONG_VERSION: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    "\n\nThis program embeds sources of llama.cpp, under this licence:\n\n",
    include_str!(concat!(env!("OUT_DIR"), "/llama-cpp-license.txt"))
);

/// Autotunes llama.cpp's quantized matmul (MMQ) GPU kernels, and writes tables, patches and a report.
#[derive(Parser)]
#[command(version, long_version = LONG_VERSION, max_term_width = 120, after_help = "Exit codes: 0 done, 1 failed or faults found, 2 bad usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Tune for your command line of llama-server, build llama.cpp with what gains, and install it
    #[command(
        after_help = "Examples:\n  mmq-tune optimize --model model.gguf --prefix ~/llama\n  mmq-tune optimize --prefix ~/llama -- llama-server -m model.gguf -c 65536 -np 4\n  mmq-tune optimize --prefix ~/llama --update"
    )]
    Optimize(crate::optimize::Options),
    /// Build, check and time candidates on this GPU, then decide and write the outputs
    #[command(
        after_help = "Examples:\n  mmq-tune sweep --arch gfx1100 --llama-cpp ~/llama.cpp\n  mmq-tune sweep --replay"
    )]
    Sweep(Options),
    /// List a sweep's points, rows, candidates and expected time, with no GPU
    #[command(after_help = "Example:\n  mmq-tune plan --arch gfx1100 --model model.gguf")]
    Plan(plan::Arguments),
    /// Compile a sweep's candidates into the cache and list their registers, with no GPU
    #[command(after_help = "Example:\n  mmq-tune build --arch gfx1100 --types q4_K --stock")]
    Build(build::Arguments),
    /// Find rows that are illegal, duplicated or missing in a tree's tables, and say which levers work on it
    #[command(after_help = "Example:\n  mmq-tune check --llama-cpp ~/llama.cpp")]
    Check(check::Arguments),
    /// Decide and write again from a run's journal, with other thresholds or levers
    #[command(
        after_help = "Example:\n  mmq-tune sweep --replay --types q4_K --out run\n  mmq-tune emit run --levers dispatch --out dispatch-only"
    )]
    Emit(emit::Arguments),
    /// Join the shards of a sweep, or the runs of several cards, and decide for them all
    #[command(
        after_help = "Examples:\n  mmq-tune merge generated/sm_90-shard-* --out generated/sm_90\n  mmq-tune merge 7900xtx 7800xt --out rdna3"
    )]
    Merge(merge::Arguments),
    /// Put a run's patches into a checkout, all or nothing, or take them out again
    #[command(after_help = "Example:\n  mmq-tune apply run --llama-cpp ~/llama.cpp --only table,moe")]
    Apply(apply::Arguments),
    /// Tune attention, other kernels or your own knobs on whole models, on top of a sweep
    #[command(
        after_help = "Examples:\n  mmq-tune refine run --model model.gguf\n  mmq-tune refine run --model Qwen3.6-35B-A3B --layers 8 --knobs knobs.toml"
    )]
    Refine(crate::refine::Options),
    /// Build llama.cpp stock and patched, and compare their logits and tokens per second
    #[command(after_help = "Example:\n  mmq-tune verify run --model model.gguf --model Qwen3-30B-A3B --layers 24")]
    Verify(crate::verify::Options),
    /// Add each patch's kernels, compile time and library size to a run's report, with no GPU
    #[command(after_help = "Example:\n  mmq-tune cost run")]
    Cost(cost::Arguments),
    /// Print the speedup table of two outputs of llama-bench, llama-batched-bench, llama-sweep-bench or test-backend-ops
    #[command(after_help = "Example:\n  mmq-tune compare master.md patched.md --fail-below 0.98")]
    Compare(compare::Arguments),
    /// Show the GPUs, compilers and sources found, and how to get what is missing
    #[command(after_help = "Example:\n  mmq-tune doctor")]
    Doctor(doctor::Arguments),
    /// List or clear the compiled kernels, builds, models and fetched trees in the cache
    #[command(after_help = "Example:\n  mmq-tune cache clear --only models")]
    Cache(cache::Arguments),
    /// Print the completions for a shell
    #[command(
        after_help = "Example:\n  mmq-tune completions bash > ~/.local/share/bash-completion/completions/mmq-tune"
    )]
    Completions(manual::Completions),
    /// Print the man page, or write one for each command
    #[command(after_help = "Example:\n  mmq-tune man --out ~/.local/share/man/man1")]
    Man(manual::Man),
    #[command(hide = true)]
    Worker,
}

pub fn main() -> ExitCode {
    let matches = crate::arguments::with_home_in_paths(Cli::command()).get_matches();
    let result = match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command {
        Command::Optimize(options) => optimize::run(options),
        Command::Sweep(options) => sweep::run(options),
        Command::Plan(arguments) => plan::run(arguments),
        Command::Build(arguments) => build::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Emit(arguments) => emit::run(arguments),
        Command::Apply(arguments) => apply::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Merge(arguments) => merge::run(arguments),
        Command::Refine(options) => refine::run(options),
        Command::Verify(options) => verify::run(options),
        Command::Cost(arguments) => cost::run(arguments),
        Command::Cache(arguments) => cache::run(arguments),
        Command::Completions(arguments) => manual::completions(arguments, Cli::command()),
        Command::Man(arguments) => manual::man(arguments, Cli::command()),
        Command::Worker => crate::gpu::worker::serve().map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        crate::note(&format!("error: {error:#}"));
        if error.is::<crate::names::Unknown>() { ExitCode::from(2) } else { ExitCode::FAILURE }
    })
}

/// This command's words, for the journal.
fn arguments() -> Vec<String> {
    crate::shareable::words(std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()))
}

/// Prints a line. A reader that has left, as `head` does, is no error.
fn say(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Columns of text with no frame.
fn columns(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(titles).add_rows(rows);
    table.trim_fmt()
}

/// The architecture named, or else that of this machine's GPU.
fn arch_of(options: &Options) -> Result<Arch> {
    options.arch.map_or_else(
        || crate::gpu::devices::choose(None, &options.devices(), crate::compile::build_hip_probe)?[0].arch(),
        Ok,
    )
}
