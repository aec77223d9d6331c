// What tiled main loops share: which tile a block takes, and how its sums reach the epilogue.

#pragma once
#include "lanes.cuh"

namespace products {

INLINE i64 ceil_div(i64 count, i64 by) { return (count + by - 1) / by; }

// `batch` products of [m, k] by [k, n]. Their results lie under each other, or side by side if they are the
// groups of a convolution. The depth is cut into `splits` parts, whose results lie under each other too.
struct Problem {
  i64 batch, m, n, k;
  bool is_grouped;
  int splits;

  INLINE i64 result_row(u32 product, u32 split, i64 row) const { return is_grouped ? row : (split * batch + product) * m + row; }
  INLINE i64 result_column(u32 product, i64 column) const { return is_grouped ? product * n + column : column; }
  // Each part takes this many steps. The last ones may lie past the end.
  INLINE int steps(int depth) const { return ceil_div(ceil_div(k, depth), splits); }
};

struct Tile {
  u32 product, split;
  i64 row, column;
};

// Tiles that run at the same time lie in a band of this many, so that L2 serves most of their loads.
constexpr u32 BAND_TILES = 16;

template <int ROWS, int COLUMNS> struct Tiling {
  static INLINE u32 count(const Problem& problem) {
    return ceil_div(problem.m, ROWS) * ceil_div(problem.n, COLUMNS) * problem.batch * problem.splits;
  }

  static INLINE Tile tile(const Problem& problem, u32 number) {
    const u32 down = ceil_div(problem.m, ROWS);
    const u32 across = ceil_div(problem.n, COLUMNS);
    Tile tile = {};
    // Groups share their sectors of the input and of the result, so they run together.
    if (problem.is_grouped) tile.product = peel(number, problem.batch);
    const u32 within = peel(number, down * across);
    if (!problem.is_grouped) tile.product = peel(number, problem.batch);
    if (problem.splits > 1) tile.split = number;

    const u32 band_size = minimum(down, BAND_TILES) * across;
    const u32 top = within / band_size * BAND_TILES;
    const u32 height = minimum(down - top, BAND_TILES);
    const u32 place = within % band_size;
    tile.row = i64(across == 1 ? within : top + place % height) * ROWS;
    tile.column = i64(across == 1 ? 0 : place / height) * COLUMNS;
    return tile;
  }
};

// Sums in shared memory, on their way from the layout of the main loop to the epilogue's vectors.
template <int ROWS, int COLUMNS, class Epilogue> struct alignas(16) Exchange {
  static constexpr bool ALONG_ROWS = Epilogue::ALONG_ROWS;
  static constexpr int LANES = Epilogue::Lanes::COUNT;
  // Vectors lie along the inner axis.
  static constexpr int INNER = ALONG_ROWS ? ROWS : COLUMNS;
  static constexpr int OUTER = ALONG_ROWS ? COLUMNS : ROWS;

  f32 values[OUTER][INNER];

  // The swizzle spreads the tensor cores' writes over the banks, and also reads of 32 bytes a thread.
  INLINE f32& at(int outer, int inner) {
    const int for_writes = (ALONG_ROWS ? outer / 2 : outer) % 4 * 8 % INNER;
    const int for_reads = LANES == 8 ? inner >> 3 & 4 : 0;
    return values[outer][inner ^ for_writes ^ for_reads];
  }

  INLINE void put(int row, int column, f32 sum) { (ALONG_ROWS ? at(column, row) : at(row, column)) = sum; }

  // A thread's part of 16 by 8 sums from the tensor cores: two adjacent columns in two rows, 8 apart.
  INLINE void put_fragment(int row, int column, f32 a, f32 b, f32 c, f32 d) {
    const int lane = threadIdx.x % 32;
    row += lane / 4;
    column += lane % 4 * 2;
    if constexpr (ALONG_ROWS) {
      put(row, column, a), put(row, column + 1, b), put(row + 8, column, c), put(row + 8, column + 1, d);
    } else {
      *(float2*)&at(row, column) = make_float2(a, b);
      *(float2*)&at(row + 8, column) = make_float2(c, d);
    }
  }

  INLINE void get(int outer, int inner, f32 (&sums)[LANES]) {
    constexpr int WIDTH = LANES < 4 ? LANES : 4;
    UNROLL for (int l = 0; l < LANES; l += WIDTH) {
      union { typename Word<4 * WIDTH>::Type word; f32 lanes[WIDTH]; } piece;
      piece.word = *(const typename Word<4 * WIDTH>::Type*)&at(outer, inner + l);
      UNROLL for (int e = 0; e < WIDTH; e++) sums[l + e] = piece.lanes[e];
    }
  }

  // Runs the epilogue on the sums at the corner of `tile`, which is inside the result. The THREADS threads
  // first start the epilogue's loads, and then call `fill`, which puts the sums here and waits for them all.
  // Each thread has KEPT other sums in its registers meanwhile.
  template <int THREADS, int KEPT = 0, class Fill>
  INLINE void finish(const Problem& problem, const Tile& tile, const Epilogue& epilogue, Fill fill) {
    constexpr int ACROSS = INNER / LANES;
    constexpr int GAP = THREADS / ACROSS;
    constexpr int VECTORS = (OUTER + GAP - 1) / GAP;
    // Enough loads in flight to hide their latency, in few enough registers.
    constexpr int LOADED_BYTES = sizeof(typename Epilogue::Loaded);
    constexpr int IF_ROOMY = LOADED_BYTES > 48 ? 2 : LANES >= 4 ? 4 : 8;
    constexpr int MOST_AT_ONCE = KEPT > 128 && LOADED_BYTES > 16 ? IF_ROOMY / 2 : IF_ROOMY;
    constexpr int AT_ONCE = VECTORS < MOST_AT_ONCE ? VECTORS : MOST_AT_ONCE;

    const int rows = minimum(problem.m - tile.row, i64(ROWS));
    const int columns = minimum(problem.n - tile.column, i64(COLUMNS));
    const int outer_end = ALONG_ROWS ? columns : rows;
    const int thread = threadIdx.x % THREADS;
    const bool is_live = thread % ACROSS * LANES < (ALONG_ROWS ? rows : columns);
    const int inner = is_live ? thread % ACROSS * LANES : 0;
    const i64 top = problem.result_row(tile.product, tile.split, tile.row);
    const i64 side = problem.result_column(tile.product, tile.column);
    const auto row = [&](int outer) { return top + (ALONG_ROWS ? inner : outer); };
    const auto column = [&](int outer) { return side + (ALONG_ROWS ? outer : inner); };

    NO_UNROLL for (int done = 0; done < VECTORS; done += AT_ONCE) {
      const int first = thread / ACROSS + done * GAP;
      typename Epilogue::Loaded loaded[AT_ONCE];
      UNROLL for (int v = 0; v < AT_ONCE; v++) {
        const int outer = minimum(first + v * GAP, outer_end - 1);
        loaded[v] = epilogue.load(row(outer), column(outer));
      }
      if (done == 0) fill();
      if (!is_live) continue;

      f32 sums[AT_ONCE][LANES];
      if (first + (AT_ONCE - 1) * GAP < outer_end) {
        UNROLL for (int v = 0; v < AT_ONCE; v++) get(first + v * GAP, inner, sums[v]);
        UNROLL for (int v = 0; v < AT_ONCE; v++) epilogue.finish(row(first + v * GAP), column(first + v * GAP), sums[v], loaded[v]);
      } else if (AT_ONCE > 1) {
        NO_UNROLL for (int outer = first; outer < outer_end; outer += GAP) {
          get(outer, inner, sums[0]);
          epilogue.finish(row(outer), column(outer), sums[0], epilogue.load(row(outer), column(outer)));
        }
      }
    }
  }
};

// The epilogue of a split product's main loop. It stores each part's sums, in rows of whole vectors.
struct PartialSums {
  using Lanes = Spread<4, 1, 1>;
  enum { ALONG_ROWS = false };
  struct Loaded {};

