//! Cuts an epilogue in two at its first rounding, for the main loop of `relayed.cuh`.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Analysis, InstrKind, Reg, Store};

use super::Job;
use super::problem::Problem;
use super::results::lanes;
use crate::cuda::fragment::{self, Along};
use crate::cuda::signature::Signature;

/// A consumer holds the head's loads for two columns in registers while it multiplies.
const MOST_HEAD_LOADS: usize = 4;
/// Shared memory for those of both consumers, on the widest tile.
pub(super) const HEAD_BYTES: usize = 2 * 256 * MOST_HEAD_LOADS * size_of::<f32>();
/// The finisher has too few threads for shorter vectors.
const FEWEST_LANES: usize = 4;

/// A rounding to the operands' dtype, by way of which alone the sums reach the stores. What comes before it is the *head*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rounding {
    unrounded: Reg,
    rounded: Reg,
}

impl Rounding {
    /// The first one, if its head does the same in each row, and the results are stored along their rows.
    pub fn of(problem: &Problem<'_>, epilogue: &Kernel) -> Option<Rounding> {
        let (body, facts) = (&epilogue.body, Analysis::new(epilogue));
        let has_sums = |values: &[Reg]| values.iter().any(|value| body[value.0].kind == InstrKind::Tile);
        let as_rounding = |position: usize| match body[position].kind {
            InstrKind::Cast(x) if (body[x.0].dtype, body[position].dtype) == (DType::F32, problem.dtype) => {
                Some((Rounding { unrounded: x, rounded: Reg(position) }, facts.needed([x], &|_| false)))
            }
            _ => None,
        };
        let (rounding, head) = (0..body.len()).filter_map(as_rounding).find(|(_, head)| has_sums(head))?;
        let stored = epilogue.stores.iter().flat_map(Store::operands);
        let rest = facts.needed(stored, &|value| value == rounding.rounded);

        // The loops over the rows of one product, or over all rows where those are merged with the batch.
        let columns = epilogue.parallel.len() - 1;
        let are_rows = |&first: &usize| Dim::product(&epilogue.parallel[first..columns]) == problem.m;
        let first_row_loop = (0..=columns).rfind(are_rows).unwrap_or(0);
        let suits_head = |value: &Reg| match &body[value.0].kind {
            InstrKind::Load(address) => {
                address.indirect.is_none()
                    && body[value.0].dtype.size_bytes() <= size_of::<f32>()
                    && address.affine.strides[first_row_loop..columns].iter().all(|&x| x == Dim::ZERO)
            }
            InstrKind::Index(_) => false,
            kind => !kind.is_check(),
        };
        let loads = head.iter().filter(|value| matches!(body[value.0].kind, InstrKind::Load(_))).count();
        let is_along_row = |store: &Store| store.address.affine.strides[columns] == Dim::ONE;
        let is_relayed = !has_sums(&rest)
            && !problem.is_grouped()
            && head.iter().all(suits_head)
            && lanes(epilogue, columns, &[]) >= FEWEST_LANES
            && loads <= MOST_HEAD_LOADS
            && epilogue.stores.iter().all(is_along_row);
        is_relayed.then_some(rounding)
    }

    /// Declares `head`, and the rest as `epilogue`.
    pub fn declare(self, job: &Job<'_>, signature: &mut Signature) -> String {
        let mut rest = job.epilogue.clone();
        rest.body[self.rounded.0].kind = InstrKind::Tile;
        let lanes = lanes(&rest, rest.parallel.len() - 1, &[]);
        fragment::head(signature, job.epilogue, job.launch, self.unrounded)
            + &fragment::epilogue_on(job.problem.dtype, signature, &rest, job.launch, Along::Columns, lanes)
    }
}
