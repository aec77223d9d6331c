//! Writes the launches of `sort.cuh`: one that sorts tiles, and a pass of merging for as long as a row may
//! have several runs. A pass that a row's length does not need has no blocks.

use tensmith_ir::{DType, Dim, SortOrder};
use tensmith_schedule::{BufferId, Operand, Schedule};

use super::signature::{Grid, Signature};
use super::{Call, div_ceil};

// These are the header's.
const BLOCK_THREADS: usize = 512;
const THREAD_ITEMS: usize = 8;
const TILE_ITEMS: usize = BLOCK_THREADS * THREAD_ITEMS;
const WAYS: usize = 4;
/// Positions have 32 bits.
const LONGEST_ROW: i64 = u32::MAX as i64;

/// Room for the items of rows of several tiles: twice, if they take more than one pass.
pub(super) fn scratch_bytes(shape: &[Dim], dtype: DType) -> Dim {
    let length = shape[shape.len() - 1];
    let copies = exceeds(length, TILE_ITEMS) + exceeds(length, TILE_ITEMS * WAYS);
    Dim::product(shape) * copies * item_bytes(dtype)
}

/// The launches that write to `indices` the first `count` of the order of each row of `keys`.
pub(super) fn calls(
    schedule: &Schedule,
    keys: &Operand,
    order: SortOrder,
    indices: &Operand,
    count: Dim,
    scratch: Option<BufferId>,
) -> Vec<Call> {
    let dtype = schedule.buffers[keys.buffer.0].dtype;
    let (&length, outer) = keys.layout.shape.split_last().expect("a sort has an axis");
    let rows = Dim::product(outer);
    let bits = if dtype.size_bytes() == 8 { "u64" } else { "u32" };
    let open = |size: Dim| {
        let mut signature = Signature::default();
        let index = element(&mut signature, indices, DType::I64, true);
        let body = format!(
            "  follow_last_launch();\n  const auto index_at = [=](u64 row, i64 at) -> i64& {{\n{}    return {};\n  }};\n",
            index.counters, index.access
        );
        let sizes = signature.sizes(&[rows, length, count, size]);
        let scratch = scratch.map_or_else(|| "nullptr".into(), |id| signature.buffer(id, DType::U8, true));
        (signature, body, format!("{sizes}, {scratch}"))
    };

    let team = div_ceil(length, THREAD_ITEMS).minimum(Dim::from(BLOCK_THREADS)).maximum(1);
    let (mut signature, mut body, arguments) = open(team);
    let Element { counters, access } = element(&mut signature, keys, dtype, false);
    let key = if dtype == DType::Bool { format!("{access} != 0") } else { access };
    let reversal = if order == SortOrder::Descending { "~" } else { "" };
    body += &format!("  const auto key_at = [=](u64 row, i64 at) {{\n{counters}");
    body += &format!("    return {reversal}sorting::ordered({key});\n  }};\n");
    body += &format!("  sorting::sort_tiles<{bits}>({arguments}, key_at, index_at);\n");
    let tiles = rows * div_ceil(length, TILE_ITEMS);
    let grid = Grid {
        shared_bytes: (TILE_ITEMS + BLOCK_THREADS) * item_bytes(dtype),
        ..Grid::new(tiles.ceil_div(Dim::from(BLOCK_THREADS).floor_div(team)), BLOCK_THREADS)
    };
    let mut calls = vec![signature.call("sort.cuh", &body, grid)];

    let mut run = TILE_ITEMS;
    while (run as i64) < LONGEST_ROW && exceeds(length, run) != Dim::ZERO {
        // This is `run` whenever the pass has blocks. As a size that varies, it lets passes share a function.
        let (signature, mut body, arguments) = open(length.minimum(Dim::from(run)));
        body += &format!("  sorting::merge_runs<{bits}>({arguments}, index_at);\n");
        let items = (div_ceil(length, run) * count.minimum(Dim::from(run))).minimum(length);
        let blocks = rows * div_ceil(items, BLOCK_THREADS) * exceeds(length, run);
        calls.push(signature.call("sort.cuh", &body, Grid::new(blocks, BLOCK_THREADS)));
        run *= WAYS;
    }
    calls
}

/// 1 if `length` is more than `limit`, and otherwise 0.
fn exceeds(length: Dim, limit: usize) -> Dim {
    (length - Dim::from(limit)).minimum(1).maximum(0)
}

/// A key and its position, each as wide as the key but at least 32 bits.
fn item_bytes(dtype: DType) -> usize {
    2 * dtype.size_bytes().max(4)
}

/// The element `at` of `row`, and the statements that must come before it.
struct Element {
    counters: String,
    access: String,
}

fn element(signature: &mut Signature, operand: &Operand, dtype: DType, is_written: bool) -> Element {
    let layout = &operand.layout;
    let last = layout.shape.len() - 1;
    let mut counters = String::new();
    for axis in (1..last).rev() {
        counters += &format!("    const i64 c{axis} = peel(row, {});\n", signature.size(layout.shape[axis]));
    }
    let counter = |axis: usize| match axis {
        _ if axis == last => "at".into(),
        0 => "i64(row)".into(),
        _ => format!("c{axis}"),
    };
    let position = signature.sum(layout.offset, (0..=last).map(|axis| (counter(axis), layout.strides[axis])));
    Element {
        counters,
        access: format!("{}[{position}]", signature.buffer(operand.buffer, dtype, is_written)),
    }
}
