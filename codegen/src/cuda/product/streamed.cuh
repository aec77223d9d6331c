// The main loop for a few rows, where all that counts is to keep memory busy with the right operand.
//
// A block copies all of its few columns to shared memory at once. Constant ones it asks for while the launches
// before it still run. Its warps lie WARPS_DEEP along the depth, and each takes ROWS by COLUMNS sums at a time.
// A row of ROUNDED_TERMS, if that is not 0, is first rounded for integer products.

#pragma once
#include "hopper.cuh"
#include "integers.cuh"
#include "operands.cuh"
#include "pieces.cuh"
#include "tensor_cores.cuh"
#include "tiles.cuh"

namespace products {

constexpr int STREAMED_WARPS = 8;

// Starts to copy the first `bytes` of a block's MOST_BYTES. They are an even number.
template <u32 MOST_BYTES> INLINE void fetch_lines(u8* lines, const u8* source, u32 bytes, hopper::Barrier& done) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x == 0) {
    done.init(1);
    hopper::publish_barriers();
    done.arrive_and_expect(bytes / 16 * 16);
    hopper::copy_once(lines, source, bytes / 16 * 16, done);
  }
#else
  constexpr u32 ROUND_BYTES = 16 * 32 * STREAMED_WARPS;
  const u32 own = 16 * (threadIdx.x % (32 * STREAMED_WARPS));
  UNROLL for (u32 first = 0; first < MOST_BYTES; first += ROUND_BYTES) {
    if (first + ROUND_BYTES > bytes && first + own + 16 > bytes) break;
    ampere::copy_async(lines + own + first, source + own + first, 16);
  }
  ampere::commit_copies();
#endif
  // A copy of 16 bytes would reach past the end of the operand.
  const u32 in_tail = bytes / 16 * 16 + 2 * threadIdx.x;
  if (in_tail < bytes) *(u16*)(lines + in_tail) = *(const u16*)(source + in_tail);
}

// Waits for the lines, and for the block's other threads.
INLINE void wait_for_lines(hopper::Barrier& done) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __syncthreads();
  done.wait(0);
#else
  ampere::wait_for_copies<0>();
  __syncthreads();
#endif
}

// Adds up each of COUNT sums across a warp. A thread ends with the one whose number is its own, over 32 / COUNT.
template <int COUNT> INLINE f32 share_out_totals(f32 (&sums)[COUNT]) {
  UNROLL for (int round = 0; round < 5; round++) {
    const int distance = 16 >> round, kept = COUNT / 2 >> round;
    const bool is_upper = threadIdx.x & distance;
    if (kept == 0) sums[0] += exchange(~0u, sums[0], distance);
    UNROLL for (int e = 0; e < COUNT / 2; e++) {
      if (e >= kept) break;
      const f32 low = sums[e], high = sums[e + kept];
      sums[e] = (is_upper ? high : low) + exchange(~0u, is_upper ? low : high, distance);
    }
  }
  return sums[0];
}

// Adds one piece of each of a warp's columns, times the same terms of each of its rows.
template <int COLUMNS, int LINE_BYTES, class T, int ROWS, class Left>
INLINE void add_pieces(f32 (&sums)[ROWS * COLUMNS], const Left* const (&rows)[ROWS], const u8* columns, u32 index) {
  f32 x[ROWS][PIECE_TERMS];
  UNROLL for (int r = 0; r < ROWS; r++) load_beside<T>(x[r], rows[r], index);
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    const Piece<T> piece((const T*)(columns + c * LINE_BYTES), index);
    UNROLL for (int r = 0; r < ROWS; r++) {
      f32& sum = sums[r * COLUMNS + c];
      f32 part = fmaf(x[r][0], piece.terms[0], piece.IS_SCALED ? -0.0f : sum);
      UNROLL for (int e = 1; e < PIECE_TERMS; e++) part = fmaf(x[r][e], piece.terms[e], part);
      sum = piece.IS_SCALED ? fmaf(part, piece.scale, sum) : part;
    }
  }
}

