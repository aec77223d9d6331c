//! Reads a form as a call of a given function.
//!
//! Most ops are one call. A view may be several, since it is only an index map: with axes of size 1,
//! one view can be a reshape, a transpose and a broadcast.

use std::rc::Rc;

use egg::Id;
use rustc_hash::FxHashMap;
use tensmith_ir::text::{Attribute, AttributeKind, Datum, Function, describe};
use tensmith_ir::{Dim, Layer, Op, Span, Type, View};

use super::Matcher;
use crate::functions::{is_view, with_rows_of};
use crate::{Form, Pattern};

/// How many other readers of a tensor are tried as the whole that a slice was taken from.
const WHOLES_LIMIT: usize = 64;
/// The longest axis that is searched for repeats.
const REPEAT_LIMIT: i64 = 4096;

/// The values of the attributes in each way to read an op: by function, op and type of the first operand.
pub(crate) type Readings = FxHashMap<(&'static str, u32, u32), Rc<[Vec<Datum>]>>;

/// One way to read a form.
pub(super) struct Reading<'a> {
    pub operands: &'a [Id],
    /// The operand, where it is not the form's own.
    pub source: Option<Id>,
    /// The values of the attributes are `attributes[which]`.
    pub attributes: Rc<[Vec<Datum>]>,
    pub which: usize,
}

pub(super) fn may_read(function: &Function, op: &Op) -> bool {
    match op {
        Op::View(_) => is_view(function),
        Op::Unary(_) if function.name == "unary" => true,
        Op::Binary(_) if function.name == "binary" => true,
        Op::MatMul { .. } if function.name == "bmm" => true,
        _ => function.name == op.name(),
    }
}

impl<'a> Matcher<'a> {
    /// The ways to read `form`, which [`may_read`] allows, as `function`.
    pub(super) fn read(
        &self,
        function: &'static Function,
        form: &'a Form,
    ) -> impl Iterator<Item = Reading<'a>> + use<'a> {
        let (forms, operands) = (self.forms, form.operands());
        let attributes = self.attributes(function, form);
        let is_unbatched = function.name == "bmm" && forms.ty(operands[1]).rank() == 2;
        let own = (0..if is_unbatched { 0 } else { attributes.len() }).map(move |which| Reading {
            operands,
            source: None,
            attributes: attributes.clone(),
            which,
        });
        // The builder has joined a slice of a view into one view, so the whole is among the source's readers.
        let mut of_wholes = Vec::new();
        if let ("slice", Op::View(part)) = (function.name, forms.op(form)) {
            for (class, reader) in forms.parents(operands[0]).take(WHOLES_LIMIT) {
                if let Op::View(whole) = forms.op(reader)
                    && let Some((axis, span)) = slice_of(whole, part)
                {
                    of_wholes.push(Reading {
                        operands,
                        source: Some(class),
                        attributes: Rc::from([slice(axis, span)]),
                        which: 0,
                    });
                }
            }
        }
        own.chain(of_wholes)
    }

    fn attributes(&self, function: &'static Function, form: &Form) -> Rc<[Vec<Datum>]> {
        let forms = self.forms;
        let first = form.operands().first().filter(|_| !function.attributes.is_empty());
        let key =
            (function.name, form.op_number(), first.map_or(u32::MAX, |&first| forms.type_number(first)));
        let read = || match (forms.op(form), first.map(|&first| forms.ty(first))) {
            (Op::View(view), Some(source)) => of_view(function.name, view, &source.shape),
            (op @ (Op::Unary(_) | Op::Binary(_)), Some(_)) => vec![vec![Datum::Name(op.name().into())]],
            (op, source) => {
                describe(op, source).into_iter().map(|(_, values)| filled(function, values, source)).collect()
            }
        };
        forms.readings.borrow_mut().entry(key).or_insert_with(|| read().into()).clone()
    }

    /// The source of `class`, if that is a broadcast and `pattern` may match there.
    pub(super) fn behind_broadcast(&self, pattern: &Pattern, class: Id) -> Option<Id> {
        let forms = self.forms;
        if !super::is_computed(pattern) {
            return None;
        }
        let is_plausible = |source: &Form| super::may_match(pattern, forms.op(source));
        let views = forms.of(class).iter().filter(|form| matches!(forms.op(form), Op::View(_)));
        let mut views = views.filter(|form| {
            form.operands()[0] != class && forms.of(form.operands()[0]).iter().any(is_plausible)
        });
        let broadcast = || Function::named("broadcast").expect("a function of the text form");
        views.find(|form| !self.attributes(broadcast(), form).is_empty()).map(|form| form.operands()[0])
    }
}

/// Spells out what the printer leaves to be worked out, so that patterns can bind it.
fn filled(function: &Function, values: Vec<Datum>, source: Option<&Type>) -> Vec<Datum> {
    let fill = |(value, attribute): (Datum, &Attribute)| match (value, source) {
        (Datum::Absent, Some(source)) => worked_out(attribute, source).unwrap_or(Datum::Absent),
        (value, _) => value,
    };
    values.into_iter().zip(&function.attributes).map(fill).collect()
}

