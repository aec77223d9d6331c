//! Writes a graph as text: one statement for each node, with scalars inline.
//!
//! Invariant: for a graph that a builder made, the text reads back as a graph that prints the same.

use std::fmt::{self, Write};

use rustc_hash::{FxHashMap, FxHashSet};

use super::syntax::{INFIX, PREFIX};
use crate::dim::{Dims, write_name};
use crate::registry::{AttributeKind, Datum, Described, describe, describe_layer, to_hex};
use crate::{Constant, Dim, Graph, Node, Op, Scalar, Symbol, Type, Value, View, distinct};

/// How much to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Weights by name alone. This is what `Display` prints.
    Brief,
    /// As `Brief`, with a comment for the nodes of the user's model that each statement came from.
    Origins,
    /// As `Brief`, with the comment `once` on each statement that computes from weights alone.
    Once,
    /// Weights with their bytes, so that the text can be read back.
    Weights,
}

/// The text form of `graph`.
pub fn print(graph: &Graph, detail: Detail) -> String {
    let mut text = String::from("fn main");
    Printer::new(graph, detail, 0).function(&mut text, &[]).expect("a string takes any text");
    text + "\n"
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&print(self, Detail::Brief))
    }
}

struct Printer<'a> {
    graph: &'a Graph,
    detail: Detail,
    nesting: usize,
    /// By value, and for control flow by the number of the result too.
    names: FxHashMap<(Value, usize), String>,
}

fn spelled(name: &str) -> String {
    let mut text = String::new();
    write_name(&mut text, name).expect("a string takes any text");
    text
}

/// Whether each node computes from constants, with a stored one among them. Other constants, such as ranges
/// and masks, may be computed again wherever they are read.
fn work_on_weights(graph: &Graph) -> Vec<bool> {
    let mut has_weight = Vec::with_capacity(graph.len());
    for ((_, node), is_constant) in graph.nodes().zip(graph.constant_values()) {
        let reads_weight = node.operands.iter().any(|operand| has_weight[operand.0]);
        has_weight.push(is_constant && (reads_weight || matches!(node.op, Op::Constant(_))));
    }
    let computes = |node: &Node| !matches!(node.op, Op::Constant(_) | Op::View(_));
    graph.nodes().map(|(value, node)| has_weight[value.0] && computes(node)).collect()
}

