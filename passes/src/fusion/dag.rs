//! The groups, and which reads from which.
//!
//! Invariant: there is no cycle, as long as [`Dag::leads_to`] is asked before each edge that might close one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashSet;

use super::Group;

/// Counts the groups in the order of their creation.
pub(super) type GroupIndex = usize;

#[derive(Default)]
pub(super) struct Dag {
    groups: Vec<Group>,
    /// By group, with repeats.
    readers: Vec<Vec<GroupIndex>>,
}

impl Dag {
    pub fn len(&self) -> usize {
        self.groups.len()
    }

    pub fn add(&mut self, group: Group) -> GroupIndex {
        self.groups.push(group);
        self.readers.push(Vec::new());
        self.groups.len() - 1
    }

    pub fn add_edge(&mut self, source: GroupIndex, reader: GroupIndex) {
        self.readers[source].push(reader);
    }

    /// Whether a group that `is_wanted` reads `source`, directly or through others.
    pub fn leads_to(&self, source: GroupIndex, is_wanted: &dyn Fn(GroupIndex) -> bool) -> bool {
        let mut seen = FxHashSet::default();
        let mut pending = self.readers[source].clone();
        while let Some(group) = pending.pop() {
            if seen.insert(group) {
                if is_wanted(group) {
                    return true;
                }
                pending.extend_from_slice(&self.readers[group]);
            }
        }
        false
    }

    /// The topological order that is closest to the order of creation, and so to the user's.
    pub fn in_order(self) -> Vec<Group> {
        let mut waiting = vec![0usize; self.len()];
        for &reader in self.readers.iter().flatten() {
            waiting[reader] += 1;
        }
        let mut ready: BinaryHeap<_> =
            (0..self.len()).filter(|&group| waiting[group] == 0).map(Reverse).collect();
        let mut groups: Vec<Option<Group>> = self.groups.into_iter().map(Some).collect();
        let mut order = Vec::with_capacity(groups.len());
        while let Some(Reverse(group)) = ready.pop() {
            order.extend(groups[group].take());
            for &reader in &self.readers[group] {
                waiting[reader] -= 1;
                if waiting[reader] == 0 {
                    ready.push(Reverse(reader));
                }
            }
        }
        order
    }
}

impl Index<GroupIndex> for Dag {
    type Output = Group;
    fn index(&self, group: GroupIndex) -> &Group {
        &self.groups[group]
    }
}

impl IndexMut<GroupIndex> for Dag {
    fn index_mut(&mut self, group: GroupIndex) -> &mut Group {
        &mut self.groups[group]
    }
}
