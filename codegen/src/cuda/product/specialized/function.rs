//! Writes the launches of a [`Specialized`] method.

use tensmith_ir::Dim;

use super::{BLOCK_LINES, Consumers, ELEMENT_BYTES, STEP_DEPTH, Specialized, is_by_term};
use crate::cuda::product::Job;
use crate::cuda::product::operands::Axis;
use crate::cuda::product::problem::Problem;
use crate::cuda::product::relayed::Rounding;
use crate::cuda::product::tma::{self, Source};
use crate::cuda::signature::{Grid, Signature};
use crate::cuda::{Call, div_ceil};

const WARPGROUP_THREADS: usize = 128;

impl Specialized {
    pub(in crate::cuda::product) fn calls(&self, job: &Job<'_>) -> Option<Vec<Call>> {
        let problem = &job.problem;
        let mut calls = Vec::new();
        let mut sources = [Source::of(problem, 0)?, Source::of(problem, 1)?];
        let mut offset = self.packs_at;
        for (source, _) in sources.iter_mut().zip(self.packs).filter(|&(_, packs)| packs) {
            let (call, packed) = source.pack(job.contraction.scratch?, offset);
            calls.push(call);
            offset = offset + source.packed_len();
            *source = packed;
        }

        let mut signature = Signature::default();
        let mut body = problem.declare_padded(&mut signature, self.parts, self.depth(problem));
        body += &self.declare_operands(&mut signature, problem, &sources)?;
        body += &match self.consumers {
            Consumers::Relayed => Rounding::of(problem, job.epilogue)?.declare(job, &mut signature),
            _ => job.declare_tile_epilogue(&mut signature, self.parts)?,
        };
        let is_right_ready = signature.is_ready(sources[1].buffer);
        let Specialized { rows, columns, stages, .. } = *self;
        let (name, consumers, fragments) = match self.consumers {
            Consumers::Cooperative => ("specialized", " COOPERATIVE,", "epilogue"),
            Consumers::PingPong => ("specialized", " PING_PONG,", "epilogue"),
            Consumers::Relayed => ("relayed", "", "head, epilogue"),
        };
        let multicast =
            self.multicast.map_or("NO_MULTICAST", |position| ["MULTICAST_LEFT", "MULTICAST_RIGHT"][position]);
        let shared_bytes = stages * (rows + columns) * STEP_DEPTH * ELEMENT_BYTES
            + self.consumers.other_bytes(rows, columns);
        body += &format!(
            "  multiply_{name}<{}, {rows}, {columns},{consumers} {multicast}, {stages}, {shared_bytes}>(\
             problem, left, right, {fragments}, {is_right_ready});\n",
            problem.dtype
        );

        let (rows, columns) = self.cluster_tile();
        let cluster_blocks = self.cluster_blocks();
        let clusters =
            (problem.tiles(rows, columns) * self.parts).minimum(self.multiprocessors / cluster_blocks);
        let blocks = clusters * cluster_blocks;
        let threads = self.consumers.warpgroups() * WARPGROUP_THREADS;
        let grid = Grid { shared_bytes, cluster_blocks, resident_blocks: 1, ..Grid::new(blocks, threads) };
        let header = if self.consumers == Consumers::Relayed { "relayed.cuh" } else { "specialized.cuh" };
        calls.push(signature.call(header, &body, grid));
        calls.extend(job.join(self.parts));
        Some(calls)
    }

    /// The boxes that one tap of a convolution takes.
    fn tap_boxes(&self, problem: &Problem<'_>) -> Dim {
        div_ceil(problem.product.right.size_from_end(1), self.box_depth)
    }

    /// The number of terms, with those that pad a convolution's boxes.
    fn depth(&self, problem: &Problem<'_>) -> Dim {
        let filter = &problem.product.right.layout.shape;
        match problem.windows {
            Some(_) => Dim::product(&filter[1..filter.len() - 1]) * self.tap_boxes(problem) * self.box_depth,
            None => problem.k,
        }
    }

    /// Declares `left` and `right`.
    fn declare_operands(
        &self,
        signature: &mut Signature,
        problem: &Problem<'_>,
        sources: &[Source; 2],
    ) -> Option<String> {
        let Some(windows) = problem.windows else {
            let mut text = String::new();
            for (position, name) in ["left", "right"].into_iter().enumerate() {
                let is_by_term = is_by_term(problem, position);
                let lines = self.fetched_lines(position);
                let box_shape =
                    if is_by_term { [BLOCK_LINES, STEP_DEPTH, 1] } else { [STEP_DEPTH, lines, 1] };
                let map = signature.tensor_map(sources[position].map(&box_shape, None));
                let stride = signature.size(problem.matrices(position)?.stride);
                text += &format!("  const MappedMatrices<{is_by_term}> {name}{{{map}, {stride} == 0}};\n");
            }
            return Some(text);
        };

        let axes = Axis::all(problem, windows);
        let depth = self.box_depth;
        let patches = signature.tensor_map(sources[0].map(&[depth, self.rows], Some(tma::im2col(&axes)?)));
        let filters = signature.tensor_map(sources[1].map(&[depth, 1, self.fetched_lines(1)], None));
        let images = problem.product.left.layout.shape[0];
        let sizes =
            signature.sizes(&[images, problem.product.right.size_from_end(1), self.tap_boxes(problem)]);
        let mut text =
            format!("  const MappedPatches<{depth}, {}> left{{{patches}, {sizes}, {{\n", axes.len());
        for axis in axes {
            text += &format!("      {{{}}},\n", signature.sizes(&axis.movement()));
        }
        let sizes = signature.sizes(&[problem.n, self.tap_boxes(problem)]);
        Some(format!("{text}  }}}};\n  const MappedFilters<{depth}> right{{{filters}, {sizes}}};\n"))
    }
}
