//! Builds the replacement for a match.
//!
//! Invariant: a replacement has the type of its root, and needs no condition on sizes.

use tensmith_ir::registry::{Item, Language};
use tensmith_ir::text::{Diagnostic, Scope, Syntax, TextError};
use tensmith_ir::{Builder, Expr, Graph, Node, Op, Output, Refusal, Type, Value};

use crate::guards::Setting;
use crate::{Binding, Forms, Match, Matcher, Rule};

/// Why a match has no replacement.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// It would be right only for some sizes.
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
        self.build(&g, forms, found).map_err(|mistake| Failure::IllTyped(self.locate(mistake)))?;
        match g.inspect(Graph::compacted) {
            patch if patch.checks.is_empty() => Ok(patch),
            patch => Err(Failure::Refused(Refusal::new(format!(
                "the replacement needs {}, which is not proved",
                patch.checks[0]
            )))),
        }
    }

    fn build(&self, g: &Builder, forms: &Forms<'_>, found: &Match) -> Result<(), Diagnostic> {
        let mut scope = self.scope(g, forms, found);
        for (name, value) in &self.lets {
            match scope.item(value)? {
                Item::Tensor(tensor) => drop(scope.tensors.insert(name.text.clone(), tensor)),
                Item::Datum(datum) => drop(scope.data.insert(name.text.clone(), datum)),
            }
        }
        for ((root, _), replacement) in found.roots().iter().zip(&self.replacements) {
            g.output("", typed(&scope, replacement, forms.ty(*root))?);
        }
        Ok(())
    }

    /// A scope in which each variable has its binding.
    pub(crate) fn scope<'g>(&self, g: &'g Builder, forms: &Forms<'_>, found: &Match) -> Scope<'g> {
        let mut scope = empty_scope(g);
        for (position, variable) in self.variables.iter().enumerate() {
            match found.binding(position) {
                Binding::Value(class) => {
                    let ty = forms.ty(*class);
                    scope.tensors.insert(variable.name.clone(), g.input(&variable.name, ty.dtype, &ty.shape));
                }
                Binding::Datum(datum) => drop(scope.data.insert(variable.name.clone(), datum.clone())),
            }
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
        let (mut matcher, mut rewritten) = (Matcher::new(&forms), Vec::new());
        for class in forms.classes() {
            for form in forms.of(class) {
                let matches = matcher.search(self, class, form).matches;
                for found in
                    matches.iter().filter(|found| self.admit(&forms, found, setting, dropped).is_ok())
                {
                    match self.replacement(&forms, found) {
                        Ok(patch) => rewritten.extend(spliced(&forms, found, &patch)),
                        Err(Failure::IllTyped(error)) => return Err(error),
                        Err(Failure::Refused(_)) => {}
                    }
                }
            }
        }
        Ok(rewritten)
    }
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
                let view = |graph: &Graph, node: &Node| match (
                    &node.op,
                    node.operands.first().map(|&x| &graph[x]),
                ) {
                    (Op::View(outer), Some(Node { op: Op::View(inner), operands, .. })) => {
                        Some((inner.then(outer), operands.clone()))
                    }
                    _ => None,
                };
                let mut node = Node { operands, origins: origins.clone(), ..node.clone() };
                if let Some((view, operands)) = view(&graph, &node) {
                    (node.op, node.operands) = (Op::View(view), operands);
                }
                graph.push_typed(node)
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
