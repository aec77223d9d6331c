//! The optimizer of tensmith: saturation, extraction, placement, fusion and memory planning.
//!
//! Invariant: each pass is a pure function of its arguments. None reads a clock or probes the host.

#![forbid(unsafe_code)]

pub mod cost;
mod decompose;
mod fusion;
pub mod lower;
