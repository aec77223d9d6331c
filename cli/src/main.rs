//! The `tensmith` command.

/// The stack of the main thread on Linux and macOS. Windows gives it an eighth of that.
const STACK_BYTES: usize = 8 << 20;

fn main() -> std::process::ExitCode {
    let run = || tensmith_cli::run(std::env::args_os());
    if cfg!(windows)
        && let Ok(thread) = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run)
    {
        return thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).into();
    }
    run().into()
}
