//! Checks a graph against the invariants that every later stage relies on.

use rustc_hash::FxHashSet;

use crate::{Answer, Arrange, DType, Dim, DimCheck, Graph, Node, Op, Relation, Symbol, Type, Value, View};

/// How deeply `if` and `loop` may nest.
pub const MAX_NESTING: usize = 32;

/// A broken invariant, with the user's node at which it was found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("node `{node}`: {cause}")]
pub struct VerifyError {
    pub(crate) node: String,
    pub(crate) cause: String,
}

impl Graph {
    /// Checks order, types, names, bounds and nested graphs.
    pub fn verify(&self) -> Result<(), VerifyError> {
        self.verify_within(&[], 0)
    }

    fn verify_within(&self, outer: &[Symbol], nesting: usize) -> Result<(), VerifyError> {
        let error = |node: &str, cause: String| VerifyError { node: node.to_owned(), cause };
        let mut listed = self.inputs.clone();
        listed.arrange();
        if !self
            .nodes()
            .filter(|(_, node)| matches!(node.op, Op::Input(_)))
            .map(|(value, _)| value)
            .eq(listed)
        {
            return Err(error("signature", "it does not list each input of the graph once".into()));
        }
        let mut bound = outer.to_vec();
        let declared = self.signature().flat_map(|x| x.ty.shape.iter().chain(x.strides.iter().flatten()));
        bound.extend(declared.filter_map(|dim| dim.as_symbol()));
        // Layers repeat their views, whose bounds take most of the time to prove.
        let mut views = FxHashSet::default();
        for (value, node) in self.nodes() {
            self.verify_node(value, node, &mut bound, &mut views, nesting)
                .map_err(|cause| error(node.origins.first(), cause))?;
        }
        let inputs: Vec<&str> = self.signature().map(|input| input.name.as_str()).collect();
        for (kind, names) in
            [("inputs", inputs), ("outputs", self.outputs.iter().map(|x| x.name.as_str()).collect())]
        {
            let mut seen = FxHashSet::default();
            if let Some(name) = names.into_iter().find(|&name| !seen.insert(name)) {
                return Err(error(name, format!("two {kind} have this name")));
            }
        }
        if self.results().any(|value| value.0 >= self.len() || !self[value].op.regions().is_empty()) {
            return Err(error("return", "a result is not a tensor of this graph".into()));
        }
        for (position, &(state, next)) in self.updates.iter().enumerate() {
            let is_plain = self.inputs.contains(&state)
                && matches!(&self[state].op, Op::Input(x) if x.strides.is_none());
            let is_first = self.updates[..position].iter().all(|&(other, _)| other != state);
            if !is_plain || !is_first || nesting > 0 || self[state].ty != self[next].ty {
                let cause = "state must be a row-major input of the main graph, updated once, with a value of its type";
                return Err(error(self[next].origins.first(), cause.into()));
            }
        }
        for check in &self.checks {
            all_bound(&[check.left.symbols(), check.right.symbols()].concat(), &bound)
                .map_err(|c| error(&check.node, c))?;
        }
        Ok(())
    }

