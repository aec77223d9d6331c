// Takes the padding back out of a convolution that must skip it. The main loops multiply padding by the weights, which
// adds nothing unless a weight is not finite. A block looks at one output channel, and redoes it if it has such a weight.

#pragma once
#include "operands.cuh"
#include "tiles.cuh"

namespace products {

template <class Left, class Right, class Epilogue>
INLINE void redo_without_padding(const Problem& problem, const Left& left, const Right& right, const Epilogue& epilogue) {
  u32 group = blockIdx.x;
  const i64 column = peel(group, problem.n);
  const auto weights = right.line(group, column);

  // The launch before is the main loop. It has waited for the weights and only reads them, so this need not wait yet.
  f32 zero = 0;
  _Pragma("unroll 4") for (i64 term = threadIdx.x; term < problem.k; term += blockDim.x) zero = fmaf(right.value(weights, term), 0, zero);
  const bool are_finite = __syncthreads_and(zero == 0);
  follow_last_launch();
  if (are_finite) return;

  const i64 result_column = problem.result_column(group, column);
  NO_UNROLL for (i64 row = threadIdx.x; row < problem.m; row += blockDim.x) {
    const auto window = left.line(group, row);
    f32 sum[1] = {};
    NO_UNROLL for (i64 term = 0; term < problem.k && sum[0] == sum[0]; term++) {
      const auto tap = left.term(term);
      if (left.has(window, tap)) sum[0] = fmaf(left.value(window, tap), right.value(weights, term), sum[0]);
    }
    epilogue.finish(row, result_column, sum, epilogue.load(row, result_column));
  }
}

}  // namespace products
