//! Finds the other roots of a pattern by walking up from a tensor that they share.

use egg::Id;
use rustc_hash::FxHashSet;
use tensmith_ir::{Arrange, Op};

use super::{Matcher, may_match};
use crate::Pattern;

/// How many candidates on each side of the first root, in the order of the program, are tried. A
/// value with hundreds of readers would otherwise be joined in every combination.
const REACH: usize = 3;

impl Matcher<'_> {
    /// The values of the program near `first` that `pattern` may match, `depth` ops above `shared`.
    pub(super) fn siblings(&mut self, pattern: &Pattern, shared: Id, depth: usize, first: Id) -> Vec<Id> {
        let forms = self.forms;
        let position = |class: &Id| forms.values(*class).first().copied();
        let all = self.siblings.entry((shared, pattern)).or_insert_with(|| {
            let (mut pending, mut seen, mut found) = (vec![(shared, 0)], FxHashSet::default(), Vec::new());
            while let Some((class, height)) = pending.pop() {
                for (parent, form) in forms.parents(class) {
                    let height = height + usize::from(!matches!(forms.op(form), Op::View(_)));
                    if height == depth && position(&parent).is_some() && may_match(pattern, forms.op(form)) {
                        found.push(parent);
                    }
                    if height <= depth && seen.insert((parent, height)) {
                        pending.push((parent, height));
                    }
                }
            }
            found.arrange_by_key(position);
            found.dedup();
            found
        });
        let middle = all.partition_point(|class| position(class) < position(&first));
        all[middle.saturating_sub(REACH)..all.len().min(middle + REACH + 1)].to_vec()
    }
}
