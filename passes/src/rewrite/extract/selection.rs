//! One form for each class that the program needs, and the moves that change it.
//!
//! Invariant: the chosen forms of the live classes have no cycle, and `rank` rises along every edge
//! between them. A class is live while a result or the chosen form of a live class reads it.

use egg::Id;
use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Arrange, Graph, Node, Op, Origins, Output, Symbol, Type, Value};
use tensmith_patterns::{Form, Forms};

use super::attention;

/// Room between the ranks of the given nodes, so that new nodes fit in without moving any.
const RANK_GAP: u64 = 1 << 10;

/// The position of a class in [`Selection::classes`].
pub(crate) type ClassIndex = usize;

/// A form for a class, as its position among the class's alternatives.
pub(crate) type Pick = (ClassIndex, usize);

pub(crate) struct Alternative<'a> {
    pub form: &'a Form,
    pub op: &'a Op,
    /// The operands, then the classes that bind the symbols which the op mentions.
    pub needs: Vec<ClassIndex>,
}

impl Alternative<'_> {
    pub fn operands(&self) -> &[ClassIndex] {
        &self.needs[..self.form.operands().len()]
    }
}

pub(crate) struct Class<'a> {
    pub ty: &'a Type,
    pub is_constant: bool,
    pub is_result: bool,
    /// Whether some selection could make it a part of attention that the model spells out.
    pub is_near_softmax: bool,
    pub alternatives: Vec<Alternative<'a>>,
    pub chosen: usize,
    /// How many results and chosen forms of live classes read it.
    pub readers: usize,
    pub rank: u64,
    /// The classes with an alternative that reads it.
    pub parents: Vec<ClassIndex>,
}

pub(crate) struct Selection<'a> {
    forms: &'a Forms<'a>,
    /// Oldest first, so those of the given graph lead, in its order.
    pub classes: Vec<Class<'a>>,
    /// The classes that are live whatever is chosen.
    pub roots: Vec<ClassIndex>,
    positions: Vec<ClassIndex>,
}

/// What a move did, which is enough to undo it.
#[derive(Default)]
pub(crate) struct Change {
    pub replaced: Vec<Pick>,
    pub born: Vec<ClassIndex>,
    pub died: Vec<ClassIndex>,
    /// A class for each reader that it gained, and for each that it lost.
    retained: Vec<ClassIndex>,
    released: Vec<ClassIndex>,
}

impl Change {
    /// The classes that lost a reader and gained none.
    pub fn no_longer_read(&self) -> impl Iterator<Item = ClassIndex> {
        let mut seen: FxHashSet<ClassIndex> = self.retained.iter().copied().collect();
        self.released.iter().copied().filter(move |&class| seen.insert(class))
    }
}

