//! Gives an op the values that set its structure, and decides what to do about late ones.
//!
//! A value that only small inputs decide is asked of the caller, who imports again with them. A size
//! that data or other sizes decide becomes a symbol. Anything else that is late, such as an axis, is an error.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;
use tensmith_ir::{Builder, DType, Dim, Expr, Graph, Op, Output, Scalar, Symbol, Tensor, Value, interpret};

use super::known::{Known, SMALL, rebuilt};
use super::{Node, Result};
use crate::{ImportError, RANDOM_KEYS};

/// How many elements the interpreter may compute in all, to get one constant.
const FOLDING_LIMIT: i64 = 1 << 22;

/// Whether a size that is bound at run time may be negative.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Unsigned,
    Signed,
}

/// What a value depends on.
#[derive(Default)]
struct Sources {
    inputs: BTreeSet<String>,
    symbols: BTreeSet<Symbol>,
    /// Whether an input is too large to specialise on, or is new in each run.
    reads_data: bool,
    work: i64,
}

impl<'g> Node<'_, 'g> {
    /// The elements of an integer tensor, as sizes.
    pub fn sizes(&self, value: Expr<'g>, sign: Sign) -> Result<Vec<Dim>> {
        let elements = self.elements(value)?;
        let late: Vec<usize> = (0..elements.len()).filter(|&at| elements[at].size().is_none()).collect();
        if !late.is_empty() && !self.scope.in_region {
            let needs = self.needs(self.sources(&late_values(value, &elements)));
            // The few values that a caller gives are worth a version each. The sizes of its images are not.
            if matches!(&needs, ImportError::NeedsInputs { values, .. } if !values.is_empty()) {
                return Err(needs);
            }
        }
        let size = |at: usize| {
            elements[at].size().unwrap_or_else(|| self.bind_element(value, at, elements[at], sign))
        };
        Ok((0..elements.len()).map(size).collect())
    }

    /// The only element of an integer tensor, as a size.
    pub fn size(&self, value: Expr<'g>, sign: Sign) -> Result<Dim> {
        self.sizes(value.item(), sign)?.pop().ok_or_else(|| self.error("a size is missing"))
    }

    /// A size that is worth no recompilation: it is bound at run time unless it is known.
    pub fn late_size(&self, value: Expr<'g>) -> Result<Dim> {
        let element = self.elements(value.item())?[0];
        Ok(element.size().unwrap_or_else(|| self.bind_element(value, 0, element, Sign::Unsigned)))
    }

    /// The only element of a tensor as a size, if it is known without the caller's help.
    pub fn known_size(&self, value: Expr<'g>) -> Option<Dim> {
        self.scope.facts.elements(value).filter(|elements| elements.len() == 1)?[0].size()
    }

    /// Whether every element is known to be zero.
    pub fn is_zero(&self, value: Expr<'g>) -> bool {
        if let Some((Op::Constant(constant), _)) = value.definition() {
            return constant
                .tensor()
                .loaded()
                .is_ok_and(|tensor| tensor.bytes().iter().all(|&byte| byte == 0));
        }
        let is_zero = |element: &Known| element.size() == Some(Dim::ZERO);
        self.scope.facts.elements(value).is_some_and(|elements| elements.iter().all(is_zero))
    }

    /// The elements of a tensor that must be constant.
    pub fn numbers(&self, value: Expr<'g>) -> Result<Vec<Scalar>> {
        let elements = self.elements(value)?;
        elements.iter().map(|element| element.number()).collect::<Option<_>>().ok_or_else(|| {
            let mut sources = self.sources(&late_values(value, &elements));
            for element in &elements {
                if let Known::Ratio(top, bottom) = element {
                    sources.symbols.extend(top.symbols().iter().chain(bottom.symbols()));
                }
            }
            self.needs(sources)
        })
    }

    pub fn integers(&self, value: Expr<'g>) -> Result<Vec<i64>> {
        Ok(self.numbers(value)?.into_iter().map(|number| number.cast(DType::I64).bits() as i64).collect())
    }

    pub fn integer(&self, value: Expr<'g>) -> Result<i64> {
        Ok(self.integers(value.item())?[0])
    }

    pub fn reals(&self, value: Expr<'g>) -> Result<Vec<f64>> {
        Ok(self.numbers(value)?.into_iter().map(Scalar::to_f64).collect())
    }

    /// A size that must be constant.
    pub fn fixed(&self, size: Dim) -> Result<usize> {
        match size.as_const().map(usize::try_from) {
            Some(Ok(size)) => Ok(size),
            _ if size.symbols().is_empty() => Err(self.error(format!("{size} is not a size"))),
            _ => Err(self
                .needs(Sources { symbols: size.symbols().iter().copied().collect(), ..Sources::default() })),
        }
    }

    /// Asks for the shapes behind a split into groups, unless the sizes settle whether it is even.
    pub fn divisible(&self, size: Dim, groups: Dim) -> Result<()> {
        size.exact_div(groups).map_or_else(|| self.fixed(size).and(self.fixed(groups)).map(drop), |_| Ok(()))
    }

    /// What the caller must give to make `values` constant, if that can be done.
    pub fn needs_values(&self, values: &[Expr<'g>]) -> ImportError {
        self.needs(self.sources(&values.iter().filter_map(|value| value.value()).collect::<Vec<_>>()))
    }

    /// A small, known value, built again in the builder of a region.
    pub fn rebuilt_in<'r>(&self, g: &'r Builder, value: Expr<'g>) -> Option<Expr<'r>> {
        rebuilt(g, &self.scope.facts.elements(value)?, &value.ty())
    }

    fn elements(&self, value: Expr<'g>) -> Result<Vec<Known>> {
        self.g.status().map_err(|mistake| self.error(mistake.cause()))?;
        let (len, root) = (self.fixed(value.ty().element_count())?, value.value().unwrap_or(Value(0)));
        let tracked = self.scope.facts.elements(value).map(|elements| elements.to_vec());
        let late = tracked.as_ref().map_or(vec![root], |elements| late_values(value, elements));
        if !late.is_empty() {
            let sources = self.sources(&[root]);
            let is_constant = sources.inputs.is_empty() && sources.symbols.is_empty();
            let folds = is_constant && sources.work <= FOLDING_LIMIT;
            if let Some(tensor) = folds.then(|| self.g.inspect(|graph| constant(graph, root))).flatten() {
                return Ok(tensor.iter().map(Known::Number).collect());
            }
        }
        tracked.ok_or_else(|| {
            self.error(format!(
                "a list of sizes that is not constant has {len} entries; the limit is {SMALL}"
            ))
        })
    }

    /// An element keeps its symbol, so that the sizes that it sets are known to be equal.
    fn bind_element(&self, value: Expr<'g>, position: usize, element: Known, sign: Sign) -> Dim {
        let range: RangeInclusive<i64> =
            if sign == Sign::Signed { -Symbol::LARGEST } else { 0 }..=Symbol::LARGEST;
        let bind = |source: Expr<'g>, position: usize| {
            let size = source.flatten().slice(0, position, 1).cast(DType::I64);
            // Slices spell "to the end" as the largest integer.
            let size = if sign == Sign::Signed { size.clamp(*range.start(), *range.end()) } else { size };
            self.g.bind_dim("size", size, range.clone())
        };
        let Known::Late(source, position) = element else { return bind(value, position) };
        let mut bound = self.scope.facts.bound.borrow_mut();
        let size = bound.entry((source, position)).or_insert_with(|| bind(self.g.expr(source), position));
        if sign == Sign::Unsigned && !size.at_least(0).is_yes() {
            *size = bind(self.g.expr(source), position);
        }
        *size
    }

    fn sources(&self, roots: &[Value]) -> Sources {
        let mut sources = Sources::default();
        self.add_sources(&mut sources, roots);
        sources
    }

    fn add_sources(&self, sources: &mut Sources, roots: &[Value]) {
        let (mut pending, mut seen) = (roots.to_vec(), FxHashSet::default());
        self.g.inspect(|graph| {
            while let Some(value) = pending.pop() {
                if !seen.insert(value) {
                    continue;
                }
                let node = &graph[value];
                let len = node.ty.element_count().as_const();
                match &node.op {
                    Op::Input(input) => {
                        sources.inputs.insert(input.name.clone());
                        sources.reads_data |=
                            len.is_none_or(|len| len > SMALL as i64) || input.name == RANDOM_KEYS;
                    }
                    op => sources.symbols.extend(op.symbols()),
                }
                let cost = if node.op.regions().is_empty() { len.unwrap_or(i64::MAX) } else { i64::MAX };
                sources.work = sources.work.saturating_add(cost);
                pending.extend(&node.operands);
            }
        });
    }

    /// Replaces each symbol that was bound to an element by what that element depends on.
    fn look_behind_symbols(&self, sources: &mut Sources) {
        let bound = self.scope.facts.bound.borrow();
        let mut replaced = BTreeSet::new();
        loop {
            let is_new = |symbol: &Symbol| sources.symbols.contains(symbol) && !replaced.contains(symbol);
            let found = bound
                .iter()
                .filter_map(|(&(value, _), size)| Some((value, size.as_symbol().filter(is_new)?)));
            let (values, symbols): (Vec<Value>, Vec<Symbol>) = found.unzip();
            if values.is_empty() {
                return sources.symbols.retain(|symbol| !replaced.contains(symbol));
            }
            replaced.extend(symbols);
            self.add_sources(sources, &values);
        }
    }

    fn needs(&self, mut sources: Sources) -> ImportError {
        self.look_behind_symbols(&mut sources);
        let sized = &self.scope.context.sized_inputs;
        let is_declared = |symbol: &Symbol| sized.iter().any(|(_, own)| own == symbol);
        let shapes = sized.iter().filter(|(_, symbol)| sources.symbols.contains(symbol));
        let shapes: BTreeSet<String> = shapes.map(|&(name, _)| name.to_owned()).collect();
        if sources.reads_data
            || !sources.symbols.iter().all(is_declared)
            || sources.inputs.len() + shapes.len() == 0
        {
            return self.error(
                "its axes, rank or number of results depend on data\nhelp: export the model with constants for them",
            );
        }
        ImportError::NeedsInputs {
            place: format!("node `{}` ({})", self.label(), self.proto.op_type),
            node: Some(self.label()),
            values: sources.inputs.into_iter().collect(),
            shapes: shapes.into_iter().collect(),
        }
    }
}

/// The values that hold the elements of `value` that are not whole numbers or sizes.
fn late_values(value: Expr<'_>, elements: &[Known]) -> Vec<Value> {
    let source = |element: &Known| match *element {
        Known::Late(source, _) => Some(source),
        Known::Ratio(_, bottom) if bottom != Dim::ONE => value.value(),
        _ => None,
    };
    elements.iter().filter_map(source).collect()
}

/// Interprets the part of `graph` that computes `value`, which depends on no input.
fn constant(graph: &Graph, value: Value) -> Option<Tensor> {
    let mut whole = graph.clone();
    (whole.inputs, whole.checks) = (Vec::new(), Vec::new());
    whole.outputs = vec![Output { name: "result".into(), value }];
    interpret::run(&whole.compacted(), &[]).ok()?.outputs.pop()
}
