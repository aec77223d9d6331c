//! Writes the launch of `unpadded.cuh`, which follows the main loop of a convolution that skips its padding.

use super::{Job, operands};
use crate::cuda::Call;
use crate::cuda::fragment::Along;
use crate::cuda::signature::{Grid, Signature};

const THREADS: usize = 128;

pub(super) fn call(job: &Job<'_>) -> Option<Call> {
    let problem = &job.problem;
    let mut signature = Signature::default();
    let mut body = problem.declare(&mut signature, 1);
    body += &operands::declare(&mut signature, problem)?;
    body += &job.declare_epilogue(&mut signature, Along::Columns, 1);
    body += "  redo_without_padding(problem, left, right, epilogue);\n";
    // With no rows, no main loop comes before.
    let blocks = problem.batch * problem.n * problem.m.minimum(1);
    Some(signature.call("unpadded.cuh", &body, Grid::new(blocks, THREADS)))
}
