//! Facts about sizes that decide a graph's structure, and that only a run can tell.
//!
//! The import goes on with the likelier answer, and leaves a check under a name of its own. If a run fails
//! that check, the caller imports again with the name among the wrong guesses.
//!
//! Invariant: a guess has the same name in every import that agrees on the guesses before it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use tensmith_ir::{Answer, Dim};

use super::Node;

/// The guesses of one import.
pub struct Guesses<'m> {
    wrong: &'m BTreeSet<String>,
    /// What is guessed of two sizes that may be equal.
    sizes_are_equal: bool,
    pub has_compared_sizes: Cell<bool>,
    pub names: RefCell<Vec<String>>,
}

impl<'m> Guesses<'m> {
    pub fn new(wrong: &'m BTreeSet<String>, sizes_are_equal: bool) -> Guesses<'m> {
        Guesses { wrong, sizes_are_equal, has_compared_sizes: Cell::new(false), names: RefCell::default() }
    }
}

impl Node<'_, '_> {
    /// Whether `margin >= 0`, which it usually is.
    pub fn guess_nonnegative(&self, margin: Dim) -> bool {
        self.guess(margin, true)
    }

    /// Whether two sizes are equal.
    pub fn guess_equal(&self, a: Dim, b: Dim) -> bool {
        let guesses = &self.scope.context.guesses;
        guesses.has_compared_sizes.set(true);
        self.guess(-a.distance(b), guesses.sizes_are_equal)
    }

    fn guess(&self, margin: Dim, likelier: bool) -> bool {
        match margin.at_least(0) {
            Answer::Yes => return true,
            Answer::No => return false,
            Answer::Unknown => {}
        }
        let guesses = &self.scope.context.guesses;
        *self.scope.facts.guessed.borrow_mut().entry(margin).or_insert_with(|| {
            let name = self.g.unique_name(&format!("{}#guess", self.label()));
            let holds = likelier != guesses.wrong.contains(&name);
            self.g.guess_nonnegative(&name, if holds { margin } else { -margin - 1 });
            guesses.names.borrow_mut().push(name);
            holds
        })
    }
}
