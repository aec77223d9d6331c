//! The programs of one back end, by recipe.
//!
//! Invariant: a program is returned only if each of its weights has the stamp that it had when the
//! program was compiled. All programs that hold a changed weight go at once, since they share its
//! packed form.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tensmith::{Options, Program, Rules, SharedBytes, Tensor, ThreadPool};

use crate::Error;
use crate::recipe::Recipe;
use crate::report::Report;
use crate::segment::Segment;
use crate::tensor::Layout;
use crate::weights::{Stamp, Stamper};

/// Enough for several forms of each layer of the deepest models.
const CAPACITY: usize = 2048;

/// Each layer has a program, so none may keep much workspace between runs.
const IDLE_BYTES: u64 = 16 << 20;

#[derive(PartialEq, Eq, Hash)]
struct Key {
    recipe: Recipe,
    /// The addresses of each.
    weights: Vec<Range<usize>>,
    threads: Option<usize>,
}

pub struct Programs {
    options: Options,
    /// Unless it is set, there is a thread for each core.
    pub threads: Option<usize>,
    /// By size. llama.cpp can change the count from one batch to the next.
    pools: HashMap<usize, ThreadPool>,
    /// Each with the time of its last use.
    entries: HashMap<Key, (Program, u64)>,
    stamps: HashMap<Range<usize>, Stamp>,
    clock: u64,
}

impl Programs {
    pub fn new(options: Options) -> Programs {
        // Merged weights would belong to one program, and be packed again for each other that uses them.
        let rules = Rules::builtin();
        let merging =
            rules.names().filter(|name| name.starts_with("merge_") && name.ends_with("_projections"));
        let options =
            merging.fold(options, Options::disable_rule).share_packed_weights().idle_memory_limit(IDLE_BYTES);
        Programs {
            options,
            threads: None,
            pools: HashMap::new(),
            entries: HashMap::new(),
            stamps: HashMap::new(),
            clock: 0,
        }
    }

    /// The program for a segment, compiled now if need be. It may run only before the next call.
    pub fn get(
        &mut self,
        recipe: Recipe,
        segment: &Segment<'_>,
        stamper: &Stamper,
        report: &Report,
    ) -> Result<Program, Error> {
        for weight in &segment.weights {
            let stamp = stamper.stamp(Borrowed::of(weight).bytes());
            if self.stamps.insert(weight.span(), stamp.clone()).is_some_and(|old| old != stamp) {
                self.entries.retain(|key, _| !key.weights.contains(&weight.span()));
            }
        }
        self.clock += 1;
        let key = Key {
            recipe,
            weights: segment.weights.iter().map(Layout::span).collect(),
            threads: self.threads,
        };
        if let Some((program, last_use)) = self.entries.get_mut(&key) {
            *last_use = self.clock;
            return Ok(program.clone());
        }
        let start = Instant::now();
        let program = self.compile(&key.recipe, segment)?;
        report.compiled(&program, start.elapsed());
        self.entries.insert(key, (program.clone(), self.clock));
        if self.entries.len() > CAPACITY {
            self.forget_oldest();
        }
        Ok(program)
    }

    fn compile(&mut self, recipe: &Recipe, segment: &Segment<'_>) -> Result<Program, Error> {
        let borrow = |weight: &Layout| {
            let bytes = 0..weight.span().len();
            Tensor::shared(weight.format.dtype(), &weight.shape, Arc::new(Borrowed::of(weight)), bytes)
        };
        let weights = segment.weights.iter().map(borrow).collect::<Result<Vec<_>, _>>()?;
        let names: Vec<String> = segment.tensors.iter().map(|tensor| tensor.name()).collect();
        let typical = |options: Options, (name, size): &(String, usize)| options.typical_dim(name, *size);
        let mut options = segment.symbols.iter().fold(self.options.clone(), typical);
        if let Some(count) = self.threads {
            options = options.thread_pool(match self.pools.entry(count) {
                Entry::Occupied(pool) => pool.into_mut(),
                Entry::Vacant(place) => place.insert(ThreadPool::new(count)?),
            });
        }
        Ok(tensmith::compile(recipe.model(&weights, &names)?, &options)?)
    }

    fn forget_oldest(&mut self) {
        let oldest = self.entries.values().map(|(_, last_use)| *last_use).min();
        self.entries.retain(|_, (_, last_use)| Some(*last_use) != oldest);
        let held: HashSet<&Range<usize>> = self.entries.keys().flat_map(|key| &key.weights).collect();
        self.stamps.retain(|addresses, _| held.contains(addresses));
    }
}

/// A weight in ggml's memory, which may be freed while a program still refers to it.
struct Borrowed(*const [u8]);

// SAFETY: the bytes are only read.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Borrowed {
    fn of(weight: &Layout) -> Borrowed {
        Borrowed(std::ptr::slice_from_raw_parts(weight.data, weight.span().len()))
    }
}

impl SharedBytes for Borrowed {
    fn bytes(&self) -> &[u8] {
        // SAFETY: a program is compiled and run only for a segment of the graph at hand that has a weight
        // at this address, of this size and with the same stamp.
        unsafe { &*self.0 }
    }
}
