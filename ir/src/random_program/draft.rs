//! Builds one random program, step by step.

use std::sync::Arc;

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::steps::STEPS;
use crate::interpret::{Values, sample_tensor};
use crate::text::{Datum, Item, Parser, Scope, Syntax};
use crate::{
    BinaryOp, Bindings, Branches, Builder, DType, Dim, Expr, Graph, LoopSpec, Op, ReduceOp, Region, Symbol,
    Type, UnaryOp, contiguous_strides,
};

/// Around the widths of vectors and tiles, so that loops have both a body and a tail.
const SIZES: &[i64] = &[1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 33, 67];
const MAX_ELEMENTS: i64 = 1500;
const MAX_RANK: usize = 5;

/// A verified program and the sizes that it is meant for, unless this attempt went wrong.
pub(super) fn program(random: &mut ChaCha8Rng) -> Option<(Graph, Bindings)> {
    let g = Builder::new();
    let mut draft = Draft { g: &g, random, sizes: Bindings::new(), pool: Vec::new(), inputs: 0 };
    draft.begin()?;
    let steps = draft.random.random_range(2..=12);
    for _ in 0..20 * steps {
        if draft.pool.len() <= steps {
            draft.step();
        }
    }
    g.output("y0", *draft.pool.last()?);
    for output in 1..draft.pick(&[1, 1, 2, 3]) {
        g.output(&format!("y{output}"), draft.pick(&draft.pool.clone()));
    }
    let sizes = draft.sizes;
    // Steps that were given up leave inputs behind. The first one binds the symbols.
    let mut graph = g.finish().ok()?;
    graph.inputs.truncate(1);
    Some((graph.compacted(), sizes))
}

struct Draft<'g, 'r> {
    g: &'g Builder,
    random: &'r mut ChaCha8Rng,
    sizes: Bindings,
    pool: Vec<Expr<'g>>,
    inputs: usize,
}

/// What the names of one step have to agree on.
struct Step<'g> {
    x: Expr<'g>,
    axis: usize,
    /// The new size of `axis`, and the last size of a product.
    size: Dim,
    groups: i64,
}

