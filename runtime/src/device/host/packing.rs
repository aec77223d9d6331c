//! Packs each constant operand once, however many steps and programs use it.
//!
//! Invariant: an entry is found by the address of its source. It keeps a weight alive, so that
//! address is not reused; other sources are entered only in a cache that they outlive.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustc_hash::FxHashMap;
use tensmith_ir::schedule::Operand;
use tensmith_ir::{Constant, DType, Dim, Layer, Schedule};

use crate::device::Frame;
use crate::library::{Library, LibraryError, PackedFilter, PackedWeights};

/// A constant operand in the library's own layout.
pub(super) struct Packed {
    pub form: Form,
    _source: Option<Constant>,
}

pub(super) enum Form {
    Matrices(PackedWeights),
    Filter(PackedFilter),
}

/// The source, and whatever else the packed form depends on.
type Key = (u64, DType, Layer, Vec<usize>);

#[derive(Debug, Default)]
pub(super) struct PackCache(Mutex<FxHashMap<Key, Weak<Packed>>>);

pub(super) struct Packer<'a> {
    pub library: &'a Library,
    pub cache: &'a PackCache,
    pub weight: Option<&'a Constant>,
    pub schedule: &'a Schedule,
    pub frame: Frame<'a>,
}

impl Packer<'_> {
    /// The packed form of `operand` for a use that `details` tells apart, made by `pack` if need be.
    /// There is none if the layout is not constant, or repeats so much that packing would inflate it.
    pub fn pack(
        &self,
        operand: Operand,
        details: Vec<usize>,
        pack: impl FnOnce() -> Result<Form, LibraryError>,
    ) -> Result<Option<Arc<Packed>>, LibraryError> {
        let (buffer, layout) = (&self.schedule.buffers[operand.buffer.0], operand.layout);
        let count = Dim::product(&layout.shape);
        let is_constant = layout
            .shape
            .iter()
            .chain(&layout.strides)
            .chain([&layout.offset])
            .all(|dim| dim.as_const().is_some());
        if !is_constant || count == Dim::ZERO || !count.at_most(buffer.len).is_yes() {
            return Ok(None);
        }
        let key = (self.frame.buffers[operand.buffer.0].address, buffer.dtype, layout, details);
        let entries = || self.cache.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(packed) = entries().get(&key).and_then(Weak::upgrade) {
            return Ok(Some(packed));
        }
        let packed = Arc::new(Packed { form: pack()?, _source: self.weight.cloned() });
        let mut entries = entries();
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&packed));
        Ok(Some(packed))
    }
}
