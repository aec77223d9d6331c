//! The layers behind a view, which its copies share, and a memory of recent views.
//!
//! A model makes the same few views at every layer. Giving back the earlier one saves working it out, and makes
//! the two quick to compare.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::{Layer, View};
use crate::Dim;

const SLOTS: usize = 512;

pub(super) struct Stack {
    /// From the source upward; never empty.
    pub layers: Vec<Layer>,
    hash: u64,
}

impl View {
    /// The layers must be normalised.
    pub(super) fn of(layers: Vec<Layer>) -> View {
        View(Arc::new(Stack { hash: FxBuildHasher.hash_one(&layers), layers }))
    }
}

#[derive(Clone)]
struct Composition {
    inner: View,
    outer: View,
    result: View,
}

thread_local! {
    static CONTIGUOUS: RefCell<Vec<Option<View>>> = RefCell::new(vec![None; SLOTS]);
    static COMPOSED: RefCell<Vec<Option<Composition>>> = RefCell::new(vec![None; SLOTS]);
}

/// What `work` gives, which must be the contiguous view of `shape`.
pub(super) fn recall_contiguous(shape: &[Dim], work: impl FnOnce() -> View) -> View {
    let slot = FxBuildHasher.hash_one(shape) as usize % SLOTS;
    let known = CONTIGUOUS.try_with(|recent| recent.borrow()[slot].clone());
    if let Ok(Some(view)) = known
        && view.shape() == shape
    {
        return view;
    }
    let view = work();
    let _ = CONTIGUOUS.try_with(|recent| recent.borrow_mut()[slot] = Some(view.clone()));
    view
}

/// What `work` gives, which must depend on nothing but the two views.
pub(super) fn recall_composition(inner: &View, outer: &View, work: impl FnOnce() -> View) -> View {
    let slot = FxBuildHasher.hash_one((inner, outer)) as usize % SLOTS;
    let known = COMPOSED.try_with(|recent| match &recent.borrow()[slot] {
        Some(known) if known.inner == *inner && known.outer == *outer => Some(known.result.clone()),
        _ => None,
    });
    if let Ok(Some(result)) = known {
        return result;
    }
    let result = work();
    let entry = Composition { inner: inner.clone(), outer: outer.clone(), result: result.clone() };
    let _ = COMPOSED.try_with(|recent| recent.borrow_mut()[slot] = Some(entry));
    result
}

impl PartialEq for View {
    fn eq(&self, other: &View) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.hash == other.0.hash && self.layers() == other.layers())
    }
}

impl Eq for View {}

impl Hash for View {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl PartialOrd for View {
    fn partial_cmp(&self, other: &View) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for View {
    fn cmp(&self, other: &View) -> Ordering {
        self.layers().cmp(other.layers())
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("layers", &self.layers()).finish()
    }
}
