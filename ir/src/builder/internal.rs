//! What importers and passes build with. These methods speak of the IR itself, which may change, so they are
//! not part of the stable API.

use std::fmt;

use super::{Broadcasting, BuildError, Builder, Expr};
use crate::dim::Dims;
use crate::{
    Answer, DType, Dim, DimCheck, Graph, Node, Op, Origins, Relation, Span, Symbol, Type, Value, View,
};

#[doc(hidden)]
impl Builder {
    /// Adds `op` as it is, with no broadcast and no simplification.
    #[track_caller]
    pub fn apply(&self, op: Op, operands: &[Expr<'_>]) -> Expr<'_> {
        self.add(op, operands, None)
    }

    /// Adds `op` with the type `ty`, whether or not its typing rule would accept the operands.
    #[track_caller]
    pub fn apply_typed(&self, op: Op, operands: &[Expr<'_>], ty: Type) -> Expr<'_> {
        self.add(op, operands, Some(ty))
    }

    #[track_caller]
    fn add(&self, op: Op, operands: &[Expr<'_>], ty: Option<Type>) -> Expr<'_> {
        let mut values = Vec::with_capacity(operands.len());
        for &operand in operands {
            let Some(value) = self.own(operand) else { return Expr::failed(self) };
            values.push(value);
        }
        let key = (op, values);
        if let Some(&value) = self.state.borrow().built.get(&key) {
            return self.expr(value);
        }
        let origins = self.origins();
        match ty.map_or_else(|| self.inspect(|graph| key.0.infer(&graph.types(&key.1))), Ok) {
            Ok(ty) => {
                let mut state = self.state.borrow_mut();
                let value =
                    state.graph.push_typed(Node { op: key.0.clone(), operands: key.1.clone(), ty, origins });
                state.built.insert(key, value);
                self.expr(value)
            }
            Err(error) => self.fail(error),
        }
    }

    /// Broadcasts the operands to one shape and applies a pointwise op.
    #[track_caller]
    pub fn pointwise<'g>(&'g self, op: Op, operands: &[Expr<'g>]) -> Expr<'g> {
        let shapes: Vec<Vec<Dim>> = operands.iter().map(|operand| operand.shape()).collect();
        let Some(shape) = self.broadcast_shapes(&shapes) else {
            let shapes: Vec<String> = shapes.iter().map(|shape| Dims(shape).to_string()).collect();
            return self.fail(format!("{}: the shapes {} do not broadcast", op.name(), shapes.join(" and ")));
        };
        let mut widened = Vec::with_capacity(operands.len());
        for operand in operands {
            widened.push(operand.broadcast(&shape));
        }
        self.apply(op, &widened)
    }

    /// Sets how the next ops broadcast.
    pub fn set_broadcasting(&self, broadcasting: Broadcasting) {
        self.state.borrow_mut().broadcasting = broadcasting;
    }

    /// Records a mistake, unless there is an earlier one, and returns a placeholder.
    #[track_caller]
    pub fn fail(&self, cause: impl fmt::Display) -> Expr<'_> {
        let (caller, cause) = (self.caller(), cause.to_string());
        let mut state = self.state.borrow_mut();
        let place = state
            .origin
            .as_ref()
            .map_or_else(|| caller.to_string(), |origin| format!("node `{}`", origin.first()));
        state.error.get_or_insert(BuildError { place, cause });
        Expr::failed(self)
    }

    /// Records that a rule's replacement does not apply here, which is no mistake, and returns a placeholder.
    #[track_caller]
    pub fn decline(&self, reason: &str) -> Expr<'_> {
        let is_first = self.status().is_ok();
        self.state.borrow_mut().declined = is_first.then(|| reason.to_owned());
        self.fail(reason)
    }

    /// The reason that was given to [`Builder::decline`].
    pub fn declined(&self) -> Option<String> {
        self.state.borrow().declined.clone()
    }

    /// Whether the condition can hold. If it depends on the sizes, each run tests it.
    #[track_caller]
    #[must_use]
    pub fn require(&self, left: Dim, relation: Relation, right: Dim) -> bool {
        let answer = if relation == Relation::Equal { left.equals(right) } else { left.at_most(right) };
        if answer == Answer::Unknown {
            let check = DimCheck::new(left, relation, right, self.origins().first().into());
            let mut state = self.state.borrow_mut();
            if state.checked.insert((check.left, check.relation, check.right)) {
                state.graph.checks.push(check);
            }
        }
        answer != Answer::No
    }

    /// Has each run test that `margin >= 0`, as a [guess](DimCheck::is_guess) by this name.
    pub fn guess_nonnegative(&self, name: &str, margin: Dim) {
        let check = DimCheck::new(Dim::ZERO, Relation::AtMost, margin, name.into());
        self.state.borrow_mut().graph.checks.push(DimCheck { is_guess: true, ..check });
    }

    /// Requires two sizes to be equal, and returns the simpler one.
    #[track_caller]
    pub fn unify(&self, a: Dim, b: Dim) -> Option<Dim> {
        let simpler = if (a.complexity(), a) <= (b.complexity(), b) { a } else { b };
        (a == b || self.require(a, Relation::Equal, b)).then_some(simpler)
    }

    /// `hint`, or `hint` with a number if that has been given out before.
    pub fn unique_name(&self, hint: &str) -> String {
        let names = &mut self.state.borrow_mut().names;
        let mut name = hint.to_owned();
        while names.contains_key(&name) {
            let uses = names.entry(hint.to_owned()).or_default();
            *uses += 1;
            name = format!("{hint}_{uses}");
        }
        names.insert(name.clone(), 1);
        name
    }

    /// A size known only at run time: the value of the integer `value`, which must lie in `range`.
    #[track_caller]
    pub fn bind_dim(&self, hint: &str, value: Expr<'_>, range: std::ops::RangeInclusive<i64>) -> Dim {
        let symbol = Symbol::ranged(&self.unique_name(hint), *range.start(), *range.end());
        self.apply(Op::BindDim(symbol), &[value.cast(DType::I64).reshape([] as [Dim; 0])]);
        symbol.into()
    }

    /// Adds an `if` or a `loop`, and returns its results.
    #[track_caller]
    pub fn apply_region(&self, op: Op, operands: &[Expr<'_>]) -> Vec<Expr<'_>> {
        let types = op.results().to_vec();
        let node = self.apply(op, operands);
        types
            .into_iter()
            .enumerate()
            .map(|(index, ty)| self.apply(Op::Result { index, ty }, &[node]))
            .collect()
    }

    /// Sets the origins of the next ops.
    pub fn set_origins(&self, origins: Origins) {
        self.state.borrow_mut().origin = Some(origins);
    }

    #[track_caller]
    pub(crate) fn origins(&self) -> Origins {
        let caller = self.caller();
        self.state
            .borrow()
            .origin
            .clone()
            .unwrap_or_else(|| Origins::named(format!("{}:{}", caller.file(), caller.line())))
    }

    /// Reads the graph as it stands. `read` must not build.
    pub fn inspect<T>(&self, read: impl FnOnce(&Graph) -> T) -> T {
        read(&self.state.borrow().graph)
    }

    /// The graph as it stands: dead nodes included, and not verified.
    pub fn into_graph(self) -> Result<Graph, BuildError> {
        self.status().map(|()| self.state.into_inner().graph)
    }

    #[track_caller]
    pub(super) fn own(&self, expr: Expr<'_>) -> Option<Value> {
        if !std::ptr::eq(self, expr.builder) {
            self.fail("this value belongs to another builder");
            return None;
        }
        expr.value
    }
}

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// The op and operands that give this value.
    pub fn definition(self) -> Option<(Op, Vec<Expr<'g>>)> {
        self.read(|node| (node.op.clone(), node.operands.iter().map(|&x| self.builder.expr(x)).collect()))
    }

    /// The axis counted from the front. One out of range is recorded as a mistake.
    #[track_caller]
    pub fn axis(self, axis: isize) -> Option<usize> {
        self.axis_among(axis, self.rank())
    }

    #[track_caller]
    pub(super) fn axis_among(self, axis: isize, count: usize) -> Option<usize> {
        let resolved = if axis < 0 { count.checked_add_signed(axis) } else { Some(axis as usize) };
        let resolved = resolved.filter(|&axis| axis < count);
        if resolved.is_none() {
            self.fail(format!("{} has no axis {axis}", self.ty()));
        }
        resolved
    }

    /// Records a mistake and returns a placeholder. A mistake about a placeholder is only an echo.
    #[track_caller]
    pub fn fail(self, cause: impl fmt::Display) -> Expr<'g> {
        if self.value.is_some() { self.builder.fail(cause) } else { self }
    }

    /// A placeholder, for when the mistake has already been recorded.
    pub fn placeholder(self) -> Expr<'g> {
        Expr::failed(self.builder)
    }

    /// Applies an op that takes this value alone.
    #[track_caller]
    pub fn apply(self, op: Op) -> Expr<'g> {
        self.builder.apply(op, &[self])
    }

    /// Applies any view, composing it with the one that made this value.
    #[track_caller]
    pub fn view(self, view: View) -> Expr<'g> {
        let composed = self.read(|node| match &node.op {
            Op::View(inner) => Some((self.builder.expr(node.operands[0]), inner.then(&view))),
            _ => None,
        });
        let (source, view) = composed.flatten().unwrap_or((self, view));
        if view.is_identity(&source.shape()) { source } else { source.apply(Op::View(view)) }
    }

    /// The elements of `span` along `axis`. The caller has kept the span inside the axis.
    #[track_caller]
    pub fn slice_span(self, axis: isize, span: Span) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        self.view(View::slice(&self.shape(), axis, span))
    }
}
