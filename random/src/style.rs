//! The kinds of random program.

use super::steps::{STEPS, Steps, TANGLES};

/// What the programs of one kind are drawn from.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub steps: Steps,
    pub max_steps: usize,
    pub sizes: &'static [i64],
    /// How many in four of the first input's sizes are named.
    pub named_quarters: u32,
    pub max_elements: i64,
    /// The most terms in one product, since the interpreter is slow.
    pub max_terms: i64,
}

impl Style {
    /// Around the widths of vectors, so that loops have both a body and a tail.
    pub const SMALL: Style = Style {
        steps: STEPS,
        max_steps: 12,
        sizes: &[1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 32, 33, 67],
        named_quarters: 1,
        max_elements: 1500,
        max_terms: 60_000,
    };

    /// Enough for several tiles and several threads.
    pub const LARGE: Style = Style {
        sizes: &[1, 2, 3, 8, 13, 16, 24, 32, 49, 64, 96, 131, 300, 1030],
        max_elements: 40_000,
        max_terms: 1_000_000,
        ..Style::SMALL
    };

    /// Few distinct sizes, so that a value often has the shape of its transpose or of another.
    pub const TANGLED: Style = Style {
        steps: TANGLES,
        max_steps: 20,
        sizes: &[1, 2, 3, 4, 4, 4, 4, 6, 18],
        named_quarters: 2,
        max_elements: 400,
        ..Style::SMALL
    };
}
