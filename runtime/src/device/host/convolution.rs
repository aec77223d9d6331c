//! Hands a convolution step to the library, with a packed filter if its weights are constant, or if the schedule
//! has room to pack them in each run.

use std::sync::Arc;

use tensmith_codegen::backends::cpu::CpuMethod;
use tensmith_ir::{Dim, View};
use tensmith_schedule::{BufferId, Load, Product, Windows};

use super::packing::{Form, Packed, Packer};
use super::{Translator, precision};
use crate::device::frame::Strided;
use crate::device::{Frame, SizeId};
use crate::library::{
    ConvAxis, ConvMethod, ConvShape, Convolution, Destination, Filter, FilterSource, Library, LibraryError,
    Matrix, Precision,
};

pub(super) struct ConvStep {
    x: Strided,
    /// Whether `x` lies as the library needs it. Only a schedule for a GPU, on the soft one, has it otherwise.
    is_row_major: bool,
    weights: Strided,
    groups: usize,
    skips_padding: bool,
    axes: Vec<Axis>,
    method: ConvMethod,
    packed: Option<Arc<Packed>>,
    scratch: Option<BufferId>,
}

struct Axis {
    output: SizeId,
    pad_before: SizeId,
    stride: usize,
    dilation: usize,
}

impl ConvStep {
    pub fn new(
        product: &Product,
        windows: &Windows,
        method: CpuMethod,
        scratch: Option<BufferId>,
        translator: &mut Translator<'_>,
    ) -> ConvStep {
        let Translator { schedule, sizes, .. } = translator;
        let outputs = product.result_shape().split_off(1);
        let axes = windows.slides.iter().zip(outputs).map(|(slide, output)| Axis {
            output: sizes.id(output),
            pad_before: sizes.id(slide.pad.0),
            stride: slide.stride,
            dilation: slide.dilation,
        });
        let axes = axes.collect();
        let [x, weights] =
            [&product.left, &product.right].map(|load| Strided::new(&load.operand(), schedule, sizes));
        let input = &product.left.layout;
        let is_row_major =
            View::strided(input.shape.clone(), input.strides.clone(), Dim::ZERO).is_contiguous();
        let method = match method {
            CpuMethod::Depthwise => ConvMethod::Depthwise,
            CpuMethod::Winograd { tile } => ConvMethod::Winograd { tile },
            _ => ConvMethod::Direct(precision(method)),
        };
        let Windows { groups, skips_padding, .. } = *windows;
        ConvStep { x, is_row_major, weights, groups, skips_padding, axes, method, packed: None, scratch }
    }

    /// The spatial axes; the entries past the last repeat it.
    fn axes(&self, frame: Frame<'_>) -> [ConvAxis; 3] {
        std::array::from_fn(|position| {
            let position = position.min(self.axes.len() - 1);
            let Axis { output, pad_before, stride, dilation } = self.axes[position];
            let [input, taps] =
                [&self.x, &self.weights].map(|operand| frame.count(operand.shape[position + 1]));
            ConvAxis {
                input,
                output: frame.count(output),
                taps,
                stride,
                dilation,
                pad_before: frame.count(pad_before),
            }
        })
    }

    fn shape<'a>(&self, axes: &'a [ConvAxis; 3], images: usize, frame: Frame<'_>) -> ConvShape<'a> {
        let [depth] = self.weights.last_sizes(frame);
        let out_channels = frame.count(self.weights.shape[0]);
        let groups = self.groups;
        ConvShape { images, axes: &axes[..self.axes.len()], channels: depth * groups, out_channels, groups }
    }

    fn source(&self, frame: Frame<'_>) -> FilterSource {
        let Strided { dtype, ref strides, .. } = self.weights;
        let (data, [col_stride]) =
            (self.weights.start(frame).host_pointer(), self.weights.last_strides(frame));
        FilterSource {
            first_tap: Matrix { data, dtype, row_stride: frame.stride(strides[0]), col_stride },
            tap_strides: std::array::from_fn(|axis| {
                strides.get(axis + 1).map_or(0, |&stride| frame.stride(stride))
            }),
        }
    }

