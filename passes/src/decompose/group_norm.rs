//! The norm of groups of channels, where channels are last in memory.
//!
//! A group's elements are then a few adjacent ones from each pixel, which fill no vector. So each channel is summed
//! by itself, with all channels in the lanes, and only those sums are grouped.

use tensmith_ir::{Dim, Expr, Op, ReduceOp, contiguous_strides};

use super::{Decomposer, under_view};

/// How many ops back a product is looked for.
const LONGEST_SEARCH: usize = 32;
/// The pixels are summed in about this many parts, so that threads can share them.
const PARTS: i64 = 16;
const FEWEST_PIXELS_IN_PARTS: i64 = 1024;

/// A norm's operand, with the normalized axis in parts.
pub(super) struct Groups {
    shape: Vec<Dim>,
    /// The part that counts the channels of a group.
    channels: usize,
    /// The other parts.
    pixels: Vec<usize>,
}

impl<'g> Decomposer<'g, '_> {
    /// The parts of `axis`, if the rows along it will lie between each other in memory.
    pub(super) fn interleaved_groups(&self, x: Expr<'g>, axis: usize) -> Option<Groups> {
        let (base, view) = under_view(x);
        if self.target.is_gpu() || axis == 0 || view.shape().len() < 3 {
            return None;
        }
        let innermost = innermost_axis(base, LONGEST_SEARCH)?;
        let maps = view.axis_maps(&base.shape())?;
        let steps = &maps.indices[innermost].strides;
        let parts = (0..maps.shape.len()).filter(|&part| maps.part_of[part] == axis);
        let (channels, pixels): (Vec<usize>, Vec<usize>) = parts.partition(|&part| steps[part] == Dim::ONE);
        let &[channels] = &channels[..] else { return None };
        let has_groups = steps.contains(&maps.shape[channels]);
        (has_groups && !pixels.is_empty()).then_some(Groups { shape: maps.shape, channels, pixels })
    }

    pub(super) fn group_norm(&self, x: Expr<'g>, groups: &Groups, epsilon: f64) -> Expr<'g> {
        let Groups { shape, channels, pixels } = groups;
        let area = pixels.iter().fold(Dim::ONE, |area, &part| area * shape[part]);
        let mean = |terms: Expr<'g>| {
            let is_large = !area.at_most(FEWEST_PIXELS_IN_PARTS).is_yes();
            let sums = if is_large { self.reduce_parts(ReduceOp::Sum, terms, pixels, PARTS) } else { terms };
            let of_channels = self.reduce(ReduceOp::Sum, sums, pixels);
            self.reduce(ReduceOp::Sum, of_channels, &[*channels]) / (area * shape[*channels])
        };
        // A concat of one operand is a copy in memory, from which all channels are loaded as one run.
        let for_each_channel = |of_groups: Expr<'g>| {
            let mut spread = of_groups.shape();
            spread[*channels] = shape[*channels];
            of_groups.broadcast(spread).apply(Op::Concat { axis: *channels })
        };
        let in_parts = x.reshape(shape);
        let centre = for_each_channel(mean(in_parts));
        // With the other sign, this is not the value below, which would be stored for its two readers.
        let deviation = centre - in_parts;
        let scale = for_each_channel((mean(deviation * deviation) + epsilon).rsqrt());
        ((in_parts - centre) * scale).reshape(x.shape())
    }
}

/// The axis along which `x` will be adjacent in memory, if a product decides that.
fn innermost_axis(x: Expr<'_>, budget: usize) -> Option<usize> {
    let (op, operands) = x.definition()?;
    let budget = budget.checked_sub(1)?;
    match op {
        Op::Conv(_) | Op::MatMul { .. } => Some(x.rank() - 1),
        Op::View(view) => {
            let source = operands[0].shape();
            let inner = innermost_axis(operands[0], budget)?;
            let (parts, part_of) = view.split_until_affine()?;
            let unit = contiguous_strides(&source)[inner];
            parts.strides.iter().position(|&stride| stride == unit).map(|part| part_of[part])
        }
        _ if op.is_pointwise() || matches!(op, Op::Concat { .. } | Op::Pad { .. } | Op::Reduce { .. }) => {
            let whole = operands.iter().find(|&&operand| !under_view(operand).1.repeats());
            innermost_axis(*whole.unwrap_or(&operands[0]), budget)
        }
        _ => None,
    }
}
