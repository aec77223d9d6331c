//! Forms that pay only together, because they share the cost of a value that each of them reads.
//!
//! A rule with several roots gives such a group. So do rules that fire one by one on siblings, and lead
//! them all to the same new value.
//!
//! Invariant: a group has at most one form of a class.

use rustc_hash::FxHashSet;
use tensmith_ir::Arrange;

use super::selection::{ClassIndex, Pick, Selection};

pub(super) struct Groups {
    all: Vec<Vec<Pick>>,
    /// For each class, the groups that it is in.
    of_class: Vec<Vec<usize>>,
    /// The forms that a rule gave together with others.
    bound: FxHashSet<Pick>,
}

impl Groups {
    /// `selection` is the given graph, and `requested` are the rules' groups.
    pub fn new(selection: &Selection<'_>, requested: &[Vec<Pick>]) -> Groups {
        let is_new = |&class: &ClassIndex| !selection.is_live(class) && !selection.classes[class].is_constant;
        let shared = (0..selection.classes.len()).filter(is_new).map(|class| readers(selection, class));
        let mut all: Vec<Vec<Pick>> = requested.iter().cloned().chain(shared).collect();
        for group in &mut all {
            group.arrange();
            // Values that one rule replaced together may since have been found equal.
            group.dedup_by_key(|(class, _)| *class);
        }
        let mut seen = FxHashSet::default();
        let requested_count = requested.len();
        let bound =
            all[..requested_count].iter().filter(|group| group.len() > 1).flatten().copied().collect();
        all.retain(|group| group.len() > 1 && seen.insert(group.clone()));

        let mut of_class = vec![Vec::new(); selection.classes.len()];
        for (number, group) in all.iter().enumerate() {
            group.iter().for_each(|&(class, _)| of_class[class].push(number));
        }
        Groups { all, of_class, bound }
    }

    /// Whether a form is not worth trying without the rest of its group.
    pub fn binds(&self, pick: Pick) -> bool {
        self.bound.contains(&pick)
    }

    /// What is left to choose of each group in which `class` is visited first, so that each is tried once.
    pub fn led_by(&self, selection: &Selection<'_>, class: ClassIndex) -> Vec<Vec<Pick>> {
        let place = |class: ClassIndex| (selection.classes[class].rank, class);
        let led = self.of_class[class].iter().filter_map(|&group| {
            let open = self.all[group].iter().copied().filter(|&pick| selection.is_open(pick));
            let leads = open.clone().rev().all(|(member, _)| place(member) <= place(class));
            let picks: Vec<Pick> = if leads { open.collect() } else { Vec::new() };
            let has_class = picks.iter().any(|&(member, _)| member == class);
            (has_class && (picks.len() > 1 || self.binds(picks[0]))).then_some(picks)
        });
        led.collect()
    }
}

/// For each class that can read `shared`, the first form that does.
fn readers(selection: &Selection<'_>, shared: ClassIndex) -> Vec<Pick> {
    let reading = |&parent: &ClassIndex| {
        let alternatives = &selection.classes[parent].alternatives;
        let position = alternatives.iter().position(|alternative| alternative.needs.contains(&shared))?;
        (parent != shared && alternatives.len() > 1).then_some((parent, position))
    };
    selection.classes[shared].parents.iter().filter_map(reading).collect()
}
