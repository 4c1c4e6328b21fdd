fn main() -> std::process::ExitCode {
    mmq_tune::cli::main()
}
