//! What follows from a rule's patterns: the names that they bind, their depth, how roots are joined, and what repeats.

use tensmith_ir::text::{Diagnostic, Name, SourceSpan};

use super::pattern::Resolver;
use crate::repetition::Repetition;
use crate::{AttributePattern, Part, Pattern, Variable, VariableKind};

/// How many ops a run counts as, in deciding how far above a new form a pattern may match anew.
const RUN_DEPTH: usize = 3;

pub(super) fn bound_by(pattern: &Pattern) -> Vec<usize> {
    bound_here(pattern).into_iter().chain(pattern.children().iter().flat_map(bound_by)).collect()
}

fn bound_here(pattern: &Pattern) -> Vec<usize> {
    fn in_attribute(attribute: &AttributePattern) -> Vec<usize> {
        match attribute {
            AttributePattern::Variable(variable) => vec![*variable],
            AttributePattern::List(items) => items.iter().flat_map(in_attribute).collect(),
            _ => Vec::new(),
        }
    }
    match &pattern.part {
        Part::Tensor(variable)
        | Part::Number(variable)
        | Part::Optional(variable)
        | Part::Named(variable, _) => vec![*variable],
        Part::Call(_, _, attributes) => attributes.iter().flat_map(in_attribute).collect(),
        _ => Vec::new(),
    }
}

fn own_depth(pattern: &Pattern) -> usize {
    match pattern.part {
        Part::Call(function, ..) if function.name == "pointwise" => RUN_DEPTH,
        Part::Call(function, ..) => usize::from(function.movement().is_none()),
        _ => 0,
    }
}

/// What repeats in the `roots`, given the names on the `each` line.
pub(super) fn repetition(
    names: &[Name],
    resolver: &Resolver,
    roots: &[Pattern],
) -> Result<Option<Repetition>, Diagnostic> {
    let operands_of = resolver.repeats_operands;
    let Some(first) = names.first() else {
        let help = "name what differs between the operands before `match`, as in `each x`";
        return operands_of
            .map_or(Ok(None), |call| Err(call.error("the rule has no `each` line").with_help(help)));
    };
    if roots.len() > 1 {
        let error = first.span.error("a rule with `each` has one root");
        return Err(error.with_help("write the pattern for one member"));
    }
    let variables = &resolver.variables;
    let mut is_own = vec![false; variables.len()];
    for name in names {
        let unknown = || name.span.unknown("name", &name.text, variables.iter().map(|x| &*x.name));
        is_own[variables.iter().position(|x| x.name == name.text).ok_or_else(unknown)?] = true;
    }
    if holds_own(&roots[0], operands_of, &mut is_own) && operands_of.is_some() {
        return Err(first.span.error("a name of the `each` line stands outside `each(..)`"));
    }
    let is_shared_tensor =
        |(x, &is_own): (&Variable, &bool)| !is_own && !matches!(x.kind, VariableKind::Attribute(_));
    if operands_of.is_none() && !variables.iter().zip(&is_own).any(is_shared_tensor) {
        let error = first.span.error("the siblings share no tensor");
        return Err(
            error.with_help("siblings are found through an operand that they share; leave it off this line")
        );
    }
    Ok(Some(Repetition { is_own, operands_of }))
}

/// Whether `pattern` binds a member's own variable outside the call at `operands_of`. A name for such a part is a
/// member's own too.
fn holds_own(pattern: &Pattern, operands_of: Option<SourceSpan>, is_own: &mut [bool]) -> bool {
    let inside: Vec<bool> =
        pattern.children().iter().map(|inner| holds_own(inner, operands_of, is_own)).collect();
    let is_the_call = matches!(pattern.part, Part::Call(..)) && operands_of == Some(pattern.span);
    let holds = (inside.contains(&true) && !is_the_call) || bound_here(pattern).iter().any(|&x| is_own[x]);
    if let Part::Named(variable, _) = pattern.part {
        is_own[variable] |= holds;
    }
    holds
}

pub(super) fn depth(pattern: &Pattern) -> usize {
    own_depth(pattern) + pattern.children().iter().map(depth).max().unwrap_or(0)
}

/// For each root after the first, the shallowest tensor that it shares with those before it.
pub(super) fn joins(roots: &[Pattern]) -> Result<Vec<(usize, usize)>, Diagnostic> {
    fn shallowest(pattern: &Pattern, known: &[usize]) -> Option<(usize, usize)> {
        match pattern.part {
            Part::Tensor(variable) | Part::Named(variable, _) if known.contains(&variable) => {
                Some((0, variable))
            }
            _ => {
                let (depth, variable) =
                    pattern.children().iter().filter_map(|child| shallowest(child, known)).min()?;
                Some((depth + own_depth(pattern), variable))
            }
        }
    }
    let join = |position: usize| {
        let known: Vec<usize> = roots[..position].iter().flat_map(bound_by).collect();
        let apart = || roots[position].span.error("this root shares no tensor with the roots before it");
        let help =
            "roots are found through an operand that they share; name a part before the item that uses it";
        shallowest(&roots[position], &known)
            .map(|(depth, variable)| (variable, depth))
            .ok_or_else(|| apart().with_help(help))
    };
    (1..roots.len()).map(join).collect()
}
