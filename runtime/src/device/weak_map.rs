//! A table through which programs find what other live programs have made. It keeps no value alive.

use std::hash::Hash;
use std::sync::{Arc, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tensmith_ir::fork::Lock;

pub(super) struct WeakMap<K, V>(Lock<Entries<K, V>>);

struct Entries<K, V> {
    values: FxHashMap<K, Weak<V>>,
    /// How many were alive when the dead were last removed.
    survivors: usize,
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    pub const fn new() -> WeakMap<K, V> {
        WeakMap(Lock::new(Entries { values: FxHashMap::with_hasher(FxBuildHasher), survivors: 0 }))
    }

    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().values.get(key).and_then(Weak::upgrade)
    }

    /// The live value of `key`, which becomes `value` if there is none.
    pub fn get_or_insert(&self, key: K, value: V) -> Arc<V> {
        let mut entries = self.0.lock();
        if let Some(earlier) = entries.values.get(&key).and_then(Weak::upgrade) {
            return earlier;
        }
        if entries.values.len() > 2 * entries.survivors {
            entries.values.retain(|_, value| value.strong_count() > 0);
            entries.survivors = entries.values.len();
        }
        let value = Arc::new(value);
        entries.values.insert(key, Arc::downgrade(&value));
        value
    }
}

#[test]
fn dead_entries_do_not_pile_up() {
    let map = WeakMap::new();
    let kept = map.get_or_insert(0, 'a');
    for key in 1..100 {
        map.get_or_insert(key, 'b');
    }
    assert_eq!(map.get_or_insert(0, 'c'), kept);
    assert_eq!(map.get(&99), None);
    assert!(map.0.lock().values.len() <= 3);
}
