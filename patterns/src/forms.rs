//! The e-graph: for each value of a program, the forms that compute it.
//!
//! Invariant: the forms of a class have one type. Facts about users come from the graph as it was
//! given, because a class's parents include forms that will never be chosen.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use egg::{Analysis, DidMerge, EGraph, Id, Language};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensmith_ir::{Arrange, Graph, Op, Scalar, Type, Value, View};

use crate::matcher::Readings;
use crate::{Assumptions, Match};

/// A program and everything that is known to equal a part of it.
pub struct Forms<'g> {
    graph: &'g Graph,
    egraph: EGraph<Form, Tables>,
    /// The class of each value of the graph.
    classes: Vec<Id>,
    /// The readers of each value of the graph. `None` stands for a result.
    users: Vec<Vec<Option<Value>>>,
    compositions: FxHashMap<(u32, u32), u32>,
    /// What matchers have worked out about ops, which no change to the classes makes stale.
    pub(crate) readings: RefCell<Readings>,
    /// What guards may assume of sizes. At first that is nothing.
    pub assumptions: Assumptions,
}

/// Where a form came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This node of the graph.
    Given(Value),
    /// The application with this number.
    Application(usize),
}

/// An op applied to classes. The source takes no part in comparisons.
#[derive(Clone, Debug)]
pub struct Form {
    op: u32,
    ty: u32,
    operands: Box<[Id]>,
    /// Where it came from. If it was found several times, one of those.
    pub source: Source,
}

#[derive(Default)]
struct Tables {
    ops: IndexSet<Op, FxBuildHasher>,
    types: IndexSet<Type, FxBuildHasher>,
    /// The classes that are new or have grown.
    changed: Vec<Id>,
}

#[derive(Debug)]
struct Class {
    ty: u32,
    /// The number of its oldest form.
    born: Id,
    /// The source and the op, if its oldest form is a view.
    view: Option<(Id, u32)>,
    splat: Option<Scalar>,
    is_constant: bool,
    /// The values of the graph that it holds, the earliest first.
    values: Vec<Value>,
}

