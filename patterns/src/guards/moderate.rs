//! The one guard that reads weights. Rules that multiply constants together ask it whether that is safe.

use tensmith_ir::{Bindings, Graph, Op, Refusal, Tensor, Value, interpret};

use super::Arguments;

/// A product of two moderate numbers is normal in `f32`, and a sum of such products cannot overflow.
const MODERATE: std::ops::RangeInclusive<f64> = 1.0 / (1u64 << 63) as f64..=(1u64 << 32) as f64;
/// The most elements in a value that is worked out, or that one is worked out from.
const MOST_ELEMENTS: i64 = 1 << 16;
/// The most ops that are run to work out a value.
const MOST_OPS: usize = 64;

pub(super) fn is_moderate(arguments: &Arguments<'_>) -> Result<(), Refusal> {
    let x = arguments.value(0)?;
    let mut ops_left = MOST_OPS;
    let given = x.forms.values(x.source().class).first();
    let elements = given.and_then(|&value| worked_out(x.forms.graph(), value, &mut ops_left));
    let elements =
        elements.ok_or_else(|| arguments.unknown(format!("the elements of `{}` are not known", x.name())))?;
    let mut numbers = elements.iter().map(|element| element.to_f64());
    match numbers.find(|&number| number != 0.0 && !MODERATE.contains(&number.abs())) {
        Some(number) => Err(Refusal::new(format!("`{}` holds {number:e}", x.name()))),
        None => Ok(()),
    }
}

/// The elements of a weight, or of a small value that depends on weights alone.
fn worked_out(graph: &Graph, value: Value, ops_left: &mut usize) -> Option<Tensor> {
    let node = &graph[value];
    if let Op::Constant(constant) = &node.op {
        return constant.tensor().loaded().ok();
    }
    let is_small = |value: &Value| {
        graph[*value].ty.element_count().as_const().is_some_and(|count| count <= MOST_ELEMENTS)
    };
    let is_known =
        !matches!(node.op, Op::Input(_) | Op::BindDim(_) | Op::If(_) | Op::Loop(_) | Op::Result { .. });
    if !is_known || node.op.has_symbols() || !node.operands.iter().chain([&value]).all(is_small) {
        return None;
    }
    *ops_left = ops_left.checked_sub(1)?;
    let operands: Vec<Tensor> =
        node.operands.iter().map(|&operand| worked_out(graph, operand, ops_left)).collect::<Option<_>>()?;
    interpret::evaluate(&node.op, &operands.iter().collect::<Vec<_>>(), &Bindings::new()).ok()
}
