//! Keeps attention whole in a window. With only a part of it in view, the planner would price scores
//! that are never stored.

use tensmith_ir::Op;

use super::selection::{ClassIndex, Selection};
use super::window::Window;

/// The most classes that one walk from a class visits.
const WALK_LIMIT: usize = 48;

/// Adds the rest of each chain from a product through a softmax to a product that the window has a part of.
pub(super) fn complete(selection: &Selection<'_>, window: &mut Window) {
    let mut softmaxes = Window::default();
    for &class in window.iter().filter(|&&class| selection.is_live(class)) {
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
        let passes = chosen.op.is_pointwise() || matches!(chosen.op, Op::View(view) if !view.repeats());
        if selection.classes[class].is_constant || (class != start && !passes) {
            continue;
        }
        match way {
            Way::ToOperands => reached.extend(chosen.operands()),
            Way::ToUsers => reached.extend(selection.users(class).take(WALK_LIMIT)),
        }
    }
    reached
}

fn is_product(op: &Op) -> bool {
    matches!(op, Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. })
}
