//! Builds the loops over a box, and the sweeps inside them.
//!
//! Invariant: a sweep is cut into chunks counted from its own first lane.

use tensmith_ir::Dim;
use tensmith_schedule::kernel::Store;

use super::frame::{Frame, Span, TILE};
use super::lower::{Pass, Tiles};
use super::{Caching, Range, Stmt, Sweep, reduce, stage};
use crate::lane::{Bin, Id, Op, Storage, Ty, Val};

/// The most lanes that pass between stages at once, so that strips stay in the first cache.
const STRIP_LANES: usize = 256;
/// The most lanes that are summed in `f32` before their sum joins an `f64` total.
const SUM_LANES: usize = 2048;

/// An output of this many 32-bit elements would not stay in the caches, so it goes around them, which
/// saves reading it first. Its rows must be long enough to pay for a fence after each.
const UNCACHED_ELEMENTS: i64 = 8 << 20;
const UNCACHED_LANES: i64 = 4096;
const CACHE_LINE_BYTES: i64 = 64;

/// The statements that run the box of a call.
pub(super) fn whole_box(frame: &mut Frame) -> Vec<Stmt> {
    let rows = frame.rows.map(|rows| rows.run.counted_by(rows.counter));
    let run = match frame.lane_loop < frame.kernel.parallel.len() {
        _ if frame.kernel.serial.is_empty() => pointwise(frame),
        true => inside(rows, reduce::across_rows(frame)),
        false => inside(rows, reduce::along_rows(frame)),
    };
    let ([first_row, end_row], columns) = (frame.row_bounds(), frame.columns());
    let occupied = first_row.lt(end_row) & columns.start.lt(columns.end);
    vec![Stmt::If(occupied.id, inside(frame.rows.and_then(|rows| rows.runs), run))]
}

/// `body` in `loops`, which are given outermost first.
pub(super) fn inside(
    loops: impl IntoIterator<Item = Range, IntoIter: DoubleEndedIterator>,
    body: Vec<Stmt>,
) -> Vec<Stmt> {
    loops.into_iter().rfold(body, |body, range| vec![Stmt::Loop(range, body)])
}

/// One run of rows of a kernel with no serial loops.
fn pointwise(frame: &mut Frame) -> Vec<Stmt> {
    let mut pass = Pass::new(&vec![None; frame.kernel.body.len()]);
    let columns = frame.columns();
    let mut block_loops = Vec::new();
    if let Some(rows) = frame.rows {
        let [(down, rows), (across, columns)] = [rows.run.blocks(TILE.rows), columns.blocks(TILE.cols)];
        block_loops.extend(down.into_iter().chain(across));
        pass.tiles = Some(Tiles { rows, columns, before: Vec::new(), after: Vec::new() });
    }
    let stores: Vec<&Store> = frame.kernel.stores.iter().collect();
    let effects = pass.stores(frame, &stores, &mut |_, _, element, _| element);
    match (frame.rows, pass.tiles.filter(|tiles| tiles.before.len() + tiles.after.len() > 0)) {
        (Some(rows), Some(tiles)) => {
            let mut block: Vec<Stmt> = tiles.before.into_iter().map(Stmt::Transpose).collect();
            block.extend(sweep(frame, &[tiles.rows.counted_by(rows.counter)], tiles.columns, &effects));
            block.extend(tiles.after.into_iter().map(Stmt::Transpose));
            inside(block_loops, block)
        }
        (rows, _) => {
            let nest = Vec::from_iter(rows.map(|rows| rows.run.counted_by(rows.counter)));
            around_caches(frame, &nest, &effects).unwrap_or_else(|| sweep(frame, &nest, columns, &effects))
        }
    }
}

/// The sweeps of a kernel that writes one huge output, split where its first cache line starts.
fn around_caches<'p>(frame: &mut Frame<'p>, nest: &[Range], effects: &[Val<'p>]) -> Option<Vec<Stmt>> {
    let extents = &frame.kernel.parallel;
    let is_huge = Dim::product(extents).as_const()? >= UNCACHED_ELEMENTS
        && extents.last()?.as_const()? >= UNCACHED_LANES;
    let &[store] = effects else { return None };
    let node = frame.program.nodes()[store.id].clone();
    if !is_huge || !matches!(node.op, Op::Store(storage) if storage.bytes() == 4) {
        return None;
    }
    let columns = frame.columns();
    let first = Val { id: node.args[0], ..store } + columns.start * 4;
    let aligned = (columns.start + ((-first & (CACHE_LINE_BYTES - 1)) >> 2)).at_most(columns.end);
    let border = (first & 3).eq(0).select(aligned, columns.end);
    let Ok([Stmt::Sweep(head)]) =
        <[Stmt; 1]>::try_from(sweep(frame, &[], Span { end: border, ..columns }, effects))
    else {
        return None;
    };
    let mut rest = Sweep { start: border.id, end: columns.end.id, ..head.clone() };
    rest.stage.caching = Caching::Bypass;
    Some(inside(nest.to_vec(), vec![Stmt::Sweep(head), Stmt::Sweep(rest)]))
}

/// Runs `effects` for `lanes`, at each point of `nest`.
pub(super) fn sweep<'p>(
    frame: &mut Frame<'p>,
    nest: &[Range],
    lanes: Span<'p>,
    effects: &[Val<'p>],
) -> Vec<Stmt> {
    let effects: Vec<Id> = effects.iter().map(|effect| effect.id).collect();
    let nodes = frame.program.nodes();
    let groups = stage::divide(&nodes, &effects);
    let sums =
        effects.iter().any(|&id| matches!((nodes[id].op, nodes[id].ty), (Op::Fold(_, Bin::Add), Ty::F32)));
    let passed = stage::passed_on(&nodes, &groups);
    let types: Vec<Ty> = passed.iter().map(|&id| nodes[id].ty).collect();
    drop(nodes);

    let (chunks, lanes) = match groups.len() {
        2.. => lanes.blocks(STRIP_LANES),
        _ if sums => lanes.blocks(SUM_LANES),
        _ => (None, lanes),
    };
    let in_use = frame.strip_bytes;
    let strips = passed
        .into_iter()
        .zip(types)
        .map(|(id, ty)| (id, frame.strip(Storage::Whole(ty), lanes, 1).id))
        .collect();
    frame.strip_bytes = in_use;

    let nodes = frame.program.nodes();
    let sweep = |group, nest: &[Range]| {
        let stage = stage::extract(&nodes, group, &strips);
        Stmt::Sweep(Sweep {
            nest: nest.to_vec(),
            start: lanes.start.id,
            end: lanes.end.id,
            longest: lanes.longest,
            stage,
        })
    };
    match (&groups[..], chunks) {
        ([only], None) => vec![sweep(only, nest)],
        _ => {
            inside(nest.iter().copied().chain(chunks), groups.iter().map(|group| sweep(group, &[])).collect())
        }
    }
}
