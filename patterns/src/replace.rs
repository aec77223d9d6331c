//! Builds the replacement for a match.
//!
//! Invariant: a replacement has the type of its root, and needs no condition on sizes.

use tensmith_ir::registry::Language;
use tensmith_ir::text::{Diagnostic, Scope, Syntax, TextError};
use tensmith_ir::{BinaryOp, Builder, DimCheck, Expr, Graph, Node, Op, Output, Refusal, Scalar, Type, Value};

use crate::assumptions::Narrow;
use crate::guards::Setting;
use crate::members::Members;
use crate::{Binding, Forms, Match, Matcher, Rule, Variable};

/// Why a match has no replacement.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// It would be right only for some sizes, or one of its functions does not apply.
    #[error("{0}")]
    Refused(Refusal),
    /// It does not fit its operands or its root, which is a mistake in the rule.
    #[error("{0}")]
    IllTyped(TextError),
}

impl Rule {
    /// A graph with one output for each root of the match, and one input for each of its tensors.
    /// It depends on nothing but the match's [signature](Match::signature).
    pub fn replacement(&self, forms: &Forms<'_>, found: &Match) -> Result<Graph, Failure> {
        let g = Builder::new();
        if let Err(mistake) = self.build(&g, forms, found) {
            let declined = g.declined().map(|reason| Failure::Refused(Refusal::new(reason)));
            return Err(declined.unwrap_or_else(|| Failure::IllTyped(self.locate(mistake))));
        }
        let mut patch = g.inspect(Graph::compacted);
        if found.members().flatten().any(|binding| matches!(binding, Binding::Neutral(..))) {
            patch = without_neutral_steps(&patch);
        }
        let is_proved = |check: &DimCheck| {
            let narrowed = |narrow: Narrow<'_>| DimCheck {
                left: narrow(check.left),
                right: narrow(check.right),
                ..check.clone()
            };
            forms.assumptions.answer(|narrow| narrowed(narrow).answer()).is_yes()
        };
        match std::mem::take(&mut patch.checks).into_iter().find(|check| !is_proved(check)) {
            None => Ok(patch),
            Some(check) => Err(Failure::Refused(Refusal::new(format!(
                "the replacement needs {check}, which is not proved"
            )))),
        }
    }

    fn build(&self, g: &Builder, forms: &Forms<'_>, found: &Match) -> Result<(), Diagnostic> {
        let mut scopes: Vec<Scope<'_>> = found.members().map(|member| self.scope(g, forms, member)).collect();
        // With one input for a tensor that the members share, their work on it is built once.
        for variable in (0..self.variables.len()).filter(|&variable| !self.is_own(variable)) {
            let name = &self.variables[variable].name;
            if let Some(&tensor) = scopes[0].tensors.get(name) {
                for scope in &mut scopes[1..] {
                    scope.tensors.insert(name.clone(), tensor);
                }
            }
        }
        let mut members = Members::new(g, self, scopes);
        for (name, value) in &self.lets {
            members.define(&name.text, value)?;
        }
        for (position, (root, _)) in found.roots().iter().enumerate() {
            let (member, replacement) = if self.repeats_root() { (position, 0) } else { (0, position) };
            if !self.repeats_root() && members.differs(&self.replacements[replacement]) {
                let error = self.replacements[replacement].span.error("this differs from operand to operand");
                return Err(error.with_help("put what differs inside `each(..)` or `sum_each(..)`"));
            }
            let replacement = members.resolved(member, &self.replacements[replacement])?;
            g.output("", typed(&members.scopes[member], &replacement, forms.ty(*root))?);
        }
        Ok(())
    }

    /// A scope in which each variable has its binding.
    pub(crate) fn scope<'g>(&self, g: &'g Builder, forms: &Forms<'_>, bindings: &[Binding]) -> Scope<'g> {
        let mut scope = empty_scope(g);
        for (Variable { name, .. }, binding) in self.variables.iter().zip(bindings) {
            let tensor = match binding {
                Binding::Value(class) => {
                    let ty = forms.ty(*class);
                    g.input(&g.unique_name(name), ty.dtype, &ty.shape)
                }
                Binding::Neutral(class, number) => {
                    let ty = forms.ty(*class);
                    g.scalar(ty.dtype, number.as_real().unwrap_or_default()).broadcast(&ty.shape)
                }
                Binding::Datum(datum) => {
                    scope.data.insert(name.clone(), datum.clone());
                    continue;
                }
            };
            scope.tensors.insert(name.clone(), tensor);
        }
        scope
    }

    /// Applies this rule alone, whatever its class and cost, with the guards at the positions in
    /// `dropped` left out. Gives one rewritten graph for each match that is admitted.
    pub fn apply(
        &self,
        graph: &Graph,
        setting: Setting<'_>,
        dropped: &[usize],
    ) -> Result<Vec<Graph>, TextError> {
        let forms = Forms::new(graph);
        let (mut matcher, mut matches) = (Matcher::new(&forms), Vec::new());
        for class in forms.classes() {
            for form in forms.of(class) {
                matches.extend(matcher.search(self, class, form).matches);
            }
        }
        matches.retain(|found| self.admit(&forms, found, setting, dropped).is_ok());
        let mut rewritten = Vec::new();
        for found in self.grouped(&forms, matches) {
            match self.replacement(&forms, &found) {
                Ok(patch) => rewritten.extend(spliced(&forms, &found, &patch)),
                Err(Failure::IllTyped(error)) => return Err(error),
                Err(Failure::Refused(_)) => {}
            }
        }
        Ok(rewritten)
    }
}

