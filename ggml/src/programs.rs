//! The programs of one back end, by recipe.
//!
//! Invariant: a program runs only if each of its weights has the stamp that it had when the
//! program was compiled. All programs that hold a changed weight go at once, since they share its
//! packed form.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tensmith::{Options, Program, Tensor, ThreadPool};

use crate::Error;
use crate::borrowed::{Borrowed, Loan};
use crate::recipe::Recipe;
use crate::report::Report;
use crate::segment::Segment;
use crate::tensor::Layout;
use crate::transfer::{self, CacheLine};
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
    /// By their addresses.
    weights: HashMap<Range<usize>, Weight>,
    clock: u64,
}

struct Weight {
    stamp: Stamp,
    /// All programs have the bytes of one stamp from one owner.
    owner: Arc<Borrowed>,
}

impl Programs {
    pub fn new(options: Options) -> Programs {
        // Merged weights would belong to one program, and be packed again for each other that uses them.
        let options = options.no_merging().idle_memory_limit(IDLE_BYTES);
        Programs {
            options,
            threads: None,
            pools: HashMap::new(),
            entries: HashMap::new(),
            weights: HashMap::new(),
            clock: 0,
        }
    }

    /// Runs the program for a segment, which is compiled now if need be.
    ///
    /// # Safety
    /// The segment's tensors are allocated, and nobody else uses them during the call.
    pub unsafe fn run(
        &mut self,
        recipe: Recipe,
        segment: &Segment<'_>,
        stamper: &Stamper,
        scratch: &mut Vec<CacheLine>,
        report: &Report,
    ) -> Result<(), Error> {
        let mut loans: Vec<Loan> = Vec::new();
        for weight in &segment.weights {
            // SAFETY: a weight is dense, so its span is the memory of one of the segment's tensors.
            let bytes = unsafe { std::slice::from_raw_parts(weight.data, weight.span().len()) };
            let owner = self.owner(weight.span(), stamper.stamp(bytes));
            // SAFETY: the loan ends with this call, in which the program neither writes to a weight nor leaves
            // work behind. A program keeps the owners of its weights between runs, and no slice of them.
            loans.push(unsafe { owner.lend(bytes) });
        }
        let program = self.get(recipe, segment, report)?;
        // SAFETY: the caller vouches for the tensors.
        unsafe { transfer::run(&program, segment, scratch) }
    }

    /// The owner of the bytes at `addresses`, which is a new one if they have changed.
    fn owner(&mut self, addresses: Range<usize>, stamp: Stamp) -> &Arc<Borrowed> {
        if self.weights.get(&addresses).is_some_and(|known| known.stamp != stamp) {
            self.weights.remove(&addresses);
            self.entries.retain(|key, _| !key.weights.contains(&addresses));
        }
        let len = addresses.len();
        &self.weights.entry(addresses).or_insert_with(|| Weight { stamp, owner: Borrowed::new(len) }).owner
    }

    fn get(&mut self, recipe: Recipe, segment: &Segment<'_>, report: &Report) -> Result<Program, Error> {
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
            let owner = self.weights[&weight.span()].owner.clone();
            Tensor::shared(weight.format.dtype(), &weight.shape, owner, bytes)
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
        self.weights.retain(|addresses, _| held.contains(addresses));
    }
}
