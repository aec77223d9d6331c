//! Reads one of ggml's tensors.
//!
//! Invariant: shapes and strides are given outermost first, as tensmith has them. ggml's `ne[0]` is
//! the last axis here.

use std::ops::Range;

use tensmith::{DType, GgmlFormat};

use crate::abi;
use crate::host::{Host, text};

/// How elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Plain(DType),
    Blocks(GgmlFormat),
}

impl Format {
    fn named(name: &str) -> Option<Format> {
        Some(match name {
            "f32" => Format::Plain(DType::F32),
            "f16" => Format::Plain(DType::F16),
            "bf16" => Format::Plain(DType::BF16),
            "i16" => Format::Plain(DType::I16),
            "i32" => Format::Plain(DType::I32),
            "i64" => Format::Plain(DType::I64),
            _ => Format::Blocks(GgmlFormat::from_name(name)?),
        })
    }

    /// What tensmith sees. Blocks are bytes.
    pub fn dtype(self) -> DType {
        match self {
            Format::Plain(dtype) => dtype,
            Format::Blocks(_) => DType::U8,
        }
    }
}

/// Where the elements of a tensor are. A row of blocks counts as its bytes.
#[derive(Clone, Copy)]
pub struct Layout {
    pub data: *mut u8,
    pub format: Format,
    pub shape: [usize; 4],
    /// In elements, and 0 on an axis of size 1.
    pub strides: [usize; 4],
}

impl Layout {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn element_bytes(&self) -> usize {
        self.format.dtype().size_bytes()
    }

    /// The addresses from the first element to the last. There must be one.
    pub fn span(&self) -> Range<usize> {
        let last: usize = self.shape.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        self.data.addr()..self.data.addr() + (last + 1) * self.element_bytes()
    }

    pub fn is_dense(&self) -> bool {
        let inner = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        (0..4).all(|axis| self.shape[axis] == 1 || self.strides[axis] == inner(axis))
    }
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    raw: &'a abi::Tensor,
    host: &'a Host,
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// `raw` is null or a tensor of `host`. Neither it nor any that it leads to changes during `'a`.
    pub unsafe fn new(raw: *const abi::Tensor, host: &'a Host) -> Option<Tensor<'a>> {
        // SAFETY: the caller vouches for it.
        Some(Tensor { raw: unsafe { raw.as_ref() }?, host })
    }

    /// Tells tensors apart while they live.
    pub fn id(self) -> usize {
        std::ptr::from_ref(self.raw).addr()
    }

    pub fn name(self) -> String {
        String::from_utf8_lossy(self.raw.name.split(|&byte| byte == 0).next().unwrap_or(&[])).into_owned()
    }

    /// The op's name. For an activation or a gated unit it is that of the function, such as `SWIGLU`.
    pub fn op(self) -> &'static str {
        // SAFETY: the tensor is the host's, and the name is a literal.
        unsafe { text((self.host.op_desc)(self.raw)) }
    }

    /// Whether the op computes nothing.
    pub fn is_passive(self) -> bool {
        matches!(self.op(), "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    pub fn params(self) -> [i32; abi::MAX_PARAMS] {
        self.raw.op_params
    }

    pub fn has_flag(self, flag: i32) -> bool {
        self.raw.flags & flag != 0
    }

    pub fn type_name(self) -> &'static str {
        // SAFETY: the type is one of the host's, and the name is a literal.
        unsafe { text((self.host.type_name)(self.raw.r#type)) }
    }

    pub fn format(self) -> Option<Format> {
        Format::named(self.type_name())
    }

    pub fn shape(self) -> [usize; 4] {
        [3, 2, 1, 0].map(|axis| usize::try_from(self.raw.ne[axis]).unwrap_or(0))
    }

    pub fn is_empty(self) -> bool {
        self.shape().contains(&0)
    }

    /// The layout, unless the type is unknown or the strides split elements or rows of blocks.
    pub fn layout(self) -> Option<Layout> {
        let (format, mut shape) = (self.format()?, self.shape());
        let mut strides = [3, 2, 1, 0].map(|axis| self.raw.nb[axis]);
        if let Format::Blocks(blocks) = format {
            if strides[3] != blocks.block_bytes() || !shape[3].is_multiple_of(blocks.block_values()) {
                return None;
            }
            (shape[3], strides[3]) = (shape[3] / blocks.block_values() * blocks.block_bytes(), 1);
        }
        let unit = format.dtype().size_bytes();
        for (stride, size) in strides.iter_mut().zip(shape) {
            *stride = if size <= 1 { 0 } else { stride.is_multiple_of(unit).then_some(*stride / unit)? };
        }
        Some(Layout { data: self.raw.data, format, shape, strides })
    }

    pub fn source(self, position: usize) -> Option<Tensor<'a>> {
        // SAFETY: this tensor leads to it.
        unsafe { Tensor::new(self.raw.src[position], self.host) }
    }

    /// The tensor that owns the memory of this one.
    pub fn root(self) -> Tensor<'a> {
        // SAFETY: this tensor leads to it.
        unsafe { Tensor::new(self.raw.view_src, self.host) }.map_or(self, Tensor::root)
    }

    /// Whether the tensor's buffer was marked for this use.
    pub fn has_usage(self, usage: std::ffi::c_int) -> bool {
        let buffer = self.root().raw.buffer;
        // SAFETY: a buffer outlives its tensors.
        !buffer.is_null() && unsafe { (self.host.buffer_usage)(buffer) } == usage
    }

    /// Whether the processor can reach the elements. One with data and no buffer is in a context's memory.
    pub fn is_on_host(self) -> bool {
        let buffer = self.root().raw.buffer;
        // SAFETY: a buffer outlives its tensors.
        !self.raw.data.is_null() && (buffer.is_null() || unsafe { (self.host.buffer_is_host)(buffer) })
    }
}
