//! Everything that a user can choose about a compilation.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensmith_ir::Numerics;
use tensmith_passes::carry::Carry;
use tensmith_runtime::pool::Pool;

use crate::{Device, Result, Rules};

/// How to compile a model. The defaults give the fastest right answer on the CPU.
///
/// ```
/// use tensmith::{Device, Numerics, Options};
///
/// let options = Options::new().device(Device::soft()).numerics(Numerics::Exact).max_dim("length", 512);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) devices: Vec<Device>,
    pub(crate) strict_device: bool,
    pub(crate) tensors_on_device: bool,
    pub(crate) min_batch: usize,
    pub(crate) pins: Vec<(String, usize)>,
    pub(crate) threads: Threads,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) idle_bytes: Option<u64>,
    pub(crate) shares_equal_weights: bool,
    pub(crate) fixed_dims: BTreeMap<String, i64>,
    pub(crate) dim_maxima: BTreeMap<String, i64>,
    pub(crate) typical_dims: BTreeMap<String, i64>,
    pub(crate) carries: Vec<Carry>,
    pub(crate) capacity: Option<i64>,
    pub(crate) numerics: Numerics,
    pub(crate) tf32_matmuls: bool,
    pub(crate) tf32_convolutions: bool,
    pub(crate) tune: bool,
    pub(crate) unfuse_half: bool,
    pub(crate) zero_padding: bool,
    pub(crate) rules: Option<Rules>,
    pub(crate) disabled: Vec<String>,
    pub(crate) forced: Vec<String>,
    pub(crate) allowed: Vec<String>,
    pub(crate) rewrite: bool,
    pub(crate) merge_siblings: bool,
    pub(crate) fuse: bool,
    pub(crate) max_specializations: usize,
    pub(crate) seed: Option<u64>,
}

#[derive(Clone, Debug)]
pub(crate) enum Threads {
    Common,
    Own(usize),
    Shared(ThreadPool),
}

impl Default for Options {
    fn default() -> Options {
        Options {
            devices: vec![Device::cpu()],
            strict_device: false,
            tensors_on_device: false,
            min_batch: 32,
            pins: Vec::new(),
            threads: Threads::Common,
            memory_bytes: None,
            idle_bytes: None,
            shares_equal_weights: false,
            fixed_dims: BTreeMap::new(),
            dim_maxima: BTreeMap::new(),
            typical_dims: BTreeMap::new(),
            carries: Vec::new(),
            capacity: None,
            numerics: Numerics::default(),
            tf32_matmuls: false,
            tf32_convolutions: false,
            tune: false,
            unfuse_half: false,
            zero_padding: false,
            rules: None,
            disabled: Vec::new(),
            forced: Vec::new(),
            allowed: Vec::new(),
            rewrite: true,
            merge_siblings: true,
            fuse: true,
            max_specializations: 16,
            seed: None,
        }
    }
}

/// Devices, threads and memory.
impl Options {
    /// The defaults.
    pub fn new() -> Options {
        Options::default()
    }

    /// Runs on `device`. What it cannot run goes to the CPU, and [`Program::notes`](crate::Program::notes)
    /// says so.
    pub fn device(self, device: Device) -> Options {
        self.devices([device])
    }

    /// Runs each op on the first of `devices` that supports it, and otherwise on the CPU.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Options {
        Options { devices: devices.into_iter().collect(), ..self }
    }

    /// Makes it an error for an op to leave the requested device.
    pub fn strict_device(self) -> Options {
        Options { strict_device: true, ..self }
    }

    /// Takes inputs and outputs in the memory of the first device, through
    /// [`Instance::run_on_device`](crate::Instance::run_on_device) alone.
    pub fn tensors_on_device(self) -> Options {
        Options { tensors_on_device: true, ..self }
    }

    /// Keeps a matmul of fewer rows than this on the CPU if its weights are there. The default is 32.
    pub fn min_batch(self, rows: usize) -> Options {
        Options { min_batch: rows, ..self }
    }

    /// Places the nodes whose names start with `prefix` on the device at this position of the list.
    pub fn pin(mut self, prefix: &str, device: usize) -> Options {
        self.pins.push((prefix.to_owned(), device));
        self
    }

    /// Gives the program a pool of its own. By default all programs share one with a thread for each core.
    pub fn threads(self, count: usize) -> Options {
        Options { threads: Threads::Own(count), ..self }
    }

    /// Runs on a pool that other programs may use too.
    pub fn thread_pool(self, pool: &ThreadPool) -> Options {
        Options { threads: Threads::Shared(pool.clone()), ..self }
    }

    /// Refuses a run that needs more than this on any device that has no [limit of its own](Device::memory).
    pub fn memory_limit(self, bytes: u64) -> Options {
        Options { memory_bytes: Some(bytes), ..self }
    }

    /// Caps the memory that [`Program::run`](crate::Program::run) keeps between runs for later ones.
    pub fn idle_memory_limit(self, bytes: u64) -> Options {
        Options { idle_bytes: Some(bytes), ..self }
    }

    /// Packs equal weights once for all live programs with this option, even if they come from separate
    /// tensors or files, as those of two fine-tunings of one model do. Each weight is read once more, and
    /// known by a 128-bit hash of its bytes. One tensor that several programs hold needs no option.
    pub fn share_packed_weights(self) -> Options {
        Options { shares_equal_weights: true, ..self }
    }

    /// Caps how many versions are kept of a model whose inputs set its shapes. The default is 16.
    pub fn max_specializations(self, count: usize) -> Options {
        Options { max_specializations: count, ..self }
    }
}

