//! The steps that the executor has a hand in: `if`, `loop`, and a size that depends on the data.

use std::sync::Arc;

use rand::Rng;
use tensmith_ir::{
    Branches, Builder, DType, Dim, Expr, Graph, Input, LoopSpec, Op, ReducedDim, Region, Span, Symbol, Type,
};

use super::draft::Draft;

impl<'g> Draft<'g, '_> {
    /// A few random steps on `x` if a flag is set, and otherwise its greatest element, spread to their shape.
    pub fn branch(&mut self, x: Expr<'g>) -> Option<Expr<'g>> {
        let (first, second) = (Builder::new(), Builder::new());
        let y = self.inner_steps(&first, x)?.1;
        first.output("y", y);
        let (results, then) = (vec![y.ty()], first.into_graph().ok()?.compacted());
        let values: Vec<Expr<'_>> = then
            .signature()
            .map(|input| second.input(&input.name, input.ty.dtype, &input.ty.shape))
            .collect();
        second.output("y", greatest(values[0]).cast(results[0].dtype).broadcast(&results[0].shape));

        let mut operands = vec![self.input(DType::Bool, &[])?, x];
        operands.extend(self.captured(&then, 1)?);
        let [then, otherwise] = [then, second.into_graph().ok()?.compacted()].map(|graph| self.region(graph));
        let branches = Branches { then, otherwise, results, binds: Vec::new() };
        self.g.apply_region(Op::If(Arc::new(branches)), &operands).first().copied()
    }

    /// A few random steps on `x`, several times over. The result is what is carried, or what is stacked.
    pub fn repeat(&mut self, x: Expr<'g>) -> Option<Expr<'g>> {
        let inner = Builder::new();
        let iteration = inner.input("iteration", DType::I64, [0; 0]);
        let (value, y) = self.inner_steps(&inner, x)?;
        inner.output("again", iteration.lt(1.0));
        inner.output(
            "next",
            if y.ty() == value.ty() { y } else { value.minimum(greatest(y).cast(value.dtype())) },
        );
        let (trips, mut results, mut binds) = (self.pick(&[0, 1, 3]), vec![x.ty()], Vec::new());
        if self.random.random() {
            inner.output("stacked", y);
            binds.push(self.late_symbol(trips)?);
            results.push(Type::new(y.dtype(), [&[Dim::from(binds[0])], &y.shape()[..]].concat()));
        }
        let body = inner.into_graph().ok()?.compacted();

        let mut operands = vec![self.g.size(trips), self.g.scalar(DType::Bool, 1.0), x];
        operands.extend(self.captured(&body, 2)?);
        let spec = LoopSpec { body: self.region(body), carried: 1, results, binds };
        self.g.apply_region(Op::Loop(Arc::new(spec)), &operands).last().copied()
    }

    /// As much of an axis of `x` as there are flags set.
    pub fn shorten(&mut self, x: Expr<'g>, axis: usize) -> Option<Expr<'g>> {
        let size = *x.shape().get(axis).filter(|_| self.depth == 0)?;
        let count = self.input(DType::Bool, &[size])?.cast(DType::I64).sum(&[0], ReducedDim::Drop);
        let kept = self.late_symbol(self.sizes.eval(size).ok()?)?;
        count.apply(Op::BindDim(kept));
        Some(x.slice_span(axis as isize, Span::new(Dim::ZERO, Dim::from(kept))))
    }

    /// The input of `inner` that stands for `x`, and what some steps make of it.
    fn inner_steps<'i>(&mut self, inner: &'i Builder, x: Expr<'g>) -> Option<(Expr<'i>, Expr<'i>)> {
        let value = inner.input("value", x.dtype(), x.shape());
        let (sizes, late) = (self.sizes.clone(), self.late.clone());
        let mut draft = Draft {
            g: inner,
            random: self.random,
            style: self.style,
            sizes,
            late,
            pool: vec![value],
            inputs: 0,
            depth: self.depth + 1,
        };
        draft.grow(3);
        // A size that is bound inside cannot be in the type of a result.
        draft.pool.last().filter(|_| draft.late == self.late).map(|&y| (value, y))
    }

    /// An input here for each input of `graph` after the first `given`.
    fn captured(&mut self, graph: &Graph, given: usize) -> Option<Vec<Expr<'g>>> {
        graph
            .signature()
            .skip(given)
            .map(|input: &Arc<Input>| self.input(input.ty.dtype, &input.ty.shape))
            .collect()
    }

    fn region(&self, graph: Graph) -> Region {
        Region::new(&self.g.unique_name("region"), graph)
    }

    fn late_symbol(&mut self, greatest: i64) -> Option<Symbol> {
        let symbol = Symbol::new(&format!("late{}", self.late.len()));
        self.sizes.bind(symbol, greatest).ok()?;
        self.late.push(symbol);
        Some(symbol)
    }
}

fn greatest(x: Expr<'_>) -> Expr<'_> {
    x.max(&(0..x.rank() as isize).collect::<Vec<_>>(), ReducedDim::Drop)
}
