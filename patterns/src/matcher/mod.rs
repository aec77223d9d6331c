//! Finds the places where a rule's pattern matches, or how far it got.
//!
//! Invariant: a match is what the builder would make of the pattern, up to the order of commutative
//! operands. So a part is found behind the broadcast that the builder would have put around it, and
//! a name stands for the operand as it is, broadcast included.

mod found;
mod readings;
mod runs;
mod siblings;

use std::rc::Rc;

use egg::Id;
pub use found::{Binding, Match, Miss, Signature};
use readings::Reading;
pub(crate) use readings::Readings;
use rustc_hash::FxHashMap;
use tensmith_ir::Op;
use tensmith_ir::registry::{AttributeKind, Datum, Function, Movement};

use crate::condition::equals;
use crate::{AttributePattern, Form, Forms, Part, Pattern, Rule};

/// How many steps one search may take. Only classes that a runaway rule has swollen come near it.
const STEP_LIMIT: usize = 20_000;

/// The result of trying one rule at one form.
#[allow(missing_docs)]
pub struct Search<'a> {
    pub matches: Vec<Match>,
    pub miss: Option<Miss<'a>>,
    /// Whether the search gave up before it had tried every way.
    pub was_cut_short: bool,
}

/// Searches one state of an e-graph, and remembers what it has worked out about it.
pub struct Matcher<'a> {
    forms: &'a Forms<'a>,
    siblings: FxHashMap<(Id, *const Pattern), Vec<Id>>,
}

#[derive(Clone, Copy)]
enum Goal<'r> {
    Class(&'r Pattern, Id),
    /// The root at this position, wherever it is.
    Root(usize),
}

struct Attempt<'m, 'a, 'r> {
    matcher: &'m mut Matcher<'a>,
    rule: &'r Rule,
    /// The form that the first root must match.
    first: &'a Form,
    goals: Vec<Goal<'r>>,
    bindings: Vec<Option<Binding>>,
    /// The variables in the order in which they were bound.
    trail: Vec<usize>,
    /// Each root, with the position of its form in `matched`.
    roots: Vec<(Id, usize)>,
    matched: Vec<&'a Form>,
    /// The operands after the first of a call whose operands repeat, and their pattern.
    later_members: Option<(&'r Pattern, &'a [Id])>,
    steps: usize,
    search: Search<'r>,
}

impl<'a> Matcher<'a> {
    /// A matcher for a rebuilt e-graph.
    pub fn new(forms: &'a Forms<'a>) -> Matcher<'a> {
        Matcher { forms, siblings: FxHashMap::default() }
    }

    /// False if a search at `form` would match no call but the root. Most searches end so, and this is quicker.
    pub fn may_pass_root(&self, rule: &Rule, form: &Form) -> bool {
        may_pass(self.forms, &rule.roots[0], form)
    }

    /// The matches of `rule` whose first root is `form`, of `class`.
    pub fn search<'r>(&mut self, rule: &'r Rule, class: Id, form: &'a Form) -> Search<'r> {
        let mut attempt = Attempt::new(self, rule, (class, form));
        // Merged values would be merged again without end, so only those of the program are.
        if !rule.merges_siblings() || !attempt.matcher.forms.values(class).is_empty() {
            attempt.goals.extend((1..rule.roots.len()).rev().map(Goal::Root));
            attempt.class(&rule.roots[0], class);
        }
        attempt.search
    }
}

impl Rule {
    /// Whether the first root can match a form with this op.
    pub fn may_match(&self, op: &Op) -> bool {
        may_match(&self.roots[0], op)
    }
}

fn may_match(pattern: &Pattern, op: &Op) -> bool {
    match &pattern.part {
        Part::Call(function, ..) => {
            function.may_read(op) || pattern.as_optional_step().is_some_and(|(rest, ..)| may_match(rest, op))
        }
        _ => pattern.children().iter().any(|inner| may_match(inner, op)),
    }
}