impl<'g> Draft<'g, '_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(self.random).expect("there are choices").clone()
    }

    fn constant_size(&mut self) -> i64 {
        if self.random.random_ratio(1, 50) { 0 } else { self.pick(SIZES) }
    }

    fn size(&mut self) -> Dim {
        let symbols: Vec<Symbol> = self.sizes.iter().map(|(symbol, _)| symbol).collect();
        if !symbols.is_empty() && self.random.random_ratio(1, 5) {
            self.pick(&symbols).into()
        } else {
            self.constant_size().into()
        }
    }

    fn dtype(&mut self) -> DType {
        if self.random.random_ratio(3, 5) { DType::F32 } else { self.pick(DType::ALL) }
    }

    fn fits(&self, shape: &[Dim]) -> bool {
        let count =
            shape.iter().try_fold(1i64, |count, &size| count.checked_mul(self.sizes.eval(size).ok()?.max(1)));
        shape.len() <= MAX_RANK && count.is_some_and(|count| count <= MAX_ELEMENTS)
    }

    fn begin(&mut self) -> Option<()> {
        let mut shape = Vec::new();
        for name in &["a", "b", "c", "d"][..self.pick(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4])] {
            let size = self.constant_size();
            let symbol =
                if self.random.random() { Symbol::new(name) } else { Symbol::ranged(name, size.min(1), 100) };
            let is_symbolic = self.random.random_ratio(1, 4) && self.sizes.bind(symbol, size).is_ok();
            shape.push(if is_symbolic { symbol.into() } else { Dim::from(size) });
        }
        let dtype = self.dtype();
        self.fits(&shape).then(|| self.pool.push(self.g.input("x", dtype, &shape)))
    }

    fn step(&mut self) {
        let x = if self.random.random_ratio(3, 4) {
            self.pool[self.pool.len() - 1]
        } else {
            self.pick(&self.pool.clone())
        };
        let group = STEPS.choose_weighted(self.random, |group| group.0).expect("the weights are positive").1;
        let text = self.pick(group).replace("UNARY", self.pick(UnaryOp::ALL).name());
        let text = text.replace("BINARY", self.pick(BinaryOp::ALL).name());
        let channels = x.shape().last().and_then(|size| size.as_const()).unwrap_or(1);
        let groups = self.pick(&[1, 1, 2, channels.max(1)]);
        let step = Step { x, axis: self.random.random_range(0..x.rank().max(1)), size: self.size(), groups };
        let result = match text.as_str() {
            "IF" | "LOOP" => Some(self.control_flow(&text, x)),
            // The bits of a computed float depend on its rounding.
            "BITCAST" => x
                .dtype()
                .is_integer()
                .then(|| x.bitcast(self.pick(DType::ALL)))
                .filter(|y| y.dtype().is_integer()),
            _ => self.expression(&text, &step),
        };
        let is_sound = self.g.take_error().is_none();
        self.pool.extend(result.filter(|result| is_sound && self.fits(&result.shape())));
    }

    fn expression(&mut self, text: &str, step: &Step<'g>) -> Option<Expr<'g>> {
        let syntax = Parser::new(text).and_then(|mut parser| parser.expression()).expect("a step parses");
        let (mut scope, mut pending): (_, Vec<&Syntax>) = (Scope::new(self.g), vec![&syntax]);
        while let Some(part) = pending.pop() {
            pending.extend(part.children());
            let is_new = |name: &&str| !scope.tensors.contains_key(*name) && !scope.data.contains_key(*name);
            let Some(name) = part.as_name().filter(is_new) else { continue };
            match self.provide(name, step)? {
                Item::Tensor(tensor) => drop(scope.tensors.insert(name.into(), tensor)),
                Item::Datum(datum) => drop(scope.data.insert(name.into(), datum)),
            }
        }
        scope.tensor(&syntax, None).ok()
    }

    /// The meaning of a name in a step, unless `x` has too few axes for it.
    fn provide(&mut self, name: &str, step: &Step<'g>) -> Option<Item<'g>> {
        let (dtype, shape, size) = (step.x.dtype(), step.x.shape(), step.size);
        let leading = |dropped: usize| shape.get(..shape.len().checked_sub(dropped)?);
        let resized = || Some([shape.get(..step.axis)?, &[size], shape.get(step.axis + 1..)?].concat());
        let index_dtype = self.pick(&[DType::I64, DType::I64, DType::I32, DType::U8]);
        Some(Item::Tensor(match name {
            "x" => step.x,
            "y" | "z" => self.broadcastable(dtype, &shape)?,
            "flags" => self.broadcastable(DType::Bool, &shape)?,
            "same" => self.tensor(dtype, &shape)?,
            "piece" => self.tensor(dtype, &resized()?)?,
            "indices" => self.input(index_dtype, &resized()?)?,
            "picks" => self.input(index_dtype, &[size])?,
            "w" | "other_w" => self.tensor(dtype, &[*shape.last()?, size])?,
            "batch" => self.tensor(dtype, &[leading(2)?, &[*shape.last()?, size]].concat())?,
            "bias" => self.broadcastable(dtype, &[leading(1)?, &[size]].concat())?,
            "mask" => self.broadcastable(dtype, &[leading(1)?, &[size]].concat())?,
            "keys" | "values" => {
                let heads = shape.get(shape.len().checked_sub(3)?)?.exact_div(step.groups)?;
                self.tensor(dtype, &[leading(3)?, &[heads, size, *shape.last()?]].concat())?
            }
            "filters" => {
                let mut filters = vec![Dim::from(step.groups * self.pick(&[1, 1, 3, 8]))];
                filters.extend((0..leading(2)?.len()).map(|_| Dim::from(self.pick(&[1, 1, 2, 3]))));
                filters.push(shape.last()?.exact_div(step.groups)?);
                self.tensor(dtype, &filters)?
            }
            _ => return self.attribute(name, step).map(Item::Datum),
        }))
    }

    fn attribute(&mut self, name: &str, step: &Step<'g>) -> Option<Datum> {
        let (mut shape, rank) = (step.x.shape(), step.x.rank());
        let mut list = |len: usize, choices: &[usize]| {
            Datum::list((0..len).map(|_| self.pick(choices)).collect::<Vec<_>>())
        };
        Some(match name {
            "before" | "after" => list(rank, &[0, 0, 0, 1, 2]),
            "slides" | "dilations" => list(rank.checked_sub(2)?, &[1, 1, 2]),
            "margins" => list(rank.checked_sub(2)?, &[0, 1, 2]),
            "axis" => step.axis.into(),
            "axes" => {
                Datum::list((0..rank).filter(|&axis| axis == step.axis || self.random.random_ratio(1, 3)))
            }
            "groups" => Dim::from(step.groups).into(),
            "step" => self.pick(&[1usize, 2, 3]).into(),
            "start" => shape.get(step.axis)?.floor_div(3).into(),
            "len" => shape.get(step.axis)?.floor_div(2).into(),
            "keep" => Datum::Bool(self.random.random()),
            "to" => Datum::DType(self.pick(DType::ALL)),
            "combine" => Datum::Name(self.pick(ReduceOp::ALL).name().into()),
            "number" => self.pick(&[0.0, 1.0, -1.0, 2.0, 3.0, 0.5, -0.0, 0.3, 8.0]).into(),
            "alpha" | "beta" => self.pick(&[0.0, 1.0, 1.0, 0.5, -2.0]).into(),
            "widened" => Datum::list(shape.into_iter().chain([step.size])),
            "regrouped" => {
                shape.shuffle(self.random);
                let merged = shape.split_off(self.random.random_range(0..=rank));
                Datum::list(shape.into_iter().chain([Dim::product(&merged)]))
            }
            "order" => {
                let mut order: Vec<usize> = (0..rank).collect();
                order.shuffle(self.random);
                Datum::list(order)
            }
            _ => unreachable!("a step uses the unknown name `{name}`"),
        })
    }

    fn broadcastable(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        let mut shape = shape.to_vec();
        if self.random.random() {
            shape.drain(..self.random.random_range(0..=shape.len()));
            shape.iter_mut().filter(|_| self.random.random_ratio(1, 3)).for_each(|size| *size = Dim::ONE);
        }
        self.tensor(dtype, &shape)
    }

    /// An earlier value, a weight or an input of this type.
    fn tensor(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        let known: Vec<Expr<'g>> =
            self.pool.iter().copied().filter(|x| x.ty() == Type::new(dtype, shape)).collect();
        match (self.random.random_range(0..6), Bindings::new().eval_shape(shape)) {
            _ if !self.fits(shape) => None,
            (0..=2, _) if !known.is_empty() => Some(self.pick(&known)),
            (2 | 3, Ok(sizes)) => Some(
                self.g.weight("w", sample_tensor(dtype, &sizes, self.random.random(), Values::Plain).ok()?),
            ),
            (4, _) if shape.len() >= 2 => {
                let swapped: Vec<Dim> =
                    shape[..shape.len() - 2].iter().chain(shape.iter().rev().take(2)).copied().collect();
                Some(self.input(dtype, &swapped)?.transpose(-1, -2))
            }
            _ => self.input(dtype, shape),
        }
    }

    fn input(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        self.inputs += 1;
        let name = format!("x{}", self.inputs);
        if shape.is_empty() || !self.random.random_ratio(1, 8) {
            return self.fits(shape).then(|| self.g.input(&name, dtype, shape));
        }
        let (mut stored, axis) = (shape.to_vec(), self.random.random_range(0..shape.len()));
        let repeats = self.random.random();
        stored[axis] = if repeats { Dim::ONE } else { stored[axis] + 1 };
        let mut strides = contiguous_strides(&stored);
        strides[axis] = if repeats { Dim::ZERO } else { strides[axis] };
        self.fits(shape).then(|| self.g.strided_input(&name, dtype, shape, &strides))
    }

    /// `x` or its running maximum, by a flag; or `x` combined with its mirror image a few times.
    fn control_flow(&mut self, kind: &str, x: Expr<'g>) -> Expr<'g> {
        let (g, ty) = (self.g, x.ty());
        let region = |is_body: bool, change: &dyn Fn(Expr<'_>) -> Expr<'_>| {
            let inner = Builder::new();
            if is_body {
                inner.input("iteration", DType::I64, [0; 0]);
                inner.output("again", inner.scalar(DType::Bool, 1.0));
            }
            inner.output("changed", change(inner.input("value", ty.dtype, &ty.shape)));
            inner.into_graph().ok().map(|graph| Region::new(&g.unique_name("region"), graph.compacted()))
        };
        let (results, binds) = (vec![ty.clone()], Vec::new());
        let applied = if kind == "IF" {
            let (then, otherwise) = (region(false, &|x| x.scan(ReduceOp::Max, 0)), region(false, &|x| x));
            let branches =
                then.zip(otherwise).map(|(then, otherwise)| Branches { then, otherwise, results, binds });
            branches
                .zip(self.input(DType::Bool, &[]))
                .map(|(branches, flag)| g.apply_region(Op::If(Arc::new(branches)), &[flag, x]))
        } else {
            let spec = region(true, &|x| x - x.flip(-1).relu()).map(|body| LoopSpec {
                body,
                carried: 1,
                results,
                binds,
            });
            let operands = [g.size(self.pick(&[0, 1, 3])), g.scalar(DType::Bool, 1.0), x];
            spec.map(|spec| g.apply_region(Op::Loop(Arc::new(spec)), &operands))
        };
        applied.map_or(x, |results| results[0])
    }
}