impl<'g> Forms<'g> {
    /// The forms of `graph` alone.
    pub fn new(graph: &'g Graph) -> Forms<'g> {
        let mut forms = Forms {
            graph,
            egraph: EGraph::default(),
            classes: Vec::with_capacity(graph.len()),
            users: vec![Vec::new(); graph.len()],
            compositions: FxHashMap::default(),
            readings: RefCell::default(),
            assumptions: Assumptions::default(),
        };
        for (value, node) in graph.nodes() {
            node.operands.iter().for_each(|operand| forms.users[operand.0].push(Some(value)));
            let operands = node.operands.iter().map(|operand| forms.classes[operand.0]).collect();
            let form = forms.intern(&node.op, &node.ty, operands, Source::Given(value));
            let class = forms.egraph.add(form);
            forms.egraph[class].data.values.push(value);
            forms.classes.push(class);
        }
        graph.results().for_each(|value| forms.users[value.0].push(None));
        forms.rebuild();
        forms
    }

    /// Adds the nodes of `patch`, whose inputs stand for the tensors of `found`. Gives the class of
    /// each output, with the form of it unless the output is a class that was there.
    pub fn graft(&mut self, patch: &Graph, found: &Match, source: Source) -> Vec<(Id, Option<Form>)> {
        let mut inputs = found.tensors();
        let mut added: Vec<(Id, Option<Form>)> = Vec::with_capacity(patch.len());
        for (_, node) in patch.nodes() {
            if matches!(node.op, Op::Input(_)) {
                added.push((inputs.next().expect("a class for each input"), None));
                continue;
            }
            let operands = node.operands.iter().map(|operand| added[operand.0].0).collect();
            let form = self.intern(&node.op, &node.ty, operands, source);
            let form = self.composed(form);
            added.push(match self.op(&form) {
                Op::View(view) if view.is_identity(&self.ty(form.operands[0]).shape) => {
                    (form.operands[0], None)
                }
                _ => (self.egraph.add(form.clone()), Some(form)),
            });
        }
        patch.outputs.iter().map(|output| added[output.value.0].clone()).collect()
    }

    /// A view of a view becomes one view, as in the builder.
    fn composed(&mut self, mut form: Form) -> Form {
        let inner = form.operands.first().and_then(|&operand| self.egraph[operand].data.view);
        let ops = &mut self.egraph.analysis.ops;
        if let (Op::View(_), Some((source, inner))) = (&ops[form.op as usize], inner) {
            form.op = *self.compositions.entry((inner, form.op)).or_insert_with(|| {
                let (Op::View(inner), Op::View(outer)) = (&ops[inner as usize], &ops[form.op as usize])
                else {
                    unreachable!("both are views")
                };
                ops.insert_full(Op::View(inner.then(outer))).0 as u32
            });
            form.operands[0] = source;
        }
        form
    }

    fn intern(&mut self, op: &Op, ty: &Type, operands: Box<[Id]>, source: Source) -> Form {
        let Tables { ops, types, .. } = &mut self.egraph.analysis;
        let op = ops.get_index_of(op).unwrap_or_else(|| ops.insert_full(op.clone()).0);
        let ty = types.get_index_of(ty).unwrap_or_else(|| types.insert_full(ty.clone()).0);
        Form { op: op as u32, ty: ty as u32, operands, source }
    }

    /// Records that two classes of one type are equal, and tells whether that is news.
    pub fn union(&mut self, a: Id, b: Id) -> bool {
        self.egraph.union(a, b)
    }

    /// Draws the consequences of the unions so far. Patterns match only after this.
    pub fn rebuild(&mut self) {
        // egg times this for its log, and its real clock spins for up to 200 ms to calibrate itself.
        quanta::with_clock(&quanta::Clock::mock().0, || self.egraph.rebuild());
    }

    /// The classes within `depth` ops above one that changed since the last call, oldest first, each
    /// with its distance. Views do not count as ops. Only there can a pattern match anew.
    pub fn take_changes(&mut self, depth: usize) -> Vec<(Id, usize)> {
        let changed = std::mem::take(&mut self.egraph.analysis.changed);
        let mut pending: VecDeque<(Id, usize)> = changed.into_iter().map(|class| (class, 0)).collect();
        let mut seen = vec![false; self.size()];
        let mut reached = Vec::new();
        while let Some((class, distance)) = pending.pop_front() {
            let class = self.find(class);
            if std::mem::replace(&mut seen[usize::from(class)], true) {
                continue;
            }
            reached.push((self.born(class), class, distance));
            for (parent, form) in self.parents(class) {
                match self.op(form) {
                    Op::View(_) => pending.push_front((parent, distance)),
                    _ if distance < depth => pending.push_back((parent, distance + 1)),
                    _ => {}
                }
            }
        }
        reached.arrange();
        reached.into_iter().map(|(_, class, distance)| (class, distance)).collect()
    }

    /// The graph as it was given.
    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    /// The number of forms that were ever added. Every [`Id`] is below it.
    pub fn size(&self) -> usize {
        self.egraph.nodes().len()
    }

    /// Every class, oldest first.
    pub fn classes(&self) -> Vec<Id> {
        let mut classes: Vec<_> = self.egraph.classes().map(|class| (class.data.born, class.id)).collect();
        classes.arrange();
        classes.into_iter().map(|(_, class)| class).collect()
    }

    /// The one name of a class that has had several.
    pub fn find(&self, class: Id) -> Id {
        self.egraph.find(class)
    }

    /// The class of a value of the graph.
    pub fn class_of(&self, value: Value) -> Id {
        self.find(self.classes[value.0])
    }

    /// The form that a node of the graph has become.
    pub fn given(&self, value: Value) -> Form {
        self.canonical(self.egraph.id_to_node(self.classes[value.0]))
    }

    /// The form with its operands under their present names, as [`Forms::of`] gives it.
    pub fn canonical(&self, form: &Form) -> Form {
        form.clone().map_children(|operand| self.find(operand))
    }

    /// The forms of a class.
    pub fn of(&self, class: Id) -> &[Form] {
        &self.egraph[class].nodes
    }

    /// The op of a form.
    #[inline]
    pub fn op(&self, form: &Form) -> &Op {
        &self.egraph.analysis.ops[form.op as usize]
    }

    /// The type of a class.
    pub fn ty(&self, class: Id) -> &Type {
        &self.egraph.analysis.types[self.type_number(class) as usize]
    }

    pub(crate) fn type_number(&self, class: Id) -> u32 {
        // Any form of the class has its type, and this one takes no search.
        self.egraph.id_to_node(class).ty
    }

    /// The values of the graph that a class holds, the earliest first.
    pub fn values(&self, class: Id) -> &[Value] {
        &self.egraph[class].data.values
    }

    /// The number that every element of a class equals, if there is one.
    pub fn splat(&self, class: Id) -> Option<Scalar> {
        let data = &self.egraph[class].data;
        data.splat.or_else(|| self.egraph[data.view?.0].data.splat)
    }

    /// Whether a class can be computed from constants alone.
    pub fn is_constant(&self, class: Id) -> bool {
        self.egraph[class].data.is_constant
    }

    /// The source and the view, if the class began as a view.
    pub fn as_view(&self, class: Id) -> Option<(Id, &View)> {
        let (source, op) = self.egraph[class].data.view?;
        match &self.egraph.analysis.ops[op as usize] {
            Op::View(view) => Some((self.find(source), view)),
            _ => None,
        }
    }

    /// A number that is greater for a class than for the operands of its oldest form.
    pub(crate) fn born(&self, class: Id) -> Id {
        self.egraph[class].data.born
    }

    /// The form that a class began with.
    pub(crate) fn oldest(&self, class: Id) -> &Form {
        self.egraph.id_to_node(self.born(class))
    }

    /// The forms that read a class, each with its own class.
    pub(crate) fn parents(&self, class: Id) -> impl ExactSizeIterator<Item = (Id, &Form)> {
        self.egraph[class].parents().map(|parent| (self.find(parent), self.egraph.id_to_node(parent)))
    }

    pub(crate) fn users(&self, value: Value) -> &[Option<Value>] {
        &self.users[value.0]
    }
}

impl Form {
    /// The classes that it reads.
    #[inline]
    pub fn operands(&self) -> &[Id] {
        &self.operands
    }

