//! The `tensmith` command, as a library, so that other packages can install it too.
//!
//! Invariant: it uses only the public API of `tensmith`. Results go to standard output, and notes and
//! errors to standard error.

#![deny(unsafe_code)]

mod commands;
mod flags;
mod inputs;
mod output;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;

use clap::Parser;

/// An optimizing compiler for tensor programs.
#[derive(Parser)]
#[command(name = "tensmith", version)]
enum Command {
    /// Compile a model and run it once
    Run(commands::run::Run),
    /// Time a model
    Bench(commands::bench::Bench),
    /// Say which rules fired, which did not and why, and which kernels came out
    Explain(commands::explain::Explain),
    /// Test rewrite rules on generated programs
    Check(commands::check::Check),
    /// List, test or time the ops of a device
    Ops(commands::ops::Ops),
    /// Generate text with a language model, in the memory that you have
    Generate(commands::generate::Generate),
}

/// Why a command failed, as the user is to read it.
type Failure = Box<dyn std::error::Error>;

/// Runs a command line, whose first item is the program's name, and returns the exit status: 0 on
/// success, 1 for bad input or a failed check, and 2 for bad usage.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Run(command)) => command.execute(),
        Ok(Command::Bench(command)) => command.execute(),
        Ok(Command::Explain(command)) => command.execute(),
        Ok(Command::Check(command)) => command.execute(),
        Ok(Command::Ops(command)) => command.execute(),
        Ok(Command::Generate(command)) => command.execute(),
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    outcome.map_or_else(
        |failure| {
            let _ = writeln!(std::io::stderr(), "error: {failure}");
            1
        },
        |()| 0,
    )
}

/// Prints a result. A reader that has gone away, as `head` does, is not a failure.
fn say(text: impl Display) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{}", text.to_string().trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {error}").into())
        }
        _ => Ok(()),
    }
}

fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "note: {text}");
}
