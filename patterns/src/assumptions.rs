//! The guess that no input is empty, which lets guards such as `dim(x, 0) > 0` hold for symbolic sizes.
//!
//! Invariant: every symbol that an answer rests on is recorded, for each run to test.

use std::cell::RefCell;

use tensmith_ir::{Answer, Dim, Symbol, distinct};

/// Which sizes may be taken to be at least 1, and which have been.
#[derive(Default)]
pub struct Assumptions {
    allowed: Vec<Symbol>,
    made: RefCell<Vec<Symbol>>,
}

/// Takes a size to the same size with its symbols at least 1, or leaves it alone.
pub(crate) type Narrow<'a> = &'a dyn Fn(Dim) -> Dim;

impl Assumptions {
    /// Allows the assumption for these symbols.
    pub fn allowing(symbols: impl Iterator<Item = Symbol>) -> Assumptions {
        let allowed = symbols.filter(|symbol| symbol.least() < 1 && symbol.greatest() >= 1).collect();
        Assumptions { allowed, made: RefCell::default() }
    }

    /// The symbols that were taken to be at least 1.
    pub fn made(&self) -> Vec<Symbol> {
        distinct(self.made.borrow().clone())
    }

    /// What `question` answers. Where that is unknown, and yes if no size is 0, it is yes.
    pub(crate) fn answer(&self, question: impl Fn(Narrow<'_>) -> Answer) -> Answer {
        let plain = question(&|size| size);
        if plain != Answer::Unknown || self.allowed.is_empty() {
            return plain;
        }
        let touched = RefCell::new(Vec::new());
        let nonempty = |symbol: Symbol| {
            self.allowed.contains(&symbol).then(|| {
                touched.borrow_mut().push(symbol);
                Symbol::ranged(symbol.name(), 1, symbol.greatest()).into()
            })
        };
        if !question(&|size| size.substitute(&nonempty)).is_yes() {
            return Answer::Unknown;
        }
        self.made.borrow_mut().append(&mut touched.borrow_mut());
        Answer::Yes
    }

    /// Whether `size` is at least `least`.
    pub(crate) fn reaches(&self, size: Dim, least: i64) -> bool {
        self.answer(|narrow| narrow(size).at_least(least)).is_yes()
    }

    /// Runs `test`, and forgets what it assumed if it fails.
    pub(crate) fn tentatively<T, E>(&self, test: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mark = self.made.borrow().len();
        test().inspect_err(|_| self.made.borrow_mut().truncate(mark))
    }
}
