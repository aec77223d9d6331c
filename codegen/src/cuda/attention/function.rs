//! Writes attention's functions. Each builds the `Problem` of `problem.cuh`, and hands it to a main loop.

use tensmith_ir::{DType, Dim, Layer, NanRows, Scalar};
use tensmith_schedule::{
    Attention, Contraction, Encoding, Gate, KeyBound, Load, Method, Schedule, Weighting,
};

use super::method::{Arithmetic, AttentionMethod, CHUNK_BYTES, Folding, MainLoop, WARPS};
use crate::cuda::fragment::{self, Along};
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{Call, div_ceil, scalar};

const WARP_THREADS: usize = 32;
/// A warpgroup that copies, and two that multiply.
const WARPGROUPS_THREADS: usize = 3 * 128;
/// `STORED_RUN` of `problem.cuh`.
const STORED_RUN: usize = 4;

/// The launches that do `contraction` by `method`, if that is one of this module's.
pub(in crate::cuda) fn call(
    schedule: &Schedule,
    contraction: &Contraction,
    method: &Method,
) -> Option<Vec<Call>> {
    let method: AttentionMethod = *method.downcast()?;
    let folding = Folding::of(&contraction.product)?;
    let attention = contraction.product.attention()?;
    let open = || Writer::open(schedule, contraction, attention, folding, method);

    let tile_keys = method.tile_keys();
    let products = match method.arithmetic {
        Arithmetic::Halves(dtype) => format!("attention::HalfProducts<{dtype}>"),
        Arithmetic::SplitTf32 => "attention::SplitProducts".into(),
        Arithmetic::Plain => "attention::PlainProducts".into(),
    };
    let tiles_per_head = div_ceil(folding.rows, method.block_rows());
    let grid = Grid {
        shared_bytes: method.shared_bytes(&folding),
        ..Grid::new(folding.heads * tiles_per_head * method.splits(&folding), WARPS * WARP_THREADS)
    };
    match method.main_loop {
        MainLoop::Warps { bands } => {
            let main_loop = format!("attend_by_warps<{products}, {bands}, {tile_keys}>(problem)");
            Some(vec![open().close("attention/warps.cuh", &main_loop, grid)])
        }
        MainLoop::Splits { .. } => {
            let with_parts = |main_loop: &str, grid: Grid| {
                let mut writer = open();
                let splits = writer.signature.size(method.splits(&folding));
                let scratch = contraction.scratch.map_or_else(
                    || "nullptr".into(),
                    |id| writer.signature.buffer(id, schedule.buffers[id.0].dtype, true),
                );
                writer.close(
                    "attention/split.cuh",
                    &format!("{main_loop}(problem, {splits}, {scratch})"),
                    grid,
                )
            };
            let mut calls = vec![with_parts(&format!("attend_in_splits<{products}, {tile_keys}>"), grid)];
            let merged_rows = method.merged_rows(&folding);
            if merged_rows != Dim::ZERO {
                calls.push(with_parts("merge_splits", Grid::new(merged_rows, WARPS * WARP_THREADS)));
            }
            Some(calls)
        }
        MainLoop::Warpgroups { blocks, in_pairs, .. } => {
            let half = contraction.product.left.encoding.name();
            let jobs = folding.heads * div_ceil(tiles_per_head, if in_pairs { 2 } else { 1 });
            let grid = Grid {
                blocks: jobs.minimum(i64::from(blocks)),
                block_threads: WARPGROUPS_THREADS,
                resident_blocks: 1,
                ..grid
            };
            let main_loop = format!("attend_by_warpgroups<{half}, {tile_keys}, {in_pairs}>(problem)");
            Some(vec![open().close("attention/warpgroups.cuh", &main_loop, grid)])
        }
    }
}

struct Writer {
    signature: Signature,
    text: String,
    /// The axes of the result but its columns: the batch, and then the queries.
    shape: Vec<Dim>,
}

