//! One node of the model, as the function that imports its op sees it.
//!
//! Invariant: every input and attribute is read, or the import fails. As with the builder, reading
//! one that is missing or of the wrong kind records the mistake and gives a placeholder.

use std::cell::Cell;
use std::fmt::Display;

use rustc_hash::FxHashSet;
use tensmith_ir::{Builder, Dim, Expr};

use super::scope::opset_of;
use super::{Item, Quantized, Result, Scope};
use crate::ImportError;
use crate::file::Files;
use crate::proto::{AttributeProto, NodeProto};
use crate::weights::ElementType;

pub struct Node<'a, 'g> {
    pub g: &'g Builder,
    /// The version of the op's domain.
    pub opset: i64,
    pub scope: &'a Scope<'a, 'g>,
    pub proto: &'a NodeProto,
    /// Each with whether it has been read.
    inputs: Vec<(Item<'g>, Cell<bool>)>,
    pub(super) attributes: Vec<(&'a str, &'a AttributeProto, Cell<bool>)>,
    read_later: &'a FxHashSet<&'a str>,
}

impl<'a, 'g> Node<'a, 'g> {
    pub(super) fn new(
        scope: &'a Scope<'a, 'g>,
        proto: &'a NodeProto,
        read_later: &'a FxHashSet<&'a str>,
    ) -> Result<Self> {
        let resolve = |attribute: &'a AttributeProto| {
            let value = match attribute.ref_attr_name.as_str() {
                "" => attribute,
                outer => scope.arguments.iter().find(|(name, _)| *name == outer)?.1,
            };
            Some((attribute.name.as_str(), value, Cell::new(false)))
        };
        let attributes = proto.attribute.iter().filter_map(resolve).collect();
        let opset = opset_of(proto, scope.opsets, scope.context.model);
        let mut node =
            Node { g: scope.facts.g, opset, scope, proto, inputs: Vec::new(), attributes, read_later };
        for name in &proto.input {
            let item = if name.is_empty() { Item::Absent } else { node.named(name)? };
            node.inputs.push((item, Cell::new(false)));
        }
        Ok(node)
    }

    /// The value with this name in the node's scope.
    pub fn named(&self, name: &str) -> Result<Item<'g>> {
        self.scope
            .get(name)
            .ok_or_else(|| self.error(format!("nothing in the model computes its input `{name}`")))
    }

    pub fn label(&self) -> String {
        format!("{}{}", self.scope.path, self.proto.label())
    }

    pub fn error(&self, cause: impl Display) -> ImportError {
        ImportError::Node { node: self.label(), op: self.proto.op_type.clone(), cause: cause.to_string() }
    }

    /// See [`ImportOptions::inlines_switches`](crate::ImportOptions::inlines_switches).
    pub fn inlines_switches(&self) -> bool {
        self.scope.context.inlines_switches
    }

    /// See [`ImportOptions::rounds_activations`](crate::ImportOptions::rounds_activations).
    pub fn rounds_activations(&self) -> bool {
        self.scope.context.rounds_activations
    }

    /// Whether the input at this position is among [`ImportOptions::carried_inputs`](crate::ImportOptions::carried_inputs).
    pub fn is_carried(&self, position: usize) -> bool {
        self.proto.input.get(position).is_some_and(|name| self.scope.context.carried_inputs.contains(name))
    }

    pub fn files(&self) -> &'a Files {
        &self.scope.context.model.files
    }

    pub fn item(&self, position: usize) -> Item<'g> {
        let Some((item, read)) = self.inputs.get(position) else { return Item::Absent };
        read.set(true);
        item.clone()
    }

    /// The inputs from `first` on.
    pub fn items(&self, first: usize) -> Vec<Item<'g>> {
        (first..self.inputs.len()).map(|position| self.item(position)).collect()
    }

    pub fn optional(&self, position: usize) -> Option<Expr<'g>> {
        match self.item(position) {
            Item::Sequence(_) => {
                Some(self.g.fail(format!("input {position} must be a tensor, not a sequence")))
            }
            item => item.tensor(),
        }
    }

    pub fn input(&self, position: usize) -> Expr<'g> {
        self.optional(position).unwrap_or_else(|| self.g.fail(format!("input {position} is missing")))
    }

    /// Every input, as a tensor.
    pub fn inputs(&self) -> Vec<Expr<'g>> {
        (0..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// An input that holds one element, as a tensor of rank 0.
    pub fn scalar(&self, position: usize) -> Expr<'g> {
        self.input(position).item()
    }

    /// The type that an input has in the model.
    pub fn element_type(&self, position: usize) -> ElementType {
        match self.item(position) {
            Item::Small(_, ty) => ty,
            _ => ElementType::Plain(self.input(position).dtype()),
        }
    }

    /// The shape of a value that must have `RANK` axes.
    pub fn shape<const RANK: usize>(&self, value: Expr<'g>) -> Result<[Dim; RANK]> {
        value.shape().try_into().map_err(|_| self.error(format!("{} must have {RANK} axes", value.ty())))
    }

    /// An axis of `value`, counted from the front.
    pub fn axis_of(&self, value: Expr<'g>, axis: isize) -> Result<usize> {
        value.axis(axis).ok_or_else(|| self.error(format!("{} has no axis {axis}", value.ty())))
    }

    pub fn note_quantized(&self, value: Expr<'g>, parts: Quantized<'g>) {
        self.scope.facts.quantized.borrow_mut().insert(value.value(), parts);
    }

    /// What a value was dequantized from.
    pub fn as_quantized(&self, value: Expr<'g>) -> Option<Quantized<'g>> {
        self.scope.facts.quantized.borrow().get(&value.value()).copied()
    }

    /// Whether anything reads the output at this position.
    pub fn wants(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| self.read_later.contains(name.as_str()))
    }

    pub(super) fn reject_unread(&self) -> Result<()> {
        if let Some((name, ..)) = self.attributes.iter().find(|(.., read)| !read.get()) {
            return Err(self.error(format!("its attribute `{name}` is not supported")));
        }
        match self.inputs.iter().position(|(item, read)| !read.get() && !matches!(item, Item::Absent)) {
            Some(at) => {
                Err(self.error(format!("its input {at}, `{}`, is not supported", self.proto.input[at])))
            }
            None => Ok(()),
        }
    }
}
