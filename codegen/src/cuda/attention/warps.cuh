// Attention by blocks of four warps, for any GPU. A block takes some rows of one head through the keys, a
// tile at a time. The values arrive while the keys are used, and the next keys while the values are.

#pragma once
#include "attention/finish.cuh"
#include "attention/multiply.cuh"

namespace attention {

constexpr int WARPS = 4;

INLINE void finish_staging() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// What one warp keeps of its `BANDS` bands.
template <int BANDS, int WIDTH> struct Bands {
  Row rows[BANDS][2];
  f32 sums[BANDS][padded(WIDTH, 16) / 8][4] = {};
};

// The main loop, over `tiles` of the keys in `wanted`, for a block's `BLOCK_ROWS` rows from `first_row` on.
// This warp has the rows from `warp_row` on, and `WARP_KEYS` of each tile's keys from `warp_key` on.
template <class Products, int BLOCK_ROWS, int TILE_KEYS, int WARP_KEYS, class Problem, int BANDS>
INLINE void sweep(const Problem& problem, u32 head, u32 first_row, Range wanted, Range tiles, int warp_row, int warp_key,
                  Bands<BANDS, Problem::WIDTH>& mine) {
  using Element = typename Products::Element;
  const PaddedTile<Element, BLOCK_ROWS, Problem::DEPTH> queries = {(u8*)shared_words};
  const PaddedTile<Element, TILE_KEYS, Problem::DEPTH> keys = {queries.start + queries.BYTES};
  const PaddedTile<Element, TILE_KEYS, Problem::WIDTH> values = {keys.start + keys.BYTES};
  constexpr int GATE_DEPTH = Problem::GATE_DEPTH;
  const PaddedTile<Element, BLOCK_ROWS, GATE_DEPTH> gate_queries = {values.start + values.BYTES};
  const PaddedTile<Element, TILE_KEYS, GATE_DEPTH> gate_keys = {gate_queries.start + gate_queries.BYTES};
  UNROLL for (int band = 0; band < BANDS; band++) start_band(problem, head, first_row + warp_row + band * BAND_ROWS, mine.rows[band]);
  if (tiles.is_empty()) return;

  const auto all_keys = problem.keys_of(head);
  const auto all_values = problem.values_of(head);
  const auto stage_keys = [&](int tile) {
    stage_by_key<Problem::DEPTH>(problem, keys, all_keys, tile * TILE_KEYS, wanted);
    if constexpr (GATE_DEPTH > 0) stage_by_key<GATE_DEPTH>(problem, gate_keys, problem.gate.keys_of(head), tile * TILE_KEYS, wanted);
  };
  stage_queries(problem, queries, head, first_row);
  if constexpr (GATE_DEPTH > 0) stage_by_row<GATE_DEPTH>(problem, gate_queries, problem.gate.query_of, head, first_row);
  stage_keys(tiles.first);
  const Range seen = problem.template seen_by_any<BANDS * BAND_ROWS>(head, first_row + warp_row);
  const bool has_rows = first_row + warp_row < problem.rows;
  _Pragma("unroll 1") for (int tile = tiles.first; tile < tiles.end; tile++) {
    const int first_key = tile * TILE_KEYS + warp_key;
    const bool has_work = has_rows && first_key < seen.end && first_key + WARP_KEYS > seen.first;
    finish_staging();
    stage_by_key<Problem::WIDTH>(problem, values, all_values, tile * TILE_KEYS, wanted);
    f32 scores[BANDS][WARP_KEYS / 8][4] = {}, gates[BANDS][WARP_KEYS / 8][4] = {};
    Scoring<Problem, WARP_KEYS / 8> scoring[BANDS];
    if (has_work) {
      UNROLL for (int band = 0; band < BANDS; band++) scoring[band].load(problem, head, mine.rows[band], first_key);
      Products::score(queries.from_line(warp_row), keys.from_line(warp_key), scores);
      if constexpr (GATE_DEPTH > 0) Products::score(gate_queries.from_line(warp_row), gate_keys.from_line(warp_key), gates);
    }

    finish_staging();
    if (tile + 1 < tiles.end) stage_keys(tile + 1);
    if (!has_work) continue;
    UNROLL for (int band = 0; band < BANDS; band++) {
      f32 factors[2];
      weigh_band(problem, head, mine.rows[band], first_key, scoring[band], scores[band], factors);
      if constexpr (GATE_DEPTH > 0) gate_band(problem, head, mine.rows[band], first_key, gates[band], scores[band]);
      rescale_band(mine.sums[band], factors);
    }
    Products::add(scores, values.from_line(warp_key), mine.sums);
  }
}

// Each warp has `BANDS` bands of its own.
template <class Products, int BANDS, int TILE_KEYS, class Problem> INLINE void attend_by_warps(const Problem& problem) {
  constexpr int WARP_ROWS = BANDS * BAND_ROWS, BLOCK_ROWS = WARPS * WARP_ROWS;
  const u32 blocks_per_head = maximum((problem.rows + BLOCK_ROWS - 1) / BLOCK_ROWS, 1u);
  const u32 head = blockIdx.x / blocks_per_head;
  // The last rows see the most keys under a causal mask, so they start first.
  const u32 first_row = (blocks_per_head - 1 - blockIdx.x % blocks_per_head) * BLOCK_ROWS;
  const int warp_row = threadIdx.x / 32 * WARP_ROWS;
  const Range wanted = problem.template seen_by_any<BLOCK_ROWS>(head, first_row);
  Bands<BANDS, Problem::WIDTH> mine;
  sweep<Products, BLOCK_ROWS, TILE_KEYS, TILE_KEYS>(problem, head, first_row, wanted, tiles_of<TILE_KEYS>(wanted), warp_row, 0, mine);

  u32 spoiled = 0;
  UNROLL for (int band = 0; band < BANDS; band++) {
    const int line = band * BAND_ROWS;
    spoiled |= store_band(problem, head, first_row + warp_row + line, mine.rows[band], mine.sums[band]) << line;
  }
  redo_rows(problem, head, first_row + warp_row, spoiled);
}

}  // namespace attention
