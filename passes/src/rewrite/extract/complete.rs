//! Completes a small move: chooses forms for what it needs and the program lacks.
//!
//! Invariant: only classes outside the program change, and the completed move makes no cycle.

use rustc_hash::FxHashMap;
use tensmith_ir::Arrange;

use super::Extractor;
use super::scorer::Guess;
use super::selection::{ClassIndex, Pick};

/// When one move has looked at this many classes, each further one takes the first form that will do.
const CLASSES_WITH_A_CHOICE: usize = 128;
/// The most classes that one move may bring in, besides some for each of its picks.
const CLASSES_PER_MOVE: usize = 1024;
const CLASSES_PER_PICK: usize = 16;
/// Bounds the recursion.
const MAX_DEPTH: usize = 128;

struct Completion<'p> {
    picks: &'p [Pick],
    /// `None` where there is no way to compute the class.
    prices: FxHashMap<ClassIndex, Option<u64>>,
    depth: usize,
}

impl Extractor<'_> {
    /// False if there are no such forms without a cycle.
    pub(super) fn complete(&mut self, picks: &[Pick]) -> bool {
        let mut completion = Completion { picks, prices: FxHashMap::default(), depth: 0 };
        picks.iter().all(|&pick| self.price_needs(pick, &mut completion).is_some())
    }

    fn price_needs(&mut self, (class, alternative): Pick, completion: &mut Completion<'_>) -> Option<u64> {
        let mut total = 0u64;
        for position in 0..self.selection.classes[class].alternatives[alternative].needs.len() {
            let need = self.selection.classes[class].alternatives[alternative].needs[position];
            total = total.saturating_add(self.price(need, completion)?);
        }
        Some(total)
    }

    /// Roughly what it adds to compute `class`, whose cheapest form becomes its chosen one.
    fn price(&mut self, class: ClassIndex, completion: &mut Completion<'_>) -> Option<u64> {
        if self.selection.is_live(class) {
            return (!self.selection.reaches(class, completion.picks)).then_some(0);
        }
        if let Some(&price) = completion.prices.get(&class) {
            return price;
        }
        let limit = CLASSES_PER_MOVE + CLASSES_PER_PICK * completion.picks.len();
        if completion.depth == MAX_DEPTH || completion.prices.len() >= limit {
            return None;
        }
        // While its own forms are priced, one that leads back here finds no price.
        completion.prices.insert(class, None);
        completion.depth += 1;
        let best = self.cheapest_form(class, completion);
        completion.depth -= 1;
        let (price, alternative) = best?;
        self.selection.classes[class].chosen = alternative;
        completion.prices.insert(class, Some(price));
        Some(price)
    }

    /// A forced form, or else the one with the lowest price.
    fn cheapest_form(&mut self, class: ClassIndex, completion: &mut Completion<'_>) -> Option<(u64, usize)> {
        let by_itself = |alternative: usize| {
            let is_optional = !self.forced.contains(&(class, alternative));
            (is_optional, self.scorer.guess((class, alternative), Guess::Alone), alternative)
        };
        let mut forms: Vec<_> =
            (0..self.selection.classes[class].alternatives.len()).map(by_itself).collect();
        forms.arrange();
        let mut best = None;
        for form @ (is_optional, own, alternative) in forms {
            if best.is_some_and(|best| best < form || completion.prices.len() >= CLASSES_WITH_A_CHOICE) {
                break;
            }
            if let Some(needs) = self.price_needs((class, alternative), completion) {
                let priced = (is_optional, own.saturating_add(needs), alternative);
                best = Some(best.map_or(priced, |best| priced.min(best)));
            }
        }
        best.map(|(_, price, alternative)| (price, alternative))
    }
}
