//! Einstein summation, as batched matrix products in the order that takes the least arithmetic.

use crate::ReducedDim::Drop;
use crate::{Arrange, Builder, DType, Dim, Expr, View, contiguous_strides, distinct};

/// The most operands whose orders are all compared. More are multiplied from left to right.
const MOST_ORDERED: usize = 10;
/// What a symbolic size is taken to be in that comparison.
const USUAL_SIZE: f64 = 128.0;

/// An axis of an operand. Those under an ellipsis count from its end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(isize),
    Letter(char),
}

/// A tensor with a different label on each axis.
#[derive(Clone)]
struct Term<'g> {
    value: Expr<'g>,
    labels: Vec<Label>,
}

impl Builder {
    /// NumPy's `einsum`, such as `"bij,bjk->bik"`.
    #[track_caller]
    pub fn einsum<'g>(&'g self, equation: &str, operands: &[Expr<'g>]) -> Expr<'g> {
        let _call = self.enter();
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
    all.arrange();
    let hidden = if let Some(Label::Ellipsis(first)) = all.first() { first.unsigned_abs() } else { 0 };
    let kept = |same: &[Label]| (same.len() == 1 || matches!(same[0], Label::Ellipsis(_))).then_some(same[0]);
    let wanted = right.map_or_else(
        || Some(all.chunk_by(Label::eq).filter_map(kept).collect()),
        |text| labels(text, hidden),
    )?;
    if left.split(',').count() != operands.len() || !wanted.iter().all(|label| all.contains(label)) {
        return None;
    }

    let terms = operands.iter().zip(&spelled).map(|(&operand, labels)| Term::diagonal(operand, labels));
    let terms: Vec<Term<'g>> = terms.collect::<Option<_>>()?;
    // The range of `f16` is so narrow that another order may overflow.
    let is_free = (3..=MOST_ORDERED).contains(&terms.len()) && operands[0].dtype() != DType::F16;
    let result = if is_free {
        product_of((1 << terms.len()) - 1, &best_splits(&terms, &wanted), &terms, &wanted)?
    } else {
        let mut result = terms[0].clone();
        for (position, term) in terms.iter().enumerate().skip(1) {
            result =
                result.times(term.clone(), &[&wanted[..], &spelled[position + 1..].concat()].concat())?;
        }
        result
    };
    Some(result.summed_to(&wanted).arranged(&wanted))
}

/// The labels that the result has, or a term outside `set`, in which bit `i` stands for term `i`.
fn needed_outside(set: usize, terms: &[Term<'_>], wanted: &[Label]) -> Vec<Label> {
    let outside = terms.iter().enumerate().filter(|(position, _)| set >> position & 1 == 0);
    outside.flat_map(|(_, term)| &term.labels).chain(wanted).copied().collect()
}

/// For each set of terms, the part of it that is the left operand of its last product.
fn best_splits(terms: &[Term<'_>], wanted: &[Label]) -> Vec<usize> {
    let all_labels = distinct(needed_outside(0, terms, &[]));
    let mut sizes = vec![0f64; all_labels.len()];
    for term in terms {
        for (label, size) in term.labels.iter().zip(term.value.shape()) {
            let longest = &mut sizes[all_labels.partition_point(|other| other < label)];
            *longest = longest.max(size.as_const().map_or(USUAL_SIZE, |size| size as f64));
        }
    }
    // For each set, whether its product has each label.
    let has_labels = |set: usize| {
        let (inside, needed) = (needed_outside(!set, terms, &[]), needed_outside(set, terms, wanted));
        all_labels.iter().map(|label| inside.contains(label) && needed.contains(label)).collect::<Vec<bool>>()
    };
    let labels: Vec<Vec<bool>> = (0..1 << terms.len()).map(has_labels).collect();
    let mut costs = vec![0.0; labels.len()];
    let mut splits = vec![0; labels.len()];
    for set in (1..labels.len()).filter(|set| !set.is_power_of_two()) {
        costs[set] = f64::INFINITY;
        // Left to right comes first, and so wins a tie.
        let in_order = set ^ (1 << set.ilog2());
        for left in (1..=in_order).rev().filter(|left| left & !in_order == 0) {
            let right = set ^ left;
            let used =
                sizes.iter().enumerate().filter(|&(label, _)| labels[left][label] || labels[right][label]);
            let cost = costs[left] + costs[right] + used.map(|(_, size)| size).product::<f64>();
            if cost < costs[set] || splits[set] == 0 {
                costs[set] = cost;
                splits[set] = left;
            }
        }
    }
    splits
}

fn product_of<'g>(set: usize, splits: &[usize], terms: &[Term<'g>], wanted: &[Label]) -> Option<Term<'g>> {
    if set.is_power_of_two() {
        return Some(terms[set.ilog2() as usize].clone());
    }
    let left = product_of(splits[set], splits, terms, wanted)?;
    let right = product_of(set ^ splits[set], splits, terms, wanted)?;
    left.times(right, &needed_outside(set, terms, wanted))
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

#[cfg(test)]
mod tests {
    use crate::interpret::{Values, run, sample_inputs};
    use crate::{Bindings, Builder, DType, Op};

    #[test]
    fn a_chain_that_ends_in_a_vector_makes_no_matrix() {
        let g = Builder::new();
        let [a, b, c] = ["a", "b", "c"].map(|name| g.input(name, DType::I32, [9, 9]));
        let v = g.input("v", DType::I32, [9, 1]);
        g.output("ordered", g.einsum("ij,jk,kl,lm->im", &[a, b, c, v]));
        let ordered = g.finish().unwrap();
        let products = ordered.nodes().filter(|(_, node)| matches!(node.op, Op::MatMul { .. }));
        assert_eq!(Vec::from_iter(products.map(|(_, node)| node.ty.to_string())), ["i32[9, 1]"; 3]);

        g.output("plain", a.matmul(b).matmul(c).matmul(v));
        let both = g.finish().unwrap();
        let inputs = sample_inputs(&both, &Bindings::new(), 1, Values::Plain).unwrap();
        let outputs = run(&both, &inputs).unwrap().outputs;
        assert_eq!(outputs[0], outputs[1]);
    }
}
