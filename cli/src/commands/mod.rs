//! The subcommands, one to a file: its arguments, and what it does with them.

pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod explain;
pub(crate) mod generate;
mod generate_report;
pub(crate) mod ops;
pub(crate) mod run;
