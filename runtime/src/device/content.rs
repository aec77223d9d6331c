//! Names the contents of constant buffers, so that work on them is done once for all live programs.
//!
//! Invariant: buffers with one [`ContentId`] hold the same bytes, given the same instruction set. An id
//! comes from the identity or the digest of a weight and the kernels that were applied to it, never from
//! an address.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensmith_ir::{BytesIdentity, Constant};
use tensmith_schedule::{Action, BufferId, Kernel, Launch, Role, Schedule};
use twox_hash::XxHash3_128;

use super::weak_map::WeakMap;

/// What a constant buffer holds. The same contents get the same id for as long as one is alive.
#[derive(Clone, Debug)]
pub struct ContentId(Arc<u64>);

/// How some contents come about.
#[derive(PartialEq, Eq, Hash)]
enum Recipe {
    Weight(BytesIdentity),
    Digest(u128),
    Literal(Vec<u8>),
    /// What the kernel leaves in its argument at `position`.
    Written {
        kernel: Kernel,
        arguments: Vec<Argument>,
        position: usize,
    },
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Argument {
    /// The number of what it holds beforehand, if it has been written.
    content: Option<u64>,
    /// The first position at which the launch passes the same buffer.
    first_position: usize,
}

impl ContentId {
    /// A number that no other contents ever have.
    pub(super) fn number(&self) -> u64 {
        *self.0
    }

    fn unique() -> ContentId {
        ContentId(Arc::new(new_number()))
    }

    fn of(recipe: Recipe) -> ContentId {
        static KNOWN: WeakMap<Recipe, u64> = WeakMap::new();
        ContentId(KNOWN.get_or_insert(recipe, new_number()))
    }

    fn of_constant(constant: &Constant, by_digest: bool) -> ContentId {
        let tensor = constant.tensor();
        if constant.is_literal() {
            return ContentId::of(Recipe::Literal(tensor.bytes().to_vec()));
        }
        // A file that cannot be read is reported by the step that needs the weight.
        let loaded = by_digest.then(|| tensor.loaded().ok()).flatten();
        ContentId::of(match loaded {
            Some(loaded) => Recipe::Digest(XxHash3_128::oneshot(loaded.bytes())),
            None => Recipe::Weight(BytesIdentity::of(tensor)),
        })
    }
}

fn new_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The contents of a schedule's buffers once its `prepare` has run.
pub(crate) struct ContentIds {
    by_buffer: Vec<Option<ContentId>>,
    /// What buffers held on the way. Recipes mention these, so they must stay known.
    earlier: Vec<ContentId>,
}

impl ContentIds {
    /// `of_input` gives the contents of those inputs that are the same on every run.
    pub fn new(
        schedule: &Schedule,
        by_digest: bool,
        of_input: impl Fn(usize) -> Option<ContentId>,
    ) -> ContentIds {
        let at_start = schedule.buffers.iter().map(|buffer| match &buffer.role {
            Role::Weight(constant) => Some(ContentId::of_constant(constant, by_digest)),
            Role::Input(input) => of_input(*input),
            _ => None,
        });
        let mut ids = ContentIds { by_buffer: at_start.collect(), earlier: Vec::new() };
        for step in &schedule.prepare {
            let writes = schedule.writes(step);
            let results: Vec<ContentId> = match &step.action {
                Action::Kernel(launch) => {
                    writes.iter().map(|&buffer| ids.written_by(launch, buffer, schedule)).collect()
                }
                _ => writes.iter().map(|_| ContentId::unique()).collect(),
            };
            for (buffer, result) in writes.into_iter().zip(results) {
                ids.earlier.extend(ids.by_buffer[buffer.0].replace(result));
            }
        }
        ids
    }

    /// None unless the buffer is constant.
    pub fn get(&self, buffer: BufferId) -> Option<&ContentId> {
        self.by_buffer[buffer.0].as_ref()
    }

    fn written_by(&self, launch: &Launch, written: BufferId, schedule: &Schedule) -> ContentId {
        let first_position =
            |buffer: BufferId| launch.buffers.iter().take_while(|&&other| other != buffer).count();
        let argument = |&buffer: &BufferId| Argument {
            content: self.get(buffer).map(ContentId::number),
            first_position: first_position(buffer),
        };
        ContentId::of(Recipe::Written {
            kernel: schedule.kernels[launch.kernel.0].clone(),
            arguments: launch.buffers.iter().map(argument).collect(),
            position: first_position(written),
        })
    }
}
