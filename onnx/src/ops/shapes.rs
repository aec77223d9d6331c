//! Ops that read shapes, or move elements without looking at them.

use tensmith_ir::builder::expand::Edge;
use tensmith_ir::{DType, Dim, Expr, MAX_RANK, Relation};

use super::{Row, many, one};
use crate::ImportError;
use crate::import::{Node, Result, Sign};

pub const OPS: &[Row] = &[
    one("CenterCropPad", 18, center_crop_pad),
    one("Concat", 4, |n| Ok(n.g.concat(n.required("axis", Node::int)? as isize, &n.inputs()))),
    one("DepthToSpace", 1, depth_to_space),
    one("Expand", 8, expand),
    one("Flatten", 1, flatten),
    one("Pad", 2, pad),
    one("Reshape", 5, reshape),
    one("Shape", 1, shape),
    one("Size", 1, |n| Ok(n.g.size(n.input(0).ty().element_count()))),
    one("Slice", 1, slice),
    one("SpaceToDepth", 1, space_to_depth),
    many("Split", 2, split),
    one("Squeeze", 1, squeeze),
    one("Tile", 6, |n| Ok(n.input(0).tile(&n.sizes(n.input(1), Sign::Unsigned)?))),
    one("Transpose", 1, transpose),
    one("Unsqueeze", 1, unsqueeze),
];

/// A list of axes that is an attribute in older opsets and an input in newer ones.
pub fn axes(n: &Node<'_, '_>, position: usize) -> Result<Option<Vec<isize>>> {
    let listed = match n.optional(position) {
        Some(input) => Some(n.integers(input)?),
        None => n.ints("axes"),
    };
    Ok(listed.map(|axes| axes.into_iter().map(|axis| axis as isize).collect()))
}

/// The axes that `count` entries apply to, counted from the front. By default they are the first ones.
pub fn listed_axes<'g>(
    n: &Node<'_, 'g>,
    x: Expr<'g>,
    listed: Option<Vec<isize>>,
    count: usize,
) -> Result<Vec<usize>> {
    let listed = listed.unwrap_or_else(|| (0..count as isize).collect());
    let axes = listed.iter().map(|&axis| n.axis_of(x, axis)).collect::<Result<Vec<usize>>>()?;
    let repeats = (1..axes.len()).any(|at| axes[..at].contains(&axes[at]));
    ensure!(n, axes.len() == count && !repeats, "it needs {count} different axes, and has {listed:?}");
    Ok(axes)
}

/// Sizes that are an attribute in older opsets and an input in newer ones.
fn listed_sizes(n: &Node<'_, '_>, name: &str, position: usize, sign: Sign) -> Result<Option<Vec<Dim>>> {
    match n.optional(position) {
        Some(input) => n.sizes(input, sign).map(Some),
        None => Ok(n.ints(name).map(|sizes| sizes.into_iter().map(Dim::from).collect())),
    }
}

fn shape<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let shape = n.input(0).shape();
    let rank = shape.len() as i64;
    let clamped = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
    let picked = shape.get(clamped(n.int("start").unwrap_or(0))..clamped(n.int("end").unwrap_or(rank)));
    let sizes: Vec<Expr<'g>> =
        picked.unwrap_or(&[]).iter().map(|&size| n.g.size(size).reshape([1])).collect();
    Ok(if sizes.is_empty() { n.g.scalar(DType::I64, 0.0).broadcast([0]) } else { n.g.concat(0, &sizes) })
}

