//! Gives each random op its key.
//!
//! A model that draws has the input [`RANDOM_KEYS`], which is new in each run. Each subgraph, step of a loop
//! and call of a function derives its own keys from those around it, and each op derives one from those.
//!
//! Invariant: an op's key depends on the names of the nodes that lead to it, and on nothing else about the
//! import. So all the versions of a model draw alike.

use tensmith_ir::{DType, Expr, Scalar};

use super::{Item, Node, Scope};
use crate::RANDOM_KEYS;
use crate::proto::NodeProto;

/// The positions in [`RANDOM_KEYS`] of the key for ops without a `seed`, and of that for ops with one.
const UNSEEDED: usize = 0;
const SEEDED: usize = 1;

/// The FNV-1a hash of the node's name and outputs.
pub(super) fn salt_of(node: &NodeProto) -> u64 {
    let bytes = [&node.name].into_iter().chain(&node.output).flat_map(|name| name.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

fn derived(keys: Expr<'_>, salt: u64) -> Expr<'_> {
    keys.derived_key(keys.builder().literal(Scalar::from_bits(DType::U64, salt)))
}

impl<'g> Scope<'_, 'g> {
    /// The keys for the next subgraph of the node that is being imported, if the model draws.
    pub fn nested_keys(&self) -> Option<Item<'g>> {
        let keys = self.get(RANDOM_KEYS)?.tensor()?;
        let salt = self.salt.replace(self.salt.get().wrapping_add(1));
        Some(Item::Tensor(derived(keys, salt)))
    }
}

impl<'g> Node<'_, 'g> {
    /// The key of a random op, whose `seed` attribute has these bits.
    pub fn random_key(&self, seed: Option<u64>) -> Expr<'g> {
        let Some(keys) = self.scope.get(RANDOM_KEYS).and_then(|keys| keys.tensor()) else {
            return self.g.fail("it draws random numbers, but is not marked as an op that does");
        };
        match seed {
            Some(seed) => derived(keys.at(0, SEEDED), seed),
            None => derived(keys.at(0, UNSEEDED), salt_of(self.proto)),
        }
    }
}