fn may_pass(forms: &Forms<'_>, pattern: &Pattern, form: &Form) -> bool {
    let Part::Call(function, operands, _) = &pattern.part else {
        return pattern.children().iter().any(|inner| may_pass(forms, inner, form));
    };
    let (op, classes) = (forms.op(form), form.operands());
    // These reach past the form's own operands.
    if matches!(function.name, "pointwise" | "pool") || pattern.as_optional_step().is_some() {
        return may_match(pattern, op);
    }
    if !function.may_read(op) {
        return false;
    }
    if operands.iter().any(is_number) && classes.iter().all(|&class| forms.splat(class).is_none()) {
        return false;
    }
    let places = |position: usize| {
        if op.is_commutative() { classes } else { classes.get(position..=position).unwrap_or_default() }
    };
    let mut calls = operands.iter().enumerate().filter(|(_, operand)| is_computed(operand)).peekable();
    // The operand of a slice need not be the form's own.
    calls.peek().is_none()
        || function.movement() == Some(Movement::Slice)
        || calls.any(|(position, call)| places(position).iter().any(|&class| may_hold(forms, call, class)))
}

/// Whether a call may match `class`, or what that is a view of.
fn may_hold(forms: &Forms<'_>, pattern: &Pattern, class: Id) -> bool {
    let has_op = |class: Id| forms.of(class).iter().any(|form| may_match(pattern, forms.op(form)));
    let is_view_of_op = |form: &Form| matches!(forms.op(form), Op::View(_)) && has_op(form.operands()[0]);
    match &pattern.part {
        _ if let Some((rest, ..)) = pattern.as_optional_step() => {
            // The rest is here, or is an operand of the term or the factor.
            let operands = forms.of(class).iter().filter(|form| matches!(forms.op(form), Op::Binary(_)));
            let mut places = operands.flat_map(|form| form.operands()).chain([&class]);
            places.any(|&place| may_hold(forms, rest, place))
        }
        Part::Call(function, ..) => {
            function.movement() == Some(Movement::Any)
                || has_op(class)
                || forms.of(class).iter().any(is_view_of_op)
        }
        Part::Named(..) | Part::Either(_) => pattern.children().iter().any(|x| may_hold(forms, x, class)),
        _ => true,
    }
}

fn is_computed(pattern: &Pattern) -> bool {
    matches!(pattern.part, Part::Call(..) | Part::Named(..) | Part::Either(_))
}

fn is_number(pattern: &Pattern) -> bool {
    matches!(pattern.part, Part::Literal(_) | Part::Number(_))
}

