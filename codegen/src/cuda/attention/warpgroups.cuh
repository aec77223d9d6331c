// Attention on Hopper, after FlashAttention-3. A block stays on its multiprocessor and takes one tile of
// 128 rows after another. One warpgroup copies the operands, and two have 64 rows each. Each of those runs
// a softmax while its own second product and the other's products are on the tensor cores.

#pragma once
#include "attention/finish.cuh"
#include "attention/wgmma.cuh"

namespace attention {

constexpr int GROUP_THREADS = 128, GROUP_ROWS = 64, CONSUMERS = 2, TILE_ROWS = CONSUMERS * GROUP_ROWS;
// A multiprocessor has 512 registers for the same thread of all three warpgroups.
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// Tiles that the producer fills in turn and the consumers read in turn. Each thread counts for itself.
template <class Tile, int STAGES> struct Ring {
  static constexpr int BYTES = STAGES * Tile::BYTES, BARRIERS = 2 * STAGES;
  u8* start;
  hopper::Barrier* barriers;
  u32 turn = 0;

  INLINE Tile tile() const { return {start + turn % STAGES * Tile::BYTES}; }
  INLINE hopper::Barrier& filled() const { return barriers[turn % STAGES]; }
  INLINE hopper::Barrier& emptied() const { return barriers[STAGES + turn % STAGES]; }

  INLINE void initialize() const {
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
      barriers[stage].init(GROUP_THREADS);
      barriers[STAGES + stage].init(CONSUMERS * GROUP_THREADS / 32);
    }
  }

  // By every thread of the producer.
  template <bool IS_ASYNC, class Copy> INLINE void fill(Copy copy) {
    emptied().wait(turn / STAGES - 1);
    copy(tile());
    if constexpr (IS_ASYNC) {
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&filled())) : "memory");
    } else {
      filled().arrive();
    }
    turn++;
  }

  INLINE void await_tile() const { filled().wait(turn / STAGES); }

  // By every warp of the consumers.
  INLINE void release() {
    if (threadIdx.x % 32 == 0) emptied().arrive();
    turn++;
  }
};

// The tensor cores read shared memory by another path than the one that the copies wrote it by.
INLINE void show_tiles_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <class Half, int TILE_KEYS, int DEPTH, int WIDTH> struct Rings {
  static constexpr int STAGES = 2;
  Ring<SwizzledTile<Half, TILE_ROWS, padded(DEPTH, 16)>, 1> queries;
  Ring<SwizzledTile<Half, TILE_KEYS, padded(DEPTH, 16)>, STAGES> keys;
  Ring<SwizzledTile<Half, TILE_KEYS, padded(WIDTH, 64)>, STAGES> values;

  INLINE Rings() {
    queries.start = (u8*)shared_words + (0 - shared_address(shared_words)) % SWIZZLE_PERIOD_BYTES;
    keys.start = queries.start + queries.BYTES;
    values.start = keys.start + keys.BYTES;
    queries.barriers = (hopper::Barrier*)(values.start + values.BYTES);
    keys.barriers = queries.barriers + queries.BARRIERS;
    values.barriers = keys.barriers + keys.BARRIERS;
  }
};

// The consumers start their products in turns, so that one's softmax falls under the other's products.
struct Turns {
  int group;

  INLINE void await() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(CONSUMERS * GROUP_THREADS) : "memory");
  }
  INLINE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(CONSUMERS * GROUP_THREADS) : "memory");
  }
};

// Calls `visit(head, first_row)` for each of this block's tiles. Under a causal mask every pair of a late
// tile and an early one is the same work, so `IN_PAIRS` balances the blocks.
template <bool IN_PAIRS, class Problem, class Visit> INLINE void for_each_tile(const Problem& problem, Visit visit) {
  const u32 tiles = maximum((problem.rows + TILE_ROWS - 1) / TILE_ROWS, 1u);
  const u32 jobs = IN_PAIRS ? (tiles + 1) / 2 : tiles;
  _Pragma("unroll 1") for (u32 job = blockIdx.x; job < problem.heads * jobs; job += gridDim.x) {
    const u32 early = job % jobs;
    _Pragma("unroll 1") for (u32 tile = tiles - 1 - early;; tile = early) {
      visit(job / jobs, tile * TILE_ROWS);
      if (!IN_PAIRS || tile == early) break;
    }
  }
}

