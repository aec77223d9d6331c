//! Keeps the user's line as the place of every op and mistake of an expansion.
//!
//! `#[track_caller]` alone would lose it in each closure on the way down.

use std::panic::Location;

use super::Builder;

/// While it lives, the builder blames the line that made it.
#[must_use]
pub(super) struct Entered<'g> {
    builder: &'g Builder,
    is_outermost: bool,
}

impl Builder {
    /// Begins an expansion. One that another has called keeps that one's line.
    #[track_caller]
    pub(super) fn enter(&self) -> Entered<'_> {
        let caller = self.caller();
        let outer = self.state.borrow_mut().caller.replace(caller);
        Entered { builder: self, is_outermost: outer.is_none() }
    }

    #[track_caller]
    pub(super) fn caller(&self) -> &'static Location<'static> {
        self.state.borrow().caller.unwrap_or(Location::caller())
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if self.is_outermost {
            self.builder.state.borrow_mut().caller = None;
        }
    }
}
