// The main loop for convolutions whose groups are too small for a tile, such as depthwise ones. A thread has
// one vector of outputs in each of ROWS windows, and reads their input straight from memory.

#pragma once
#include "operands.cuh"
#include "tiles.cuh"

namespace products {

constexpr int DIRECT_THREADS = 128;

// ACROSS threads lie along the outputs. A vector's outputs are of one group, or else each is a group of one
// channel. The filters pass through shared memory TERMS terms at a time.
template <int ACROSS, int ROWS, bool SPANS_GROUPS, int TERMS, int UNROLLED_TERMS, class Input, class Filters, class Epilogue>
INLINE void convolve_directly(const Problem& problem, const Input& input, const Filters& filters, const Epilogue& epilogue) {
  using Lanes = typename Epilogue::Lanes;
  constexpr int COLUMNS = ACROSS * Lanes::COUNT, GAP = DIRECT_THREADS / ACROSS;
  __shared__ __align__(16) f32 weights[TERMS][COLUMNS];

  const i64 outputs = problem.batch * problem.n;
  u32 rest = blockIdx.x;
  const i64 first_column = peel(rest, ceil_div(outputs, COLUMNS)) * COLUMNS;
  const i64 first_row = i64(rest) * (GAP * ROWS) + threadIdx.x / ACROSS;
  const int place = threadIdx.x % ACROSS * Lanes::COUNT;
  // Threads past the end repeat the last vector's work, and drop it.
  const i64 column = minimum(first_column + place, outputs - Lanes::COUNT);
  const auto row = [&](int r) { return minimum(first_row + r * GAP, problem.m - 1); };
  typename Input::Line windows[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) windows[r] = input.line(u32(column) / u32(problem.n), row(r));
  follow_last_launch();

  f32 sums[ROWS][Lanes::COUNT] = {};
  NO_UNROLL for (int first_term = 0; first_term < problem.k; first_term += TERMS) {
    const int terms = minimum(problem.k - first_term, i64(TERMS));
    if (first_term > 0) __syncthreads();
    for (int at = threadIdx.x; at < terms * COLUMNS; at += DIRECT_THREADS) {
      const auto filter = filters.line(0, minimum(first_column + at % COLUMNS, outputs - 1));
      weights[at / COLUMNS][at % COLUMNS] = filters.value(filter, first_term + at / COLUMNS);
    }
    __syncthreads();

#pragma unroll UNROLLED_TERMS
    for (int t = 0; t < terms; t++) {
      const auto term = input.term(first_term + t);
      f32 weight[Lanes::COUNT];
      Lanes::template load<ALIGNED>(weight, &weights[t][place], ALL);
      UNROLL for (int r = 0; r < ROWS; r++) {
        using Read = Spread<SPANS_GROUPS ? Lanes::COUNT : 1, 1, 1>;
        using Piece = typename Read::template Piece<typename Input::Element>;
        Piece piece;
        piece.word = {};
        const auto* const first = input.address(windows[r], term);
        if (input.has(windows[r], term)) {
          if (!SPANS_GROUPS || input.channel_stride == 1) piece.word = *(const typename Piece::Type*)first;
          else UNROLL for (int l = 0; l < Piece::LANES; l++) piece.lanes[l] = first[l * input.channel_stride];
        }
        EACH sums[r][l] = fmaf(widen(piece.lanes[SPANS_GROUPS ? l : 0]), weight[l], sums[r][l]);
      }
    }
  }

  if (first_column + place >= outputs) return;
  typename Epilogue::Loaded loaded[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) loaded[r] = epilogue.load(row(r), column);
  UNROLL for (int r = 0; r < ROWS; r++) {
    if (first_row + r * GAP < problem.m) epilogue.finish(row(r), column, sums[r], loaded[r]);
  }
}

}  // namespace products