impl<'a> Selection<'a> {
    /// The given graph. Where several of its nodes are equal, the earliest stands for them all.
    pub fn new(forms: &'a Forms<'a>) -> Selection<'a> {
        let (ids, graph) = (forms.classes(), forms.graph());
        let mut positions = vec![0; forms.size()];
        ids.iter().enumerate().for_each(|(position, &id)| positions[usize::from(id)] = position);
        let position = |id: Id| positions[usize::from(id)];
        let binders: FxHashMap<Symbol, ClassIndex> = graph
            .nodes()
            .flat_map(|(value, node)| node.op.binds().iter().map(move |&symbol| (symbol, value)))
            .map(|(symbol, value)| (symbol, position(forms.class_of(value))))
            .collect();
        let alternative = |form: &'a Form| {
            let op = forms.op(form);
            let symbols = if binders.is_empty() { Vec::new() } else { op.symbols() };
            let bound =
                symbols.iter().filter(|symbol| !op.binds().contains(symbol)).filter_map(|s| binders.get(s));
            Alternative {
                form,
                op,
                needs: form.operands().iter().map(|&id| position(id)).chain(bound.copied()).collect(),
            }
        };
        let class = |&id: &Id| {
            let mut alternatives: Vec<_> = forms.of(id).iter().map(alternative).collect();
            // Of two forms that cost the same the first wins, so their order is by structure.
            alternatives.arrange_by(|a, b| (a.op, &a.needs).cmp(&(b.op, &b.needs)));
            let first = forms.values(id).first();
            let given = first.filter(|_| alternatives.len() > 1).map(|&value| forms.given(value));
            Class {
                ty: forms.ty(id),
                is_constant: forms.is_constant(id),
                is_result: false,
                is_near_softmax: false,
                chosen: alternatives.iter().position(|x| Some(x.form) == given.as_ref()).unwrap_or(0),
                alternatives,
                readers: 0,
                rank: first.map_or(0, |value| value.0 as u64 * RANK_GAP),
                parents: Vec::new(),
            }
        };
        let mut classes: Vec<Class<'a>> = ids.iter().map(class).collect();
        for parent in 0..classes.len() {
            let needs: Vec<_> = classes[parent].alternatives.iter().flat_map(|x| &x.needs).copied().collect();
            for need in needs {
                if classes[need].parents.last() != Some(&parent) {
                    classes[need].parents.push(parent);
                }
            }
        }
        graph.results().for_each(|value| classes[position(forms.class_of(value))].is_result = true);
        attention::mark_classes_near_softmax(&mut classes);
        // A check may mention a size that no chosen form does.
        let binders = graph.nodes().filter(|(_, node)| !node.op.binds().is_empty()).map(|(value, _)| value);
        let roots = graph.results().chain(graph.inputs.iter().copied()).chain(binders);
        let roots: Vec<ClassIndex> = roots.map(|value| position(forms.class_of(value))).collect();
        let mut selection = Selection { forms, classes, roots: roots.clone(), positions };
        selection.retain(roots, &mut Change::default());
        selection
    }

    pub fn position(&self, class: Id) -> ClassIndex {
        self.positions[usize::from(self.forms.find(class))]
    }

    /// The class of `form`, which is one of `class`'s, with its position there.
    pub fn pick(&self, class: Id, form: &Form) -> Option<Pick> {
        let (class, form) = (self.position(class), self.forms.canonical(form));
        Some((class, self.classes[class].alternatives.iter().position(|x| *x.form == form)?))
    }

    pub fn chosen(&self, class: ClassIndex) -> &Alternative<'a> {
        &self.classes[class].alternatives[self.classes[class].chosen]
    }

    pub fn is_live(&self, class: ClassIndex) -> bool {
        self.classes[class].readers > 0
    }

    /// Whether the program has the class of `pick`, in another form.
    pub fn is_open(&self, (class, alternative): Pick) -> bool {
        self.is_live(class) && self.classes[class].chosen != alternative
    }

    /// The live classes whose chosen form reads `class`.
    pub fn users(&self, class: ClassIndex) -> impl Iterator<Item = ClassIndex> {
        let reads =
            move |&parent: &ClassIndex| self.is_live(parent) && self.chosen(parent).needs.contains(&class);
        self.classes[class].parents.iter().copied().filter(reads)
    }

    /// Whether the live class `from` is, or is computed from, one of `targets`. A search that takes
    /// too long says yes, which only rules a move out.
    pub fn reaches(&self, from: ClassIndex, targets: &[Pick]) -> bool {
        const SEARCH_LIMIT: usize = 4096;
        let floor = targets.iter().map(|&(target, _)| self.classes[target].rank).min().unwrap_or(u64::MAX);
        if self.classes[from].rank < floor {
            return false;
        }
        let (mut pending, mut seen) = (vec![from], FxHashSet::default());
        while let Some(class) = pending.pop() {
            if seen.len() > SEARCH_LIMIT || targets.iter().any(|&(target, _)| target == class) {
                return true;
            }
            let needs = self.chosen(class).needs.iter();
            pending.extend(needs.filter(|&&need| self.classes[need].rank >= floor && seen.insert(need)));
        }
        false
    }

    /// Chooses those of `forms` that lie outside the program, and gives the switch that brings them in.
    pub fn prepare(&mut self, forms: &[Pick]) -> Vec<Pick> {
        for &(class, form) in forms {
            if !self.is_live(class) {
                self.classes[class].chosen = form;
            }
        }
        forms.iter().copied().filter(|&pick| self.is_open(pick)).collect()
    }

    /// Gives distinct live classes other forms. What these need must have a form chosen that makes no cycle.
    pub fn switch(&mut self, picks: &[Pick]) -> Change {
        let mut change = Change::default();
        let (mut gained, mut lost) = (Vec::new(), Vec::<ClassIndex>::new());
        for &(class, alternative) in picks {
            change.replaced.push((class, self.classes[class].chosen));
            lost.extend(&self.chosen(class).needs);
            self.classes[class].chosen = alternative;
            gained.extend(&self.chosen(class).needs);
        }
        self.retain(gained, &mut change);
        while let Some(class) = lost.pop() {
            self.classes[class].readers -= 1;
            change.released.push(class);
            if !self.is_live(class) {
                change.died.push(class);
                lost.extend(&self.chosen(class).needs);
            }
        }
        change
    }

    /// Takes back the last switch.
    pub fn undo(&mut self, change: &Change) {
        change.replaced.iter().for_each(|&(class, alternative)| self.classes[class].chosen = alternative);
        change.released.iter().for_each(|&class| self.classes[class].readers += 1);
        change.retained.iter().for_each(|&class| self.classes[class].readers -= 1);
    }

    fn retain(&mut self, mut pending: Vec<ClassIndex>, change: &mut Change) {
        while let Some(class) = pending.pop() {
            self.classes[class].readers += 1;
            change.retained.push(class);
            if self.classes[class].readers == 1 {
                change.born.push(class);
                pending.extend(&self.chosen(class).needs);
            }
        }
    }

    /// Restores the order of the ranks after a switch that stays.
    pub fn settle(&mut self, change: &Change) {
        change.born.iter().for_each(|&class| self.classes[class].rank = 0);
        let mut pending: Vec<ClassIndex> = change.replaced.iter().map(|&(class, _)| class).collect();
        pending.extend(&change.born);
        while let Some(class) = pending.pop() {
            let least =
                self.chosen(class).needs.iter().map(|&need| self.classes[need].rank + 1).max().unwrap_or(0);
            if self.classes[class].rank < least {
                self.classes[class].rank = least;
                pending.extend(self.users(class));
            }
        }
    }

    /// The graph of the chosen forms, in the given graph's order as far as it can be.
    pub fn graph(&self, origins: &dyn Fn(&Form) -> Origins) -> Graph {
        let given = self.forms.graph();
        let position = |value: Value| self.position(self.forms.class_of(value));
        let mut pending: Vec<ClassIndex> =
            (0..self.classes.len()).rev().filter(|&class| self.is_live(class)).collect();
        pending.extend(given.inputs.iter().rev().map(|&input| position(input)));
        let (mut graph, mut values) = (Graph::default(), vec![None; self.classes.len()]);
        while let Some(&class) = pending.last() {
            let (chosen, waiting) = (self.chosen(class), pending.len());
            pending.extend(chosen.needs.iter().rev().filter(|&&need| values[need].is_none()));
            if pending.len() > waiting {
                continue;
            }
            pending.pop();
            if values[class].is_none() {
                let operands = chosen.operands().iter().filter_map(|&operand| values[operand]).collect();
                let ty = self.classes[class].ty.clone();
                values[class] = Some(push(
                    &mut graph,
                    Node { op: chosen.op.clone(), operands, ty, origins: origins(chosen.form) },
                ));
            }
        }
        let new = |value: Value| values[position(value)].expect("results and inputs are live");
        graph.outputs = given.outputs.iter().map(|x| Output { value: new(x.value), ..x.clone() }).collect();
        graph.updates = given.updates.iter().map(|&(state, next)| (new(state), new(next))).collect();
        graph.checks = given.checks.clone();
        graph
    }
}

/// Appends a node. A view of a view becomes one view, and one that changes nothing is left out.
pub(crate) fn push(graph: &mut Graph, mut node: Node) -> Value {
    if let Op::View(outer) = &mut node.op {
        let below = &graph[node.operands[0]];
        if let Op::View(inner) = &below.op {
            (*outer, node.operands[0]) = (inner.then(outer), below.operands[0]);
        }
        if outer.is_identity(&graph[node.operands[0]].ty.shape) {
            return node.operands[0];
        }
    }
    graph.push_typed(node)
}
