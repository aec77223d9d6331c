//! Proves that indices lie in range, by how they were made. A run on a GPU waits for its checks, so each that is
//! needless would keep the host from getting ahead.

use tensmith_ir::{BinaryOp, DType, Dim, Graph, Op, Value};

/// How many ops back a bound is looked for.
const DEEPEST: usize = 8;

/// The least and the greatest element, where they are known.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    least: Option<Dim>,
    greatest: Option<Dim>,
}

impl Bounds {
    pub fn of(graph: &Graph, indices: Value) -> Bounds {
        Bounds::within(graph, indices, DEEPEST)
    }

    /// Whether each element picks one of `size`, counted from either end.
    pub fn fit(self, size: Dim) -> bool {
        let (Some(least), Some(greatest)) = (self.least, self.greatest) else { return false };
        least.at_least(-size).is_yes() && greatest.at_most(size - 1).is_yes()
    }

    pub fn may_be_negative(self) -> bool {
        !self.least.is_some_and(|least| least.at_least(0).is_yes())
    }

    fn within(graph: &Graph, value: Value, depth: usize) -> Bounds {
        let node = &graph[value];
        if depth == 0 || node.ty.dtype != DType::I64 {
            return Bounds::default();
        }
        let between = |least: Dim, greatest: Dim| Bounds { least: Some(least), greatest: Some(greatest) };
        let of = |position: usize| Bounds::within(graph, node.operands[position], depth - 1);
        let both =
            |a: Option<Dim>, b: Option<Dim>, pick: fn(Dim, Dim) -> Dim| a.zip(b).map(|(a, b)| pick(a, b));
        match node.op {
            Op::Scalar(number) => match number.as_int().and_then(|number| i32::try_from(number).ok()) {
                Some(number) => between(i64::from(number).into(), i64::from(number).into()),
                None => Bounds::default(),
            },
            Op::Size(size) => between(size, size),
            Op::Iota(count) => between(Dim::ZERO, count - 1),
            Op::ArgSort { axis, .. } => between(Dim::ZERO, node.ty.shape[axis] - 1),
            Op::View(_) => of(0),
            // After a bad index, its result could be anything.
            Op::Gather { axis } if of(1).fit(graph[node.operands[0]].ty.shape[axis]) => of(0),
            Op::Binary(BinaryOp::Min) => {
                let (a, b) = (of(0), of(1));
                let greatest = both(a.greatest, b.greatest, Dim::minimum).or(a.greatest).or(b.greatest);
                Bounds { least: both(a.least, b.least, Dim::minimum), greatest }
            }
            Op::Binary(BinaryOp::Max) => {
                let (a, b) = (of(0), of(1));
                let least = both(a.least, b.least, Dim::maximum).or(a.least).or(b.least);
                Bounds { least, greatest: both(a.greatest, b.greatest, Dim::maximum) }
            }
            _ => Bounds::default(),
        }
    }
}