    /// A number that only equal ops share.
    #[inline]
    pub fn op_number(&self) -> u32 {
        self.op
    }

    /// A number that only equal types share.
    #[inline]
    pub fn type_number(&self) -> u32 {
        self.ty
    }

    fn key(&self) -> (u32, &[Id]) {
        (self.op, &self.operands)
    }
}

impl Analysis<Form> for Tables {
    type Data = Class;

    fn make(egraph: &mut EGraph<Form, Tables>, form: &Form, born: Id) -> Class {
        let op = &egraph.analysis.ops[form.op as usize];
        let splat = match op {
            Op::Scalar(value) => Some(*value),
            Op::View(view) => egraph[form.operands[0]].data.splat.or_else(|| {
                let source = egraph.id_to_node(egraph[form.operands[0]].data.born);
                one_element(view, &egraph.analysis.ops[source.op as usize])
            }),
            Op::Constant(constant) if constant.is_literal() => {
                let mut elements = constant.tensor().iter();
                elements.next().filter(|&first| elements.all(|other| other == first))
            }
            _ => None,
        };
        let is_constant = !matches!(op, Op::Input(_) | Op::BindDim(_) | Op::If(_) | Op::Loop(_))
            && form.operands.iter().all(|&operand| egraph[operand].data.is_constant)
            && !op.has_symbols();
        let view = matches!(op, Op::View(_)).then(|| (form.operands[0], form.op));
        Class { ty: form.ty, born, view, splat, is_constant, values: Vec::new() }
    }

    fn remake(egraph: &mut EGraph<Form, Tables>, form: &Form, class: Id) -> Class {
        // A form that is looked at again is no older for it.
        Class { born: egraph[class].data.born, ..Tables::make(egraph, form, class) }
    }

    fn merge(&mut self, kept: &mut Class, mut other: Class) -> DidMerge {
        assert_eq!(kept.ty, other.ty, "only values of one type are equal");
        let gains = |a: &Class, b: &Class| {
            (a.splat.is_none() && b.splat.is_some()) || (!a.is_constant && b.is_constant)
        };
        let merged = DidMerge(gains(kept, &other), gains(&other, kept));
        if other.born < kept.born {
            (kept.born, kept.view) = (other.born, other.view);
        }
        kept.splat = kept.splat.or(other.splat);
        kept.is_constant |= other.is_constant;
        if kept.values.len() < other.values.len() {
            std::mem::swap(&mut kept.values, &mut other.values);
        }
        let joint = kept.values.len();
        kept.values.append(&mut other.values);
        if kept.values.get(joint).is_some_and(|&first| first < kept.values[0]) {
            kept.values.swap(0, joint);
        }
        merged
    }

    fn modify(egraph: &mut EGraph<Form, Tables>, class: Id) {
        egraph.analysis.changed.push(class);
    }
}

/// The element of a literal that a view repeats, if it reads no other.
fn one_element(view: &View, source: &Op) -> Option<Scalar> {
    let Op::Constant(constant) = source else { return None };
    let layer =
        view.as_strided().filter(|layer| layer.strides.iter().all(|stride| stride.as_const() == Some(0)))?;
    let position = usize::try_from(layer.offset.as_const()?).ok()?;
    (constant.is_literal() && position < constant.tensor().len()).then(|| constant.tensor().at(position))
}

impl Language for Form {
    type Discriminant = ();

    fn discriminant(&self) {}

    fn matches(&self, other: &Form) -> bool {
        self.op == other.op && self.operands.len() == other.operands.len()
    }

    #[inline]
    fn children(&self) -> &[Id] {
        &self.operands
    }

    #[inline]
    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

impl PartialEq for Form {
    fn eq(&self, other: &Form) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Form {}

impl PartialOrd for Form {
    fn partial_cmp(&self, other: &Form) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Form {
    fn cmp(&self, other: &Form) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl Hash for Form {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
