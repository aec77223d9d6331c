//! Builds one random program, step by step.

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::interpret::{Values, sample_tensor};
use tensmith_ir::registry::{Datum, Item};
use tensmith_ir::text::{Parser, Scope, Syntax};
use tensmith_ir::{
    BinaryOp, Bindings, BlockFormat, Builder, DType, Dim, Expr, Graph, Node, Op, ReduceOp, Symbol, Type,
    UnaryOp, contiguous_strides,
};

use super::style::Style;

const MAX_RANK: usize = 5;

/// A verified program and the sizes that it is meant for, unless this attempt went wrong.
pub(super) fn program(random: &mut ChaCha8Rng, style: Style) -> Option<(Graph, Bindings)> {
    let g = Builder::new();
    let mut draft = Draft {
        g: &g,
        random,
        style,
        sizes: Bindings::new(),
        late: Vec::new(),
        pool: Vec::new(),
        inputs: 0,
        depth: 0,
    };
    draft.begin()?;
    let steps = draft.random.random_range(2..=style.max_steps);
    draft.grow(steps);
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

pub(super) struct Draft<'g, 'r> {
    pub g: &'g Builder,
    pub random: &'r mut ChaCha8Rng,
    pub style: Style,
    pub sizes: Bindings,
    /// The sizes that a run binds on its way, which no input can have. `sizes` has their greatest values.
    pub late: Vec<Symbol>,
    pub pool: Vec<Expr<'g>>,
    pub inputs: usize,
    /// The number of regions around the graph.
    pub depth: usize,
}

/// What the names of one step have to agree on.
struct Agreement<'g> {
    x: Expr<'g>,
    axis: usize,
    /// The new size of `axis`, and the last size of a product.
    size: Dim,
    groups: i64,
}

