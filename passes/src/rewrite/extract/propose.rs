//! Proposes a form for every class, from the inputs up, as if the costs of forms simply added.
//!
//! A class takes the form whose *cone*, all that it is computed from, costs least. Two cones are compared
//! by what only one of them holds, so a value that is read twice counts once, and the walk ends where the
//! cones meet. No step has to pay by itself, which is how plateaus and hills are crossed.
//!
//! Invariant: a class is decided after what its proposed form needs, and a live class also after what its
//! chosen form needs. So no mixture of the proposal and the selection has a cycle.

use std::collections::BinaryHeap;

use tensmith_ir::Arrange;

use super::selection::{ClassIndex, Pick, Selection};

/// Bounds the recursion.
const MAX_DEPTH: usize = 256;
/// A class that cannot be decided without a cycle is asked for again at most this often.
const MAX_ATTEMPTS: u8 = 8;
/// The most classes that one comparison looks at. Beyond that, the older form stays.
const WALK_LIMIT: usize = 4096;
/// Once a walk has passed this many classes that both cones hold, it takes the program's for shared too.
const SHARED_LIMIT: usize = 48;

/// The cones that a walk has found a class in.
type Sides = u8;
const NEW: Sides = 1;
const OLD: Sides = 2;
const BOTH: Sides = NEW | OLD;
const PASSED: Sides = 4;

pub(super) type Weight<'w> = &'w dyn Fn(Pick) -> u64;

/// The proposed form of each class that the results could need. Classes in `is_free` cost nothing to read.
pub(super) fn propose(selection: &Selection<'_>, weight: Weight<'_>, is_free: &[bool]) -> Vec<usize> {
    let count = selection.classes.len();
    let mut proposer = Proposer {
        selection,
        weight,
        is_free,
        forms: selection.classes.iter().map(|class| class.chosen).collect(),
        states: vec![State::Undecided { attempts: 0 }; count],
        decided: 0,
        sides: vec![0; count],
    };
    let mut live: Vec<ClassIndex> = (0..count).filter(|&class| selection.is_live(class)).collect();
    live.arrange_by_key(|&class| selection.classes[class].rank);
    for class in live {
        let is_decided = proposer.decide(class, 0);
        assert!(is_decided, "the chosen form of a live class needs only classes of lower rank");
    }
    proposer.forms
}

#[derive(Clone, Copy)]
enum State {
    Undecided { attempts: u8 },
    InProgress,
    Decided { turn: usize },
}

struct Proposer<'p, 'a> {
    selection: &'p Selection<'a>,
    weight: Weight<'p>,
    is_free: &'p [bool],
    forms: Vec<usize>,
    states: Vec<State>,
    decided: usize,
    /// All 0, except during a walk.
    sides: Vec<Sides>,
}

/// The classes that a comparison has reached. Readers come out of the queue before what they read.
#[derive(Default)]
struct Walk {
    /// By whether a run computes it, and then by its turn.
    queue: BinaryHeap<(bool, usize, ClassIndex)>,
    reached: Vec<ClassIndex>,
    /// How many in the queue lie in one cone alone: among the constants, and among the rest.
    unshared: [usize; 2],
}

impl<'p> Proposer<'p, '_> {
    fn needs(&self, (class, alternative): Pick) -> &'p [ClassIndex] {
        &self.selection.classes[class].alternatives[alternative].needs
    }

    /// False if every form of `class` leads to a class that is waiting for it.
    fn decide(&mut self, class: ClassIndex, depth: usize) -> bool {
        let attempts = match self.states[class] {
            State::Decided { .. } => return true,
            State::Undecided { attempts } if depth == 0 || (attempts < MAX_ATTEMPTS && depth < MAX_DEPTH) => {
                attempts
            }
            _ => return false,
        };
        self.states[class] = State::InProgress;
        let best = self.best_form(class, depth);
        self.decided += 1;
        self.states[class] = match best {
            Some(_) => State::Decided { turn: self.decided },
            None => State::Undecided { attempts: attempts + 1 },
        };
        best.map(|form| self.forms[class] = form).is_some()
    }

    /// Of forms that cost the same, the chosen one wins, and then the first.
    fn best_form(&mut self, class: ClassIndex, depth: usize) -> Option<usize> {
        let own = &self.selection.classes[class];
        let chosen = self.selection.is_live(class).then_some(own.chosen);
        if chosen.is_some_and(|chosen| !self.decide_needs((class, chosen), depth)) {
            return None;
        }
        let mut best = chosen;
        for form in (0..own.alternatives.len()).filter(|&form| Some(form) != chosen) {
            if self.decide_needs((class, form), depth)
                && best.is_none_or(|best| self.is_cheaper((class, form), (class, best)))
            {
                best = Some(form);
            }
        }
        best
    }

    fn decide_needs(&mut self, pick: Pick, depth: usize) -> bool {
        self.needs(pick).iter().all(|&need| self.decide(need, depth + 1))
    }

    fn is_cheaper(&mut self, new: Pick, old: Pick) -> bool {
        let mut walk = Walk::default();
        let excess = self.excess(new, old, &mut walk);
        walk.reached.into_iter().for_each(|class| self.sides[class] = 0);
        excess.is_some_and(|excess| excess < 0)
    }

    /// How much more the cone of `new` costs than that of `old`.
    fn excess(&mut self, new: Pick, old: Pick, walk: &mut Walk) -> Option<i128> {
        let mut excess = i128::from((self.weight)(new)) - i128::from((self.weight)(old));
        self.reach(new, NEW, walk);
        self.reach(old, OLD, walk);
        let mut shared = 0;
        while walk.unshared != [0, 0] {
            let (runs, _, class) = walk.queue.pop().filter(|_| walk.reached.len() <= WALK_LIMIT)?;
            let pick = (class, self.forms[class]);
            let sides = self.sides[class];
            self.sides[class] |= PASSED;
            if sides == BOTH {
                if walk.unshared[usize::from(runs)] > 0 && shared < SHARED_LIMIT {
                    shared += usize::from(runs);
                    self.reach(pick, BOTH, walk);
                }
                continue;
            }
            walk.unshared[usize::from(runs)] -= 1;
            if runs && shared == SHARED_LIMIT && self.selection.is_live(class) {
                continue;
            }
            let weight = i128::from((self.weight)(pick));
            excess += if sides == NEW { weight } else { -weight };
            self.reach(pick, sides, walk);
        }
        Some(excess)
    }

    /// Puts what a form needs in the cones of `sides`.
    fn reach(&mut self, pick: Pick, sides: Sides, walk: &mut Walk) {
        for &need in self.needs(pick) {
            let before = self.sides[need];
            let is_source = self.needs((need, self.forms[need])).is_empty();
            if is_source || self.is_free[need] || before & PASSED != 0 || before | sides == before {
                continue;
            }
            let State::Decided { turn } = self.states[need] else {
                unreachable!("a cone holds only classes that are decided")
            };
            let runs = !self.selection.classes[need].is_constant;
            self.sides[need] |= sides;
            if before == 0 {
                walk.queue.push((runs, turn, need));
                walk.reached.push(need);
                walk.unshared[usize::from(runs)] += usize::from(sides != BOTH);
            } else {
                walk.unshared[usize::from(runs)] -= 1;
            }
        }
    }
}
