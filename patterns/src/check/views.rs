//! Builds the operand of a view in a pattern, with attributes that take it to the type that is wanted.

use tensmith_ir::registry::{Datum, Movement};
use tensmith_ir::{Dim, Expr, Span, Type, View};

use super::calls::{Site, resized};
use super::choices::Quantity;
use super::instance::Instance;

/// What a view that the pattern leaves open is made to be.
const KINDS: &[Movement] = &[
    Movement::Reshape,
    Movement::Reshape,
    Movement::Permute,
    Movement::Permute,
    Movement::Slice,
    Movement::Broadcast,
    Movement::Flip,
];

impl<'g> Instance<'_, '_, 'g> {
    pub fn viewed(&mut self, site: &mut Site<'_>, movement: Movement, wanted: &Type) -> Option<Expr<'g>> {
        let rank = wanted.rank();
        let with_shape = |shape: Vec<Dim>| Type::new(wanted.dtype, shape);
        let asked = match movement {
            Movement::Unsqueeze => {
                let axis = self.axis(site, "axis", rank)?;
                with_shape([&wanted.shape[..axis], &wanted.shape[axis + 1..]].concat())
            }
            Movement::Squeeze => {
                let axis = self.axis(site, "axis", rank + 1)?;
                with_shape([&wanted.shape[..axis], &[Dim::ONE], &wanted.shape[axis..]].concat())
            }
            Movement::Transpose => {
                let (first, second) =
                    (self.axis(site, "first", rank.checked_sub(1)?), self.axis(site, "second", rank)?);
                // A negative axis in the pattern counts from the back of all the axes.
                let (first, mut shape) = (self.axis(site, "first", rank).or(first)?, wanted.shape.clone());
                shape.swap(first, second);
                with_shape(shape)
            }
            Movement::Repeat => {
                let (axis, times) = (
                    self.axis(site, "axis", rank)?,
                    self.choose.whole(site.topic("times"), Quantity::Count, &[2, 3]),
                );
                let times = self.attribute(site, "times", times.into()).as_size()?;
                resized(wanted, axis, wanted.shape[axis].exact_div(times)?)?
            }
            Movement::Rows => {
                let (&width, leading) = wanted.shape.split_last()?;
                let kind = self.choose.pick(site.topic("kind"), KINDS);
                let source = self.source_shape(site, kind, leading)?;
                let x = self.part(&site.operands[0], &with_shape([&source[..], &[width]].concat()))?;
                let picks = self.view_toward(site, kind, x.shape().split_last()?.1, leading)?;
                self.attribute(site, "layout", Datum::View(picks));
                return Some(x);
            }
            _ => {
                let wanted = self.as_spelled(site, wanted);
                let (x, view) = self.open_view(site, movement, &wanted)?;
                self.attribute(site, "shape", Datum::list(view.shape().iter().copied()));
                self.attribute(site, "strides", Datum::list(view.top().strides.iter().copied()));
                self.attribute(site, "offset", view.top().offset.into());
                self.attribute(site, "layout", Datum::View(view));
                return Some(x);
            }
        };
        self.part(&site.operands[0], &asked)
    }

    /// `wanted`, with the rank and the sizes that the pattern gives the view's shape.
    fn as_spelled(&mut self, site: &Site<'_>, wanted: &Type) -> Type {
        let Some(items) = site.items("shape") else { return wanted.clone() };
        let size = |(axis, item): (usize, Option<Dim>)| {
            let given = item.or(wanted.shape.get(axis).copied());
            given.unwrap_or_else(|| self.size(site.topic("size").nth(axis)))
        };
        Type::new(wanted.dtype, items.into_iter().enumerate().map(size).collect::<Vec<_>>())
    }

    /// An operand, and a view of it that does what `movement` does.
    fn open_view(
        &mut self,
        site: &mut Site<'_>,
        movement: Movement,
        wanted: &Type,
    ) -> Option<(Expr<'g>, View)> {
        let kind = match movement {
            Movement::Strided | Movement::Any => {
                // A pattern that spells out strides is mostly after what no other function can say.
                let ways = if movement == Movement::Strided { 3 } else { 12 };
                match ways - self.choose.below(site.topic("slides"), ways) {
                    1 if self.choose.rarely(site.topic("diagonal"), 4) => return self.diagonal(site, wanted),
                    1 | 2 => return self.windowed(site, wanted),
                    _ => self.choose.pick(site.topic("kind"), KINDS),
                }
            }
            _ => movement,
        };
        let source = self.source_shape(site, kind, &wanted.shape)?;
        let x = self.part(&site.operands[0], &Type::new(wanted.dtype, source))?;
        Some((x, self.view_toward(site, kind, &x.shape(), &wanted.shape)?))
    }

    fn permutation(&mut self, site: &mut Site<'_>, rank: usize) -> Option<Vec<usize>> {
        let proposal = Datum::list(self.choose.order(site.topic("order"), rank));
        let order = self.attribute(site, "order", proposal);
        let from_front =
            |axis: &Datum| usize::try_from(axis.as_integer()?.checked_rem_euclid(rank as i64)?).ok();
        let order: Vec<usize> = order.as_list()?.iter().map(from_front).collect::<Option<_>>()?;
        (order.len() == rank && (0..rank).all(|axis| order.contains(&axis))).then_some(order)
    }

    /// The step of a slice, and how many elements it leaves before its first and after its last.
    fn margins(&mut self, site: &mut Site<'_>) -> Option<(Dim, i64, i64)> {
        let stride = self.choose.whole(site.topic("step"), Quantity::Count, &[1, 1, 1, 2]) as i128;
        let step = if self.choose.rarely(site.topic("backwards"), 8) { -stride } else { stride };
        let step =
            self.attribute(site, "step", Datum::Integer(step)).as_integer().filter(|&step| step != 0)?;
        let skipped = self.choose.whole(site.topic("start"), Quantity::Margin, &[0, 1, 2]);
        // Going backwards, the start depends on the size of the source.
        let skipped = if step < 0 {
            skipped.into()
        } else {
            self.attribute(site, "start", skipped.into()).as_size()?
        };
        Some((skipped, step, self.choose.whole(site.topic("rest"), Quantity::Margin, &[0, 1, 2]) as i64))
    }

    /// A shape that a view of this kind can take to `shape`.
    fn source_shape(&mut self, site: &mut Site<'_>, kind: Movement, shape: &[Dim]) -> Option<Vec<Dim>> {
        let (mut source, rank) = (shape.to_vec(), shape.len());
        match kind {
            Movement::Broadcast => source = self.narrowed(site.topic("narrow"), shape),
            Movement::Permute => self
                .permutation(site, rank)?
                .into_iter()
                .zip(shape)
                .for_each(|(axis, &size)| source[axis] = size),
            Movement::Slice => {
                let (axis, (start, step, rest)) = (self.axis(site, "axis", rank)?, self.margins(site)?);
                source[axis] = start + shape[axis] * step.abs() + rest;
            }
            Movement::Reshape => source = self.regrouped(site, shape),
            _ => {}
        }
        Some(source)
    }

    /// The same number of elements: with two axes merged or swapped, one split, or an axis of 1 added.
    fn regrouped(&mut self, site: &Site<'_>, shape: &[Dim]) -> Vec<Dim> {
        let (mut shape, at) = (shape.to_vec(), self.choose.below(site.topic("at"), shape.len()));
        match (self.choose.below(site.topic("regroup"), 5), &shape[at.min(shape.len())..]) {
            (0 | 1, &[outer, inner, ..]) => drop(shape.splice(at..at + 2, [outer * inner])),
            (2, [_, _, ..]) => shape.swap(at, at + 1),
            (3, &[size, ..]) if let Some(half) = size.exact_div(2) => {
                drop(shape.splice(at..=at, [half, 2.into()]))
            }
            _ => shape.insert(at, Dim::ONE),
        }
        shape
    }

    /// A view of this kind of `source`, with the shape `wanted` if it can have it.
    fn view_toward(
        &mut self,
        site: &mut Site<'_>,
        kind: Movement,
        source: &[Dim],
        wanted: &[Dim],
    ) -> Option<View> {
        Some(match kind {
            Movement::Permute => View::permutation(source, &self.permutation(site, source.len())?),
            Movement::Broadcast => {
                let fits = source.len() <= wanted.len()
                    && source.iter().rev().zip(wanted.iter().rev()).all(|(a, b)| a == b || *a == Dim::ONE);
                View::broadcast(
                    source,
                    &if fits { wanted.to_vec() } else { [&[Dim::from(2)], source].concat() },
                )
            }
            Movement::Slice => {
                let (axis, (start, step, rest)) =
                    (self.axis(site, "axis", source.len())?, self.margins(site)?);
                let len = (source[axis] - start - rest).floor_div(step.abs());
                let start = if step < 0 { source[axis] - 1 - start } else { start };
                let start = self.attribute(site, "start", start.into()).as_size()?;
                let len = self
                    .attribute(site, "len", len.into())
                    .as_size()
                    .filter(|len| len.at_least(0).is_yes())?;
                View::slice(source, axis, Span { start, len, step })
            }
            Movement::Flip => {
                let axis = self.axis(site, "axis", source.len())?;
                View::slice(source, axis, Span { start: source[axis] - 1, len: source[axis], step: -1 })
            }
            _ if Dim::product(source) == Dim::product(wanted) => View::contiguous(wanted),
            _ => View::contiguous(&self.regrouped(site, source)),
        })
    }
}
