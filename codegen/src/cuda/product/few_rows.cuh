// The main loop for a few rows of `f32` by narrower weights, at any alignment and depth, where they cannot
// be streamed. They go from memory straight to registers.
// A warp has 8 rows and 4 columns, and its threads share out the depth.

#pragma once
#include "operands.cuh"
#include "tiles.cuh"

namespace products {

template <bool LEFT_IS_ALIGNED, class Right, class Epilogue>
INLINE void multiply_few_rows(const Problem& problem, const Matrices<f32>& left, const Right& right, const Epilogue& epilogue) {
  constexpr int ROWS = 8, COLUMNS = 4, TERMS = 4, WARPS = 4;
  const u32 lane = threadIdx.x % 32;
  u32 rest = blockIdx.x;
  const i64 row = peel(rest, ceil_div(problem.m, ROWS)) * ROWS;
  const i64 column = (i64(rest) * WARPS + threadIdx.x / 32) * COLUMNS;
  if (column >= problem.n) return;
  const int live_rows = minimum(problem.m - row, i64(ROWS));
  follow_last_launch();

  f32 sums[ROWS * COLUMNS] = {};
  _Pragma("unroll 2") for (u32 term = lane * TERMS; term < problem.k; term += 32 * TERMS) {
    const auto is_inside = [&](int e) { return problem.k % TERMS == 0 || term + e < problem.k; };
    f32 weights[COLUMNS][TERMS];
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      const auto line = right.line(0, minimum(column + c, problem.n - 1));
      // Written so, the compiler sees that the terms lie in one block.
      UNROLL for (int e = 0; e < TERMS; e++) weights[c][e] = is_inside(e) ? right.value(line, term / TERMS * TERMS | e) : 0;
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      if (r >= live_rows) break;
      const f32* const line = left.line(0, row + r);
      f32 x[TERMS];
      if (LEFT_IS_ALIGNED && problem.k % TERMS == 0) {
        Spread<TERMS, 1, 1>::load<ALIGNED>(x, line + term, ALL);
      } else {
        UNROLL for (int e = 0; e < TERMS; e++) x[e] = is_inside(e) ? left.value(line, term + e) : 0;
      }
      UNROLL for (int e = 0; e < TERMS; e++) {
        UNROLL for (int c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] = fmaf(x[e], weights[c][e], sums[r * COLUMNS + c]);
      }
    }
  }

  // Each round halves the sums that a thread keeps, until it has the whole of the one with its number.
  UNROLL for (int half = 16; half > 0; half /= 2) {
    UNROLL for (int e = 0; e < 16; e++) {
      if (e >= half) break;
      const f32 low = sums[e], high = sums[e + half];
      sums[e] = (lane & half ? high : low) + exchange(~0u, lane & half ? low : high, half);
    }
  }
  const i64 own_row = row + lane / COLUMNS;
  const i64 own_column = column + lane % COLUMNS;
  if (own_row < problem.m && own_column < problem.n) {
    const f32 sum[1] = {sums[0]};
    epilogue.finish(own_row, own_column, sum, epilogue.load(own_row, own_column));
  }
}

}  // namespace products