impl<'m, 'a, 'r> Attempt<'m, 'a, 'r> {
    fn new(matcher: &'m mut Matcher<'a>, rule: &'r Rule, (class, first): (Id, &'a Form)) -> Self {
        Attempt {
            matcher,
            rule,
            first,
            goals: Vec::new(),
            bindings: vec![None; rule.variables.len()],
            trail: Vec::new(),
            roots: vec![(class, 0)],
            matched: Vec::new(),
            later_members: None,
            steps: 0,
            search: Search { matches: Vec::new(), miss: None, was_cut_short: false },
        }
    }

    /// Meets the remaining goals in every way, and leaves them as they were.
    fn solve(&mut self) {
        self.steps += 1;
        self.search.was_cut_short |= self.steps > STEP_LIMIT;
        if self.search.was_cut_short {
            return;
        }
        let Some(goal) = self.goals.pop() else { return self.record() };
        match goal {
            Goal::Class(pattern, class) => self.class(pattern, class),
            Goal::Root(position) => self.root(position),
        }
        self.goals.push(goal);
    }

    /// Every goal is met. If the call with repeated operands has more of them, each must match as the first did.
    fn record(&mut self) {
        let bindings =
            self.bindings.iter().map(|binding| binding.clone().expect("a match binds every variable"));
        let mut found = Match {
            roots: self.roots.iter().map(|&(class, at)| (class, self.matched[at].clone())).collect(),
            bindings: bindings.collect(),
            others: Vec::new(),
            forms: self.matched.iter().map(|&form| form.clone()).collect(),
        };
        if let Some((pattern, operands)) = self.later_members {
            let own = (0..self.bindings.len()).filter(|&variable| self.rule.is_own(variable));
            let mut shared = self.bindings.clone();
            own.for_each(|variable| shared[variable] = None);
            for &operand in operands {
                let mut attempt = Attempt::new(self.matcher, self.rule, (self.roots[0].0, self.first));
                attempt.bindings.clone_from(&shared);
                attempt.matched.push(self.first);
                attempt.class(pattern, operand);
                let Some(member) = attempt.search.matches.into_iter().next() else { return };
                found.forms.extend(member.forms.into_iter().skip(1));
                found.others.push(member.bindings);
            }
        }
        self.search.matches.push(found);
    }

    fn root(&mut self, position: usize) {
        let (pattern, (shared, depth)) = (&self.rule.roots[position], self.rule.joins[position - 1]);
        let Some(Binding::Value(shared)) = self.bindings[shared] else { return };
        for class in self.matcher.siblings(pattern, shared, depth, self.roots[0].0) {
            if self.roots.iter().all(|&(root, _)| root != class) {
                self.roots.push((class, self.matched.len()));
                self.class(pattern, class);
                self.roots.pop();
            }
        }
    }

    fn class(&mut self, pattern: &'r Pattern, class: Id) {
        let (forms, mark) = (self.matcher.forms, self.trail.len());
        let holds = match &pattern.part {
            Part::Any => true,
            Part::Tensor(variable) | Part::Optional(variable) => self.bind(*variable, Binding::Value(class)),
            Part::Literal(number) => forms.splat(class).is_some_and(|x| number.to_scalar(x.dtype()) == Ok(x)),
            Part::Number(variable) => forms.splat(class).is_some_and(|x| {
                self.bind(*variable, Binding::Datum(x.as_int().map_or(x.to_f64().into(), Datum::Integer)))
            }),
            Part::Named(variable, _) if self.bindings[*variable].is_some() => {
                self.bind(*variable, Binding::Value(class))
            }
            Part::Named(variable, inner) => {
                self.bind(*variable, Binding::Value(class));
                self.class(inner, class);
                return self.unwind(mark);
            }
            Part::Either(alternatives) => {
                return alternatives.iter().for_each(|inner| self.class(inner, class));
            }
            Part::Call(..) => return self.call(pattern, class),
        };
        if holds {
            self.solve()
        } else {
            self.miss(pattern, class, None)
        }
        self.unwind(mark);
    }

    fn call(&mut self, pattern: &'r Pattern, class: Id) {
        let Part::Call(function, operands, attributes) = &pattern.part else { return };
        let (forms, is_root) =
            (self.matcher.forms, self.roots.last().is_some_and(|&(_, at)| at == self.matched.len()));
        let candidates =
            if self.matched.is_empty() { std::slice::from_ref(self.first) } else { forms.of(class) };
        self.miss(pattern, class, None);
        // A form that reads its own class, as `zeros * 2` does, would give up a factor again and again.
        let is_candidate =
            |form: &&Form| function.may_read(forms.op(form)) && !form.operands().contains(&class);
        for form in candidates.iter().filter(is_candidate) {
            for reading in self.matcher.read(function, operands, form) {
                self.matched.push(form);
                self.reading(pattern, class, function, (operands, attributes), &reading);
                self.matched.pop();
            }
        }
        if let Some((rest, variable, neutral)) = pattern.as_optional_step() {
            let mark = self.trail.len();
            if self.bind(variable, Binding::Neutral(class, neutral)) {
                self.class(rest, class);
            }
            self.unwind(mark);
        }
        if function.movement() == Some(Movement::Any) && !is_root {
            let attributes_of_none = vec![Datum::View(tensmith_ir::View::contiguous(&forms.ty(class).shape))];
            let reading = Reading {
                operands: &[],
                source: Some(class),
                attributes: Rc::from([attributes_of_none]),
                which: 0,
            };
            self.reading(pattern, class, function, (operands, attributes), &reading);
        }
    }

    /// Matches a call against one way of reading a form as that function.
    fn reading(
        &mut self,
        pattern: &'r Pattern,
        class: Id,
        function: &Function,
        (operands, attributes): (&'r [Pattern], &[AttributePattern]),
        reading: &Reading<'a>,
    ) {
        let (forms, mark) = (self.matcher.forms, self.trail.len());
        let classes = if reading.source.is_some() { reading.source.as_slice() } else { reading.operands };
        let first = forms.ty(classes.first().copied().unwrap_or(class));
        // An axis counts the axes of the operand, unless the result has more.
        let rank = first.rank().max(forms.ty(class).rank());
        let values = function.attributes.iter().zip(&reading.attributes[reading.which]);
        let differs = attributes.iter().zip(values).find(|(wanted, (attribute, value))| match wanted {
            AttributePattern::Default => !attribute.is_default(value, first),
            _ => !self.attribute(
                wanted,
                value,
                matches!(attribute.kind, AttributeKind::Axis | AttributeKind::Axes).then_some(rank),
            ),
        });
        let operands = match operands.split_last() {
            Some((Pattern { part: Part::Optional(variable), .. }, rest)) if classes.len() == rest.len() => {
                if self.bind(*variable, Binding::Datum(Datum::Absent)) {
                    rest
                } else {
                    operands
                }
            }
            _ => operands,
        };
        if let Some((_, (attribute, value))) = differs {
            self.miss(pattern, class, Some((attribute.name, value)));
        } else if self.rule.repetition.as_ref().is_some_and(|x| x.operands_of == Some(pattern.span)) {
            self.later_members = Some((&operands[0], &reading.operands[1..]));
            self.operands(None, operands, &classes[..1]);
            self.later_members = None;
        } else if operands.len() == classes.len() {
            let op = self.matched.last().filter(|_| reading.source.is_none()).map(|form| forms.op(form));
            self.operands(op, operands, classes);
            if let (Some(true), &[a, b]) = (op.map(Op::is_commutative), classes)
                && a != b
            {
                self.operands(op, operands, &[b, a]);
            }
        }
        self.unwind(mark);
    }

    /// Goes on with each operand as it is, and with each choice of them taken from behind a broadcast.
    fn operands(&mut self, op: Option<&Op>, patterns: &'r [Pattern], classes: &[Id]) {
        let broadcasts = |position: usize| match op {
            Some(Op::AddMm { .. } | Op::BAddBmm { .. }) => position == 0,
            Some(Op::Attention(_)) => position == 3,
            _ => op.is_some_and(Op::is_pointwise) && patterns.len() > 1,
        };
        let mut behind = [None; 4];
        for (position, source) in behind.iter_mut().enumerate().take(patterns.len()) {
            *source = broadcasts(position)
                .then(|| self.matcher.behind_broadcast(&patterns[position], classes[position]))
                .flatten();
        }
        let possible = (0..behind.len())
            .filter(|&position| behind[position].is_some())
            .fold(0, |set, position| set | 1 << position);
        for choice in (0..=possible).filter(|choice| choice & !possible == 0) {
            let source = |position: usize| {
                behind.get(position).copied().flatten().filter(|_| choice >> position & 1 == 1)
            };
            // Some operand must have the full shape, or the builder would not have broadcast the others.
            if choice != 0
                && (0..patterns.len())
                    .all(|position| source(position).is_some() || is_number(&patterns[position]))
            {
                continue;
            }
            let height = self.goals.len();
            let goal = |position: usize| {
                Goal::Class(&patterns[position], source(position).unwrap_or(classes[position]))
            };
            // Numbers go first, since they fail soonest.
            for is_early in [false, true] {
                self.goals.extend(
                    (0..patterns.len()).rev().filter(|&x| is_number(&patterns[x]) == is_early).map(goal),
                );
            }
            self.solve();
            self.goals.truncate(height);
        }
    }

    /// `rank` is given where the value is an axis or a list of them.
    fn attribute(&mut self, wanted: &AttributePattern, value: &Datum, rank: Option<usize>) -> bool {
        match (wanted, rank) {
            (AttributePattern::Any | AttributePattern::Default, _) => true,
            (AttributePattern::Variable(variable), _) => self.bind(*variable, Binding::Datum(value.clone())),
            (AttributePattern::Literal(Datum::Integer(axis @ ..0)), Some(rank)) => {
                *value == Datum::Integer(axis + rank as i128)
            }
            (AttributePattern::Literal(wanted), _) => equals(wanted, value).is_yes(),
            (AttributePattern::List(items), _) => value.as_list().is_some_and(|values| {
                items.len() == values.len()
                    && items.iter().zip(values).all(|(item, value)| self.attribute(item, value, rank))
            }),
        }
    }

    fn bind(&mut self, variable: usize, binding: Binding) -> bool {
        if let Some(bound) = &self.bindings[variable] {
            return *bound == binding;
        }
        self.bindings[variable] = Some(binding);
        self.trail.push(variable);
        true
    }

    fn unwind(&mut self, mark: usize) {
        self.trail.drain(mark..).for_each(|variable| self.bindings[variable] = None);
    }

    /// Notes a place where the pattern may break off. Getting further replaces the note.
    fn miss(&mut self, wanted: &Pattern, found: Id, attribute: Option<(&'static str, &Datum)>) {
        let matched = self.matched.len();
        if matched > self.search.miss.as_ref().map_or(0, |miss| miss.matched) {
            let attribute = attribute.map(|(name, value)| (name, value.clone()));
            self.search.miss = Some(Miss { matched, rule: self.rule, wanted: wanted.span, found, attribute });
        }
    }
}