  f32* data;
  i64 pitch;

  INLINE Loaded load(i64, i64) const { return {}; }
  INLINE void finish(i64 row, i64 column, const f32 (&sums)[4], Loaded) const {
    Lanes::store<ALIGNED>(sums, data + row * pitch + column, ALL);
  }
};

// An epilogue whose sums are first multiplied by a factor for each row.
template <class Epilogue> struct Rescaled {
  using Lanes = typename Epilogue::Lanes;
  enum { ALONG_ROWS = Epilogue::ALONG_ROWS, ROWS = ALONG_ROWS ? Lanes::COUNT : 1 };
  struct Loaded { f32 factors[ROWS]; typename Epilogue::Loaded rest; };

  const Epilogue& epilogue;
  const f32* factors;

  INLINE Loaded load(i64 row, i64 column) const {
    Loaded loaded;
    UNROLL for (int r = 0; r < ROWS; r++) loaded.factors[r] = factors[row + r];
    loaded.rest = epilogue.load(row, column);
    return loaded;
  }

  INLINE void finish(i64 row, i64 column, const f32 (&sums)[Lanes::COUNT], const Loaded& loaded) const {
    f32 scaled[Lanes::COUNT];
    EACH scaled[l] = sums[l] * loaded.factors[l % ROWS];
    epilogue.finish(row, column, scaled, loaded.rest);
  }
};

// Adds up the parts, always in the same order, and runs the real epilogue. A thread has one vector.
template <class Epilogue> INLINE void join_parts(const Problem& problem, const PartialSums& parts, const Epilogue& epilogue) {
  using Lanes = typename Epilogue::Lanes;
  const i64 rows = problem.batch * problem.m;
  u32 row = blockIdx.x * blockDim.x + threadIdx.x;
  const i64 column = peel(row, ceil_div(problem.n, Lanes::COUNT)) * Lanes::COUNT;
  if (row >= rows) return;

  follow_last_launch();
  const auto loaded = epilogue.load(row, column);
  f32 sums[Lanes::COUNT] = {};
  _Pragma("unroll 8") for (int split = 0; split < problem.splits; split++) {
    f32 part[Lanes::COUNT];
    Lanes::template load<ALIGNED>(part, parts.data + (split * rows + row) * parts.pitch + column, ALL);
    EACH sums[l] += part[l];
  }
  epilogue.finish(row, column, sums, loaded);
}

}  // namespace products