/// Random numbers.
impl Options {
    /// Makes the model's random ops repeat: each run still draws anew, but the first, the second and so on
    /// draw what they do in any other program with this seed.
    pub fn seed(self, seed: u64) -> Options {
        Options { seed: Some(seed), ..self }
    }
}

/// Sizes.
impl Options {
    /// Makes a named size a constant.
    pub fn dim(mut self, name: &str, size: usize) -> Options {
        self.fixed_dims.insert(name.to_owned(), signed(size));
        self
    }

    /// Refuses runs in which a named size is greater than `size`.
    pub fn max_dim(mut self, name: &str, size: usize) -> Options {
        self.dim_maxima.insert(name.to_owned(), signed(size));
        self
    }

    /// The size at which costs are compared and sample inputs are made. Other sizes still run.
    pub fn typical_dim(mut self, name: &str, size: usize) -> Options {
        self.typical_dims.insert(name.to_owned(), signed(size));
        self
    }
}

/// Caches.
impl Options {
    /// Makes an output the next run's input. An [`Instance`](crate::Instance) then holds it and updates it in place,
    /// and runs neither take nor give it. A `*` in the output's name stands for any text, and in the input's for the same.
    ///
    /// It starts as zeros, or with no positions if it grows along a named size. That needs a [capacity](Options::capacity).
    pub fn carry(mut self, output: &str, input: &str) -> Options {
        self.carries.push(Carry { output: output.into(), input: input.into() });
        self
    }

    /// The most positions that a [carried](Options::carry) value can grow to. A run that would pass it fails.
    pub fn capacity(self, positions: usize) -> Options {
        Options { capacity: Some(signed(positions)), ..self }
    }
}

/// Rewriting and fusion.
impl Options {
    /// What the compiler may do to the numbers. The default is [`Numerics::Reassociate`].
    pub fn numerics(self, numerics: Numerics) -> Options {
        Options { numerics, ..self }
    }

    /// Lets a GPU round the `f32` operands of matmuls to TF32, whatever the numerics.
    pub fn tf32_matmuls(self) -> Options {
        Options { tf32_matmuls: true, ..self }
    }

    /// The same for convolutions.
    pub fn tf32_convolutions(self) -> Options {
        Options { tf32_convolutions: true, ..self }
    }

    /// On a GPU, times the methods for each product if the model's sizes are fixed, and keeps the choices and
    /// the compiled kernels on disk: in `$TENSMITH_CACHE`, or else `tensmith` in the user's cache folder.
    pub fn tune(self) -> Options {
        Options { tune: true, ..self }
    }

    /// Lets a bias be taken out of an `f16` or `bf16` matmul, although the result then rounds twice.
    pub fn unfuse_half(self) -> Options {
        Options { unfuse_half: true, ..self }
    }

    /// Gives up the outputs' rows for tokens that a mask hides from attention: they are 0. The work on those
    /// tokens can then be left out, as it is by default where the outputs ignore them.
    pub fn zero_padding(self) -> Options {
        Options { zero_padding: true, ..self }
    }

    /// Rewrites with `rules` in place of the [built-in ones](Rules::builtin).
    pub fn rules(self, rules: Rules) -> Options {
        Options { rules: Some(rules), ..self }
    }

    /// Never applies this rule.
    pub fn disable_rule(mut self, name: &str) -> Options {
        self.disabled.push(name.to_owned());
        self
    }

    /// Keeps this rule's results whatever they cost. Its guards still apply.
    pub fn force_rule(mut self, name: &str) -> Options {
        self.forced.push(name.to_owned());
        self
    }

    /// Applies this rule although its class is beyond the [numerics](Options::numerics).
    pub fn allow_rule(mut self, name: &str) -> Options {
        self.allowed.push(name.to_owned());
        self
    }

    /// Applies no rule with several roots. Those merge ops that share an operand, as projections do, and a
    /// merged weight is shared only with programs that merge the same ones.
    pub fn no_merging(self) -> Options {
        Options { merge_siblings: false, ..self }
    }

    /// Applies no rules.
    pub fn no_rewrite(self) -> Options {
        Options { rewrite: false, ..self }
    }

    /// Gives each op a kernel of its own.
    pub fn no_fuse(self) -> Options {
        Options { fuse: false, ..self }
    }
}

/// A size that no `i64` holds is out of every range, and is refused as such where it is used.
pub(crate) fn signed(size: usize) -> i64 {
    i64::try_from(size).unwrap_or(i64::MAX)
}

/// Threads that any number of programs can share. Cloning shares them.
#[derive(Clone)]
pub struct ThreadPool(Arc<Pool>);

impl ThreadPool {
    /// A pool whose work runs on `threads` threads, the caller's being one of them.
    pub fn new(threads: usize) -> Result<ThreadPool> {
        Ok(ThreadPool(Arc::new(Pool::new(threads)?)))
    }

    /// How many threads work can run on.
    pub fn threads(&self) -> usize {
        self.0.threads()
    }
}

impl std::fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ThreadPool({})", self.threads())
    }
}

impl Threads {
    pub(crate) fn start(&self) -> Result<Arc<Pool>> {
        match self {
            Threads::Common => Ok(Pool::global()?),
            Threads::Own(count) => Ok(ThreadPool::new(*count)?.0),
            Threads::Shared(pool) => Ok(pool.0.clone()),
        }
    }
}