template <int ROWS, int COLUMNS, int WARPS_DEEP, int LINE_BYTES, int ROUNDED_TERMS, bool IS_CONSTANT, class Left, class T, class Epilogue>
INLINE void multiply_streamed(const Problem& problem, const Matrices<Left>& left, const Matrices<T>& right, const Epilogue& epilogue) {
  constexpr int SUMS = ROWS * COLUMNS;
  constexpr int WARPS_ACROSS = STREAMED_WARPS / WARPS_DEEP, BLOCK_COLUMNS = WARPS_ACROSS * COLUMNS;
  u8* const lines = (u8*)shared_words;
  RoundedPair* const pairs = (RoundedPair*)(lines + BLOCK_COLUMNS * LINE_BYTES);
  auto& totals = *(f32(*)[WARPS_DEEP][WARPS_ACROSS * SUMS])(pairs + ROUNDED_TERMS / PAIR_TERMS);
  auto& fetched = *(hopper::Barrier*)(&totals + 1);
  const i64 first_column = i64(blockIdx.x) * BLOCK_COLUMNS;
  const int live_columns = problem.n % BLOCK_COLUMNS == 0 ? BLOCK_COLUMNS : minimum(problem.n - first_column, i64(BLOCK_COLUMNS));

  if (!IS_CONSTANT) follow_last_launch();
  fetch_lines<BLOCK_COLUMNS * LINE_BYTES>(lines, (const u8*)right.data + first_column * LINE_BYTES, live_columns * LINE_BYTES, fetched);
  if (IS_CONSTANT) follow_last_launch();

  const u32 lane = threadIdx.x % 32, down = threadIdx.x / 32 % WARPS_DEEP, across = threadIdx.x / 32 / WARPS_DEEP;
  // Each of the first threads finishes one of the block's sums.
  const u32 own = threadIdx.x % (WARPS_ACROSS * SUMS);
  const int own_row = own % SUMS / COLUMNS, own_column = own / SUMS * COLUMNS + own % COLUMNS;
  const u32 steps = problem.k / (ROUNDED_TERMS ? PAIR_TERMS : PIECE_TERMS);
  const u8* const columns = lines + across * COLUMNS * LINE_BYTES;
  NO_UNROLL for (i64 row = 0; row < problem.m; row += ROWS) {
    const bool finishes = threadIdx.x == own && row + own_row < problem.m && own_column < live_columns;
    typename Epilogue::Loaded loaded;
    if (finishes) loaded = epilogue.load(row + own_row, first_column + own_column);
    const Left* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = left.line(0, r == 0 ? row : minimum(row + r, problem.m - 1));
    if constexpr (ROUNDED_TERMS) round_row<ROUNDED_TERMS, 32 * STREAMED_WARPS>(pairs, rows[0]);
    // The columns have come, and the last rows' totals have been read.
    wait_for_lines(fetched);

    f32 sums[SUMS] = {};
    #pragma unroll (ROWS == 1 && !ROUNDED_TERMS ? 4 : 1)
    for (u32 first = 0; first < steps; first += 32 * WARPS_DEEP) {
      const u32 index = first + 32 * down + lane;
      if (steps % (32 * WARPS_DEEP) == 0 || index < steps) {
        if constexpr (ROUNDED_TERMS) add_pairs<COLUMNS, LINE_BYTES, T>(sums, pairs, columns, index);
        else add_pieces<COLUMNS, LINE_BYTES, T>(sums, rows, columns, index);
      }
    }
    const f32 total = share_out_totals(sums);
    if (lane % (32 / SUMS) == 0) totals[down][across * SUMS + lane / (32 / SUMS)] = total;
    __syncthreads();

    if (finishes) {
      f32 sum[1] = {totals[0][own]};
      UNROLL for (int part = 1; part < WARPS_DEEP; part++) sum[0] += totals[part][own];
      epilogue.finish(row + own_row, first_column + own_column, sum, loaded);
    }
  }
}

}  // namespace products
