//! Reads one of ggml's graphs, and tells which results anything else will read.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::abi;
use crate::host::Host;
use crate::tensor::Tensor;

/// Consecutive nodes, which may be a part of a larger graph.
pub struct Graph<'a> {
    raw: &'a abi::Graph,
    pub nodes: Vec<Tensor<'a>>,
}

impl<'a> Graph<'a> {
    /// # Safety
    /// `raw` is a graph of `host`, and during `'a` nobody else touches it or its tensors' memory.
    pub unsafe fn new(raw: &'a abi::Graph, host: &'a Host) -> Graph<'a> {
        // SAFETY: the graph has so many nodes.
        let node = |index: i32| unsafe { Tensor::new(*raw.nodes.offset(index as isize), host) };
        Graph { raw, nodes: (0..raw.n_nodes).filter_map(node).collect() }
    }

    /// The [ids](Tensor::id) of the results that only the nodes in `range` read. They need no memory.
    pub fn temporaries(&self, range: Range<usize>) -> HashSet<usize> {
        let nodes = &self.nodes[range];
        let mut uses_inside: HashMap<usize, i32> = HashMap::new();
        for source in nodes.iter().flat_map(|&node| sources(node)) {
            *uses_inside.entry(source.id()).or_default() += 1;
        }
        // Outside the allocator's buffers each tensor has memory of its own, which anyone may read.
        let recycled = nodes.iter().filter(|node| node.has_usage(abi::BACKEND_BUFFER_USAGE_COMPUTE));
        let mut temporaries: HashSet<usize> = recycled.map(|node| node.id()).collect();
        for &node in nodes {
            // A cast lists itself as its destination.
            let own = sources(node).filter(|source| source.id() == node.id()).count() as i32;
            let inside = uses_inside.get(&node.id()).copied().unwrap_or(0);
            if inside == own || self.uses(node) != Some(inside) || node.has_flag(abi::TENSOR_FLAG_OUTPUT) {
                temporaries.remove(&node.root().id());
            }
        }
        // A callback such as that of llama-imatrix stops the graph at a product to look at its operands.
        for operand in self
            .nodes
            .last()
            .filter(|last| last.op() == "MUL_MAT")
            .into_iter()
            .flat_map(|&last| sources(last))
        {
            temporaries.remove(&operand.root().id());
        }
        temporaries
    }

    /// How many operands of the whole graph are this tensor, if ggml counted.
    fn uses(&self, tensor: Tensor<'_>) -> Option<i32> {
        let abi::HashSet { size, used, keys } = self.raw.visited_hash_set;
        if size == 0 || self.raw.use_counts.is_null() {
            return None;
        }
        let first = (tensor.id() >> 4) % size;
        // SAFETY: the three arrays have `size` slots, and those marked as used are initialized.
        unsafe {
            let mut slots =
                (first..size).chain(0..first).take_while(|slot| *used.add(slot / 32) >> (slot % 32) & 1 == 1);
            slots
                .find(|&slot| (*keys.add(slot)).addr() == tensor.id())
                .map(|slot| *self.raw.use_counts.add(slot))
        }
    }
}

fn sources(node: Tensor<'_>) -> impl Iterator<Item = Tensor<'_>> {
    (0..abi::MAX_SRC).filter_map(move |position| node.source(position))
}