fn reshape<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, mut sizes, copies) = (n.input(0), n.sizes(n.input(1), Sign::Signed)?, !n.flag("allowzero"));
    let copied = |axis: usize| x.shape().get(axis).copied().filter(|_| copies);
    for (axis, size) in sizes.iter_mut().enumerate().filter(|(_, size)| **size == Dim::ZERO) {
        *size = copied(axis).unwrap_or(Dim::ZERO);
    }
    // A size that data decides may be 0 or -1 too, and only the run can tell.
    let is_late = |size: Dim| size.as_symbol().is_some_and(|symbol| symbol.least() < 0);
    if sizes.iter().any(|&size| is_late(size)) {
        let resolved = |(axis, &size): (usize, &Dim)| match (n.g.size(size), copied(axis)) {
            (given, Some(own)) if is_late(size) => given.ne(0).select(given, own),
            (given, _) => given,
        };
        let given: Vec<Expr<'g>> = sizes.iter().enumerate().map(resolved).collect();
        let others = given.iter().fold(n.g.size(1), |all, size| all * size.abs());
        let rest = n.g.size(x.ty().element_count()) / others.maximum(1);
        for (size, given) in sizes.iter_mut().zip(given).filter(|(size, _)| is_late(**size)) {
            *size = n.late_size(given.eq(-1).select(rest, given))?;
        }
    }
    Ok(x.reshape(sizes))
}

fn flatten<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = (n.input(0), n.axis(1));
    let shape = x.shape();
    let (outer, inner) =
        shape.split_at(if axis == shape.len() as isize { shape.len() } else { n.axis_of(x, axis)? });
    Ok(x.reshape([Dim::product(outer), Dim::product(inner)]))
}

fn expand<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, sizes) = (n.input(0), n.sizes(n.input(1), Sign::Unsigned)?);
    Ok(x.broadcast(n.g.broadcast_shapes(&[x.shape(), sizes.clone()]).unwrap_or(sizes)))
}

fn transpose<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    Ok(x.permute(&n.counts("perm").unwrap_or_else(|| (0..x.rank()).rev().collect())))
}

fn squeeze<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let mut removed = Vec::new();
    match axes(n, 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => removed = axes.iter().map(|&axis| n.axis_of(x, axis)).collect::<Result<_>>()?,
        None => {
            for (axis, size) in x.shape().into_iter().enumerate() {
                if is_one(n, size)? {
                    removed.push(axis);
                }
            }
        }
    }
    Ok((0..x.rank()).rev().filter(|axis| removed.contains(axis)).fold(x, |x, axis| x.squeeze(axis as isize)))
}

/// Whether a size is 1. The caller is asked for one of the inputs', and one that data decides is guessed.
fn is_one(n: &Node<'_, '_>, size: Dim) -> Result<bool> {
    if size.at_least(2).is_yes() {
        return Ok(false);
    }
    match n.fixed(size) {
        Ok(size) => Ok(size == 1),
        Err(needs @ ImportError::NeedsInputs { .. }) => Err(needs),
        Err(_) => Ok(n.guess_equal(size, Dim::ONE)),
    }
}

fn unsqueeze<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, listed) = (n.input(0), axes(n, 1)?.ok_or_else(|| n.error("its axes are missing"))?);
    let rank = x.rank() + listed.len();
    ensure!(n, rank <= MAX_RANK, "the result has {rank} axes, and the limit is {MAX_RANK}");
    let is_new = |axis: isize| listed.contains(&axis) || listed.contains(&(axis - rank as isize));
    let result = (0..rank as isize).filter(|&axis| is_new(axis)).fold(x, Expr::unsqueeze);
    ensure!(n, result.rank() == rank, "{listed:?} are not different axes of a result that has {rank}");
    Ok(result)
}

fn slice<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let bounds =
        |name, position| listed_sizes(n, name, position, Sign::Signed).map(Option::unwrap_or_default);
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let axes = listed_axes(n, x, axes(n, 3)?, starts.len())?;
    let steps = n.optional(4).map_or(Ok(vec![1; axes.len()]), |steps| n.integers(steps))?;
    ensure!(
        n,
        ends.len() == axes.len() && steps.len() == axes.len(),
        "its starts, ends and steps differ in length"
    );
    Ok((0..axes.len()).fold(x, |x, at| x.slice_clamped(axes[at] as isize, starts[at], ends[at], steps[at])))
}

