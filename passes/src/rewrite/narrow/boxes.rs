//! Boxes of a tensor: one span of indices on each axis.

use tensmith_ir::{Dim, Layer, Span, View, contiguous_strides};

/// A span for each axis, with a positive step.
pub(super) type Part = Vec<Span>;

pub(super) fn whole(shape: &[Dim]) -> Part {
    shape.iter().map(|&size| Span::new(0, size)).collect()
}

pub(super) fn last(span: Span) -> Dim {
    span.start + (span.len - 1) * span.step
}

/// A box in `shape` that holds both.
pub(super) fn hull(a: &Part, b: &Part, shape: &[Dim]) -> Part {
    let ordered = |a: Dim, b: Dim| match () {
        _ if a.at_most(b).is_yes() => Some((a, b)),
        _ => b.at_most(a).is_yes().then_some((b, a)),
    };
    let both = |a: Span, b: Span| {
        // The start of an empty span need not be in range.
        let (start, _) = ordered(a.start, b.start).filter(|_| a.len.minimum(b.len).at_least(1).is_yes())?;
        let (_, end) = ordered(last(a), last(b))?;
        Some(Span::new(start, end + 1 - start))
    };
    let span = |((&a, &b), &size)| if a == b { a } else { both(a, b).unwrap_or(Span::new(0, size)) };
    a.iter().zip(b).zip(shape).map(span).collect()
}

/// The view that takes `inner` out of a tensor that holds `outer`, which is their hull.
pub(super) fn within(outer: &Part, inner: &Part) -> View {
    let lens = |part: &Part| part.iter().map(|span| span.len).collect::<Vec<Dim>>();
    let mut strides = contiguous_strides(&lens(outer));
    let mut offset = Dim::ZERO;
    for ((outer, inner), stride) in outer.iter().zip(inner).zip(&mut strides).filter(|((a, b), _)| a != b) {
        offset = offset + (inner.start - outer.start) * *stride;
        *stride = *stride * inner.step;
    }
    View::strided(lens(inner), strides, offset)
}

/// A box of `source` that holds all that `view` reads.
pub(super) fn read_by(view: &View, source: &[Dim]) -> Part {
    let Some(maps) = view.axis_maps(source) else { return whole(source) };
    maps.indices
        .iter()
        .zip(source)
        .map(|(index, &size)| span_of(index).unwrap_or(Span::new(0, size)))
        .collect()
}

fn span_of(index: &Layer) -> Option<Span> {
    let moves: Vec<(Dim, Dim)> = index
        .shape
        .iter()
        .copied()
        .zip(index.strides.iter().copied())
        .filter(|(_, step)| *step != Dim::ZERO)
        .collect();
    if let [(len, step)] = moves[..]
        && let Some(step) = step.as_const().filter(|step| step.is_positive())
    {
        return Some(Span { start: index.offset, len, step });
    }
    let (first, last) = index.reach();
    moves.iter().all(|(len, _)| len.at_least(1).is_yes()).then(|| Span::new(first, last + 1 - first))
}

/// `view` of `source`, as a view of the box `part` of it, which holds all that it reads.
pub(super) fn view_of_part(view: &View, source: &[Dim], part: &Part) -> Option<View> {
    if *part == whole(source) {
        return Some(view.clone());
    }
    let maps = view.axis_maps(source)?;
    let units = contiguous_strides(&part.iter().map(|span| span.len).collect::<Vec<Dim>>());
    let mut strides = vec![Dim::ZERO; maps.shape.len()];
    let mut offset = Dim::ZERO;
    for ((index, span), unit) in maps.indices.iter().zip(part).zip(units) {
        offset = offset + (index.offset - span.start).exact_div(span.step)? * unit;
        for (stride, step) in strides.iter_mut().zip(&index.strides) {
            *stride = *stride + step.exact_div(span.step)? * unit;
        }
    }
    Some(View::strided(maps.shape, strides, offset).then(&View::contiguous(view.shape())))
}
