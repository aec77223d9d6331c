//! Chooses the forms that make the program, by local moves from the given graph.
//!
//! A move gives one class another form, or several at once where one rule replaced them together.
//! Shared work is counted once, because a move is scored on the graph that it leaves.
//!
//! Planning is the slow part, so a move that changes the number of ops and their unavoidable work in
//! the same direction is settled without it.
//!
//! Invariant: a move is made only if it is such a plain gain, or lowers the cost of its window, or a rule
//! is forced.

mod attention;
pub(super) mod selection;
mod window;

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use selection::{Change, ClassIndex, Pick, Selection};
use tensmith_ir::{Bindings, Graph};
use window::{Scorer, Window};

use super::RewriteOptions;

/// Windows only approximate the whole, so moves could undo each other for ever without this.
const VISITS_PER_CLASS: u8 = 6;
/// How many classes outside the program are looked at to complete one move. It bounds the recursion too.
const COMPLETION_LIMIT: usize = 128;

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
    /// For each form that was tried and lost, by how many picoseconds.
    pub margins: FxHashMap<Pick, u64>,
    /// Whether any move was made.
    pub has_moved: bool,
    scorer: Scorer<'a>,
    requests: &'a Requests,
    /// The forms that are in some group.
    grouped: FxHashSet<Pick>,
}

/// What a move adds to each run: in work that no fusion can remove, and in ops.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Growth {
    picoseconds: i128,
    ops: i128,
}

impl Growth {
    fn is_plain_gain(self) -> bool {
        self.ops < 0 && self.picoseconds <= 0
    }

    fn is_plain_loss(self) -> bool {
        self.ops > 0 && self.picoseconds >= 0
    }
}

/// What a move changes: first the number of forced forms that are left out, then the cost.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Loss {
    forced: i64,
    picoseconds: i128,
}

impl<'a> Extractor<'a> {
    pub fn new(
        selection: Selection<'a>,
        requests: &'a Requests,
        options: &'a RewriteOptions,
        sizes: &'a Bindings,
    ) -> Self {
        Extractor {
            selection,
            margins: FxHashMap::default(),
            has_moved: false,
            scorer: Scorer::new(options, sizes),
            requests,
            grouped: requests.groups.iter().flatten().copied().collect(),
        }
    }

    /// Makes moves until none helps. Readers go before what they read, so that a large pattern is
    /// tried while its parts are still whole, and plain gains go before moves that could break one up.
    pub fn improve(&mut self) {
        if self.requests.forced.is_empty() {
            self.sweep(|extractor, class| extractor.take_plain_gain(class));
        }
        let mut groups = vec![Vec::new(); self.selection.classes.len()];
        for group in &self.requests.groups {
            group.iter().for_each(|&(class, _)| groups[class].push(group));
        }
        self.sweep(|extractor, class| extractor.take_best_move(class, &groups[class]));
    }

    /// The cost of a whole graph, as moves are scored.
    pub fn cost_of(&self, graph: &Graph) -> u64 {
        self.scorer.of_graph(graph)
    }

