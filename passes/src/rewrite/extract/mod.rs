//! Chooses the forms that make the program, by moves from the given graph.
//!
//! A move gives some classes other forms. Most are small: one class, or the siblings that read one new
//! value. A *leap* replaces a whole chain, whose steps would not pay one by one. Shared work is counted
//! once, because a move is scored on the graph that it leaves.
//!
//! Planning is the slow part, so a move that changes the number of ops and their unavoidable work in
//! the same direction is settled without it.
//!
//! Invariant: a move is made only if it is such a plain gain, or lowers the cost of its window, or a rule
//! is forced.

mod attention;
mod complete;
mod groups;
mod leaps;
mod loss;
mod propose;
mod scorer;
pub(super) mod selection;
mod window;

use std::collections::BTreeSet;
use std::panic::resume_unwind;

use groups::Groups;
pub(super) use loss::Loss;
use rustc_hash::{FxHashMap, FxHashSet};
use scorer::{Guess, Scorer};
use selection::{Change, ClassIndex, Pick, Selection};
use tensmith_ir::{Bindings, Graph};
use window::Window;

use super::RewriteOptions;

/// Windows only approximate the whole, so moves could undo each other for ever without this.
const VISITS_PER_CLASS: u8 = 6;
/// Small moves can make a leap pay, and a leap them. They take at most this many turns.
const TURNS: usize = 3;
/// With fewer nodes, to plan the whole takes no longer than to plan around each plain gain.
const LARGE_GRAPH: usize = 2000;

/// What the rules ask of the extractor, beyond the forms themselves.
#[derive(Default)]
pub(super) struct Requests {
    /// Forms that pay only when chosen together.
    pub groups: Vec<Vec<Pick>>,
    /// Forms to choose whatever they cost.
    pub forced: FxHashSet<Pick>,
}

/// The search for the cheapest selection.
pub(super) struct Extractor<'a> {
    pub selection: Selection<'a>,
    /// How many moves were made.
    pub moves: usize,
    /// Whether they may not help together. Plain gains do, if their windows bear them out.
    pub is_in_doubt: bool,
    /// A measure of the search's work, for tests of how it grows.
    #[cfg(test)]
    pub nodes_in_windows: usize,
    scorer: Scorer<'a>,
    forced: &'a FxHashSet<Pick>,
    groups: Groups,
    /// The loss of each move that was planned, and how many moves had been made by then.
    planned: FxHashMap<Vec<Pick>, (Loss, usize)>,
    /// For each class, the number of the last move that had it in its window.
    disturbed: Vec<usize>,
}

impl<'a> Extractor<'a> {
    pub fn new(
        selection: Selection<'a>,
        requests: &'a Requests,
        options: &'a RewriteOptions,
        sizes: &'a Bindings,
    ) -> Self {
        Extractor {
            moves: 0,
            is_in_doubt: selection.classes.len() < LARGE_GRAPH,
            #[cfg(test)]
            nodes_in_windows: 0,
            scorer: Scorer::new(&selection, options, sizes),
            forced: &requests.forced,
            groups: Groups::new(&selection, &requests.groups),
            planned: FxHashMap::default(),
            disturbed: vec![0; selection.classes.len()],
            selection,
        }
    }

    /// Makes moves until none helps. Readers go before what they read, so that a large pattern is
    /// tried while its parts are still whole, and plain gains go before moves that could break one up.
    pub fn improve(&mut self) {
        let mut pending: Vec<ClassIndex> = (0..self.selection.classes.len()).collect();
        // A leap could remove the value that a forced form is for.
        if self.forced.is_empty() {
            self.sweep(&pending, Self::take_plain_gain);
            self.leap();
        }
        for _ in 0..TURNS {
            let before = self.moves;
            self.sweep(&pending, Self::take_best_move);
            if self.moves == before && self.forced.is_empty() {
                return;
            }
            pending = self.leap();
            if pending.is_empty() {
                return;
            }
        }
    }

    /// Gives up every move, for the selection that they began from.
    pub fn start_over(&mut self, selection: Selection<'a>) {
        self.selection = selection;
        self.planned.clear();
    }

    /// Whether one whole graph costs more than another. Large ones are planned side by side.
    pub fn is_costlier(&self, graph: &Graph, other: &Graph) -> bool {
        /// Fewer nodes are planned in a few milliseconds.
        const NODES_FOR_A_THREAD: usize = 500;
        let scorer = &self.scorer;
        let of_other = || scorer.of_graph(other);
        std::thread::scope(|scope| {
            let spawn = || std::thread::Builder::new().spawn_scoped(scope, of_other).ok();
            let helper = (other.len() >= NODES_FOR_A_THREAD).then(spawn).flatten();
            let cost = scorer.of_graph(graph);
            let joined = helper.map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
            cost > joined.unwrap_or_else(of_other)
        })
    }

    /// The cost of a whole graph, as moves are scored.
    #[cfg(test)]
    pub fn cost_of(&self, graph: &Graph) -> u64 {
        self.scorer.of_graph(graph)
    }

