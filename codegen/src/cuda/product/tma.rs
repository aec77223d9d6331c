//! Describes operands to TMA, and copies those that it cannot read where they lie.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::kernel::{Address, Affine, Instr, InstrKind, Reg, Store};
use tensmith_schedule::{BufferId, Kernel};

use super::operands::Axis;
use super::problem::{Guards, Problem};
use crate::cuda::{ALIGNMENT_BYTES, Call, Im2col, TensorMap, div_ceil, kernel};

/// TMA's coordinates are 32 bits with a sign, and a tile may reach past the end.
pub(super) const LARGEST_SIZE: i64 = 1 << 30;
/// In elements. Its strides are under 2^40 bytes.
const LARGEST_STRIDE: i64 = 1 << 38;
const LARGEST_WINDOW_STRIDE: usize = 8;
/// Im2col mode has 16 bits for the offsets of all the spatial axes together.
const OFFSET_BITS: usize = 16;

/// An operand's axes, from the innermost.
#[derive(Clone)]
pub(super) struct Source {
    pub buffer: BufferId,
    dtype: DType,
    offset: Dim,
    shape: Vec<Dim>,
    strides: Vec<Dim>,
}

impl Source {
    /// Matrices as `[batch, outer, inner]`, filters as `[outputs, taps, channels]`, and an input as it is.
    pub fn of(problem: &Problem<'_>, position: usize) -> Option<Source> {
        let load = problem.load(position);
        let mut shape = load.layout.shape.clone();
        let mut strides = load.layout.strides.clone();
        match (problem.windows, position) {
            (Some(_), 0) => {}
            (Some(_), _) => {
                let channels = load.size_from_end(1);
                shape = vec![shape[0], Dim::product(&shape[1..shape.len() - 1]), channels];
                strides = vec![problem.k, channels, Dim::ONE];
            }
            (None, _) => {
                let matrices = problem.matrices(position)?;
                let count = if matrices.stride == Dim::ZERO { Dim::ONE } else { problem.batch };
                shape = vec![count, load.size_from_end(2), problem.k];
                if matrices.is_column_major {
                    shape.swap(1, 2);
                }
                strides = vec![matrices.stride, matrices.pitch, Dim::ONE];
            }
        }
        shape.reverse();
        strides.reverse();
        Some(Source { buffer: load.buffer, dtype: problem.dtype, offset: load.layout.offset, shape, strides })
    }

    /// Adds what TMA needs of the sizes, wherever the elements lie.
    pub fn guard_sizes(&self, guards: &mut Guards) -> Option<()> {
        self.shape.iter().try_for_each(|&size| guards.at_most(size, LARGEST_SIZE))
    }

    /// Adds what it needs to read them in place.
    pub fn guard_layout(&self, guards: &mut Guards) -> Option<()> {
        (self.strides[0] == Dim::ONE).then_some(())?;
        guards.aligned([self.offset], self.dtype)?;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).skip(1) {
            if size != Dim::ONE {
                guards.aligned([stride], self.dtype)?;
                guards.at_most(1, stride)?;
                guards.at_most(stride, LARGEST_STRIDE)?;
            }
        }
        Some(())
    }

    /// The strides of a copy whose rows are aligned, and then its length.
    fn packed_strides(&self) -> Vec<Dim> {
        let aligned = ALIGNMENT_BYTES as usize / self.dtype.size_bytes();
        let mut strides = vec![Dim::ONE, div_ceil(self.shape[0], aligned) * aligned];
        for &size in &self.shape[1..] {
            strides.push(strides[strides.len() - 1] * size);
        }
        strides
    }

    /// The elements that such a copy takes.
    pub fn packed_len(&self) -> Dim {
        self.packed_strides()[self.shape.len()]
    }

    /// The launch that makes the copy, at `offset` elements into `scratch`, and the copy itself.
    pub fn pack(&self, scratch: BufferId, offset: Dim) -> (Call, Source) {
        let mut strides = self.packed_strides();
        strides.pop();

        // Each loop's extent and its two strides, from the innermost. Axes that run on are one loop.
        let mut loops: Vec<[Dim; 3]> = Vec::new();
        for ((&size, &from), &to) in self.shape.iter().zip(&self.strides).zip(&strides) {
            match loops.last_mut() {
                Some(_) if size == Dim::ONE => {}
                Some([extent, inner_from, inner_to])
                    if *extent * *inner_from == from && *extent * *inner_to == to =>
                {
                    *extent = *extent * size;
                }
                _ => loops.push([size, from, to]),
            }
        }
        let column = |index: usize| loops.iter().rev().map(|parts| parts[index]).collect();
        let address = |buffer: usize, offset: Dim| Address {
            buffer,
            affine: Affine { strides: column(1 + buffer), offset },
            indirect: None,
        };
        let copy = Kernel {
            parallel: column(0),
            serial: Vec::new(),
            buffers: vec![self.dtype; 2],
            body: vec![Instr { dtype: self.dtype, kind: InstrKind::Load(address(0, self.offset)) }],
            stores: vec![Store {
                address: address(1, offset),
                value: Reg(0),
                combine: None,
                is_sorted: false,
            }],
        };
        (
            kernel::call(&copy, &[self.buffer, scratch]),
            Source { buffer: scratch, offset, strides, ..self.clone() },
        )
    }

    pub fn map(&self, box_shape: &[usize], im2col: Option<Im2col>) -> TensorMap {
        // An axis of size 1 has no stride of its own, but TMA wants an aligned one.
        let packed = self.packed_strides();
        let stride =
            |axis: usize| if self.shape[axis] == Dim::ONE { packed[axis] } else { self.strides[axis] };
        TensorMap {
            buffer: self.buffer,
            dtype: self.dtype,
            offset: self.offset,
            shape: self.shape.clone(),
            strides: (1..self.shape.len()).map(stride).collect(),
            box_shape: box_shape.iter().map(|&size| size as u32).collect(),
            im2col,
        }
    }
}

/// The windows along `axes`, if they are within the limits of im2col mode.
pub(super) fn im2col(axes: &[Axis]) -> Option<Im2col> {
    (1..=3).contains(&axes.len()).then_some(())?;
    let corner_limit = 1 << (OFFSET_BITS / axes.len() - 1);
    let corner = |offset: i64| (-corner_limit..corner_limit).contains(&offset).then_some(offset as i32);
    let mut im2col = Im2col::default();
    for Axis { slide, taps, .. } in axes.iter().rev() {
        let last_tap = (taps.as_const()? - 1) * slide.dilation as i64;
        if !(0..2 * corner_limit).contains(&last_tap) || slide.stride > LARGEST_WINDOW_STRIDE {
            return None;
        }
        im2col.lower_corner.push(corner(-slide.pad.0.as_const()?)?);
        im2col.upper_corner.push(corner(slide.pad.1.as_const()? - last_tap)?);
        im2col.strides.push(slide.stride as u32);
    }
    Some(im2col)
}
