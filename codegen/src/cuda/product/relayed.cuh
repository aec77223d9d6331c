// The main loop on Hopper for the largest tiles and an epilogue that starts by rounding to half floats.
//
// The consumers each take half of the rows of a tile. They run the epilogue's `head`, which is the part up to that
// rounding, and leave the half floats in shared memory. A third warpgroup, the finisher, runs the rest while the next tile is multiplied.

#pragma once
#include "ring.cuh"

namespace products {

// A tile's rounded sums. The padding spreads the rows of a column over the banks.
template <class T, int ROWS, int COLUMNS> struct alignas(16) RoundedTile {
  T values[ROWS][COLUMNS + 8];

  // Rounds a warp's 16 rows of a block with this corner. The head has loaded `of_pairs` for each two columns.
  template <int SUMS, class Head>
  INLINE void put(int top, int side, const f32 (&sums)[SUMS], const Head& head, const typename Head::Loaded* of_pairs) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int column = 0; column < 2 * SUMS; column += 16) {
      // Of each 8 columns, a thread has two adjacent ones in two rows, 8 apart.
      u32 words[4];
      UNROLL for (int e = 0; e < 4; e++) {
        f32 pair[2] = {sums[column / 2 + 2 * e], sums[column / 2 + 2 * e + 1]};
        head.finish(0, 0, pair, of_pairs[(side + column) / 2 + e / 2 * 4 + lane % 4]);
        words[e] = narrow_pair<T>(pair[0], pair[1]);
      }
      hopper::store_matrices(&values[top + lane % 16][side + column + lane / 16 * 8], words);
    }
  }

  // Runs the rest of the epilogue, by one warpgroup, on OWN_ROWS rows. A thread has one vector of every GAPth row.
  template <int OWN_ROWS, class Epilogue> INLINE void finish(const Problem& problem, const Tile& tile, int first_row, const Epilogue& epilogue) const {
    using Lanes = typename Epilogue::Lanes;
    constexpr int ACROSS = COLUMNS / Lanes::COUNT, GAP = 128 / ACROSS;
    // So few warps need many loads in flight, if there are any and registers allow.
    constexpr int LOADED_BYTES = sizeof(typename Epilogue::Loaded);
    constexpr int AT_ONCE = LOADED_BYTES == 1 || LOADED_BYTES > 48 ? 2 : LOADED_BYTES > 16 ? 4 : 8;
    static_assert(GAP * ACROSS == 128 && OWN_ROWS % (AT_ONCE * GAP) == 0);
    const int thread = threadIdx.x % 128, column = thread % ACROSS * Lanes::COUNT;
    const int end_row = problem.m % ROWS == 0 ? first_row + OWN_ROWS : minimum(problem.m - tile.row, i64(first_row + OWN_ROWS));
    const i64 top = problem.result_row(tile.product, 0, tile.row), side = tile.column + column;
    if (side >= problem.n) return;

    NO_UNROLL for (int first = first_row + thread / ACROSS; first < end_row; first += AT_ONCE * GAP) {
      const auto is_live = [&](int v) { return v == 0 || problem.m % ROWS == 0 || first + v * GAP < end_row; };
      typename Epilogue::Loaded loaded[AT_ONCE];
      T rounded[AT_ONCE][Lanes::COUNT];
      UNROLL for (int v = 0; v < AT_ONCE; v++) {
        loaded[v] = epilogue.load(top + first + (is_live(v) ? v * GAP : 0), side);
        Lanes::template load<WHOLE>(rounded[v], &values[first + v * GAP][column], ALL);
      }
      UNROLL for (int v = 0; v < AT_ONCE; v++) {
        if (is_live(v)) epilogue.finish(top + first + v * GAP, side, rounded[v], loaded[v]);
      }
    }
  }
};

