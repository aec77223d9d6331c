//! The values that a graph's nodes can name, and the walk that imports those nodes.
//!
//! Invariant: after each node the builder has no pending mistake, so no op starts on a placeholder.

use std::cell::{Cell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Builder, Expr, MAX_NESTING};

use super::keys::salt_of;
use super::known::Facts;
use super::order::plan;
use super::{Context, NODE_LIMIT, Node, Result};
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, Opset, canonical_domain};
use crate::weights::{ElementType, sparse_weight, weight};
use crate::{ImportError, Model, NEWEST_OPSET, RANDOM_KEYS, ops};

/// A value of the model. Sequences and optionals exist only at import time.
#[derive(Clone)]
pub enum Item<'g> {
    Tensor(Expr<'g>),
    /// A tensor whose type has fewer bits than the dtype that holds it.
    Small(Expr<'g>, ElementType),
    Sequence(Vec<Expr<'g>>),
    /// An optional with no value, or an input that was left out.
    Absent,
}

impl<'g> Item<'g> {
    pub fn typed(value: Expr<'g>, ty: ElementType) -> Item<'g> {
        if matches!(ty, ElementType::Plain(_)) { Item::Tensor(value) } else { Item::Small(value, ty) }
    }

    /// The tensors that it holds.
    pub fn tensors(&self) -> Vec<Expr<'g>> {
        if let Item::Sequence(tensors) = self { tensors.clone() } else { self.tensor().into_iter().collect() }
    }

    /// The same kind of item, holding the next of `tensors` in place of its own.
    pub fn refilled<'r>(&self, tensors: &mut dyn Iterator<Item = Expr<'r>>) -> Item<'r> {
        match *self {
            Item::Tensor(_) => tensors.next().map_or(Item::Absent, Item::Tensor),
            Item::Small(_, ty) => tensors.next().map_or(Item::Absent, |value| Item::Small(value, ty)),
            Item::Sequence(ref own) => Item::Sequence(tensors.take(own.len()).collect()),
            Item::Absent => Item::Absent,
        }
    }

    pub fn tensor(&self) -> Option<Expr<'g>> {
        match *self {
            Item::Tensor(value) | Item::Small(value, _) => Some(value),
            _ => None,
        }
    }
}

/// The names of one graph or function body.
pub struct Scope<'a, 'g> {
    pub(super) context: &'a Context<'a>,
    pub(super) facts: &'a Facts<'g>,
    /// The graph around this one, if they are built into the same IR graph.
    parent: Option<&'a Scope<'a, 'g>>,
    values: RefCell<FxHashMap<String, Item<'g>>>,
    pub(super) opsets: &'a [Opset],
    /// The attributes of the function call that this is inside of.
    pub(super) arguments: &'a [(&'a str, &'a AttributeProto)],
    /// The calls that led here, to go before the names of nodes.
    pub(super) path: &'a str,
    depth: usize,
    /// What sets the random keys of the current node's next subgraph apart.
    pub(super) salt: Cell<u64>,
    /// Whether this is inside an `if` or a `loop` of the IR.
    pub in_region: bool,
}

impl<'a, 'g> Scope<'a, 'g> {
    pub(super) fn main(context: &'a Context<'a>, facts: &'a Facts<'g>) -> Self {
        let (opsets, values) = (&context.model.proto.opset_import, RefCell::default());
        Scope {
            context,
            facts,
            parent: None,
            values,
            opsets,
            arguments: &[],
            path: "",
            depth: 0,
            salt: Cell::new(0),
            in_region: false,
        }
    }

    pub fn define(&self, name: &str, item: Item<'g>) {
        self.values.borrow_mut().insert(name.to_owned(), item);
    }

