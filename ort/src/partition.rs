//! Groups the claimed nodes into as few partitions as the others allow.
//!
//! Each node goes as late as it can. Work on weights and on shapes then stays with the node that needs it,
//! where the compiler sees a constant or a symbol, and not an input.
//!
//! Invariant: no path leaves a partition and comes back to it.

/// The nodes of each partition. Both are in an order in which they can run.
///
/// Nodes are numbered in such an order, and `readers` has for each those that read its outputs.
pub fn partition(readers: &[Vec<usize>], is_claimed: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    // How many partitions run after each node. One that is not claimed runs after that of its own number.
    let mut later = vec![0; readers.len()];
    let mut partitions: Vec<Vec<usize>> = Vec::new();
    for node in (0..readers.len()).rev() {
        let before = |&reader: &usize| later[reader] + usize::from(is_claimed(reader) && !is_claimed(node));
        later[node] = readers[node].iter().map(before).max().unwrap_or(0);
        if is_claimed(node) {
            partitions.resize(partitions.len().max(later[node] + 1), Vec::new());
            partitions[later[node]].push(node);
        }
    }
    partitions.reverse();
    partitions.iter_mut().for_each(|nodes| nodes.reverse());
    partitions
}

#[cfg(test)]
mod tests {
    #[track_caller]
    fn check(readers: &[&[usize]], left: &[usize], expected: &[&[usize]]) {
        let readers: Vec<Vec<usize>> = readers.iter().map(|readers| readers.to_vec()).collect();
        assert_eq!(super::partition(&readers, |node| !left.contains(&node)), expected);
    }

    #[test]
    fn a_node_that_is_left_splits_only_a_path_through_it() {
        check(&[&[1], &[2], &[]], &[1], &[&[0], &[2]]);
        check(&[&[1, 2], &[2], &[]], &[1], &[&[0], &[2]]);
        check(&[&[1, 2], &[], &[]], &[1], &[&[0, 2]]);
        check(&[&[2], &[2], &[]], &[1], &[&[0, 2]]);
        check(&[&[1], &[]], &[0, 1], &[]);
    }

    #[test]
    fn a_node_joins_its_first_reader() {
        check(&[&[3], &[2], &[3], &[]], &[2], &[&[1], &[0, 3]]);
    }
}