    /// Visits each class that has a choice, and then again those that the visits name.
    fn sweep(&mut self, mut visit: impl FnMut(&mut Self, ClassIndex) -> Option<Window>) {
        let count = self.selection.classes.len();
        let entry = |selection: &Selection<'_>, class: ClassIndex| {
            let has_choice = selection.is_live(class) && selection.classes[class].alternatives.len() > 1;
            has_choice.then(|| (selection.classes[class].rank, class))
        };
        let mut round: BTreeSet<_> = (0..count).filter_map(|class| entry(&self.selection, class)).collect();
        let (mut next_round, mut visits) = (BTreeSet::new(), vec![0; count]);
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
        others.map(|other| (class, other)).filter(|pick| !self.grouped.contains(pick)).collect()
    }

    /// Makes the move at `class` that most plainly helps, and gives the classes that it brought in.
    fn take_plain_gain(&mut self, class: ClassIndex) -> Option<Window> {
        let singles = self.singles(class);
        let gain = |pick: Pick| {
            let growth = self.complete(&[pick]).then(|| self.growth(&[pick]))?;
            growth.is_plain_gain().then_some((growth, pick))
        };
        let (_, pick) = singles.into_iter().filter_map(gain).min()?;
        Some(self.commit(&[pick]).born.into_iter().collect())
    }

    /// Makes the best move at `class`, if one helps, and gives its window.
    fn take_best_move(&mut self, class: ClassIndex, groups: &[&Vec<Pick>]) -> Option<Window> {
        let mut moves: Vec<Vec<Pick>> = self.singles(class).into_iter().map(|pick| vec![pick]).collect();
        for &group in groups {
            let is_open = |&(member, form): &Pick| {
                self.selection.is_live(member) && self.selection.classes[member].chosen != form
            };
            let picks: Vec<Pick> = group.iter().copied().filter(is_open).collect();
            // A group is tried once, at the member that is visited first.
            let members = picks.iter().map(|&(member, _)| (self.selection.classes[member].rank, member));
            if members.max().is_some_and(|(_, first)| first == class) {
                moves.push(picks);
            }
        }
        let mut tried: Vec<(Loss, Vec<Pick>)> = Vec::new();
        for picks in moves {
            if self.complete(&picks) {
                tried.push((self.loss(&picks), picks));
            }
        }
        let best = tried.iter().min_by_key(|(loss, _)| *loss).filter(|(loss, _)| *loss < Loss::default());
        let floor = best.map_or(0, |(loss, _)| loss.picoseconds);
        for (loss, picks) in &tried {
            let margin = u64::try_from((loss.picoseconds - floor).max(0)).unwrap_or(u64::MAX);
            self.margins.extend(picks.iter().map(|&pick| (pick, margin)));
        }
        let change = self.commit(&best?.1);
        Some(window::around(&self.selection, &change))
    }

    fn commit(&mut self, picks: &[Pick]) -> Change {
        self.complete(picks);
        let change = self.selection.switch(picks);
        self.selection.settle(&change);
        self.has_moved = true;
        change
    }

    fn growth(&mut self, picks: &[Pick]) -> Growth {
        let change = self.selection.switch(picks);
        let (classes, mut growth) = (&self.selection.classes, Growth::default());
        let chosen = |&class: &ClassIndex| (class, classes[class].chosen);
        let gained = picks.iter().copied().chain(change.born.iter().map(chosen)).map(|pick| (pick, 1));
        let lost =
            change.replaced.iter().copied().chain(change.died.iter().map(chosen)).map(|pick| (pick, -1));
        for (pick, sign) in gained.chain(lost) {
            if let Some(floor) = self.scorer.floor(&self.selection, pick) {
                growth.picoseconds += sign * i128::from(floor);
                growth.ops += sign;
            }
        }
        self.selection.undo(&change);
        growth
    }

    fn loss(&mut self, picks: &[Pick]) -> Loss {
        match self.requests.forced.is_empty().then(|| self.growth(picks)) {
            Some(growth) if growth.is_plain_loss() => {
                Loss { forced: 0, picoseconds: growth.picoseconds.max(1) }
            }
            _ => self.planned_loss(picks),
        }
    }

    fn planned_loss(&mut self, picks: &[Pick]) -> Loss {
        let change = self.selection.switch(picks);
        let window = window::around(&self.selection, &change);
        let after = self.score(&window);
        self.selection.undo(&change);
        let before = self.score(&window);
        Loss { forced: after.forced - before.forced, picoseconds: after.picoseconds - before.picoseconds }
    }

    fn score(&mut self, window: &Window) -> Loss {
        let is_forced = |&&class: &&ClassIndex| {
            self.selection.is_live(class)
                && self.requests.forced.contains(&(class, self.selection.classes[class].chosen))
        };
        let forced = window.iter().filter(is_forced).count() as i64;
        Loss { forced: -forced, picoseconds: self.scorer.cost(&self.selection, window).into() }
    }

    /// Chooses forms for what `picks` need and the program lacks. False if there are none without a cycle.
    fn complete(&mut self, picks: &[Pick]) -> bool {
        let mut prices = FxHashMap::default();
        picks.iter().all(|&pick| self.price_needs(pick, picks, &mut prices).is_some())
    }

    fn price_needs(
        &mut self,
        (class, alternative): Pick,
        picks: &[Pick],
        prices: &mut Prices,
    ) -> Option<u64> {
        let mut total = 0u64;
        for position in 0..self.selection.classes[class].alternatives[alternative].needs.len() {
            let need = self.selection.classes[class].alternatives[alternative].needs[position];
            total = total.saturating_add(self.price(need, picks, prices)?);
        }
        Some(total)
    }

    /// Roughly what it adds to compute `class`, whose cheapest form becomes its chosen one.
    fn price(&mut self, class: ClassIndex, picks: &[Pick], prices: &mut Prices) -> Option<u64> {
        if self.selection.is_live(class) {
            return (!self.selection.reaches(class, picks)).then_some(0);
        }
        if prices.len() >= COMPLETION_LIMIT || prices.contains_key(&class) {
            return *prices.get(&class)?;
        }
        // While its own forms are priced, one that leads back here finds no price.
        prices.insert(class, None);
        let priced = (0..self.selection.classes[class].alternatives.len()).filter_map(|alternative| {
            let needs = self.price_needs((class, alternative), picks, prices)?;
            let is_optional = !self.requests.forced.contains(&(class, alternative));
            Some((
                is_optional,
                needs.saturating_add(self.scorer.of_form(&self.selection, class, alternative)),
                alternative,
            ))
        });
        let (_, price, alternative) = priced.min()?;
        self.selection.classes[class].chosen = alternative;
        prices.insert(class, Some(price));
        Some(price)
    }
}

type Prices = FxHashMap<ClassIndex, Option<u64>>;
