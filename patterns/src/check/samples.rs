//! Values for the variables that stand for several nodes: the windows of `pool`, and the run of `pointwise`.

use tensmith_ir::registry::Datum;
use tensmith_ir::{
    BinaryOp, CompareOp, DType, Dim, Expr, Op, PointwiseRun, Scalar, Type, UnaryOp, Window, WindowAxis,
};

use super::calls::Site;
use super::choices::{Quantity, Topic};
use super::instance::Instance;

/// The most functions that a run is made of.
const LONGEST_RUN: usize = 3;

impl<'g> Instance<'_, '_, 'g> {
    /// The operand of `pool`, which is large enough for several windows on some axes.
    pub fn pooled(&mut self, site: &Site<'_>, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let mut asked = wanted.clone();
        for (axis, size) in asked.shape.iter_mut().enumerate() {
            *size = *size * self.choose.pick(site.topic("growth").nth(axis), &[1, 1, 2]);
        }
        Some(vec![self.part(&site.operands[0], &asked)?])
    }

    /// Windows over `shape` that leave each axis alone, span it, or slide over it.
    pub fn window(&mut self, topic: Topic, shape: &[Dim]) -> Datum {
        let spanned = shape.len().saturating_sub(1 + self.choose.below(topic, shape.len()));
        let mut axes = Vec::new();
        for (axis, &size) in shape.iter().enumerate() {
            let topic = topic.nth(axis);
            let spanning = WindowAxis { taps: size, ..WindowAxis::elements(Dim::ONE) };
            axes.push(match axis == spanned || self.choose.rarely(topic, 3) {
                true if self.choose.rarely(topic.nth(0), 2) => {
                    self.sliding(topic.nth(1), size).unwrap_or(spanning)
                }
                true => spanning,
                false => WindowAxis::elements(size),
            });
        }
        Window::new(shape, axes).into()
    }

    fn sliding(&mut self, topic: Topic, size: Dim) -> Option<WindowAxis> {
        let taps = self.choose.whole(topic.nth(0), Quantity::Count, &[2, 2, 3, 1]);
        let stride = self.choose.whole(topic.nth(1), Quantity::Count, &[taps, taps, 1, 2]);
        let dilation = self.choose.whole(topic.nth(2), Quantity::Count, &[1, 1, 1, 2]);
        let start = self.choose.whole(topic.nth(3), Quantity::Margin, &[0, 0, 1]);
        let room = size - start - (Dim::from(taps) - 1) * dilation;
        room.at_least(1).is_yes().then(|| WindowAxis {
            start: start.into(),
            count: room.ceil_div(stride),
            stride: stride.into(),
            taps: taps.into(),
            dilation: dilation.into(),
        })
    }

    /// A few functions in a row: of one element, with a number, with the argument again, or a cast.
    pub fn run(&mut self, topic: Topic, dtype: DType) -> Datum {
        let mut run = PointwiseRun { dtype, steps: Vec::new() };
        let mut current = dtype;
        for position in 0..=self.choose.below(topic, LONGEST_RUN) {
            let topic = topic.nth(position);
            let x = run.steps.len();
            let number = Op::Scalar(Scalar::from_f64(current, self.number(topic.nth(0), &[])));
            let unary = UnaryOp::ALL.iter().filter(|op| op.domain().contains(current));
            let unary = self.choose.pick(topic.nth(1), &unary.copied().collect::<Vec<_>>());
            let binary = [BinaryOp::Mul, BinaryOp::Mul, BinaryOp::Div].iter().chain(BinaryOp::ALL);
            let binary = binary.filter(|op| op.domain().contains(current));
            let binary = Op::Binary(self.choose.pick(topic.nth(2), &binary.copied().collect::<Vec<_>>()));
            match self.choose.below(topic, 8) {
                0 | 1 => run.steps.push((Op::Unary(unary), vec![x])),
                2 | 3 => run.steps.extend([(number, vec![]), (binary, vec![x, x + 1])]),
                4 => run.steps.extend([(number, vec![]), (binary, vec![x + 1, x])]),
                5 => run.steps.push((binary, vec![x, if current == dtype { 0 } else { x }])),
                6 => {
                    current = self.dtype(topic.nth(3));
                    run.steps.push((Op::Cast(current), vec![x]));
                }
                // A leaky ReLU.
                _ => run.steps.extend([
                    (Op::Scalar(Scalar::from_f64(current, 0.0)), vec![]),
                    (Op::Compare(CompareOp::Lt), vec![x + 1, x]),
                    (number, vec![]),
                    (Op::Binary(BinaryOp::Mul), vec![x, x + 3]),
                    (Op::Select, vec![x + 2, x, x + 4]),
                ]),
            }
        }
        run.into()
    }
}
