//! Hands a convolution step to the library, with a packed filter if its weights are constant.

use std::sync::Arc;

use tensmith_ir::schedule::{BufferId, ConvCall};
use tensmith_ir::{Dim, Numerics, Schedule};

use super::packing::{Form, Packed, Packer};
use crate::device::frame::Strided;
use crate::device::{Frame, SizeId, Sizes, Use};
use crate::library::{
    ConvAxis, ConvShape, Convolution, Destination, Filter, FilterSource, Library, LibraryError, Matrix,
};

/// The side of an image whose size is symbolic, as far as the choice of a method goes.
const TYPICAL_SIDE: i64 = 256;

pub(super) struct ConvStep {
    x: Strided,
    weights: Strided,
    groups: usize,
    axes: Vec<Axis>,
    packed: Option<Arc<Packed>>,
}

struct Axis {
    output: SizeId,
    pad_before: SizeId,
    stride: usize,
    dilation: usize,
}

impl ConvStep {
    pub fn new(call: &ConvCall, schedule: &Schedule, sizes: &mut Sizes) -> ConvStep {
        let axes = call.spec.slides.iter().zip(call.row_shape().split_off(1)).map(|(slide, output)| Axis {
            output: sizes.id(output),
            pad_before: sizes.id(slide.pad.0),
            stride: slide.stride,
            dilation: slide.dilation,
        });
        let axes = axes.collect();
        let [x, weights] = [&call.x, &call.weights].map(|operand| Strided::new(operand, schedule, sizes));
        ConvStep { x, weights, groups: call.spec.groups, axes, packed: None }
    }

    pub fn out_channels(&self, frame: Frame<'_>) -> usize {
        frame.count(self.weights.shape[0])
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
        let ([depth], out_channels, groups) =
            (self.weights.last_sizes(frame), self.out_channels(frame), self.groups);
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

    /// Packs the weights if they are `buffer`.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn adopt(
        &mut self,
        call: &ConvCall,
        buffer: BufferId,
        packer: &Packer<'_>,
    ) -> Result<Use, LibraryError> {
        if call.weights.buffer == buffer {
            let typical = |dim: Dim, guess: i64| {
                dim.substitute(&|_| Some(guess.into())).as_const().map_or(1, |size| size.max(1) as usize)
            };
            let (frame, rows) = (packer.frame, call.row_shape());
            let mut axes = self.axes(frame);
            for (axis, (&input, &output)) in
                axes.iter_mut().zip(call.x.layout.shape[1..].iter().zip(&rows[1..]))
            {
                (axis.input, axis.output) = (typical(input, TYPICAL_SIDE), typical(output, TYPICAL_SIDE));
            }
            let shape = self.shape(&axes, typical(rows[0], 1), frame);
            let sizes =
                shape.axes.iter().flat_map(|axis| [axis.input, axis.output, axis.stride, axis.dilation]);
            let numerics = packer.schedule.numerics;
            let allowed =
                [Numerics::Reassociate, Numerics::Approximate].map(|class| usize::from(numerics >= class));
            let details = sizes.chain([shape.images, shape.groups]).chain(allowed).collect();
            let pack = || {
                // SAFETY: this runs only if the layout is constant, so the frame has its sizes; the caller
                // vouches for the buffer.
                unsafe { packer.library.pack_filter(&shape, self.source(frame), numerics) }.map(Form::Filter)
            };
            self.packed = packer.pack(call.weights.clone(), details, pack)?;
        }
        let is_read = call.x.buffer == buffer || (call.weights.buffer == buffer && self.packed.is_none());
        Ok(if is_read { Use::Aligned } else { Use::None })
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, library: &Library, frame: Frame<'_>, out: Destination<'_>) {
        let axes = self.axes(frame);
        let filter = match self.packed.as_ref().map(|packed| &packed.form) {
            Some(Form::Filter(filter)) => Filter::Packed(filter),
            _ => Filter::Strided(self.source(frame)),
        };
        let (shape, x) =
            (self.shape(&axes, frame.count(self.x.shape[0]), frame), self.x.start(frame).host_pointer());
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe { library.convolution(&Convolution { shape, x, x_dtype: self.x.dtype, filter, out }) }
    }
}
