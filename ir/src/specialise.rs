//! Replaces symbols throughout a graph, to fix sizes, narrow their ranges or show what they are multiples of.

mod aligned;

use std::sync::Arc;

use crate::{
    Branches, BuildError, Builder, ConvSpec, Dim, Expr, Graph, Input, LoopSpec, Op, Origins, Region, Slide,
    Symbol, Type,
};

type ValueOf<'a> = &'a dyn Fn(Symbol) -> Option<Dim>;

/// What becomes of the declarations of a graph's inputs.
#[derive(Clone, Copy, PartialEq)]
enum Inputs {
    Retyped,
    Kept,
}

impl Graph {
    /// The graph with each symbol replaced by what `value_of` gives for it, if anything.
    /// Fails if a check can then no longer hold.
    pub fn with_dims(&self, value_of: ValueOf<'_>) -> Result<Graph, BuildError> {
        self.substituted(value_of, Inputs::Retyped)
    }

    fn substituted(&self, value_of: ValueOf<'_>, inputs: Inputs) -> Result<Graph, BuildError> {
        let g = Builder::new();
        for check in &self.checks {
            g.set_origins(Origins::named(check.node.clone()));
            if check.is_guess {
                // A guess that turns out wrong is for a run to report.
                g.guess_nonnegative(&check.node, (check.right - check.left).substitute(value_of));
            } else if !g.require(
                check.left.substitute(value_of),
                check.relation,
                check.right.substitute(value_of),
            ) {
                let symbols = check.left.symbols().iter().chain(check.right.symbols());
                let given =
                    symbols.filter_map(|&symbol| Some(format!("{} = {}", symbol.name(), value_of(symbol)?)));
                g.fail(format!("it needs {check}, but {}", given.collect::<Vec<_>>().join(", ")));
            }
        }
        let mut built: Vec<Expr<'_>> = Vec::with_capacity(self.len());
        for (_, node) in self.nodes() {
            g.set_origins(node.origins.clone());
            let operands: Vec<Expr<'_>> = node.operands.iter().map(|operand| built[operand.0]).collect();
            let result = match node.op.with_dims(value_of)? {
                Op::Input(_) if inputs == Inputs::Kept => g.apply(node.op.clone(), &[]),
                Op::View(view) => operands[0].view(view),
                Op::Size(size) => g.size(size),
                op => g.apply(op, &operands),
            };
            // An inferred size and a substituted one can be equal and yet spelled differently.
            built.push(result.coerce(&retyped(&node.ty, value_of).shape));
        }
        self.outputs.iter().for_each(|output| g.output(&output.name, built[output.value.0]));
        self.updates.iter().for_each(|(state, next)| g.update_state(built[state.0], built[next.0]));
        Ok(g.into_graph()?.compacted())
    }
}

fn retyped(ty: &Type, value_of: ValueOf<'_>) -> Type {
    Type::new(ty.dtype, ty.shape.iter().map(|dim| dim.substitute(value_of)))
}

impl Op {
    fn with_dims(&self, value_of: ValueOf<'_>) -> Result<Op, BuildError> {
        let map = |dim: Dim| dim.substitute(value_of);
        let pair = |(before, after): (Dim, Dim)| (map(before), map(after));
        let types = |types: &[Type]| types.iter().map(|ty| retyped(ty, value_of)).collect();
        let region = |region: &Region| Ok(Region::new(region.name(), region.with_dims(value_of)?));
        let conv = |spec: &ConvSpec| {
            let slides = spec.slides.iter().map(|slide| Slide { pad: pair(slide.pad), ..*slide }).collect();
            Arc::new(ConvSpec { slides, ..*spec })
        };
        Ok(match self {
            Op::Input(input) => Op::Input(Arc::new(Input {
                name: input.name.clone(),
                ty: retyped(&input.ty, value_of),
                strides: input.strides.as_ref().map(|strides| strides.iter().copied().map(map).collect()),
            })),
            Op::Iota(len) => Op::Iota(map(*len)),
            Op::Size(size) => Op::Size(map(*size)),
            Op::View(view) => Op::View(view.map_dims(&map)),
            Op::Conv(spec) => Op::Conv(conv(spec)),
            Op::ConvTransposed(spec) => Op::ConvTransposed(conv(spec)),
            Op::Pad { widths } => Op::Pad { widths: widths.iter().copied().map(pair).collect() },
            Op::Update { axis, start } => Op::Update { axis: *axis, start: map(*start) },
            Op::Suppress { most } => Op::Suppress { most: map(*most) },
            Op::If(branches) => Op::If(Arc::new(Branches {
                then: region(&branches.then)?,
                otherwise: region(&branches.otherwise)?,
                results: types(&branches.results),
                binds: branches.binds.clone(),
            })),
            Op::Loop(spec) => Op::Loop(Arc::new(LoopSpec {
                body: region(&spec.body)?,
                carried: spec.carried,
                results: types(&spec.results),
                binds: spec.binds.clone(),
            })),
            Op::Result { index, ty } => Op::Result { index: *index, ty: retyped(ty, value_of) },
            other => other.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{Builder, DType, dims};

    #[test]
    fn fixing_a_size_settles_its_checks() {
        let g = Builder::new();
        g.set_origin("positions");
        let x = g.input("x", DType::F32, dims!["n"]);
        g.output("y", x + g.input("table", DType::F32, [512]).slice(0, 0, x.dim(0)));
        let graph = g.finish().unwrap();

        let fixed = graph.with_dims(&|_| Some(7.into())).unwrap();
        assert_eq!(fixed[fixed.outputs[0].value].ty.to_string(), "f32[7]");
        assert!(fixed.checks.is_empty());
        let error = graph.with_dims(&|_| Some(513.into())).unwrap_err();
        assert_eq!(error.to_string(), "node `positions`: it needs n <= 512, but n = 513");
    }
}
