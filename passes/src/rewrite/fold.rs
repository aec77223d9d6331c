//! Computes at compile time what depends only on literals.
//!
//! Invariant: the interpreter does the arithmetic, so a folded value has exactly its bits. Weights
//! are never read, and no constant is made that is larger than a literal.

use egg::Id;
use tensmith_ir::interpret::evaluate;
use tensmith_ir::{BinaryOp, Bindings, Builder, Constant, DType, Dim, Expr, Graph, Op, Tensor};
use tensmith_patterns::{Form, Forms};

/// A form of `class` that can be computed now, with a graph whose output is its value.
pub(super) fn folded(forms: &Forms<'_>, class: Id) -> Option<(Form, Graph)> {
    let computes =
        |form: &&Form| !form.operands().is_empty() && !matches!(forms.op(form), Op::View(_) | Op::BindDim(_));
    let is_known = |operand: &Id| {
        forms.is_constant(*operand) || forms.splat(*operand).is_some() || size(forms, *operand).is_some()
    };
    let candidates =
        forms.of(class).iter().filter(computes).filter(|form| form.operands().iter().all(is_known));
    if forms.splat(class).is_some() {
        return None;
    }
    candidates.into_iter().find_map(|form| {
        let g = Builder::new();
        g.set_origin("");
        g.output("", value(&g, forms, class, form)?);
        Some((form.clone(), g.into_graph().ok()?))
    })
}

fn value<'g>(g: &'g Builder, forms: &Forms<'_>, class: Id, form: &Form) -> Option<Expr<'g>> {
    let (op, operands) = (forms.op(form), form.operands());
    let splats: Option<Vec<Tensor>> =
        operands.iter().map(|&operand| forms.splat(operand).map(Tensor::from)).collect();
    if let Some(splats) = splats.filter(|_| op.is_pointwise()) {
        return Some(g.literal(run(op, &splats)?.at(0)).broadcast(&forms.ty(class).shape));
    }
    if let (Op::Binary(op), &[a, b]) = (op, operands)
        && let (Some(a), Some(b)) = (size(forms, a), size(forms, b))
    {
        let size = match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Min => a.minimum(b),
            BinaryOp::Max => a.maximum(b),
            _ => return None,
        };
        // The op wraps where a size would be an error, so only a size that cannot overflow will do.
        let (low, high) = size.range();
        return (low >= i64::MIN.into() && high <= i64::MAX.into()).then(|| g.size(size));
    }
    if !is_small(forms, class) || !op.regions().is_empty() {
        return None;
    }
    let operands: Vec<Tensor> =
        operands.iter().map(|&operand| literal(forms, operand)).collect::<Option<_>>()?;
    Some(g.weight("", run(op, &operands)?))
}

/// A fault, such as an index out of range or a division by zero, is left for the run to report.
fn run(op: &Op, operands: &[Tensor]) -> Option<Tensor> {
    evaluate(op, &operands.iter().collect::<Vec<_>>(), &Bindings::new()).ok()
}

fn is_small(forms: &Forms<'_>, class: Id) -> bool {
    let limit = 0..=Constant::LITERAL_LIMIT as i64;
    let ty = forms.ty(class);
    let fits = |size: &Dim| size.as_const().is_some_and(|size| limit.contains(&size));
    ty.shape.iter().all(fits) && fits(&ty.element_count())
}

fn literal(forms: &Forms<'_>, class: Id) -> Option<Tensor> {
    let leaf = |class: Id| {
        let leaves = forms.of(class).iter().map(|form| forms.op(form));
        let mut leaves = leaves.filter(|op| matches!(op, Op::Scalar(_) | Op::Constant(_) | Op::Iota(_)));
        run(leaves.next().filter(|_| is_small(forms, class))?, &[])
    };
    let is_view = |form: &&Form| matches!(forms.op(form), Op::View(_)) && is_small(forms, class);
    leaf(class).or_else(|| {
        forms
            .of(class)
            .iter()
            .filter(is_view)
            .find_map(|form| run(forms.op(form), &[leaf(form.operands()[0])?]))
    })
}

/// The dim that an `i64` of rank 0 equals.
fn size(forms: &Forms<'_>, class: Id) -> Option<Dim> {
    if forms.ty(class).dtype != DType::I64 || forms.ty(class).rank() > 0 {
        return None;
    }
    forms.of(class).iter().find_map(|form| match forms.op(form) {
        Op::Size(size) => Some(*size),
        Op::Scalar(value) => Some(Dim::from(value.bits() as i64)),
        _ => None,
    })
}
