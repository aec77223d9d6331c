//! The keys from which a model's random ops draw.
//!
//! Invariant: no two runs of a program, its clones and its instances get the same keys.

use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensmith_ir::TensorRef;

/// How far the keys of one run are from those of the next. It is odd, so they never come back, and large, so
/// a seed does not give the sequence of its neighbour one run late.
const KEY_STEP: u64 = 0xd134_2543_de82_ef95;

/// A program's sequence of keys.
pub(crate) struct KeySource {
    seed: Option<u64>,
    entropy: RandomState,
    runs: AtomicU64,
}

impl KeySource {
    pub(crate) fn new(seed: Option<u64>) -> KeySource {
        KeySource { seed, entropy: RandomState::new(), runs: AtomicU64::new(0) }
    }

    /// The keys for one run. They cost nothing unless they are read.
    pub(crate) fn for_run(&self) -> RunKeys<'_> {
        RunKeys { source: self, keys: OnceCell::new() }
    }

    fn next(&self) -> [u64; 2] {
        let position = self.runs.fetch_add(1, Relaxed).wrapping_mul(KEY_STEP);
        // A forked process has its parent's entropy and count, but not its id.
        let seed = self.seed.unwrap_or_else(|| self.entropy.hash_one(std::process::id()));
        [seed.wrapping_add(position), position]
    }
}

/// The value of [`tensmith_onnx::RANDOM_KEYS`] in one run, whichever versions of the model that tries.
pub(crate) struct RunKeys<'a> {
    source: &'a KeySource,
    keys: OnceCell<[u64; 2]>,
}

impl RunKeys<'_> {
    pub(crate) fn tensor(&self) -> TensorRef<'_> {
        TensorRef::new(&[2], self.keys.get_or_init(|| self.source.next())).expect("there are two keys")
    }
}