    /// Packs the weights, and tells whether it could.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn pack(&mut self, weights: &Load, packer: &Packer<'_>) -> Result<bool, LibraryError> {
        let frame = packer.frame;
        // Such a processor gets the same integers faster without Winograd's method, which needs 16 bits.
        if self.weights.dtype.is_integer() && packer.library.has_byte_dot() {
            self.method = ConvMethod::Direct(Precision::Full);
        }
        // The packed form serves an image of any size, and no size of one is known yet.
        let axes = self.axes(frame).map(|axis| ConvAxis { input: 1, output: 1, pad_before: 0, ..axis });
        let shape = self.shape(&axes, 1, frame);
        let method = match self.method {
            ConvMethod::Direct(precision) => [0, precision as usize],
            ConvMethod::Depthwise => [1, 0],
            ConvMethod::Winograd { tile } => [2, tile],
        };
        let slides = shape.axes.iter().flat_map(|axis| [axis.stride, axis.dilation]);
        let details = slides.chain([shape.groups, self.skips_padding.into()]).chain(method).collect();
        // SAFETY: this runs only if the layout is constant, so the frame has its sizes; the caller vouches
        // for the buffer.
        let pack = || unsafe {
            let source = self.source(frame);
            if self.skips_padding && !packer.library.is_filter_finite(&shape, source) {
                return Ok(None);
            }
            Ok(Some(Form::Filter(packer.library.pack_filter(&shape, source, self.method)?)))
        };
        self.packed = packer.pack(weights.operand(), details, pack)?;
        Ok(self.packed.is_some())
    }

    /// A row-major copy of the input, in words so that it is aligned for any dtype.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    unsafe fn gathered_input(&self, frame: Frame<'_>) -> Vec<u32> {
        let size = self.x.dtype.size_bytes();
        let count = self.x.count(frame);
        let mut words = vec![0u32; (count * size).div_ceil(size_of::<u32>())];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let first = self.x.start(frame).host_pointer();
        for (index, element) in bytes.chunks_exact_mut(size).take(count).enumerate() {
            let offset = self.x.offset_of(index, self.x.shape.len(), frame) * size as isize;
            // SAFETY: this is an element of the operand.
            element.copy_from_slice(unsafe { std::slice::from_raw_parts(first.offset(offset), size) });
        }
        words
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, library: &Library, frame: Frame<'_>, out: Destination<'_>) {
        let axes = self.axes(frame);
        let shape = self.shape(&axes, frame.count(self.x.shape[0]), frame);
        // SAFETY: the caller vouches for the weights, and the scratch is this step's until it ends.
        let fresh = self.scratch.and_then(|scratch| unsafe {
            let room = frame.buffers[scratch.0];
            let library = library.packing_into(room.host_pointer(), room.bytes as usize);
            let source = self.source(frame);
            let may_be_packed = !self.skips_padding || library.is_filter_finite(&shape, source);
            may_be_packed.then(|| library.pack_filter(&shape, source, self.method).ok()).flatten()
        });
        let filter = match (self.packed.as_ref().map(|packed| &packed.form), &fresh) {
            (Some(Form::Filter(filter)), _) | (_, Some(filter)) => Filter::Packed(filter),
            _ => Filter::Strided(self.source(frame), self.method),
        };
        // SAFETY: the caller vouches for the input.
        let gathered = (!self.is_row_major).then(|| unsafe { self.gathered_input(frame) });
        let x = gathered
            .as_ref()
            .map_or(self.x.start(frame).host_pointer().cast_const(), |copy| copy.as_ptr().cast());
        let call = Convolution { shape, x, x_dtype: self.x.dtype, filter, out };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe {
            if self.skips_padding {
                library.convolution_without_padding(&call)
            } else {
                library.convolution(&call)
            }
        }
    }
}