    pub fn get(&self, name: &str) -> Option<Item<'g>> {
        let own = self.values.borrow().get(name).cloned();
        own.or_else(|| self.parent?.get(name))
    }

    /// Imports a subgraph in line. It sees the names of this scope.
    pub fn inline(&self, graph: &GraphProto, inputs: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        let scope = self.nested(self.facts, Some(self));
        self.nested_keys().into_iter().for_each(|keys| scope.define(RANDOM_KEYS, keys));
        scope.apply(graph, inputs)
    }

    /// Imports a subgraph into the builder of a region. It sees only the names in `captured`.
    pub fn isolate<'r>(
        &self,
        g: &'r Builder,
        graph: &GraphProto,
        inputs: Vec<Item<'r>>,
        captured: Vec<(&str, Item<'r>)>,
    ) -> Result<Vec<Item<'r>>> {
        let facts = Facts::new(g);
        let scope = Scope { in_region: true, ..self.nested(&facts, None) };
        captured.into_iter().for_each(|(name, item)| scope.define(name, item));
        scope.apply(graph, inputs)
    }

    fn nested<'b, 'r>(&'b self, facts: &'b Facts<'r>, parent: Option<&'b Scope<'b, 'r>>) -> Scope<'b, 'r> {
        let Scope { context, opsets, arguments, path, in_region, .. } = *self;
        let (values, depth) = (RefCell::default(), self.depth + 1);
        Scope {
            context,
            facts,
            parent,
            values,
            opsets,
            arguments,
            path,
            depth,
            salt: Cell::new(0),
            in_region,
        }
    }

    fn apply(&self, graph: &GraphProto, inputs: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        if inputs.len() != graph.input.len() {
            let (name, takes, given) = (&graph.name, graph.input.len(), inputs.len());
            return Err(ImportError::Graph(format!(
                "the subgraph `{name}` takes {takes} inputs, but is given {given}"
            )));
        }
        graph.input.iter().zip(inputs).for_each(|(input, item)| self.define(&input.name, item));
        self.run(graph, &graph.output_names())
    }

    /// Imports what `wanted` needs of a graph whose inputs are defined.
    pub(super) fn run(&self, graph: &GraphProto, wanted: &[&str]) -> Result<Vec<Item<'g>>> {
        let (g, files, plan) = (self.facts.g, &self.context.model.files, plan(&graph.node, wanted)?);
        let is_needed = |name: &str| plan.read.contains(name) && !self.values.borrow().contains_key(name);
        let define = |name: &str, item: Item<'g>| {
            self.define(name, item);
            g.status()
                .map_err(|mistake| ImportError::Tensor { name: name.into(), cause: mistake.cause().into() })
        };
        for tensor in graph.initializer.iter().filter(|tensor| is_needed(&tensor.name)) {
            g.set_origin(&tensor.name);
            let (value, ty) = weight(g, &tensor.name, tensor, files)?;
            define(&tensor.name, Item::typed(value, ty))?;
        }
        for sparse in graph.sparse_initializer.iter().filter(|sparse| is_needed(&sparse.values.name)) {
            g.set_origin(&sparse.values.name);
            define(&sparse.values.name, Item::Tensor(sparse_weight(g, sparse, files)?))?;
        }
        self.walk(&plan.nodes, &plan.read, wanted)
    }

    fn walk(&self, nodes: &[&NodeProto], read: &FxHashSet<&str>, wanted: &[&str]) -> Result<Vec<Item<'g>>> {
        let left = self.context.nodes_left.get().checked_sub(nodes.len() + 1);
        let Some(left) = left.filter(|_| self.depth <= MAX_NESTING) else {
            return Err(ImportError::Graph(format!(
                "the model expands to more than {NODE_LIMIT} nodes, or nests functions and subgraphs more than \
                 {MAX_NESTING} deep\nhelp: look for a function that calls itself"
            )));
        };
        self.context.nodes_left.set(left);
        for proto in nodes {
            self.import_node(&Node::new(self, proto, read)?)?;
        }
        let missing = |name| ImportError::Graph(format!("nothing in the model computes the output `{name}`"));
        wanted.iter().map(|&name| self.get(name).ok_or_else(|| missing(name))).collect()
    }

    fn import_node(&self, node: &Node<'_, 'g>) -> Result<()> {
        node.g.set_origin(&node.label());
        self.salt.set(salt_of(node.proto));
        let items = match (self.context.function(node.proto), ops::find(node.proto)) {
            (Some(function), _) => self.call(function, node),
            (None, Some(row)) => row.import(node),
            (None, None) => Err(node.error("the op is not supported")),
        };
        // Whatever followed the first mistake is an echo of it.
        if let Some(mistake) = node.g.take_error() {
            return Err(node.error(mistake.cause()));
        }
        let mut items = items?.into_iter();
        node.reject_unread()?;
        for (position, name) in node.proto.output.iter().enumerate() {
            match items.next() {
                Some(Item::Tensor(value)) => self.define(name, Item::Tensor(self.facts.folded(value))),
                Some(item) => self.define(name, item),
                None if node.wants(position) => {
                    return Err(node.error(format!("its output `{name}` is not supported")));
                }
                None => {}
            }
        }
        Ok(())
    }

    fn call(&self, function: &FunctionProto, node: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
        let mut arguments = node.all_attributes();
        arguments.extend(function.attribute_proto.iter().map(|default| (default.name.as_str(), default)));
        let path = format!("{}/", node.label());
        let scope = Scope {
            opsets: &function.opset_import,
            arguments: &arguments,
            path: &path,
            ..self.nested(self.facts, None)
        };
        function
            .input
            .iter()
            .enumerate()
            .for_each(|(position, name)| scope.define(name, node.item(position)));
        self.nested_keys().into_iter().for_each(|keys| scope.define(RANDOM_KEYS, keys));
        let wanted: Vec<&str> = function.output.iter().map(String::as_str).collect();
        let plan = plan(&function.node, &wanted)?;
        scope.walk(&plan.nodes, &plan.read, &wanted)
    }
}

/// The version of the node's domain. Optimisers add ops of their own domains without listing them.
pub(super) fn opset_of(node: &NodeProto, opsets: &[Opset], model: &Model) -> i64 {
    let domain = canonical_domain(&node.domain);
    let listed = opsets
        .iter()
        .chain(&model.proto.opset_import)
        .find(|opset| canonical_domain(&opset.domain) == domain);
    listed.map_or(1, |opset| opset.version.min(NEWEST_OPSET))
}