/// What a function makes of an attribute that has no fixed default, given its first operand.
fn worked_out(attribute: &Attribute, first: &Type) -> Option<Datum> {
    let spatial = |value: usize| Datum::list(vec![value; first.rank().saturating_sub(2)]);
    match attribute.kind {
        AttributeKind::DType => Some(Datum::DType(first.dtype)),
        AttributeKind::Axes => Some(Datum::list(0..first.rank())),
        AttributeKind::Counts => Some(spatial(1)),
        AttributeKind::Sizes => Some(spatial(0)),
        AttributeKind::Real => Some((1.0 / (first.shape.last()?.as_const()? as f64).sqrt()).into()),
        _ => None,
    }
}

pub(super) fn is_default(attribute: &Attribute, value: &Datum, first: &Type) -> bool {
    match &attribute.default {
        Some(Datum::Absent) => *value == worked_out(attribute, first).unwrap_or(Datum::Absent),
        Some(Datum::Integer(axis @ ..0)) => *value == Datum::Integer(axis + first.rank() as i128),
        default => default.as_ref() == Some(value),
    }
}

fn of_view(function: &str, view: &View, source: &[Dim]) -> Vec<Vec<Datum>> {
    let (shape, sizes) = (view.shape(), |dims: &[Dim]| Datum::list(dims.iter().copied()));
    let axes = |rank: usize, fits: &dyn Fn(usize) -> bool| {
        (0..rank).filter(|&axis| fits(axis)).map(|axis| vec![axis.into()]).collect()
    };
    let drops = |long: &[Dim], short: &[Dim], axis: usize| {
        long[axis] == Dim::ONE && [&long[..axis], &long[axis + 1..]].concat() == short && view.is_contiguous()
    };
    let only = match function {
        "reshape" => view.is_reshape(source).then(|| vec![sizes(shape)]),
        "broadcast" => view.as_broadcast(source).map(|_| vec![sizes(shape)]),
        "permute" => view.as_permutation(source).map(|order| vec![Datum::list(order)]),
        "slice" => view.as_slice(source).map(|(axis, span)| slice(axis, span)),
        "view" => view
            .as_strided()
            .map(|layer| vec![sizes(&layer.shape), sizes(&layer.strides), layer.offset.into()]),
        "rows" => row_picks(view, source).map(|picks| vec![Datum::View(picks)]),
        "unsqueeze" => return axes(shape.len(), &|axis| drops(shape, source, axis)),
        "squeeze" => return axes(source.len(), &|axis| drops(source, shape, axis)),
        "flip" => {
            let backwards = |axis: usize| Span { start: source[axis] - 1, len: source[axis], step: -1 };
            return axes(source.len(), &|axis| View::slice(source, axis, backwards(axis)) == *view);
        }
        "transpose" => {
            let pairs = (0..source.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
            let swaps = |&(first, second): &(usize, usize)| {
                let mut order: Vec<usize> = (0..source.len()).collect();
                order.swap(first, second);
                shape.iter().eq(order.iter().map(|&axis| &source[axis]))
                    && View::permutation(source, &order) == *view
            };
            return pairs.filter(swaps).map(|(first, second)| vec![first.into(), second.into()]).collect();
        }
        "repeat" => {
            return (0..shape.len())
                .filter_map(|axis| Some(vec![axis.into(), repeats(view, axis)?.into()]))
                .collect();
        }
        _ => Some(vec![Datum::View(view.clone())]),
    };
    only.into_iter().collect()
}

fn slice(axis: usize, span: Span) -> Vec<Datum> {
    vec![axis.into(), span.start.into(), span.len.into(), Datum::Integer(span.step.into())]
}

/// The slice of consecutive elements that takes `whole` to `part`, two views of one source.
fn slice_of(whole: &View, part: &View) -> Option<(usize, Span)> {
    let (Some(outer), Some(inner)) = (whole.as_strided(), part.as_strided()) else { return None };
    let axis = (0..outer.shape.len())
        .find(|&axis| inner.shape.get(axis).is_some_and(|&len| len != outer.shape[axis]))?;
    let span = Span::new((inner.offset - outer.offset).exact_div(outer.strides[axis])?, inner.shape[axis]);
    let is_inside =
        span.start.at_least(0).is_yes() && (span.start + span.len).at_most(outer.shape[axis]).is_yes();
    (is_inside && whole.then(&View::slice(&outer.shape, axis, span)) == *part).then_some((axis, span))
}

/// How the view picks rows, if it keeps the last axis of `source` whole and last.
fn row_picks(view: &View, source: &[Dim]) -> Option<View> {
    let (&width, Layer { shape, strides, offset }) = (source.last()?, view.as_strided()?);
    let leading = shape.len().checked_sub(1).filter(|_| width != Dim::ZERO)?;
    let strides = strides[..leading].iter().map(|stride| stride.exact_div(width)).collect::<Option<_>>()?;
    let picks = View::strided(shape[..leading].to_vec(), strides, offset.exact_div(width)?);
    (with_rows_of(&picks, width) == *view).then_some(picks)
}

/// The greatest number of times, if above 1, that each element along `axis` comes in a row.
fn repeats(view: &View, axis: usize) -> Option<Dim> {
    let size = view.shape()[axis].as_const().filter(|&size| size <= REPEAT_LIMIT && view.repeats())?;
    (2..=size).rev().filter(|times| size % times == 0).map(Dim::from).find(|&times| {
        let mut split = view.shape().to_vec();
        split.splice(axis..=axis, [Dim::from(size).floor_div(times), times]);
        view.then(&View::contiguous(&split)).top().strides[axis + 1] == Dim::ZERO
    })
}