    fn verify_node<'g>(
        &'g self,
        value: Value,
        node: &'g Node,
        bound: &mut Vec<Symbol>,
        views: &mut FxHashSet<(&'g View, &'g Type)>,
        nesting: usize,
    ) -> Result<(), String> {
        if node.operands.iter().any(|&operand| operand >= value) {
            return Err("it reads a value that is computed later".into());
        }
        let operands = self.types(&node.operands);
        let inferred = node.op.infer(&operands).map_err(|error| error.0)?;
        if inferred != node.ty {
            return Err(format!("it is marked {}, but gives {inferred}", node.ty));
        }
        for &operand in &node.operands {
            let fits = match &node.op {
                Op::Result { index, ty } => self[operand].op.results().get(*index) == Some(ty),
                _ => self[operand].op.regions().is_empty(),
            };
            if !fits {
                return Err(
                    "`result`, and nothing else, reads an `if` or a `loop`, with the type that it declares"
                        .into(),
                );
            }
        }
        let is_new = match &node.op {
            Op::View(view) => views.insert((view, operands[0])),
            _ => true,
        };
        if is_new && let Some(check) = self.bounds_checks(value).iter().find(|x| x.answer() == Answer::No) {
            return Err(format!("it reaches outside its operand: it needs {check}"));
        }
        for region in node.op.regions() {
            if nesting >= MAX_NESTING {
                return Err(format!("control flow nests deeper than the limit of {MAX_NESTING}"));
            }
            region
                .verify_within(bound, nesting + 1)
                .map_err(|error| format!("in `{}`: {error}", region.name()))?;
            verify_ports(&node.op, &operands, region)?;
        }
        if let Some(symbol) =
            node.op.binds().iter().find(|new| bound.iter().any(|old| old.name() == new.name()))
        {
            return Err(format!("the size `{}` is bound twice", symbol.name()));
        }
        bound.extend(node.op.binds());
        let mentioned = if node.op.regions().is_empty() {
            node.op.symbols()
        } else {
            node.op.results().iter().flat_map(|ty| &ty.shape).flat_map(|dim| dim.symbols()).copied().collect()
        };
        all_bound(&mentioned, bound)
    }

    /// The conditions under which the node stays inside its operands, as far as they are not proved.
    /// A schedule tests them, so that no graph, however it was made, reads or writes astray.
    pub fn bounds_checks(&self, value: Value) -> Vec<DimCheck> {
        let node = &self[value];
        let mut margins: Vec<Dim> = node.ty.shape.clone();
        match &node.op {
            Op::View(view) => {
                let mut available = self[node.operands[0]].ty.element_count();
                let presence = || view.shape().iter().fold(Dim::ONE, |presence, size| presence.minimum(size));
                for layer in view.layers() {
                    let (first, last) = layer.reach();
                    let unproved = [first, available - last - 1]
                        .into_iter()
                        .filter(|margin| !margin.is_nonnegative_unless_empty(view.shape()));
                    margins.extend(unproved.map(|margin| margin * presence()));
                    margins.extend(&layer.shape);
                    available = Dim::product(&layer.shape);
                }
            }
            Op::Pad { widths } => margins.extend(widths.iter().flat_map(|&(before, after)| [before, after])),
            Op::Conv(spec) => margins.extend(spec.slides.iter().flat_map(|slide| [slide.pad.0, slide.pad.1])),
            Op::Update { axis, start } => {
                margins
                    .extend([*start, node.ty.shape[*axis] - *start - self[node.operands[1]].ty.shape[*axis]]);
            }
            Op::Iota(_) | Op::Input(_) => {}
            _ => return Vec::new(),
        }
        let unproved = margins.into_iter().filter(|margin| !margin.at_least(0).is_yes());
        unproved
            .map(|margin| DimCheck::new(Dim::ZERO, Relation::AtMost, margin, node.origins.first().into()))
            .collect()
    }
}

fn all_bound(mentioned: &[Symbol], bound: &[Symbol]) -> Result<(), String> {
    match mentioned.iter().find(|symbol| !bound.contains(symbol)) {
        Some(symbol) => Err(format!(
            "the size `{}` has no value here\nhelp: use it, with one range throughout, as the whole size of an input's axis",
            symbol.name()
        )),
        None => Ok(()),
    }
}

/// Compares what flows into and out of a region. Sizes are compared when it runs.
fn verify_ports(op: &Op, operands: &[&Type], region: &Graph) -> Result<(), String> {
    let kind = |ty: &Type| (ty.dtype, ty.rank());
    let (mut takes, mut gives): (Vec<_>, Vec<_>) =
        (operands[1..].iter().map(|ty| kind(ty)).collect(), op.results().iter().map(kind).collect());
    if let Op::Loop(spec) = op {
        takes[0] = (DType::I64, 0);
        if gives.get(..spec.carried) != takes.get(1..=spec.carried) {
            return Err("a carried value changes its dtype or rank".into());
        }
        gives[spec.carried..].iter_mut().for_each(|(_, rank)| *rank = rank.wrapping_sub(1));
        gives.insert(0, (DType::Bool, 0));
    }
    if !region.signature().map(|input| kind(&input.ty)).eq(takes)
        || region.signature().any(|x| x.strides.is_some())
    {
        return Err("a region's inputs do not match the values that are passed to it".into());
    }
    if !region.outputs.iter().map(|output| kind(&region[output.value].ty)).eq(gives) {
        return Err("a region's outputs do not match the results that are declared for it".into());
    }
    Ok(())
}
