// Attention for few rows, which shares out the keys: among a block's warps, and among `splits` blocks.
// The parts of a row are merged in a fixed order, those of different blocks by a second launch.

#pragma once
#include "attention/warps.cuh"

namespace attention {

// One row's softmax and sums over some of the keys, in memory.
template <int WIDTH> struct alignas(16) Part {
  f32 sums[padded(WIDTH, 16)];
  f32 top, total;
};

// Several parts as one, across a whole warp.
template <int WIDTH> struct Merged {
  f32 top = -INFINITE, total = 0;
  WarpSums<WIDTH> sums;

  // Adds up to MOST parts. They are all asked for before any is used, so memory's latency is paid once.
  template <int MOST, class Problem> INLINE void add(const Problem& problem, const Part<WIDTH>* parts, int count) {
    float2 softmaxes[MOST];
    union { float4 word; f32 lanes[STORED_RUN]; } added[MOST][WarpSums<WIDTH>::RUNS];
    UNROLL for (int at = 0; at < MOST; at++) {
      // Past the last part or the last column the first is read, so that no branch keeps the loads apart.
      const Part<WIDTH>& part = parts[at < count ? at : 0];
      softmaxes[at] = *(const float2*)&part.top;
      UNROLL for (int run = 0; run < sums.RUNS; run++) {
        added[at][run].word = *(const float4*)&part.sums[sums.column(run) < WIDTH ? sums.column(run) : 0];
      }
    }

    const f32 old_top = top;
    UNROLL for (int at = 0; at < MOST; at++) top = fmaxf(top, softmaxes[at].x);
    const f32 shift = problem.shift_for(top), kept = problem.rescaling(old_top, shift);
    total *= kept;
    UNROLL for (int e = 0; e < sums.RUNS * STORED_RUN; e++) sums.runs[e / STORED_RUN][e % STORED_RUN] *= kept;
    UNROLL for (int at = 0; at < MOST; at++) {
      const f32 factor = at < count ? problem.rescaling(softmaxes[at].x, shift) : 0;
      total = fmaf(softmaxes[at].y, factor, total);
      UNROLL for (int e = 0; e < sums.RUNS * STORED_RUN; e++) {
        f32& sum = sums.runs[e / STORED_RUN][e % STORED_RUN];
        sum = fmaf(added[at][e / STORED_RUN].lanes[e % STORED_RUN], factor, sum);
      }
    }
  }

  INLINE void save(Part<WIDTH>& part) const {
    UNROLL for (int run = 0; run < sums.RUNS; run++) {
      const f32(&lanes)[STORED_RUN] = sums.runs[run];
      if (sums.column(run) < padded(WIDTH, 16)) *(float4*)&part.sums[sums.column(run)] = make_float4(lanes[0], lanes[1], lanes[2], lanes[3]);
    }
    if (threadIdx.x % 32 == 0) *(float2*)&part.top = make_float2(top, total);
  }

  template <class Problem> INLINE void finish(const Problem& problem, u32 head, u32 row) {
    f32 zero = 0;
    UNROLL for (int e = 0; e < sums.RUNS * STORED_RUN; e++) zero = fmaf(sums.runs[e / STORED_RUN][e % STORED_RUN], 0, zero);
    if (__all_sync(WHOLE_WARP, zero == 0) && is_sound(top, total)) {
      sums.store(problem, head, row, normalizer(problem, total));
    } else {
      redo_row(problem, head, row);
    }
  }
};

// A block has one band and one split of its keys. `scratch` has `splits` parts for each row, unless that is 1.
template <class Products, int TILE_KEYS, class Problem> INLINE void attend_in_splits(const Problem& problem, u32 splits, void* scratch) {
  constexpr int WIDTH = Problem::WIDTH, WARP_KEYS = TILE_KEYS / WARPS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u32 rest = blockIdx.x;
  const u32 first_row = peel(rest, maximum((problem.rows + BAND_ROWS - 1) / BAND_ROWS, 1u)) * BAND_ROWS;
  const u32 split = peel(rest, splits);
  const u32 head = rest;
  const Range wanted = problem.template seen_by_any<BAND_ROWS>(head, first_row);
  const Range all_tiles = tiles_of<TILE_KEYS>(wanted);
  const int share = (all_tiles.end - all_tiles.first + splits - 1) / splits;
  const int first_tile = all_tiles.first + split * share;
  const Range tiles = {first_tile, minimum(first_tile + share, all_tiles.end)};
  Bands<1, WIDTH> mine;
  sweep<Products, BAND_ROWS, TILE_KEYS, WARP_KEYS>(problem, head, first_row, wanted, tiles, 0, warp * WARP_KEYS, mine);

  // The warps' parts take the place of the tiles.
  __syncthreads();
  Part<WIDTH>* const parts = (Part<WIDTH>*)shared_words;
  UNROLL for (int half = 0; half < 2; half++) {
    Part<WIDTH>& part = parts[(lane / 4 + 8 * half) * WARPS + warp];
    UNROLL for (int sum = 0; sum < padded(WIDTH, 16) / 8; sum++) {
      *(float2*)&part.sums[sum * 8 + lane % 4 * 2] = make_float2(mine.sums[0][sum][2 * half], mine.sums[0][sum][2 * half + 1]);
    }
    const f32 total = sum_of_quad(mine.rows[0][half].total);
    if (lane % 4 == 0) *(float2*)&part.top = make_float2(mine.rows[0][half].top, total);
  }
  __syncthreads();

  _Pragma("unroll 1") for (int line = warp; line < BAND_ROWS && first_row + line < problem.rows; line += WARPS) {
    const u32 row = first_row + line;
    Merged<WIDTH> merged;
    merged.template add<WARPS>(problem, parts + line * WARPS, WARPS);
    if (splits == 1) {
      merged.finish(problem, head, row);
    } else {
      merged.save(((Part<WIDTH>*)scratch)[(head * problem.rows + row) * splits + split]);
    }
  }
}

// The second launch: a block for each row. Its warps take turns at the parts, and the first merges theirs.
template <class Problem> INLINE void merge_splits(const Problem& problem, u32 splits, const void* scratch) {
  u32 head = blockIdx.x;
  const u32 row = peel(head, maximum(problem.rows, 1u));
  const auto* const parts = (const Part<Problem::WIDTH>*)scratch + blockIdx.x * splits;
  const u32 warp = threadIdx.x / 32;
  // More would lengthen the code, which runs just once and so is fetched as it runs.
  constexpr int AT_ONCE = 6;
  __shared__ Part<Problem::WIDTH> of_warps[WARPS];
  Merged<Problem::WIDTH> own, all;
  NO_UNROLL for (u32 first = warp * AT_ONCE; first < splits; first += WARPS * AT_ONCE) own.template add<AT_ONCE>(problem, parts + first, splits - first);
  own.save(of_warps[warp]);
  __syncthreads();
  if (warp > 0) return;
  all.template add<WARPS>(problem, of_warps, WARPS);
  all.finish(problem, head, row);
}

}  // namespace attention
