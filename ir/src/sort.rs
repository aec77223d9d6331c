//! Stable sorting for short lists, with one copy of the algorithm for all types.
//!
//! The standard library's sorts are compiled anew at each call, which slows the build.

use std::cmp::Ordering;

use smallvec::SmallVec;

type Positions = SmallVec<[usize; 16]>;

/// Like the slice's `sort`, `sort_by` and `sort_by_key`.
#[allow(missing_docs)]
pub trait Arrange<T> {
    fn arrange_by(&mut self, compare: impl Fn(&T, &T) -> Ordering);

    fn arrange_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        self.arrange_by(|a, b| key(a).cmp(&key(b)));
    }

    fn arrange(&mut self)
    where
        T: Ord,
    {
        self.arrange_by(T::cmp);
    }
}

impl<T> Arrange<T> for [T] {
    fn arrange_by(&mut self, compare: impl Fn(&T, &T) -> Ordering) {
        let partners = swaps(self.len(), &|a, b| compare(&self[a], &self[b]));
        for (position, &partner) in partners.iter().enumerate() {
            self.swap(position, partner);
        }
    }
}

/// The items in order, without repeats. It is what a `BTreeSet` would hold, for far less code.
pub fn distinct<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.arrange();
    items.dedup();
    items
}

/// For each position in turn, the one to swap it with. There are none if all are in order.
fn swaps(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Positions {
    if (1..len).all(|position| compare(position - 1, position).is_le()) {
        return Positions::new();
    }
    let mut sources: Positions = (0..len).collect();
    sources.sort_by(|&a, &b| compare(a, b));
    // Where each item is after the swaps so far, and the reverse.
    let mut places: Positions = (0..len).collect();
    let mut items = places.clone();
    for (position, source) in sources.iter_mut().enumerate() {
        *source = places[*source];
        items[*source] = items[position];
        places[items[position]] = *source;
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_a_stable_sort() {
        for len in 0..100 {
            let mut found: Vec<_> =
                (0..len).map(|position| (position * position * 7 % 11, position)).collect();
            let mut expected = found.clone();
            found.arrange_by_key(|pair| pair.0);
            expected.sort_by_key(|pair| pair.0);
            assert_eq!(found, expected);
        }
    }
}
