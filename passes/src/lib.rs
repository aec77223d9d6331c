//! The optimizer of tensmith: saturation, extraction, placement, fusion and memory planning.
//!
//! Invariant: each pass is a pure function of its arguments. None reads a clock or probes the host.

#![forbid(unsafe_code)]

mod axis_order;
pub mod carry;
mod contraction;
pub mod cost;
mod decompose;
mod fusion;
pub mod lower;
mod memory;
pub mod padding;
mod placement;
pub mod rewrite;
mod transfers;

pub use memory::plan_memory;
pub use placement::{Fallback, Placement, PlacementOptions, place};
pub use transfers::insert_transfers;