fn split<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis, count) = (n.input(0), n.axis(0), n.proto.output.len());
    let sizes =
        listed_sizes(n, "split", 1, Sign::Unsigned)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
            let (total, most) = (x.dim(axis), x.dim(axis).ceil_div(count));
            (0..count).map(|part| (total - most * part).minimum(most).maximum(0)).collect()
        });
    ensure!(
        n,
        sizes.len() == count && n.count("num_outputs").is_none_or(|stated| stated == count),
        "it has {count} outputs"
    );
    pieces(n, x, axis, &sizes)
}

/// Consecutive slices of these sizes, which must cover the axis.
pub fn pieces<'g>(n: &Node<'_, 'g>, x: Expr<'g>, axis: isize, sizes: &[Dim]) -> Result<Vec<Expr<'g>>> {
    let (mut end, mut pieces) = (Dim::ZERO, Vec::new());
    for &size in sizes {
        pieces.push(x.slice(axis, end, size));
        end = end + size;
    }
    ensure!(
        n,
        n.g.require(end, Relation::Equal, x.dim(axis)),
        "its parts add up to {end}, not {}",
        x.dim(axis)
    );
    Ok(pieces)
}

fn pad<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, pads) = (n.input(0), listed_sizes(n, "pads", 1, Sign::Signed)?.unwrap_or_default());
    let listed = axes(n, 3)?;
    let count = listed.as_ref().map_or(x.rank(), Vec::len);
    ensure!(n, pads.len() == 2 * count, "it needs {} pads, and has {}", 2 * count, pads.len());
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
    for (at, axis) in listed_axes(n, x, listed, count)?.into_iter().enumerate() {
        widths[axis] = (pads[at], pads[count + at]);
    }
    let given = n.optional(2).filter(|fill| fill.ty().element_count() != Dim::ZERO);
    let fill = given.map_or_else(|| n.g.scalar(x.dtype(), n.float_or("value", 0.0)), Expr::item);
    let modes =
        [("constant", Edge::Zero), ("reflect", Edge::Reflect), ("edge", Edge::Repeat), ("wrap", Edge::Wrap)];
    Ok(match n.choice("mode", &modes) {
        Edge::Zero => x.pad_or_crop(&widths, fill),
        edge => x.pad_edges(&widths, edge),
    })
}

fn center_crop_pad<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, sizes) = (n.input(0), n.sizes(n.input(1), Sign::Unsigned)?);
    let axes = listed_axes(n, x, axes(n, 2)?, sizes.len())?;
    Ok(axes.into_iter().zip(sizes).fold(x, |x, (axis, size)| {
        let change = size - x.dim(axis as isize);
        let before = change.maximum(0).floor_div(2) - (-change).maximum(0).floor_div(2);
        x.pad_axis(axis as isize, before, change - before, x.scalar_like(0.0))
    }))
}

/// The side of a block, and whether the channel varies fastest among the channels of blocks.
fn blocks(n: &Node<'_, '_>) -> Result<(Dim, bool)> {
    Ok((n.required("blocksize", Node::count)?.into(), n.choice("mode", &[("DCR", true), ("CRD", false)])))
}

fn depth_to_space<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, (side, channel_last)) = (n.input(0), blocks(n)?);
    let [batch, depth, height, width] = n.shape(x)?;
    let channels = depth.floor_div(side * side);
    let spread = if channel_last {
        x.unflatten(1, &[side, side, channels]).permute(&[0, 3, 4, 1, 5, 2])
    } else {
        x.unflatten(1, &[channels, side, side]).permute(&[0, 1, 4, 2, 5, 3])
    };
    Ok(spread.reshape([batch, channels, height * side, width * side]))
}

fn space_to_depth<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, (side, channel_last)) = (n.input(0), blocks(n)?);
    let [batch, channels, height, width] = n.shape(x)?;
    let (height, width) = (height.floor_div(side), width.floor_div(side));
    let order = if channel_last { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let gathered = x.reshape([batch, channels, height, side, width, side]).permute(&order);
    Ok(gathered.reshape([batch, channels * side * side, height, width]))
}
