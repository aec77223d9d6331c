//! Splits the difference between a proposal and the program into leaps, which are judged one by one.
//!
//! Invariant: two changes are in one leap if they share a value that is new, or one that dies only
//! when both are made.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use tensmith_ir::Op;

use super::propose::{Weight, propose};
use super::selection::{ClassIndex, Pick, Selection};

/// New forms for some classes of the program, and for all that these need and the program lacks.
#[derive(Default)]
struct Leap {
    forms: Vec<Pick>,
    /// The weight that it adds, less the weight that it removes.
    growth: i128,
}

/// The forms of each leap that lowers the sum of the weights of the program's forms.
pub(super) fn find(selection: &Selection<'_>, weight: Weight<'_>) -> Vec<Vec<Pick>> {
    let count = selection.classes.len();
    // At first each class pays for its whole cone, so all the readers of a costly value leave it at once.
    let first = propose(selection, weight, &vec![false; count]);
    if (0..count).all(|class| !selection.is_open((class, first[class]))) {
        return Vec::new();
    }
    // Where one of them could not, the value stays, and the others may as well read it.
    let mut stays = needed(selection, &first);
    (0..count).for_each(|class| stays[class] &= selection.is_live(class));
    let forms = propose(selection, weight, &stays);
    split(selection, weight, &forms)
}

/// Whether each class would be live with these forms.
fn needed(selection: &Selection<'_>, forms: &[usize]) -> Vec<bool> {
    let mut is_needed = vec![false; forms.len()];
    let mut pending = selection.roots.clone();
    while let Some(class) = pending.pop() {
        if !std::mem::replace(&mut is_needed[class], true) {
            pending.extend(&selection.classes[class].alternatives[forms[class]].needs);
        }
    }
    is_needed
}

fn split(selection: &Selection<'_>, weight: Weight<'_>, forms: &[usize]) -> Vec<Vec<Pick>> {
    let is_needed = needed(selection, forms);
    let old = |class: ClassIndex| selection.is_live(class).then_some(selection.classes[class].chosen);
    let new = |class: ClassIndex| is_needed[class].then_some(forms[class]);
    let needs = |(class, form): Pick| &selection.classes[class].alternatives[form].needs;
    let changed = || (0..forms.len()).filter(|&class| old(class) != new(class));

    // A literal that every layer reads must not tie their leaps together.
    let ties =
        |class: ClassIndex| is_needed[class] != selection.is_live(class) && !is_slight(selection, class);
    let mut parts = Parts((0..forms.len()).collect());
    for class in changed() {
        let both = old(class).into_iter().chain(new(class));
        for &need in both.flat_map(|form| needs((class, form))).filter(|&&need| ties(need)) {
            parts.join(class, need);
        }
    }

    let mut leaps = IndexMap::<usize, Leap, FxBuildHasher>::default();
    for class in changed() {
        let weigh = |form: Option<usize>| form.map_or(0, |form| i128::from(weight((class, form))));
        let leap = leaps.entry(parts.leader(class)).or_default();
        leap.forms.extend(new(class).map(|form| (class, form)));
        leap.growth += weigh(new(class)) - weigh(old(class));
    }
    leaps.into_values().filter(|leap| leap.growth < 0).map(|leap| leap.forms).collect()
}

/// Disjoint sets of classes. Each class names another of its set, and their leader names itself.
struct Parts(Vec<ClassIndex>);

impl Parts {
    fn leader(&mut self, mut class: ClassIndex) -> ClassIndex {
        while self.0[class] != class {
            self.0[class] = self.0[self.0[class]];
            class = self.0[class];
        }
        class
    }

    fn join(&mut self, a: ClassIndex, b: ClassIndex) {
        let leader = self.leader(a);
        self.0[leader] = self.leader(b);
    }
}

/// Whether a class is a source or a view of one, and can be nothing else.
fn is_slight(selection: &Selection<'_>, class: ClassIndex) -> bool {
    let is_source = |class: ClassIndex| matches!(&selection.classes[class].alternatives[..], [only] if only.needs.is_empty());
    match &selection.classes[class].alternatives[..] {
        [only] if matches!(only.op, Op::View(_)) => only.needs.iter().all(|&need| is_source(need)),
        _ => is_source(class),
    }
}
