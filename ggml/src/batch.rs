//! Estimates how many tokens a node works on.
//!
//! A node's own shape does not tell: one token with 32 heads has 32 rows, and a transposed cache
//! takes a row for each number. So the estimate is the least along the path that the data came by.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi;
use crate::tensor::Tensor;

/// How many nodes to look back. A projection is never so far away.
const DEPTH: usize = 16;

/// Keeps small batches with ggml.
#[derive(Default)]
pub struct Threshold {
    pub tokens: usize,
    /// Whether the first question came before the first back end. llama.cpp asks so early only about
    /// the weights of layers that it gives to the device.
    has_layers: OnceLock<bool>,
    /// From the making of a back end until a graph has been placed, or a large batch seen.
    is_starting: AtomicBool,
}

impl Threshold {
    pub fn new(tokens: usize) -> Threshold {
        Threshold { tokens, ..Threshold::default() }
    }

    pub fn backend_made(&self) {
        self.is_starting.store(*self.has_layers.get_or_init(|| false), Relaxed);
    }

    pub fn graph_placed(&self) {
        self.is_starting.store(false, Relaxed);
    }

    pub fn admits(&self, node: Tensor<'_>) -> bool {
        self.has_layers.get_or_init(|| true);
        if batch(node) >= self.tokens {
            self.is_starting.store(false, Relaxed);
            return true;
        }
        // llama.cpp starts by placing a graph of one token, which it never runs. If attention
        // lands away from its layer, it turns flash attention off and copies its cache for every token.
        let reads_cache = || node.source(1).is_some_and(is_part_of_state);
        self.is_starting.load(Relaxed) && node.op() == "FLASH_ATTN_EXT" && reads_cache()
    }
}

fn batch(node: Tensor<'_>) -> usize {
    let is_matrix = |weights: Tensor<'_>| weights.shape()[..2] == [1, 1];
    let (mut least, mut next, mut has_product) = (usize::MAX, Some(node), false);
    for _ in 0..DEPTH {
        let Some(node) = next else { break };
        let [outer, middle, inner, _] = node.shape();
        has_product |= node.op() == "MUL_MAT";
        let (tokens, source) = match node.op() {
            "GET_ROWS" => return least.min(outer * middle * inner),
            "MUL_MAT" if node.source(0).is_some_and(is_matrix) => (outer * middle * inner, 1),
            "MUL_MAT" => (outer * inner, 1),
            "MUL_MAT_ID" => (outer * middle, 1),
            "ROPE" | "FLASH_ATTN_EXT" => (outer * middle, 0),
            // Its own shape is that of the whole destination.
            "SET_ROWS" => (node.source(0).map_or(0, |rows| rows.shape()[..3].iter().product()), 0),
            // The rows of a cache are no batch: one token can need them all.
            "VIEW" if !has_product && is_part_of_state(node) => return least.min(1),
            _ if node.is_passive() => (usize::MAX, 0),
            _ => (outer * middle * inner, 0),
        };
        (least, next) = (least.min(tokens), node.source(source));
    }
    least
}

/// Whether this is a view of memory that outlives the graph.
fn is_part_of_state(tensor: Tensor<'_>) -> bool {
    let root = tensor.root();
    root.id() != tensor.id() && root.op() == "NONE" && root.has_usage(abi::BACKEND_BUFFER_USAGE_ANY)
}
