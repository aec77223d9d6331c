//! Tells whether two tensors are the very same bytes, without reading them or keeping them alive.
//!
//! Invariant: equal identities mean equal bytes. An identity holds its owner weakly, which keeps the
//! owner's address from being used again, and makes a tensor that is written move to a new owner.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{Owned, SharedBytes, Storage, StoredBytes, Tensor};

/// The identity of a tensor's bytes. Clones and reshaped forms of a tensor have the same.
#[derive(Clone, Debug)]
pub struct BytesIdentity {
    owner: Owner,
    range: Range<usize>,
}

#[derive(Clone, Debug)]
enum Owner {
    Memory(Weak<dyn SharedBytes>),
    File(Weak<dyn StoredBytes>),
}

impl BytesIdentity {
    /// That of `tensor`.
    pub fn of(tensor: &Tensor) -> BytesIdentity {
        let owner = match &tensor.storage {
            Storage::Owned(bytes) => Owner::Memory(Arc::<Owned>::downgrade(bytes)),
            Storage::Shared(owner) => Owner::Memory(Arc::downgrade(owner)),
            Storage::Stored(stored) => Owner::File(Arc::downgrade(&stored.file)),
        };
        BytesIdentity { owner, range: tensor.range.clone() }
    }

    fn key(&self) -> (usize, &Range<usize>) {
        let owner = match &self.owner {
            Owner::Memory(owner) => owner.as_ptr().addr(),
            Owner::File(file) => file.as_ptr().addr(),
        };
        (owner, &self.range)
    }
}

impl PartialEq for BytesIdentity {
    fn eq(&self, other: &BytesIdentity) -> bool {
        self.key() == other.key()
    }
}

impl Eq for BytesIdentity {}

impl Hash for BytesIdentity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

#[test]
fn an_identity_outlasts_neither_a_write_nor_the_tensor() {
    let make = || Tensor::new(&[2, 2], &[1f32, 2.0, 3.0, 4.0]).unwrap();
    let mut tensor = make();
    let first = BytesIdentity::of(&tensor);
    assert_eq!(first, BytesIdentity::of(&tensor.reshaped(&[4]).unwrap()));
    assert_ne!(first, BytesIdentity::of(&tensor.slice(0..1).unwrap()));

    tensor.bytes_mut()[0] = 1;
    let second = BytesIdentity::of(&tensor);
    assert_ne!(first, second);

    drop(tensor);
    assert!((0..100).all(|_| BytesIdentity::of(&make()) != second));
}