impl Writer {
    /// Writes everything up to and including the declaration of `problem`.
    fn open(
        schedule: &Schedule,
        contraction: &Contraction,
        attention: &Attention,
        folding: Folding,
        method: AttentionMethod,
    ) -> Writer {
        let product = &contraction.product;
        let mut shape = product.result_shape();
        shape.pop();
        let mut writer = Writer { signature: Signature::default(), text: String::new(), shape };
        writer.line("follow_last_launch();");
        writer.place(folding.first_shared_axis);

        let query = writer.line_address(&product.left, writer.shape.len());
        writer.lambda("query_of", "u32 row", &query);
        writer.lines("keys_of", &product.right);
        writer.lines("values_of", &attention.values);
        let first = writer.bound(&attention.first_key, Dim::ZERO);
        let end = writer.bound(&attention.end_key, folding.keys);
        writer.lambda("bounds_of", "u32 row", &format!("attention::Bounds{{{first}, {end}}}"));
        let score = writer.score(schedule, attention, method.scored_run());
        let gate = writer.gate(attention);
        writer.store(schedule, contraction);
        let weighting = match attention.weighting {
            Weighting::Softmax => "SOFTMAX",
            Weighting::Exponential => "EXPONENTIAL",
            Weighting::LogTotal => "LOG_TOTAL",
        };

        let constants = format!(
            "attention::Constants<attention::{weighting}, {}, {}, {}, {}, {}, {}, {}>()",
            folding.depth,
            folding.width,
            folding.gate_depth,
            method.scored_run(),
            product.loads().all(is_aligned),
            attention.nan_rows != NanRows::Keep,
            attention.nan_rows == NanRows::Zero
        );
        let sizes = writer.signature.sizes(&[folding.heads, folding.rows, folding.keys]);
        let scale = scalar::constant(Scalar::from_f64(DType::F32, attention.scale.get()));
        writer.line(&format!("const attention::Problem problem({constants}, {sizes}, {scale},"));
        writer.line(&format!("    query_of, keys_of, values_of, bounds_of, {score}, {gate}, store);"));
        writer
    }

    fn close(mut self, header: &'static str, main_loop: &str, grid: Grid) -> Call {
        self.line(&format!("attention::{main_loop};"));
        self.signature.call(header, &self.text, grid)
    }

    fn line(&mut self, line: &str) {
        self.text += &format!("  {line}\n");
    }

    /// Declares `place`, which gives the counters of a head's row. The axes that share keys vary fastest,
    /// so that the rows of a tile have nearly the same bounds.
    fn place(&mut self, first_shared_axis: usize) {
        let queries = self.shape.len() - 1;
        let members: Vec<String> = (0..=queries).map(|axis| format!("c{axis}")).collect();
        self.line(&format!("struct Place {{ i64 {}; }};", members.join(", ")));
        self.line("const auto place = [=](u32 head, u32 row) {");
        self.line("  Place at;");
        for axis in (0..queries).rev() {
            let rest = if axis < first_shared_axis { "head" } else { "row" };
            let size = if self.shape[axis] == Dim::ZERO { Dim::ONE } else { self.shape[axis] };
            let digit = match axis {
                0 if first_shared_axis > 0 => rest.into(),
                _ => format!("peel({rest}, {})", self.signature.size(size)),
            };
            self.line(&format!("  at.c{axis} = {digit};"));
        }
        self.line(&format!("  at.c{queries} = row;"));
        self.line("  return at;");
        self.line("};");
    }

    /// Declares a function of a head and a row, whose `result` may use their counters.
    fn lambda(&mut self, name: &str, parameters: &str, result: &str) {
        self.line(&format!("const auto {name} = [=](u32 head, {parameters}) {{"));
        self.line("  const Place at = place(head, row);");
        self.line(&format!("  return {result};"));
        self.line("};");
    }

    /// The position that the first `axes` counters give in a layout, without its offset.
    fn position(&mut self, layout: &Layer, axes: usize) -> String {
        let terms = layout.strides[..axes].iter().enumerate();
        self.signature.sum(Dim::ZERO, terms.map(|(axis, &stride)| (format!("at.c{axis}"), stride)))
    }

    fn line_address(&mut self, load: &Load, axes: usize) -> String {
        format!("{} + ({})", self.signature.operand(load), self.position(&load.layout, axes))
    }