impl<'g> Draft<'g, '_> {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(self.random).expect("there are choices").clone()
    }

    fn constant_size(&mut self) -> i64 {
        if self.random.random_ratio(1, 50) { 0 } else { self.pick(self.style.sizes) }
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
        match self.random.random_range(0..10) {
            0..=4 => DType::F32,
            5 | 6 => self.pick(&[DType::F16, DType::BF16]),
            _ => self.pick(DType::ALL),
        }
    }

    fn fits(&self, shape: &[Dim]) -> bool {
        let count =
            shape.iter().try_fold(1i64, |count, &size| count.checked_mul(self.sizes.eval(size).ok()?.max(1)));
        shape.len() <= MAX_RANK && count.is_some_and(|count| count <= self.style.max_elements)
    }

    /// Whether the nodes from position `first` on are quick to interpret.
    fn is_affordable(&self, first: usize) -> bool {
        let terms = |graph: &Graph, node: &Node| {
            let shape = |position: usize| &graph[node.operands[position]].ty.shape;
            node.ty.element_count()
                * match node.op {
                    Op::MatMul { .. } => shape(0)[shape(0).len() - 1],
                    Op::AddMm { .. } | Op::BAddBmm { .. } => shape(1)[shape(1).len() - 1],
                    Op::Conv(_) | Op::ConvTransposed(_) => Dim::product(&shape(1)[1..]),
                    Op::Attention(_) => shape(1)[shape(1).len() - 2] * 2,
                    _ => Dim::from(10),
                }
        };
        self.g.inspect(|graph| {
            let mut counts = graph.nodes().skip(first).map(|(_, node)| self.sizes.eval(terms(graph, node)));
            counts.all(|count| count.is_ok_and(|count| count <= self.style.max_terms))
        })
    }

    fn begin(&mut self) -> Option<()> {
        let mut shape = Vec::new();
        for name in &["a", "b", "c", "d"][..self.pick(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4])] {
            let size = self.constant_size();
            let symbol = if self.random.random() {
                Symbol::new(name)
            } else {
                Symbol::ranged(name, size.min(1), 2000)
            };
            let is_symbolic = self.random.random_ratio(self.style.named_quarters, 4)
                && self.sizes.bind(symbol, size).is_ok();
            shape.push(if is_symbolic { symbol.into() } else { Dim::from(size) });
        }
        let dtype = self.dtype();
        self.fits(&shape).then(|| self.pool.push(self.g.input("x", dtype, &shape)))
    }

    /// Takes steps until there are `steps` values beside the first, or too many attempts have failed.
    pub fn grow(&mut self, steps: usize) {
        for _ in 0..20 * steps {
            if self.pool.len() <= steps {
                self.step();
            }
        }
    }

    fn step(&mut self) {
        let x = if self.random.random_ratio(3, 4) {
            self.pool[self.pool.len() - 1]
        } else {
            self.pick(&self.pool.clone())
        };
        let group = self
            .style
            .steps
            .choose_weighted(self.random, |group| group.0)
            .expect("the weights are positive")
            .1;
        let text = self.pick(group).replace("UNARY", self.pick(UnaryOp::ALL).name());
        let text = text.replace("BINARY", self.pick(BinaryOp::ALL).name());
        let channels = x.shape().last().and_then(|size| size.as_const()).unwrap_or(1);
        let groups = self.pick(&[1, 1, 2, channels.max(1)]);
        let step =
            Agreement { x, axis: self.random.random_range(0..x.rank().max(1)), size: self.size(), groups };
        let first_new = self.g.inspect(Graph::len);
        let result = match text.as_str() {
            "IF" | "LOOP" | "BIND" if self.depth > 1 => None,
            "IF" => self.branch(x),
            "LOOP" => self.repeat(x),
            "BIND" => self.shorten(x, step.axis),
            // The bits of a computed float depend on its rounding.
            "BITCAST" => x
                .dtype()
                .is_integer()
                .then(|| x.bitcast(self.pick(DType::ALL)))
                .filter(|y| y.dtype().is_integer()),
            _ => self.expression(&text, &step),
        };
        let is_sound = self.g.take_error().is_none() && self.is_affordable(first_new);
        self.pool.extend(result.filter(|result| is_sound && self.fits(&result.shape())));
    }

    fn expression(&mut self, text: &str, step: &Agreement<'g>) -> Option<Expr<'g>> {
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
    fn provide(&mut self, name: &str, step: &Agreement<'g>) -> Option<Item<'g>> {
        let (dtype, shape, size) = (step.x.dtype(), step.x.shape(), step.size);
        let leading = |dropped: usize| shape.get(..shape.len().checked_sub(dropped)?);
        let resized = || Some([shape.get(..step.axis)?, &[size], shape.get(step.axis + 1..)?].concat());
        let block = Dim::from(BlockFormat::VALUES);
        let index_dtype = self.pick(&[DType::I64, DType::I64, DType::I32, DType::U8]);
        Some(Item::Tensor(match name {
            "x" => step.x,
            "y" | "z" => self.broadcastable(dtype, &shape)?,
            "earlier" => self
                .earlier(dtype, &|other| other.ty().element_count() == Dim::product(&shape))?
                .reshape(&shape),
            "smaller" => self.earlier(dtype, &|other| {
                other.rank() <= shape.len()
                    && other
                        .shape()
                        .iter()
                        .rev()
                        .zip(shape.iter().rev())
                        .all(|(own, full)| own == full || *own == Dim::ONE)
            })?,
            "flags" => self.broadcastable(DType::Bool, &shape)?,
            "same" => self.tensor(dtype, &shape)?,
            "piece" => self.tensor(dtype, &resized()?)?,
            "indices" => self.input(index_dtype, &resized()?)?,
            "picks" => self.input(index_dtype, &[size])?,
            "w" | "other_w" => self.tensor(dtype, &[*shape.last()?, size])?,
            "wq" | "wk" | "wv" => self.weight(dtype, &[*shape.last()?; 2])?,
            "up" | "gate" => self.weight(dtype, &[*shape.last()?, size])?,
            "blocks" => self.weight(DType::F32, &[size, *shape.last()?])?,
            "to_block" => self.weight(dtype, &[*shape.last()?, block])?,
            "block_rows" => self.weight(DType::F32, &[size, block])?,
            "block_keys" => self.tensor(dtype, &[leading(2)?, &[size, block]].concat())?,
            "bq" | "bk" | "bv" => self.weight(dtype, &[*shape.last()?])?,
            "square" => self.broadcastable(dtype, &[*leading(1)?.last()?; 2])?,
            "cache" => {
                self.tensor(dtype, &[leading(2)?, &[*leading(1)?.last()? + size, *shape.last()?]].concat())?
            }
            "kernels" | "patches" | "depthwise" => {
                let (channels, taps) =
                    (*shape.get(1)?, if name == "patches" { self.pick(&[1, 2]) } else { 3 });
                let mut filters = vec![Dim::from(taps); leading(2)?.len()];
                filters.insert(0, channels);
                filters.push(if name == "depthwise" { Dim::ONE } else { channels });
                self.weight(dtype, &filters)?
            }
            "gain" | "shift" => {
                self.weight(dtype, &[&[*shape.get(1)?], &vec![Dim::ONE; leading(2)?.len()][..]].concat())?
            }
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

    fn attribute(&mut self, name: &str, step: &Agreement<'g>) -> Option<Datum> {
        let (mut shape, rank) = (step.x.shape(), step.x.rank());
        let mut list = |len: usize, choices: &[usize]| {
            Datum::list((0..len).map(|_| self.pick(choices)).collect::<Vec<_>>())
        };
        Some(match name {
            "before" | "after" => list(rank, &[0, 0, 0, 1, 2]),
            "slides" | "dilations" => list(rank.checked_sub(2)?, &[1, 1, 2]),
            "margins" => list(rank.checked_sub(2)?, &[0, 1, 2]),
            "ones" => list(rank.checked_sub(2)?, &[1]),
            "twos" => list(rank.checked_sub(2)?, &[2]),
            "border" => Datum::list((0..rank).map(|axis| usize::from(axis >= 2))),
            "to_last" => Datum::list((0..rank.checked_sub(2)? + 2).filter(|&axis| axis != 1).chain([1])),
            "to_first" => Datum::list([0, rank.checked_sub(2)? + 1].into_iter().chain(1..rank - 1)),
            "heads" => {
                let features = shape.pop()?.exact_div(step.groups)?;
                Datum::list(shape.into_iter().chain([step.groups.into(), features]))
            }
            "q8_0" | "q4_0" => Datum::Name(name.into()),
            "f32" | "i32" => Datum::DType(DType::from_name(name)?),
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

    fn earlier(&mut self, dtype: DType, suits: &dyn Fn(Expr<'g>) -> bool) -> Option<Expr<'g>> {
        let known: Vec<Expr<'g>> =
            self.pool.iter().copied().filter(|&x| x.dtype() == dtype && suits(x)).collect();
        known.choose(self.random).copied()
    }

    /// An earlier value, a weight or an input of this type.
    fn tensor(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        let known: Vec<Expr<'g>> =
            self.pool.iter().copied().filter(|x| x.ty() == Type::new(dtype, shape)).collect();
        match self.random.random_range(0..6) {
            _ if !self.fits(shape) => None,
            0..=2 if !known.is_empty() => Some(self.pick(&known)),
            2 | 3 => self.weight(dtype, shape),
            4 if shape.len() >= 2 => {
                let swapped: Vec<Dim> =
                    shape[..shape.len() - 2].iter().chain(shape.iter().rev().take(2)).copied().collect();
                Some(self.input(dtype, &swapped)?.transpose(-1, -2))
            }
            _ => self.input(dtype, shape),
        }
    }

    /// A weight, or an input if the shape is symbolic.
    fn weight(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        let Some(sizes) = Bindings::new().eval_shape(shape).ok().filter(|_| self.fits(shape)) else {
            return self.input(dtype, shape);
        };
        Some(self.g.weight("w", sample_tensor(dtype, &sizes, self.random.random(), Values::Plain).ok()?))
    }

    pub fn input(&mut self, dtype: DType, shape: &[Dim]) -> Option<Expr<'g>> {
        if shape.iter().flat_map(|size| size.symbols()).any(|symbol| self.late.contains(symbol)) {
            return None;
        }
        self.inputs += 1;
        let name = format!("x{}", self.inputs);
        if shape.is_empty() || self.depth > 0 || !self.random.random_ratio(1, 8) {
            return self.fits(shape).then(|| self.g.input(&name, dtype, shape));
        }
        let (mut stored, axis) = (shape.to_vec(), self.random.random_range(0..shape.len()));
        let repeats = self.random.random();
        stored[axis] = if repeats { Dim::ONE } else { stored[axis] + 1 };
        let mut strides = contiguous_strides(&stored);
        strides[axis] = if repeats { Dim::ZERO } else { strides[axis] };
        self.fits(shape).then(|| self.g.strided_input(&name, dtype, shape, &strides))
    }
}
