//! What a move costs: at a glance from its forms alone, or in full from the plan of its window.
//!
//! Invariant: trying a move leaves the program as it was.

use super::Extractor;
use super::scorer::Guess;
use super::selection::{ClassIndex, Pick};
use super::window::{self, Window};

/// A value with more readers than this stays in memory.
const FEW_READERS: usize = 2;

/// What a move changes: first the number of forced forms that are left out, then the cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Loss {
    pub forced: i64,
    pub picoseconds: i128,
}

/// What a move adds to each run: in work that no fusion can remove, and in ops.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Growth {
    picoseconds: i128,
    ops: i128,
    /// The most that the weights which it makes can cost.
    new_weights: i128,
    /// The most that it can save by no longer reading values that stay, which may then not be stored.
    spared: i128,
}

impl Growth {
    pub fn is_plain_gain(self) -> bool {
        self.ops < 0 && self.picoseconds + self.new_weights <= 0
    }

    pub fn is_plain_loss(self) -> bool {
        self.ops > 0 && self.picoseconds >= self.spared
    }
}

impl Extractor<'_> {
    pub(super) fn growth(&mut self, picks: &[Pick]) -> Growth {
        let change = self.selection.switch(picks);
        let chosen = |&class: &ClassIndex| (class, self.selection.classes[class].chosen);
        let gained = change.replaced.iter().map(|(class, _)| class).chain(&change.born).map(chosen);
        let lost = change.replaced.iter().copied().chain(change.died.iter().map(chosen));
        let mut growth = Growth::default();
        for (pick, sign) in gained.map(|pick| (pick, 1)).chain(lost.map(|pick| (pick, -1))) {
            if self.scorer.runs(pick) {
                growth.picoseconds += sign * i128::from(self.scorer.floor(pick));
                growth.ops += sign;
            } else if sign > 0 {
                growth.new_weights += i128::from(self.scorer.as_new_weight(&self.selection, pick));
            }
        }
        let spared = change
            .no_longer_read()
            .filter(|&class| (1..=FEW_READERS).contains(&self.selection.classes[class].readers));
        let spared = spared.map(|class| chosen(&class)).filter(|&pick| self.scorer.runs(pick));
        growth.spared = spared.map(|pick| i128::from(self.scorer.guess(pick, Guess::Alone))).sum();
        self.selection.undo(&change);
        growth
    }

    pub(super) fn planned_loss(&mut self, picks: &[Pick]) -> Loss {
        let change = self.selection.switch(picks);
        let window = window::around(&self.selection, &change);
        #[cfg(test)]
        {
            self.nodes_in_windows += window.len();
        }
        let after = self.score(&window);
        self.selection.undo(&change);
        let before = self.score(&window);
        Loss { forced: after.forced - before.forced, picoseconds: after.picoseconds - before.picoseconds }
    }

    fn score(&mut self, window: &Window) -> Loss {
        let is_forced = |&&class: &&ClassIndex| {
            self.selection.is_live(class)
                && self.forced.contains(&(class, self.selection.classes[class].chosen))
        };
        let forced = window.iter().filter(is_forced).count() as i64;
        Loss { forced: -forced, picoseconds: self.scorer.of_window(&self.selection, window).into() }
    }
}
