//! Remembers recent arithmetic on polynomials. A model asks the same few questions at every node.

use std::cell::RefCell;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Dim;

const SLOTS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Question {
    Sum,
    Product,
    Quotient,
    Narrowed,
    AtLeast,
    Above,
}

type Entry = ((Question, Dim, Dim), Option<Dim>);

thread_local! {
    static RECENT: RefCell<Vec<Option<Entry>>> = RefCell::new(vec![None; SLOTS]);
}

/// What `work` gives, which must depend on nothing but the question and its two arguments.
pub(super) fn recall(question: Question, a: Dim, b: Dim, work: impl FnOnce() -> Option<Dim>) -> Option<Dim> {
    let key = (question, a, b);
    let slot = FxBuildHasher.hash_one(key) as usize % SLOTS;
    match RECENT.try_with(|recent| recent.borrow()[slot]) {
        Ok(Some((known, answer))) if known == key => answer,
        _ => {
            let answer = work();
            let _ = RECENT.try_with(|recent| recent.borrow_mut()[slot] = Some((key, answer)));
            answer
        }
    }
}
