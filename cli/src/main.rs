//! The `tensmith` command.

fn main() -> std::process::ExitCode {
    tensmith_cli::run(std::env::args_os()).into()
}
