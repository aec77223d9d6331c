//! Reads a form as a call of a given function, by the registry, and remembers the answers.

use std::rc::Rc;

use egg::Id;
use rustc_hash::FxHashMap;
use tensmith_ir::builder::expand::Reduction;
use tensmith_ir::registry::{Batching, Datum, Fit, Function, Language, Movement, slice_attributes};
use tensmith_ir::{Op, Span, Type, View, Window};

use super::{Matcher, runs};
use crate::{Form, Pattern};

/// How many other readers of a tensor are tried as the whole that a slice was taken from.
const WHOLES_LIMIT: usize = 64;

/// The values of the attributes in each way to read an op: by function, op, type of the first operand, and the
/// view of it that the op reads, if the function looks through one.
pub(crate) type Readings = FxHashMap<(&'static str, u32, u32, Option<u32>), Rc<[Vec<Datum>]>>;

/// One way to read a form.
pub(super) struct Reading<'a> {
    pub operands: &'a [Id],
    /// The operand, where it is not the form's own.
    pub source: Option<Id>,
    /// The values of the attributes are `attributes[which]`.
    pub attributes: Rc<[Vec<Datum>]>,
    pub which: usize,
}

impl<'a> Matcher<'a> {
    /// The ways to read `form`, which [`Function::may_read`] allows, as `function` of these `patterns`.
    pub(super) fn read(
        &self,
        function: &'static Function,
        patterns: &[Pattern],
        form: &'a Form,
    ) -> impl Iterator<Item = Reading<'a>> + use<'a> {
        let forms = self.forms;
        let operands = form.operands();
        let attributes = self.attributes(function, form);
        let is_unbatched = function.fit == Some(Fit::Product(Batching::Always))
            && matches!(forms.op(form), Op::MatMul { .. })
            && forms.ty(operands[1]).rank() == 2;
        let own = (0..if is_unbatched { 0 } else { attributes.len() }).map(move |which| Reading {
            operands,
            source: None,
            attributes: attributes.clone(),
            which,
        });
        // The builder has joined a slice of a view into one view, so the whole is among the source's readers.
        let mut of_others = Vec::new();
        if let (Some(Movement::Slice), Op::View(part)) = (function.movement(), forms.op(form)) {
            for (class, reader) in forms.parents(operands[0]).take(WHOLES_LIMIT) {
                if let Op::View(whole) = forms.op(reader)
                    && let Some((axis, span)) = slice_of(whole, part)
                {
                    of_others.push(Reading {
                        operands,
                        source: Some(class),
                        attributes: Rc::from([slice_attributes(axis, span)]),
                        which: 0,
                    });
                }
            }
        }
        let from = |(source, attributes)| Reading { operands, source: Some(source), attributes, which: 0 };
        match function.name {
            "pool" => of_others.extend(self.pooled_sources(form).into_iter().map(from)),
            "pointwise" => {
                let runs =
                    runs::below(forms, form, |class| super::may_hold(forms, &patterns[0], class)).into_iter();
                of_others.extend(runs.map(|(argument, run)| from((argument, Rc::from([vec![run.into()]])))));
            }
            _ => {}
        }
        own.chain(of_others)
    }

    /// Each tensor that the reduction `form` reads through views, with the attributes of `pool` over that tensor.
    fn pooled_sources(&self, form: &'a Form) -> Vec<(Id, Rc<[Vec<Datum>]>)> {
        let forms = self.forms;
        let views_in = |class: Id| {
            forms.of(class).iter().filter_map(|form| match forms.op(form) {
                Op::View(view) => Some((form, view, form.operands()[0])),
                _ => None,
            })
        };
        let read = |view: &View, source: Id| {
            let op = forms.op(form);
            let window =
                Reduction::axes_of(op).and_then(|axes| Window::of(view, &forms.ty(source).shape, axes));
            window.map(|window| vec![op.name().into(), window.into()]).into_iter().collect()
        };
        let mut sources = Vec::new();
        for (operand, view, source) in views_in(form.operands()[0]) {
            let key = ("pool", form.op_number(), forms.type_number(source), Some(operand.op_number()));
            sources.push((
                source,
                forms.readings.borrow_mut().entry(key).or_insert_with(|| read(view, source)).clone(),
            ));
            // A rewrite may have made the source a view of something else.
            sources.extend(views_in(source).map(|(_, inner, below)| (below, read(&inner.then(view), below))));
        }
        sources.retain(|(_, attributes)| !attributes.is_empty());
        sources
    }

    fn attributes(&self, function: &'static Function, form: &Form) -> Rc<[Vec<Datum>]> {
        let forms = self.forms;
        let first = form
            .operands()
            .first()
            .filter(|_| !function.attributes.is_empty() || function.movement().is_some());
        let key = (
            function.name,
            form.op_number(),
            first.map_or(u32::MAX, |&first| forms.type_number(first)),
            None,
        );
        let read = || {
            let first = first.map(|&first| forms.ty(first));
            let readings = function.read(forms.op(form), first);
            readings.into_iter().map(|values| filled(function, values, first)).collect()
        };
        forms.readings.borrow_mut().entry(key).or_insert_with(read).clone()
    }

    /// The source of `class`, if that is a broadcast and `pattern` may match there.
    pub(super) fn behind_broadcast(&self, pattern: &Pattern, class: Id) -> Option<Id> {
        let forms = self.forms;
        if !super::is_computed(pattern) {
            return None;
        }
        let is_plausible = |source: &Form| super::may_match(pattern, forms.op(source));
        let views = forms.of(class).iter().filter(|form| matches!(forms.op(form), Op::View(_)));
        let mut views = views.filter(|form| {
            form.operands()[0] != class && forms.of(form.operands()[0]).iter().any(is_plausible)
        });
        let broadcast = || Function::named("broadcast", Language::Programs).expect("the registry has it");
        views.find(|form| !self.attributes(broadcast(), form).is_empty()).map(|form| form.operands()[0])
    }
}

/// Spells out what the printer leaves to be worked out, so that patterns can bind it.
fn filled(function: &Function, mut values: Vec<Datum>, first: Option<&Type>) -> Vec<Datum> {
    for (value, attribute) in values.iter_mut().zip(&function.attributes) {
        if let (Datum::Absent, Some(first)) = (&value, first) {
            *value = attribute.worked_out(first);
        }
    }
    values
}

/// The slice of consecutive elements that takes `whole` to `part`, two views of one source.
fn slice_of(whole: &View, part: &View) -> Option<(usize, Span)> {
    let (Some(outer), Some(inner)) = (whole.as_strided(), part.as_strided()) else { return None };
    let axis = (0..outer.shape.len())
        .find(|&axis| inner.shape.get(axis).is_some_and(|&len| len != outer.shape[axis]))?;
    let span = Span::new((inner.offset - outer.offset).exact_div(outer.strides[axis])?, inner.shape[axis]);
    let is_inside =
        span.start.at_least(0).is_yes() && (span.start + span.len).at_most(outer.shape[axis]).is_yes();
    (is_inside && whole.then(&View::slice(&outer.shape, axis, span)) == *part).then_some((axis, span))
}
