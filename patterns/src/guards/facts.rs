//! What a guard can ask about a tensor.

use egg::Id;
use tensmith_ir::{DType, Dim, Op, View};

use crate::Forms;

/// A tensor that a pattern bound.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub(crate) name: &'a str,
    pub(crate) class: Id,
    pub(crate) forms: &'a Forms<'a>,
}

/// Something that reads a tensor in the program as it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User<'a> {
    op: Option<&'a Op>,
    node: &'a str,
}

impl<'a> User<'a> {
    /// The name of the op, or `output` where the tensor is a result of the graph.
    pub fn op(&self) -> &'static str {
        self.op.map_or("output", Op::name)
    }

    /// The name of the node in the user's model.
    pub fn node(&self) -> &'a str {
        self.node
    }

    /// Whether it works element by element. An output does not.
    pub fn is_pointwise(&self) -> bool {
        self.op.is_some_and(Op::is_pointwise)
    }
}

impl<'a> Facts<'a> {
    /// The name that the rule gives it.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.forms.ty(self.class).dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [Dim] {
        &self.forms.ty(self.class).shape
    }

    /// The number that every element equals, if there is one. The elements of weights are not read.
    pub fn constant(&self) -> Option<f64> {
        self.forms.splat(self.class).map(|value| value.to_f64())
    }

    /// Whether it, or what it is a view of, depends on weights and literals alone.
    pub fn is_constant(&self) -> bool {
        self.forms.is_constant(self.class) || self.forms.is_constant(self.source().class)
    }

    /// The stride of each axis in elements, 0 where it repeats, if the layout can be told by strides.
    pub fn strides(&self) -> Option<Vec<Dim>> {
        self.layout().as_strided().map(|layer| layer.strides.clone())
    }

    /// What reads it, looking through views. `None` for a value that only a rewrite computes.
    pub fn users(&self) -> Option<Vec<User<'a>>> {
        let (graph, mut users) = (self.forms.graph(), Vec::new());
        let mut pending = self.forms.values(self.class).to_vec();
        if pending.is_empty() {
            return None;
        }
        while let Some(value) = pending.pop() {
            for &user in self.forms.users(value) {
                match user.map(|user| (user, &graph[user])) {
                    None => users.push(User { op: None, node: graph[value].origins.first() }),
                    // A user that was found equal to its operand, as `x * 1` is, is already pending.
                    Some((user, _)) if self.forms.class_of(user) == self.forms.class_of(value) => {}
                    Some((user, node)) if matches!(node.op, Op::View(_)) => pending.push(user),
                    Some((_, node)) => users.push(User { op: Some(&node.op), node: node.origins.first() }),
                }
            }
        }
        Some(users)
    }

    /// The tensor that this is a view of, or this one.
    pub(crate) fn source(&self) -> Facts<'a> {
        Facts { class: self.forms.as_view(self.class).map_or(self.class, |(source, _)| source), ..*self }
    }

    /// Where each element lies in the memory of the source.
    pub(crate) fn layout(&self) -> View {
        let source = self.source();
        let stored =
            source.ops().find_map(|(op, _)| if let Op::Input(x) = op { Some(x.layout()) } else { None });
        let stored = stored.unwrap_or_else(|| View::contiguous(source.shape()));
        self.forms.as_view(self.class).map_or(stored.clone(), |(_, view)| stored.then(view))
    }

    /// The ways to compute it, each with its operands.
    pub(crate) fn ops(&self) -> impl Iterator<Item = (&'a Op, &'a [Id])> + use<'a> {
        let forms = self.forms;
        forms.of(self.class).iter().map(move |form| (forms.op(form), form.operands()))
    }
}