template <class T, int ROWS, int COLUMNS, Multicast MULTICAST, int STAGES, int SHARED_BYTES, class Left, class Right, class Head, class Epilogue>
INLINE void multiply_relayed(const Problem& problem, const Left& left, const Right& right, const Head& head, const Epilogue& epilogue, bool is_right_ready) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace hopper;
  // With multicast a tile could lie outside the result.
  static_assert(MULTICAST == NO_MULTICAST);
  constexpr int FINISHER = 2, PRODUCER = 3;
  // ptxas refuses a wider `wgmma` where threads start with only 128 registers.
  constexpr int WIDTH = 128, ACROSS = COLUMNS / WIDTH, BLOCKS = ROWS / 2 / BLOCK_LINES * ACROSS;
  // The 65,536 registers of a multiprocessor are shared out as 128 * (40 + 136 + 2 * 168).
  constexpr int PRODUCER_REGISTERS = 40, FINISHER_REGISTERS = 136, CONSUMER_REGISTERS = 168;

  using Stages = Ring<T, ROWS, COLUMNS, MULTICAST, STAGES, Left, Right>;
  struct Shared {
    Stages ring;
    RoundedTile<T, ROWS, COLUMNS> rounded;
    typename Head::Loaded of_pairs[2][COLUMNS / 2];
    Barrier is_rounded, is_finished;
  };
  Shared& shared = aligned_for_swizzle<Shared, SHARED_BYTES>();
  Stages& ring = shared.ring;
  const auto is_last = [&](u32 number) { return number + ring.clusters() >= ring.count(problem); };
  // The shuffle tells the compiler that a warp agrees on this.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const bool is_producer = threadIdx.x == PRODUCER * 128;

  if (threadIdx.x == 0) {
    shared.is_rounded.init(2 * 128);
    shared.is_finished.init(128);
  }
  const int started = ring.open(problem, left, right, 8, is_producer, is_right_ready);

  if (warpgroup == PRODUCER) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (is_producer) ring.fill(problem, left, right, started);
  } else if (warpgroup == FINISHER) {
    take_registers<FINISHER_REGISTERS>();
    NO_UNROLL for (u32 number = ring.first(), round = 0; !is_last(number); number += ring.clusters(), round++) {
      const Tile tile = ring.tile_of(problem, number);
      shared.is_rounded.wait(round);
      shared.rounded.template finish<ROWS>(problem, tile, 0, epilogue);
      shared.is_finished.arrive();
    }
  } else {
    take_registers<CONSUMER_REGISTERS>();
    const int pair = threadIdx.x % 128, first_row = warpgroup * ROWS / 2;
    Turn<STAGES> turn;
    u32 number = ring.first();
    NO_UNROLL for (u32 round = 0;; number += ring.clusters(), round++) {
      const Tile tile = ring.tile_of(problem, number);
      const i64 column = tile.column + 2 * pair;
      const auto loaded = head.load(problem.result_row(tile.product, 0, 0), column < problem.n ? column : 0);
      f32 sums[BLOCKS][WIDTH / 2] = {};
      ring.multiply(turn, problem.steps(STEP_DEPTH), first_row, sums, [] {});

      shared.is_finished.wait(round - 1);
      if (2 * pair < COLUMNS) shared.of_pairs[warpgroup][pair] = loaded;
      sync_warpgroup(warpgroup);
      UNROLL for (int block = 0; block < BLOCKS; block++) {
        const int top = first_row + block / ACROSS * BLOCK_LINES + pair / 32 * 16;
        shared.rounded.put(top, block % ACROSS * WIDTH, sums[block], head, shared.of_pairs[warpgroup]);
      }
      if (is_last(number)) break;
      shared.is_rounded.arrive();
    }
    // With nothing more to multiply, the two consumers finish the last tile sooner than one finisher would.
    sync_warpgroup(warpgroup);
    shared.rounded.template finish<ROWS / 2>(problem, ring.tile_of(problem, number), first_row, epilogue);
  }
#else
  __trap();
#endif
}

}  // namespace products
