//! Says what became of each application of a rule, once extraction is over.
//!
//! Invariant: every reason is a fact about the final selection, and not about a state that the search passed.

use tensmith_ir::Arrange;
use tensmith_patterns::{Form, Source};

use super::Outcome;
use super::extract::Extractor;
use super::extract::selection::{ClassIndex, Pick, Selection};
use super::saturate::Logged;

/// `results` has the forms that each application added, and `was_live` the classes of the given graph.
pub(super) fn outcomes(
    extractor: &mut Extractor<'_>,
    log: &[Logged],
    results: &[Vec<Pick>],
    was_live: &[bool],
) -> Vec<Outcome> {
    let kept = kept(&extractor.selection, log, results);
    let mut outcomes = Vec::with_capacity(log.len());
    for ((logged, picks), is_kept) in log.iter().zip(results).zip(kept) {
        let selection = &extractor.selection;
        let roots: Vec<ClassIndex> = logged.roots.iter().map(|(root, _)| selection.position(*root)).collect();
        outcomes.push(if is_kept {
            Outcome::Kept
        } else if roots.iter().any(|&root| selection.is_live(root)) {
            weigh(extractor, logged, picks)
        } else if roots.iter().any(|&root| was_live[root]) {
            Outcome::Superseded
        } else {
            Outcome::Stranded
        });
    }
    outcomes
}

/// Whether each application's forms are in the program, or led to forms that are.
fn kept(selection: &Selection<'_>, log: &[Logged], results: &[Vec<Pick>]) -> Vec<bool> {
    let is_chosen = |pick @ (class, _): Pick| selection.is_live(class) && !selection.is_open(pick);
    let is_gone = |(root, form): &(_, Form)| !selection.pick(*root, form).is_some_and(is_chosen);
    let mut kept = vec![false; log.len()];
    for (number, logged) in log.iter().enumerate().rev() {
        let picks = &results[number];
        kept[number] |= if picks.is_empty() {
            // A replacement that is just an operand is kept if the form that it replaced is gone.
            let was_given = logged.roots.iter().all(|(_, form)| matches!(form.source, Source::Given(_)));
            let is_needed = logged.roots.iter().any(|(root, _)| selection.is_live(selection.position(*root)));
            (was_given || is_needed) && logged.roots.iter().all(is_gone)
        } else {
            // Siblings may have gone on to other forms, or have died.
            picks.iter().any(|&pick| is_chosen(pick))
        };
        if kept[number] {
            logged.builds_on.iter().for_each(|&earlier| kept[earlier] = true);
        }
    }
    kept
}

/// Why the program computes a value, but not as `logged` offered to.
fn weigh(extractor: &mut Extractor<'_>, logged: &Logged, picks: &[Pick]) -> Outcome {
    let selection = &extractor.selection;
    let mut open: Vec<Pick> = picks.iter().copied().filter(|&pick| selection.is_open(pick)).collect();
    open.arrange();
    open.dedup_by_key(|(class, _)| *class);
    let moves = if open.is_empty() { other_forms(selection, logged) } else { vec![open] };
    let Some(loss) = moves.iter().filter_map(|picks| extractor.loss_of(picks)).min() else {
        return Outcome::Circular;
    };
    match u64::try_from(loss.picoseconds) {
        _ if loss.forced > 0 => Outcome::Overruled,
        Ok(by_picoseconds) if loss.forced == 0 => Outcome::Costlier { by_picoseconds },
        _ => Outcome::Abandoned,
    }
}

/// A replacement that is a value which was there brings all of that value's forms.
fn other_forms(selection: &Selection<'_>, logged: &Logged) -> Vec<Vec<Pick>> {
    let roots = logged.roots.iter().map(|(root, _)| selection.position(*root));
    let forms =
        roots.flat_map(|root| (0..selection.classes[root].alternatives.len()).map(move |form| (root, form)));
    forms.filter(|&pick| selection.is_open(pick)).map(|pick| vec![pick]).collect()
}
