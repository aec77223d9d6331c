//! Packs each constant operand once, however many steps and live programs use it.
//!
//! Invariant: a packed form is found by its source's [`ContentId`] and by all else that it depends on.
//! The table does not keep it alive.

use std::sync::Arc;

use tensmith_codegen::Isa;
use tensmith_ir::{DType, Dim, Layer};
use tensmith_schedule::{Operand, Schedule};

use crate::device::weak_map::WeakMap;
use crate::device::{ContentId, Frame};
use crate::library::{Bands, Library, LibraryError, PackedFilter, PackedWeights};
use crate::pool;

/// A constant operand in the library's own layout.
pub(super) struct Packed {
    pub form: Form,
}

pub(super) enum Form {
    Matrices(PackedWeights),
    Filter(PackedFilter),
    Bands(Bands),
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    content: u64,
    dtype: DType,
    layout: Layer,
    isa: Isa,
    details: Vec<usize>,
}

static PACKED: WeakMap<Key, Packed> = WeakMap::new();

/// Packs operands that lie in one constant buffer.
pub(super) struct Packer<'a> {
    pub library: &'a Library,
    pub isa: Isa,
    pub content: &'a ContentId,
    pub schedule: &'a Schedule,
    pub frame: Frame<'a>,
}

impl Packer<'_> {
    /// The packed form of `operand` for a use that `details` tells apart, made by `pack` if need be.
    ///
    /// There is none if `pack` makes none, or the layout is not constant, or
    /// repeats so much that packing would inflate it.
    /// While the frame lacks the buffer, `pack` is not called, and only an existing form is found.
    pub fn pack(
        &self,
        operand: Operand,
        details: Vec<usize>,
        pack: impl FnOnce() -> Result<Option<Form>, LibraryError>,
    ) -> Result<Option<Arc<Packed>>, LibraryError> {
        let buffer = &self.schedule.buffers[operand.buffer.0];
        let layout = operand.layout;
        let count = Dim::product(&layout.shape);
        let dims = layout.shape.iter().chain(&layout.strides).chain([&layout.offset]);
        let is_constant = dims.copied().all(|dim| dim.as_const().is_some());
        if !is_constant || count == Dim::ZERO || !count.at_most(buffer.len).is_yes() {
            return Ok(None);
        }
        let key = Key { content: self.content.number(), dtype: buffer.dtype, layout, isa: self.isa, details };
        let existing = PACKED.get(&key);
        if existing.is_some() || self.frame.buffers[operand.buffer.0].bytes == 0 {
            return Ok(existing);
        }
        let form = pack();
        if let Some(bytes) = pool::take_shortfall() {
            return Err(LibraryError::Memory { bytes, source: std::io::ErrorKind::OutOfMemory.into() });
        }
        Ok(form?.map(|form| PACKED.get_or_insert(key, Packed { form })))
    }
}
