//! Writes operands as the structs of `operands.cuh`, and finds how their tiles can be fetched.

use tensmith_ir::{Dim, Slide};
use tensmith_schedule::{Encoding, Windows};

use super::problem::{Guards, Problem};
use crate::cuda::signature::Signature;

/// The `Fetch` of `operands.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fetch {
    CopyTerms,
    CopyLines,
    GatherTerms,
    GatherLines,
}

impl Fetch {
    /// The way that works for an operand at any alignment.
    pub fn gather(problem: &Problem<'_>, position: usize) -> Fetch {
        let terms_are_adjacent = match problem.matrices(position) {
            Some(matrices) => !matrices.is_column_major,
            None => problem.load(position).layout.strides.last() == Some(&Dim::ONE),
        };
        if terms_are_adjacent { Fetch::GatherTerms } else { Fetch::GatherLines }
    }

    /// The way by `cp.async`, if there is one under some more `guards`.
    pub fn copy(problem: &Problem<'_>, position: usize, guards: &mut Guards) -> Option<Fetch> {
        let load = problem.load(position);
        if load.encoding != Encoding::Plain(problem.dtype) {
            return None;
        }
        let mut more = guards.clone();
        let fetch = if let Some(matrices) = problem.matrices(position) {
            more.aligned([load.layout.offset, matrices.pitch, matrices.stride], problem.dtype)?;
            if matrices.is_column_major { Fetch::CopyLines } else { Fetch::CopyTerms }
        } else {
            let (&Dim::ONE, others) = load.layout.strides.split_last()? else { return None };
            let group_channels = problem.windows.map(|_| problem.product.right.size_from_end(1))?;
            more.aligned(others.iter().copied().chain([load.layout.offset, group_channels]), problem.dtype)?;
            Fetch::CopyTerms
        };
        *guards = more;
        Some(fetch)
    }

    pub fn gathers(self) -> bool {
        matches!(self, Fetch::GatherTerms | Fetch::GatherLines)
    }

    pub fn name(self) -> &'static str {
        match self {
            Fetch::CopyTerms => "COPY_TERMS",
            Fetch::CopyLines => "COPY_LINES",
            Fetch::GatherTerms => "GATHER_TERMS",
            Fetch::GatherLines => "GATHER_LINES",
        }
    }
}

/// One spatial axis of a convolution.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub slide: Slide,
    /// The input's size and stride.
    pub size: Dim,
    pub pitch: Dim,
    pub taps: Dim,
}

impl Axis {
    pub fn all(problem: &Problem<'_>, windows: &Windows) -> Vec<Axis> {
        let input = &problem.product.left.layout;
        let axis = |(axis, &slide): (usize, &Slide)| Axis {
            slide,
            size: input.shape[axis],
            pitch: input.strides[axis],
            taps: problem.product.right.layout.shape[axis],
        };
        (1..).zip(&windows.slides).map(axis).collect()
    }

    /// The number of windows, of taps, the stride, the dilation and the padding before.
    pub fn movement(&self) -> [Dim; 5] {
        let Slide { stride, dilation, pad } = self.slide;
        [self.slide.count(self.size, self.taps), self.taps, stride.into(), dilation.into(), pad.0]
    }
}

/// Declares `left` and `right`.
pub(super) fn declare(signature: &mut Signature, problem: &Problem<'_>) -> Option<String> {
    let left = match problem.windows {
        Some(windows) => patches(signature, problem, windows),
        None => matrices(signature, problem, 0, "left")?,
    };
    Some(left + &matrices(signature, problem, 1, "right")?)
}

/// Declares one operand that is not a convolution's input.
pub(super) fn matrices(
    signature: &mut Signature,
    problem: &Problem<'_>,
    position: usize,
    name: &str,
) -> Option<String> {
    let load = problem.load(position);
    let matrices = problem.matrices(position)?;
    let strides = if matrices.is_column_major {
        [matrices.stride, Dim::ONE, matrices.pitch]
    } else {
        [matrices.stride, matrices.pitch, Dim::ONE]
    };
    let data = signature.operand(load);
    Some(format!(
        "  const Matrices<{}> {name}{{{data}, {}}};\n",
        load.encoding.name(),
        signature.sizes(&strides)
    ))
}

fn patches(signature: &mut Signature, problem: &Problem<'_>, windows: &Windows) -> String {
    let input = &problem.product.left;
    let axes = Axis::all(problem, windows);
    let fits = |size: Dim| size.at_most(i32::MAX).is_yes();
    let strides = &input.layout.strides;
    let channel_stride = strides[strides.len() - 1];
    let group_channels = problem.product.right.size_from_end(1);
    let span = |size: Dim, stride: Dim| size * stride.maximum(-stride).maximum(1);
    let padded_span = |axis: &Axis| span(axis.size + axis.slide.pad.0 + axis.slide.pad.1, axis.pitch);
    let image_span = axes.iter().map(padded_span).fold(span(group_channels, channel_stride), |a, b| a + b);
    let counter = if fits(problem.m) { "u32" } else { "u64" };
    let position = if fits(image_span) { "i32" } else { "i64" };

    let data = signature.operand(input);
    let sizes = signature.sizes(&[strides[0], channel_stride, group_channels]);
    let mut text = format!(
        "  const Patches<{}, {}, {counter}, {position}> left{{{data}, {sizes}, {{\n",
        input.encoding.name(),
        axes.len()
    );
    for axis in axes {
        let extent = signature.sizes(&[axis.size, axis.pitch]);
        let is_padded = axis.slide.pad != (Dim::ZERO, Dim::ZERO);
        text += &format!("      {{{extent}, {}, {is_padded}}},\n", signature.sizes(&axis.movement()));
    }
    text + "  }};\n"
}
