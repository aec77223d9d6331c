//! Einstein summation, as batched matrix products from left to right.

use crate::ReducedDim::Drop;
use crate::{Builder, Dim, Expr, View, contiguous_strides};

/// An axis of an operand. Those under an ellipsis count from its end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(isize),
    Letter(char),
}

/// A tensor with a different label on each axis.
struct Term<'g> {
    value: Expr<'g>,
    labels: Vec<Label>,
}

impl Builder {
    /// NumPy's `einsum`, such as `"bij,bjk->bik"`.
    #[doc(hidden)]
    pub fn einsum<'g>(&'g self, equation: &str, operands: &[Expr<'g>]) -> Expr<'g> {
        contract(equation, operands).unwrap_or_else(|| {
            let types: Vec<String> = operands.iter().map(|operand| operand.ty().to_string()).collect();
            self.fail(format!("the equation `{equation}` does not fit {}", types.join(" and ")))
        })
    }
}

fn contract<'g>(equation: &str, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
    let equation = equation.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let spelled = left.split(',').zip(operands).map(|(text, operand)| {
        let letters = text.replace("...", "").len();
        labels(text, operand.rank().checked_sub(letters)?).filter(|labels| labels.len() == operand.rank())
    });
    let spelled: Vec<Vec<Label>> = spelled.collect::<Option<_>>()?;
    let mut all = spelled.concat();
    all.sort_unstable();
    let hidden = if let Some(Label::Ellipsis(first)) = all.first() { first.unsigned_abs() } else { 0 };
    let kept = |same: &[Label]| (same.len() == 1 || matches!(same[0], Label::Ellipsis(_))).then_some(same[0]);
    let wanted = right.map_or_else(
        || Some(all.chunk_by(Label::eq).filter_map(kept).collect()),
        |text| labels(text, hidden),
    )?;
    if left.split(',').count() != operands.len() || !wanted.iter().all(|label| all.contains(label)) {
        return None;
    }

    let mut result = Term::diagonal(operands[0], &spelled[0])?;
    for position in 1..operands.len() {
        let needed = [&wanted[..], &spelled[position + 1..].concat()].concat();
        result = result.times(Term::diagonal(operands[position], &spelled[position])?, &needed)?;
    }
    Some(result.summed_to(&wanted).arranged(&wanted))
}

fn labels(text: &str, hidden: usize) -> Option<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let hidden = if text.contains("...") { hidden as isize } else { 0 };
    let letter = |letter: char| letter.is_ascii_alphabetic().then_some(Label::Letter(letter));
    let ellipsis = (-hidden..0).map(|axis| Some(Label::Ellipsis(axis)));
    before.chars().map(letter).chain(ellipsis).chain(after.chars().map(letter)).collect()
}

impl<'g> Term<'g> {
    /// Axes with the same label become one: their diagonal.
    fn diagonal(value: Expr<'g>, spelled: &[Label]) -> Option<Term<'g>> {
        let (mut labels, mut shape, mut strides) = (Vec::new(), Vec::<Dim>::new(), Vec::<Dim>::new());
        for ((&label, size), stride) in
            spelled.iter().zip(value.shape()).zip(contiguous_strides(&value.shape()))
        {
            if let Some(axis) = labels.iter().position(|&other| other == label) {
                (shape[axis], strides[axis]) =
                    (value.builder.unify(shape[axis], size)?, strides[axis] + stride);
            } else {
                labels.push(label);
                shape.push(size);
                strides.push(stride);
            }
        }
        Some(Term { value: value.view(View::strided(shape, strides, Dim::ZERO)), labels })
    }

    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        labels
            .iter()
            .filter_map(|&label| self.axis(label))
            .map(|axis| self.value.dim(axis as isize))
            .collect()
    }

    fn arranged(&self, order: &[Label]) -> Expr<'g> {
        self.value.permute(&order.iter().filter_map(|&label| self.axis(label)).collect::<Vec<_>>())
    }

    fn summed_to(mut self, kept: &[Label]) -> Term<'g> {
        let axes: Vec<isize> = (0..)
            .zip(&self.labels)
            .filter(|(_, label)| !kept.contains(label))
            .map(|(axis, _)| axis)
            .collect();
        self.labels.retain(|label| kept.contains(label));
        Term { value: self.value.sum(&axes, Drop), labels: self.labels }
    }

    /// The product, summed over the labels that are not `needed` later.
    fn times(self, other: Term<'g>, needed: &[Label]) -> Option<Term<'g>> {
        let left = self.summed_to(&[needed, &other.labels].concat());
        let right = other.summed_to(&[needed, &left.labels].concat());
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> =
            right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();

        let common = |labels: &[Label]| {
            left.value.builder.broadcast_shapes(&[left.sizes(labels), right.sizes(labels)])
        };
        let (batch_sizes, inner_sizes) = (common(&batch)?, common(&inner)?);
        let (row_sizes, column_sizes) = (left.sizes(&rows), right.sizes(&columns));
        let matrices = |term: &Term<'g>, labels: [&[Label]; 2], sizes: [&[Dim]; 2]| {
            let full = term.arranged(&[&batch, labels[0], labels[1]].concat());
            let full = full.broadcast([&batch_sizes, sizes[0], sizes[1]].concat());
            full.reshape([&batch_sizes[..], &sizes.map(Dim::product)].concat())
        };
        let a = matrices(&left, [&rows, &inner], [&row_sizes, &inner_sizes]);
        let b = matrices(&right, [&inner, &columns], [&inner_sizes, &column_sizes]);
        let product = if inner.is_empty() { a * b } else { a.matmul(b) };
        let value = product.reshape([batch_sizes, row_sizes, column_sizes].concat());
        Some(Term { value, labels: [batch, rows, columns].concat() })
    }
}
