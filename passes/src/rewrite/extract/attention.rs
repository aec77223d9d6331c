//! Keeps attention whole in a window. With only a part of it in view, the planner would price scores
//! that are never stored.

use tensmith_ir::Op;

use super::selection::{Class, ClassIndex, Selection};
use super::window::Window;

/// The most classes that one walk from a class visits.
const WALK_LIMIT: usize = 48;

/// Marks the classes that views and pointwise ops can join to a softmax. No other is part of attention.
pub(super) fn mark_classes_near_softmax(classes: &mut [Class<'_>]) {
    let has_softmax =
        |class: &Class<'_>| class.alternatives.iter().any(|form| matches!(form.op, Op::Softmax { .. }));
    let softmaxes: Vec<ClassIndex> =
        (0..classes.len()).filter(|&class| has_softmax(&classes[class])).collect();
    for way in [Way::ToOperands, Way::ToUsers] {
        let mut reached = Window::from_iter(softmaxes.iter().copied());
        let mut next = 0;
        while let Some(&class) = reached.get_index(next) {
            let is_start = next < softmaxes.len();
            next += 1;
            classes[class].is_near_softmax = true;
            let mut passing = classes[class].alternatives.iter().filter(|form| is_start || passes(form.op));
            match way {
                Way::ToOperands => reached.extend(passing.flat_map(|form| form.operands())),
                Way::ToUsers if passing.next().is_some() => reached.extend(&classes[class].parents),
                Way::ToUsers => {}
            }
        }
    }
}

/// Adds the rest of each chain from a product through a softmax to a product that the window has a part of.
pub(super) fn complete(selection: &Selection<'_>, window: &mut Window) {
    let mut softmaxes = Window::default();
    for &class in
        window.iter().filter(|&&class| selection.is_live(class) && selection.classes[class].is_near_softmax)
    {
        let op = selection.chosen(class).op;
        if is_product(op) || op.is_pointwise() || matches!(op, Op::Softmax { .. }) {
            for way in [Way::ToUsers, Way::ToOperands] {
                let reached = walk(selection, class, way).into_iter();
                softmaxes.extend(reached.filter(|&x| matches!(selection.chosen(x).op, Op::Softmax { .. })));
            }
        }
    }
    for softmax in softmaxes {
        let halves = [Way::ToOperands, Way::ToUsers].map(|way| walk(selection, softmax, way));
        if halves.iter().all(|half| half.iter().any(|&class| is_product(selection.chosen(class).op))) {
            window.extend(halves.into_iter().flatten());
        }
    }
}

#[derive(Clone, Copy)]
enum Way {
    ToOperands,
    ToUsers,
}

/// `start`, and the classes that views and pointwise ops on as many elements lead to from it.
fn walk(selection: &Selection<'_>, start: ClassIndex, way: Way) -> Window {
    let mut reached = Window::from_iter([start]);
    let mut next = 0;
    while let Some(&class) = reached.get_index(next).filter(|_| reached.len() < WALK_LIMIT) {
        next += 1;
        let chosen = selection.chosen(class);
        if selection.classes[class].is_constant || (class != start && !passes(chosen.op)) {
            continue;
        }
        match way {
            Way::ToOperands => reached.extend(chosen.operands()),
            Way::ToUsers => reached.extend(selection.users(class).take(WALK_LIMIT)),
        }
    }
    reached
}

fn passes(op: &Op) -> bool {
    op.is_pointwise() || matches!(op, Op::View(view) if !view.repeats())
}

fn is_product(op: &Op) -> bool {
    matches!(op, Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. })
}