// Copies in the order of use, in which the keys are one tile ahead of the values.
template <int TILE_KEYS, class Problem, class Rings> INLINE void produce(const Problem& problem, Rings& rings, u32 head, u32 first_row) {
  constexpr bool IS_ASYNC = Problem::IS_ALIGNED;
  const Range wanted = problem.template seen_by_any<TILE_ROWS>(head, first_row);
  const Range tiles = tiles_of<TILE_KEYS>(wanted);
  if (tiles.is_empty()) return;
  _Pragma("unroll 1") for (int tile = tiles.first; tile <= tiles.end; tile++) {
    if (tile < tiles.end) {
      rings.keys.template fill<IS_ASYNC>([&](auto keys) {
        stage_by_key<Problem::DEPTH>(problem, keys, problem.keys_of(head), tile * TILE_KEYS, wanted);
      });
    }
    if (tile == tiles.first) {
      rings.queries.template fill<IS_ASYNC>([&](auto queries) { stage_queries(problem, queries, head, first_row); });
    } else {
      rings.values.template fill<IS_ASYNC>([&](auto values) {
        stage_by_key<Problem::WIDTH>(problem, values, problem.values_of(head), (tile - 1) * TILE_KEYS, wanted);
      });
    }
  }
}

template <class Half, int TILE_KEYS, class Problem, class Rings>
INLINE void consume(const Problem& problem, Rings& rings, Turns turns, u32 head, u32 first_row) {
  const Range tiles = tiles_of<TILE_KEYS>(problem.template seen_by_any<TILE_ROWS>(head, first_row));
  const u32 band_row = first_row + threadIdx.x / 32 * BAND_ROWS;
  Row rows[2];
  start_band(problem, head, band_row, rows);
  f32 sums[padded(Problem::WIDTH, 64) / 8][4] = {};
  if (!tiles.is_empty()) {
    f32 scores[TILE_KEYS / 8][4], factors[2];
    u32 weights[TILE_KEYS / 16][4];
    Scoring<Problem, TILE_KEYS / 8> scoring;
    const auto score_tile = [&] { start_scoring(rings.queries.tile(), turns.group * GROUP_ROWS, rings.keys.tile(), scores); };
    const auto weigh_tile = [&](int tile) {
      pin(scores);
      rings.keys.release();
      if (tile + 1 == tiles.end) rings.queries.release();
      weigh_band(problem, head, rows, tile * TILE_KEYS, scoring, scores, factors);
    };
    const auto round_tile = [&] {
      UNROLL for (int step = 0; step < TILE_KEYS / 16; step++) round_weights<Half>(weights[step], scores + 2 * step);
    };
    const auto finish_adding = [&] {
      hopper::wait_for_wgmmas<0>();
      pin(sums);
      rings.values.release();
    };

    rings.queries.await_tile();
    rings.keys.await_tile();
    show_tiles_to_products();
    scoring.load(problem, head, rows, tiles.first * TILE_KEYS);
    score_tile();
    hopper::wait_for_wgmmas<0>();
    weigh_tile(tiles.first);
    round_tile();
    _Pragma("unroll 1") for (int tile = tiles.first + 1; tile < tiles.end; tile++) {
      rings.keys.await_tile();
      rings.values.await_tile();
      show_tiles_to_products();
      scoring.load(problem, head, rows, tile * TILE_KEYS);
      turns.await();
      score_tile();
      start_adding(weights, rings.values.tile(), sums);
      turns.pass();
      hopper::wait_for_wgmmas<1>();
      weigh_tile(tile);
      pin(scores);
      finish_adding();
      rescale_band(sums, factors);
      round_tile();
    }
    rings.values.await_tile();
    show_tiles_to_products();
    start_adding(weights, rings.values.tile(), sums);
    finish_adding();
  }
  redo_rows(problem, head, band_row, store_band(problem, head, band_row, rows, sums));
}

template <class Half, int TILE_KEYS, bool IN_PAIRS, class Problem> INLINE void attend_by_warpgroups(const Problem& problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Rings<Half, TILE_KEYS, Problem::DEPTH, Problem::WIDTH> rings;
  if (threadIdx.x == 0) {
    rings.queries.initialize();
    rings.keys.initialize();
    rings.values.initialize();
  }
  __syncthreads();
  // The shuffle shows the compiler that a warp agrees on it.
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / GROUP_THREADS, 0);
  if (group == CONSUMERS) {
    hopper::give_up_registers<PRODUCER_REGISTERS>();
    for_each_tile<IN_PAIRS>(problem, [&](u32 head, u32 first_row) { produce<TILE_KEYS>(problem, rings, head, first_row); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    hopper::take_registers<CONSUMER_REGISTERS>();
    const Turns turns = {group};
    if (group == 1) turns.pass();
    for_each_tile<IN_PAIRS>(problem, [&](u32 head, u32 first_row) { consume<Half, TILE_KEYS>(problem, rings, turns, head, first_row); });
    if (group == 0) turns.await();
  }
#else
  __trap();
#endif
}

}  // namespace attention