impl<'a> Printer<'a> {
    /// Inputs, weights and outputs keep their names. Any other value takes that of its origin if that
    /// is a plain word and no later value has it, and otherwise a number.
    fn new(graph: &'a Graph, detail: Detail, nesting: usize) -> Printer<'a> {
        let mut printer = Printer { graph, detail, nesting, names: FxHashMap::default() };
        let declared = graph.nodes().filter_map(|(value, node)| match &node.op {
            Op::Input(input) => Some((value, input.name.as_str())),
            Op::Constant(weight) if !weight.is_literal() => Some((value, weight.name())),
            _ => None,
        });
        let outputs = graph.outputs.iter().map(|output| (output.value, output.name.as_str()));
        let origins = graph.nodes().rev().filter(|(_, node)| node.op.regions().is_empty());
        let origins = origins
            .map(|(value, node)| (value, node.origins.first()))
            .filter(|&(_, name)| spelled(name) == name);
        let mut taken: FxHashSet<String> = FxHashSet::default();
        for (value, name) in declared.chain(outputs).chain(origins) {
            let key = printer.key(value);
            if printer.splat(value).is_none()
                && !printer.names.contains_key(&key)
                && taken.insert(name.into())
            {
                printer.names.insert(key, name.into());
            }
        }
        let mut fresh = (0..).map(|number| format!("t{number}")).filter(|name| !taken.contains(name));
        for (value, node) in graph.nodes() {
            let count = if node.op.regions().is_empty() {
                usize::from(printer.is_statement(value))
            } else {
                node.op.results().len()
            };
            for index in 0..count {
                printer
                    .names
                    .entry((value, index))
                    .or_insert_with(|| fresh.next().expect("the numbers do not end"));
            }
        }
        printer
    }

    fn key(&self, value: Value) -> (Value, usize) {
        if let Op::Result { index, .. } = self.graph[value].op {
            (self.graph[value].operands[0], index)
        } else {
            (value, 0)
        }
    }

    fn is_statement(&self, value: Value) -> bool {
        self.splat(value).is_none() && !matches!(self.graph[value].op, Op::Input(_) | Op::Result { .. })
    }

    /// The number, if `value` is a scalar or a broadcast of one.
    fn splat(&self, value: Value) -> Option<Scalar> {
        let node = &self.graph[value];
        let source = match &node.op {
            Op::View(view) if *view == View::broadcast(&[], view.shape()) => &self.graph[node.operands[0]],
            _ => node,
        };
        if let Op::Scalar(number) = source.op { Some(number) } else { None }
    }

    fn function(&self, out: &mut String, outer: &[Symbol]) -> fmt::Result {
        let (graph, indent) = (self.graph, "  ".repeat(self.nesting));
        let inputs = graph.signature().map(|input| {
            let strides = input.strides.as_ref().map(|strides| format!(" strides {}", Dims(strides)));
            format!("{}: {}{}", spelled(&input.name), input.ty, strides.unwrap_or_default())
        });
        write!(out, "({})", inputs.collect::<Vec<_>>().join(", "))?;
        let declared = self.ranges(out, outer)?;
        out.push_str(" {\n");
        for check in &graph.checks {
            writeln!(out, "{indent}  require {check}")?;
        }
        let is_once =
            if self.detail == Detail::Once { work_on_weights(graph) } else { vec![false; graph.len()] };
        for (value, node) in graph.nodes().filter(|&(value, _)| self.is_statement(value)) {
            write!(out, "{indent}  ")?;
            self.statement(out, value, node, &declared)?;
            if self.detail == Detail::Origins {
                let origins: Vec<String> =
                    node.origins.names().iter().map(|name| name.escape_debug().to_string()).collect();
                write!(out, "  # {}", origins.join(", "))?;
            }
            out.push_str(if is_once[value.0] { "  # once\n" } else { "\n" });
        }
        for &(state, next) in &graph.updates {
            writeln!(out, "{indent}  next {} = {}", self.operand(state), self.operand(next))?;
        }
        let outputs =
            graph.outputs.iter().map(|output| match (spelled(&output.name), self.operand(output.value)) {
                (name, value) if name == value => format!(" {name}"),
                (name, value) => format!(" {name} = {value}"),
            });
        write!(out, "{indent}  return{}\n{indent}}}", outputs.collect::<Vec<_>>().join(","))
    }

    /// Declares the symbols that have a range or that a node binds. Returns them with the outer ones.
    fn ranges(&self, out: &mut String, outer: &[Symbol]) -> Result<Vec<Symbol>, fmt::Error> {
        let own = self.graph.signature().flat_map(|input| Op::Input(input.clone()).symbols());
        let ranged = own.filter(|&symbol| symbol != Symbol::new(symbol.name()));
        let mut symbols: Vec<Symbol> =
            ranged.chain(self.graph.nodes().flat_map(|(_, node)| node.op.binds()).copied()).collect();
        symbols.retain(|symbol| !outer.contains(symbol));
        let symbols = distinct(symbols);
        for (position, &symbol) in symbols.iter().enumerate() {
            write!(
                out,
                "{} {} in {}..",
                if position == 0 { " where" } else { "," },
                Dim::from(symbol),
                symbol.least()
            )?;
            if symbol.greatest() != Symbol::LARGEST {
                write!(out, "={}", symbol.greatest())?;
            }
        }
        Ok([outer, &symbols].concat())
    }

    fn statement(&self, out: &mut String, value: Value, node: &Node, declared: &[Symbol]) -> fmt::Result {
        let target = |index: usize, ty: &Type| format!("{}: {ty}", spelled(&self.names[&(value, index)]));
        if let Op::Constant(constant) = &node.op {
            let name = &self.names[&(value, 0)];
            return write!(out, "{} = {}", spelled(name), self.constant(constant, &node.ty, name));
        }
        if node.op.regions().is_empty() {
            return write!(out, "{} = {}", target(0, &node.ty), self.expression(node));
        }
        let targets: Vec<String> =
            node.op.results().iter().enumerate().map(|(index, ty)| target(index, ty)).collect();
        let mut arguments: Vec<String> = node.operands.iter().map(|&operand| self.operand(operand)).collect();
        if let Op::Loop(spec) = &node.op {
            arguments.push(format!("carried = {}", spec.carried));
        }
        write!(out, "{} = {}({})", targets.join(", "), node.op.name(), arguments.join(", "))?;
        for (region, lead) in node.op.regions().into_iter().zip([" ", " else "]) {
            out.push_str(lead);
            Printer::new(region, self.detail, self.nesting + 1).function(out, declared)?;
        }
        Ok(())
    }

    fn constant(&self, constant: &Constant, ty: &Type, name: &str) -> String {
        let tensor = constant.tensor();
        if tensor.is_empty() {
            return format!("constant({ty}, [])");
        }
        if constant.is_literal() {
            let group = |items: Vec<Datum>, &len: &usize| {
                items.chunks(len).map(|row| Datum::List(row.to_vec())).collect()
            };
            return format!(
                "{}({})",
                ty.dtype,
                tensor.shape().iter().rev().fold(tensor.iter().map(Datum::from).collect(), group)[0]
            );
        }
        let renamed = (name != constant.name()).then(|| format!(", name = {:?}", constant.name()));
        let data =
            (self.detail == Detail::Weights).then(|| format!(", data = \"{}\"", to_hex(tensor.bytes())));
        format!("weight({ty}{}{})", renamed.unwrap_or_default(), data.unwrap_or_default())
    }

    fn operand(&self, value: Value) -> String {
        match (self.splat(value), &self.graph[value].ty) {
            (Some(number), ty) if ty.rank() == 0 => format!("{}({})", ty.dtype, Datum::from(number)),
            (Some(number), ty) => {
                format!("broadcast({}({}), {})", ty.dtype, Datum::from(number), Dims(&ty.shape))
            }
            (None, _) => spelled(&self.names[&self.key(value)]),
        }
    }

    /// The operands, without what the reader can tell from a scalar's neighbours.
    fn operands(&self, node: &Node) -> Vec<String> {
        let is_named = |&operand: &Value| self.splat(operand).is_none();
        let peers = &node.operands[usize::from(node.op == Op::Select)..];
        let has_shape = node.op.is_pointwise() && node.operands.iter().any(is_named)
            || matches!(node.op, Op::Pad { .. }) && is_named(&peers[0]);
        let spell = |&operand: &Value| match self.splat(operand) {
            Some(number) if has_shape && peers.iter().any(is_named) => Datum::from(number).to_string(),
            Some(number) if has_shape => format!("{}({})", number.dtype(), Datum::from(number)),
            _ => self.operand(operand),
        };
        node.operands.iter().map(spell).collect()
    }

    fn expression(&self, node: &Node) -> String {
        let operands = self.operands(node);
        // The last spelling of an operator is its symbol, where it has a word too.
        let symbol = |table: &[(&'static str, &str, u8)]| {
            table.iter().rfind(|row| row.1 == node.op.name()).map(|row| row.0)
        };
        match (&operands[..], symbol(PREFIX), symbol(INFIX)) {
            ([x], Some(symbol), _) => return format!("{symbol}{x}"),
            ([a, b], _, Some(symbol)) if node.op.is_pointwise() => return format!("{a} {symbol} {b}"),
            _ => {}
        }
        match (describe(&node.op, self.graph.types(&node.operands).first().copied()), &node.op) {
            (Some(described), _) => call(described, operands),
            (None, Op::View(view)) => view
                .layers()
                .iter()
                .fold(operands.concat(), |below, layer| call(describe_layer(layer), vec![below])),
            (None, op) => unreachable!("`{}` is not printed as a call", op.name()),
        }
    }
}

fn call((function, values): Described, mut arguments: Vec<String>) -> String {
    for (position, (attribute, value)) in function.attributes.iter().zip(&values).enumerate() {
        let is_default = attribute.default.as_ref() == Some(value) && attribute.kind != AttributeKind::Axis;
        let speaks_for_itself = attribute.kind != AttributeKind::Axis
            && (function.attributes.len() == 1 || attribute.name == "shape");
        if position == 0 && attribute.default.is_none() && speaks_for_itself {
            arguments.push(value.to_string());
        } else if !is_default {
            arguments.push(format!("{} = {value}", attribute.name));
        }
    }
    format!("{}({})", function.name, arguments.join(", "))
}
