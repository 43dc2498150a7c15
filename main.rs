//! The `ringops` command.

fn main() -> std::process::ExitCode {
    ringops::cli::main(std::env::args_os()).into()
}