    /// Visits each of `classes` that has a choice, and then again those that the visits name.
    fn sweep(&mut self, classes: &[ClassIndex], visit: fn(&mut Self, ClassIndex) -> Option<Window>) {
        let entry = |selection: &Selection<'_>, class: ClassIndex| {
            let has_choice = selection.is_live(class) && selection.classes[class].alternatives.len() > 1;
            has_choice.then(|| (selection.classes[class].rank, class))
        };
        let (mut round, mut next_round) = (BTreeSet::new(), BTreeSet::new());
        // `collect` would compile a sort as well.
        round.extend(classes.iter().filter_map(|&class| entry(&self.selection, class)));
        let mut visits = vec![0; self.selection.classes.len()];
        while let Some((_, class)) = round.pop_last() {
            if self.selection.is_live(class) && visits[class] < VISITS_PER_CLASS {
                visits[class] += 1;
                let window = visit(self, class);
                let others = window.iter().flatten().filter_map(|&other| entry(&self.selection, other));
                next_round.extend(others.filter(|other| !round.contains(other)));
            }
            if round.is_empty() {
                std::mem::swap(&mut round, &mut next_round);
            }
        }
    }

    /// The forms of `class`, other than the chosen one, that can pay by themselves.
    fn singles(&self, class: ClassIndex) -> Vec<Pick> {
        let own = &self.selection.classes[class];
        let others = (0..own.alternatives.len()).filter(|&other| other != own.chosen);
        others.map(|other| (class, other)).filter(|&pick| !self.groups.binds(pick)).collect()
    }

    /// Makes the move at `class` that most plainly helps, and gives the classes that it brought in.
    fn take_plain_gain(&mut self, class: ClassIndex) -> Option<Window> {
        let singles = self.singles(class);
        let gain = |pick: Pick| {
            let growth = self.complete(&[pick]).then(|| self.growth(&[pick]))?;
            growth.is_plain_gain().then_some((growth, pick))
        };
        let (_, pick) = singles.into_iter().filter_map(gain).min()?;
        self.complete(&[pick]);
        self.is_in_doubt = self.is_in_doubt || self.planned_loss(&[pick]) > Loss::default();
        Some(self.commit(&[pick]).born.into_iter().collect())
    }

    /// Makes the best move at `class`, if one helps, and gives its window.
    fn take_best_move(&mut self, class: ClassIndex) -> Option<Window> {
        let mut moves: Vec<Vec<Pick>> = self.singles(class).into_iter().map(|pick| vec![pick]).collect();
        moves.extend(self.groups.led_by(&self.selection, class));
        let mut best = (Loss::default(), Vec::new());
        for picks in moves {
            if !self.complete(&picks) || (self.forced.is_empty() && self.growth(&picks).is_plain_loss()) {
                continue;
            }
            let loss = self.remembered_loss(&picks);
            if loss < best.0 {
                best = (loss, picks);
            }
        }
        let (_, picks) = best;
        if picks.is_empty() {
            return None;
        }
        self.complete(&picks);
        let change = self.commit(&picks);
        Some(self.disturb(&change))
    }

    /// Makes the leaps that help, and gives the classes around them.
    fn leap(&mut self) -> Vec<ClassIndex> {
        let mut around = Vec::new();
        for guess in [Guess::Fused, Guess::Streamed] {
            for leap in leaps::find(&self.selection, &|pick| self.scorer.guess(pick, guess)) {
                let picks = self.selection.prepare(&leap);
                if !picks.is_empty() && self.planned_loss(&picks) < Loss::default() {
                    let change = self.commit(&picks);
                    around.extend(self.disturb(&change));
                }
            }
        }
        around
    }

    /// What the selection as it stands would lose by `picks`, or `None` if they cannot be chosen.
    pub fn loss_of(&mut self, picks: &[Pick]) -> Option<Loss> {
        let is_fresh = |moves: usize| picks.iter().all(|&(class, _)| self.disturbed[class] <= moves);
        match self.planned.get(picks) {
            Some(&(loss, moves)) if is_fresh(moves) => Some(loss),
            _ => self.complete(picks).then(|| self.remembered_loss(picks)),
        }
    }

    fn remembered_loss(&mut self, picks: &[Pick]) -> Loss {
        let loss = self.planned_loss(picks);
        self.planned.insert(picks.to_vec(), (loss, self.moves));
        loss
    }

    fn commit(&mut self, picks: &[Pick]) -> Change {
        let change = self.selection.switch(picks);
        self.selection.settle(&change);
        self.moves += 1;
        change
    }

    /// The window of the move that was just made, in which what was tried before no longer holds.
    fn disturb(&mut self, change: &Change) -> Window {
        self.is_in_doubt = true;
        let window = window::around(&self.selection, change);
        window.iter().for_each(|&class| self.disturbed[class] = self.moves);
        window
    }
}