/// `patch` with no `x * 1` and no `x + -0.0`. Left to other rules, they would match as optional terms, again and again.
fn without_neutral_steps(patch: &Graph) -> Graph {
    let mut simple = Graph::default();
    let mut moved: Vec<Value> = Vec::with_capacity(patch.len());
    for (_, node) in patch.nodes() {
        let operands: Vec<Value> = node.operands.iter().map(|operand| moved[operand.0]).collect();
        let neutral = match node.op {
            Op::Binary(BinaryOp::Add) => Some(-0.0),
            Op::Binary(BinaryOp::Mul) => Some(1.0),
            _ => None,
        };
        let is_neutral = |value: Value| {
            neutral.is_some_and(|x| holds_only(&simple, value, Scalar::from_f64(node.ty.dtype, x)))
        };
        let other = neutral.and_then(|_| (0..2).find(|&side| is_neutral(operands[1 - side])));
        moved.push(match other {
            Some(side) => operands[side],
            None => push_composed(&mut simple, Node { operands, ..node.clone() }),
        });
    }
    simple.outputs = patch.outputs.iter().map(|x| Output { value: moved[x.value.0], ..x.clone() }).collect();
    simple.checks.clone_from(&patch.checks);
    simple.compacted()
}

fn holds_only(graph: &Graph, value: Value, number: Scalar) -> bool {
    match &graph[value].op {
        Op::View(_) | Op::Concat { .. } => {
            graph[value].operands.iter().all(|&x| holds_only(graph, x, number))
        }
        op => *op == Op::Scalar(number),
    }
}

/// Appends a node. A view of a view becomes one view.
fn push_composed(graph: &mut Graph, mut node: Node) -> Value {
    if let Op::View(outer) = &node.op
        && let Node { op: Op::View(inner), operands, .. } = &graph[node.operands[0]]
    {
        (node.op, node.operands) = (Op::View(inner.then(outer)), operands.clone());
    }
    graph.push_typed(node)
}

/// A scope that knows the functions of rules, and `pi`.
pub(crate) fn empty_scope(g: &Builder) -> Scope<'_> {
    g.set_origins(Default::default());
    let mut scope = Scope::new(g);
    scope.language = Language::Rules;
    scope.data.insert("pi".into(), std::f64::consts::PI.into());
    scope
}

/// A number fills the root's shape. Anything else must have its type.
fn typed<'g>(scope: &Scope<'g>, replacement: &Syntax, root: &Type) -> Result<Expr<'g>, Diagnostic> {
    let result = scope.tensor(replacement, Some(root.dtype))?;
    let result = if matches!(result.definition(), Some((Op::Scalar(_), _))) {
        result.broadcast(&root.shape)
    } else {
        result
    };
    if result.ty() == *root {
        return Ok(result);
    }
    let error =
        replacement.span.error(format!("the replacement is {}, but what it replaces is {root}", result.ty()));
    Err(error.with_help("cast or reshape it, or add a guard that refuses this case"))
}

/// The graph in which the users of the roots read the outputs of `patch`.
pub(crate) fn spliced(forms: &Forms<'_>, found: &Match, patch: &Graph) -> Option<Graph> {
    // The graph goes in twice: as it is, for the patch to read, and then with the roots replaced.
    let (given, mut graph) = (forms.graph(), forms.graph().clone());
    let origins = &given[*forms.values(found.roots()[0].0).first()?].origins;
    let (mut inputs, mut added) = (found.tensors(), Vec::<Value>::new());
    for (_, node) in patch.nodes() {
        added.push(match node.op {
            Op::Input(_) => *forms.values(inputs.next()?).first()?,
            _ => {
                let operands = node.operands.iter().map(|operand| added[operand.0]).collect();
                push_composed(&mut graph, Node { operands, origins: origins.clone(), ..node.clone() })
            }
        });
    }
    let mut moved: Vec<Value> = Vec::with_capacity(given.len());
    for (value, node) in given.nodes() {
        let operands: Vec<Value> = node.operands.iter().map(|operand| moved[operand.0]).collect();
        moved.push(match found.roots().iter().position(|(root, _)| *root == forms.class_of(value)) {
            Some(root) => added[patch.outputs[root].value.0],
            None if operands == node.operands => value,
            None => graph.push_typed(Node { operands, ..node.clone() }),
        });
    }
    graph.outputs = given.outputs.iter().map(|x| Output { value: moved[x.value.0], ..x.clone() }).collect();
    graph.updates.iter_mut().for_each(|(_, next)| *next = moved[next.0]);
    Some(graph.compacted())
}