    /// Declares a function that gives a head's keys or values.
    fn lines(&mut self, name: &str, load: &Load) {
        let batch_axes = self.shape.len() - 1;
        let first = self.line_address(load, batch_axes);
        let stride = self.signature.size(load.layout.strides[batch_axes]);
        self.lambda(
            name,
            "u32 row = 0",
            &format!("attention::Lines<{}>{{{first}, {stride}}}", load.encoding.name()),
        );
    }

    fn bound(&mut self, bound: &KeyBound, open: Dim) -> String {
        match bound {
            KeyBound::Open => self.signature.size(open),
            KeyBound::Diagonal(offset) => {
                self.signature.sum(*offset, [(format!("at.c{}", self.shape.len() - 1), Dim::ONE)])
            }
            KeyBound::Stored(operand) => {
                let buffer = self.signature.buffer(operand.buffer, DType::I32, false);
                let offset = self.signature.size(operand.layout.offset);
                format!("{buffer}[{offset} + {}]", self.position(&operand.layout, self.shape.len()))
            }
        }
    }

    /// Declares the score kernel, and gives the expression for it.
    fn score(&mut self, schedule: &Schedule, attention: &Attention, run: usize) -> String {
        let Some(launch) = &attention.score else {
            // The exponential's factor takes in the scale, which must stay a positive and finite `f32`.
            let keeps_order = (1e-30..1e30).contains(&attention.scale.get());
            return if keeps_order { "attention::NoScore()" } else { "attention::PlainScore()" }.into();
        };
        self.text += &fragment::score(&mut self.signature, &schedule.kernels[launch.kernel.0], launch, run);
        let counters: String = (0..self.shape.len()).map(|axis| format!("at.c{axis}, ")).collect();
        self.lambda("load_score", "u32 row, int key", &format!("score.load({counters}key)"));
        self.lambda(
            "finish_score",
            &format!("u32 row, int key, f32 (&scores)[{run}], const Score::Loaded& loaded"),
            &format!("score.finish({counters}key, scores, loaded)"),
        );
        "attention::ScoreKernel(load_score, finish_score)".into()
    }

    /// Declares the parts of the gate, and gives the expression for it.
    fn gate(&mut self, attention: &Attention) -> &'static str {
        let Some(Gate { queries, keys, offsets }) = &attention.gate else { return "attention::NoGate()" };
        let rank = self.shape.len();
        let query = self.line_address(queries, rank);
        self.lambda("gate_query_of", "u32 row", &query);
        self.lines("gate_keys_of", keys);
        let buffer = self.signature.buffer(offsets.buffer, DType::F32, false);
        let along_keys =
            self.signature.sum(offsets.layout.offset, [("key".into(), offsets.layout.strides[rank])]);
        let offset = format!("{buffer}[{} + {along_keys}]", self.position(&offsets.layout, rank));
        self.lambda("gate_offset_of", "u32 row, int key", &offset);
        "attention::Gate(gate_query_of, gate_keys_of, gate_offset_of)"
    }

    /// Declares `store`, which runs the epilogue.
    fn store(&mut self, schedule: &Schedule, contraction: &Contraction) {
        let launch = &contraction.epilogue;
        let kernel = &schedule.kernels[launch.kernel.0];
        self.text += &fragment::epilogue(&mut self.signature, kernel, launch, Along::Columns, STORED_RUN);
        let rows_after = |axis: usize| (format!("at.c{axis}"), Dim::product(&self.shape[axis + 1..]));
        let row = self.signature.sum(Dim::ZERO, (0..self.shape.len()).map(rows_after));
        self.lambda(
            "store",
            &format!("u32 row, int column, const f32 (&results)[{STORED_RUN}]"),
            &format!("epilogue.finish({row}, column, results, epilogue.load({row}, column))"),
        );
    }
}

/// Whether every line starts at a multiple of a chunk. Blocks are read by the byte, wherever they lie.
fn is_aligned(load: &Load) -> bool {
    let Encoding::Plain(dtype) = load.encoding else { return true };
    let Layer { strides, offset, .. } = &load.layout;
    let mut starts = strides[..strides.len() - 1].iter().chain([offset]);
    starts.all(|start| start.exact_div(CHUNK_BYTES / dtype.size_bytes()).is_some())
}
