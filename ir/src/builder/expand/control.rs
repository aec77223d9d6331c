//! Builds `if` and `loop` from functions that build their regions.
//!
//! Invariant: a region's builder draws on the names of the outer one, so no symbol is given out twice.

use std::convert::Infallible;
use std::sync::Arc;

use crate::{Branches, Builder, DType, Dim, Expr, Graph, LoopSpec, Op, Region, Symbol, Type};

/// Which region of an `if` is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// It runs if the condition holds.
    Then,
    /// It runs if it does not.
    Otherwise,
}

/// How long a loop runs.
#[derive(Clone, Copy)]
pub enum Trips<'g> {
    /// This many times.
    Exactly(Dim),
    /// While `condition`, and then each step's own, holds: `limit` times at most.
    While {
        /// A `bool` of rank 0: whether the first step runs.
        condition: Expr<'g>,
        /// An `i64` of rank 0.
        limit: Expr<'g>,
    },
}

/// What one iteration gives.
pub struct Iteration<'r> {
    /// Whether to go on, under `Trips::While`.
    pub proceed: Option<Expr<'r>>,
    /// The next carried values.
    pub carried: Vec<Expr<'r>>,
    /// Values to stack along a new first axis.
    pub stacked: Vec<Expr<'r>>,
}

impl<'r> Iteration<'r> {
    /// An iteration that stacks nothing and always goes on.
    pub fn carrying(carried: Vec<Expr<'r>>) -> Iteration<'r> {
        Iteration { proceed: None, carried, stacked: Vec::new() }
    }
}

type BuildArm<'f, E> = dyn for<'r> Fn(Arm, &'r Builder, &[Expr<'r>]) -> Result<Vec<Expr<'r>>, E> + 'f;
/// Takes the number of the iteration, the carried values and the captured ones.
type BuildStep<'f, E> = dyn for<'r> Fn(Expr<'r>, &[Expr<'r>], &[Expr<'r>]) -> Result<Iteration<'r>, E> + 'f;

impl Builder {
    /// The results of `then` if `condition`, a `bool` of rank 0, holds, and else those of `otherwise`. Only that
    /// one runs. Their results must agree in dtype and rank; sizes may differ.
    ///
    /// Each is built in a graph of its own, and sees only its copies of the `captured` values.
    #[track_caller]
    pub fn if_else<'g, const CAPTURED: usize, const RESULTS: usize>(
        &'g self,
        condition: Expr<'g>,
        captured: [Expr<'g>; CAPTURED],
        then: impl for<'r> Fn(&'r Builder, [Expr<'r>; CAPTURED]) -> [Expr<'r>; RESULTS],
        otherwise: impl for<'r> Fn(&'r Builder, [Expr<'r>; CAPTURED]) -> [Expr<'r>; RESULTS],
    ) -> [Expr<'g>; RESULTS] {
        let _call = self.enter();
        let Ok(results) = self.branch::<Infallible>(condition, &captured, &|arm, inner, captured| {
            let captured = inner.as_array(captured);
            Ok(if arm == Arm::Then { then(inner, captured) } else { otherwise(inner, captured) }.to_vec())
        });
        self.as_array(&results)
    }

    /// Applies `step` to the carried values `count` times, starting from `initial`, and gives their last values.
    ///
    /// `step` is built in a graph of its own. It takes the number of the iteration as an `i64`, the carried
    /// values, and its copies of the `captured` ones. [`Builder::repeat`] can also stop early and stack values.
    #[track_caller]
    pub fn iterate<'g, const CARRIED: usize, const CAPTURED: usize>(
        &'g self,
        count: impl Into<Dim>,
        initial: [Expr<'g>; CARRIED],
        captured: [Expr<'g>; CAPTURED],
        step: impl for<'r> Fn(Expr<'r>, [Expr<'r>; CARRIED], [Expr<'r>; CAPTURED]) -> [Expr<'r>; CARRIED],
    ) -> [Expr<'g>; CARRIED] {
        let _call = self.enter();
        let trips = Trips::Exactly(count.into());
        let Ok(results) =
            self.repeat::<Infallible>(trips, &initial, &captured, &|number, carried, captured| {
                let inner = number.builder;
                let next = step(number, inner.as_array(carried), inner.as_array(captured));
                Ok(Iteration::carrying(next.to_vec()))
            });
        self.as_array(&results)
    }

    /// `values`, with placeholders for those that a mistake has left out.
    fn as_array<'g, const COUNT: usize>(&'g self, values: &[Expr<'g>]) -> [Expr<'g>; COUNT] {
        std::array::from_fn(|at| values.get(at).copied().unwrap_or(Expr::failed(self)))
    }

    /// As [`Builder::if_else`], for any number of values, and a `build` that may fail with an error of its own.
    /// After a mistake there are no results.
    #[track_caller]
    pub fn branch<'g, E>(
        &'g self,
        condition: Expr<'g>,
        captured: &[Expr<'g>],
        build: &BuildArm<'_, E>,
    ) -> Result<Vec<Expr<'g>>, E> {
        let _call = self.enter();
        let arm = |arm: Arm| {
            self.region("branch", &[], captured, &|inner, _, captured| build(arm, inner, captured))
        };
        let (Some(then), Some(otherwise)) = (arm(Arm::Then)?, arm(Arm::Otherwise)?) else {
            return Ok(Vec::new());
        };
        let (mut results, others, mut binds) = (output_types(&then), output_types(&otherwise), Vec::new());
        if !results.iter().map(kind).eq(others.iter().map(kind)) {
            self.fail("the two branches must give tensors of the same dtypes and ranks");
            return Ok(Vec::new());
        }
        for (size, other) in
            results.iter_mut().flat_map(|ty| &mut ty.shape).zip(others.iter().flat_map(|ty| &ty.shape))
        {
            if size != other {
                *size = self.late_size(&mut binds);
            }
        }
        let operands: Vec<Expr<'g>> = [condition].into_iter().chain(passed(captured)).collect();
        Ok(self.apply_region(Op::If(Arc::new(Branches { then, otherwise, results, binds })), &operands))
    }

    /// A loop's last carried values, then its stacked ones. After a mistake there are no results.
    ///
    /// `build` is called again, with a symbol for each size, if a carried value turns out to change size.
    #[track_caller]
    pub fn repeat<'g, E>(
        &'g self,
        trips: Trips<'g>,
        initial: &[Expr<'g>],
        captured: &[Expr<'g>],
        build: &BuildStep<'_, E>,
    ) -> Result<Vec<Expr<'g>>, E> {
        let _call = self.enter();
        let mut ports: Vec<Type> =
            [Type::scalar(DType::I64)].into_iter().chain(initial.iter().map(|x| x.ty())).collect();
        let mut own: Vec<Symbol> = Vec::new();
        let (body, gives) = loop {
            let body = self.region("body", &ports, captured, &|inner, ports, captured| {
                let step = build(ports[0], &ports[1..], captured)?;
                let proceed = step.proceed.filter(|_| matches!(trips, Trips::While { .. }));
                Ok([
                    vec![proceed.unwrap_or_else(|| inner.scalar(DType::Bool, 1.0))],
                    step.carried,
                    step.stacked,
                ]
                .concat())
            })?;
            let Some(body) = body else { return Ok(Vec::new()) };
            let (gives, settled) = (output_types(&body), own.len());
            if !ports[1..].iter().map(kind).eq(gives[1..].iter().take(initial.len()).map(kind)) {
                self.fail("a value that the loop carries changes its dtype or rank");
                return Ok(Vec::new());
            }
            for (size, next) in ports[1..]
                .iter_mut()
                .flat_map(|ty| &mut ty.shape)
                .zip(gives[1..].iter().flat_map(|ty| &ty.shape))
            {
                if size != next && size.as_symbol().is_none_or(|symbol| !own.contains(&symbol)) {
                    *size = self.late_size(&mut own);
                }
            }
            if own.len() == settled {
                break (body, gives);
            }
        };

        own.extend(body.nodes().flat_map(|(_, node)| node.op.binds()));
        let (mut results, mut binds) = ([&ports[1..], &gives[ports.len()..]].concat(), Vec::new());
        for size in results.iter_mut().flat_map(|ty| &mut ty.shape) {
            if size.symbols().iter().any(|symbol| own.contains(symbol)) {
                *size = self.late_size(&mut binds);
            }
        }
        let (count, limit, condition) = match trips {
            Trips::Exactly(count) => (Some(count), self.size(count), self.scalar(DType::Bool, 1.0)),
            Trips::While { condition, limit } => (None, limit, condition),
        };
        let mut iterations = count;
        for stacked in &mut results[initial.len()..] {
            stacked.shape.insert(0, *iterations.get_or_insert_with(|| self.late_size(&mut binds)));
        }
        let operands: Vec<Expr<'g>> =
            [limit, condition].into_iter().chain(initial.iter().copied()).chain(passed(captured)).collect();
        Ok(self.apply_region(
            Op::Loop(Arc::new(LoopSpec { body, carried: initial.len(), results, binds })),
            &operands,
        ))
    }

    fn late_size(&self, symbols: &mut Vec<Symbol>) -> Dim {
        let symbol = Symbol::new(&self.unique_name("size"));
        symbols.push(symbol);
        symbol.into()
    }

    /// A region that takes `ports` and then what is passed of `captured`. Its mistake becomes ours.
    fn region<E>(
        &self,
        name: &str,
        ports: &[Type],
        captured: &[Expr<'_>],
        build: &BuildRegion<'_, E>,
    ) -> Result<Option<Region>, E> {
        if self.status().is_err() {
            return Ok(None);
        }
        let inner = Builder::new();
        inner.set_origins(self.origins());
        inner.set_definitions(self.definitions());
        inner.set_broadcasting(self.state.borrow().broadcasting);
        let swap_names =
            || std::mem::swap(&mut inner.state.borrow_mut().names, &mut self.state.borrow_mut().names);
        swap_names();
        let input = |name: String, ty: Type| inner.input(&name, ty.dtype, ty.shape);
        let ports: Vec<Expr<'_>> =
            ports.iter().enumerate().map(|(at, ty)| input(format!("port{at}"), ty.clone())).collect();
        let copy = |(at, &outer): (usize, &Expr<'_>)| match fixed_ops(outer) {
            Some((leaf, view)) => view.into_iter().fold(inner.apply(leaf, &[]), Expr::apply),
            None => input(format!("captured{at}"), outer.ty()),
        };
        let outputs = build(&inner, &ports, &captured.iter().enumerate().map(copy).collect::<Vec<_>>());
        swap_names();
        outputs?
            .into_iter()
            .enumerate()
            .for_each(|(at, output)| inner.output(&format!("result{at}"), output));
        if let Some(mistake) = inner.take_error() {
            self.fail(mistake.cause());
            return Ok(None);
        }
        Ok(Some(Region::new(&self.unique_name(name), inner.inspect(Graph::compacted))))
    }
}

type BuildRegion<'f, E> =
    dyn for<'r> Fn(&'r Builder, &[Expr<'r>], &[Expr<'r>]) -> Result<Vec<Expr<'r>>, E> + 'f;

/// The ops that give a constant or a view of one. A region repeats them, so that it knows its weights.
fn fixed_ops(value: Expr<'_>) -> Option<(Op, Option<Op>)> {
    let (leaf, view) = match value.definition()? {
        (view @ Op::View(_), source) => (source[0].definition()?.0, Some(view)),
        (leaf, _) => (leaf, None),
    };
    matches!(leaf, Op::Scalar(_) | Op::Constant(_) | Op::Size(_)).then_some((leaf, view))
}

fn passed<'g>(captured: &[Expr<'g>]) -> impl Iterator<Item = Expr<'g>> {
    captured.iter().copied().filter(|&value| fixed_ops(value).is_none())
}

fn output_types(region: &Graph) -> Vec<Type> {
    region.outputs.iter().map(|output| region[output.value].ty.clone()).collect()
}

fn kind(ty: &Type) -> (DType, usize) {
    (ty.dtype, ty.rank())
}
