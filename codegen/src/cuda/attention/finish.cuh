// Takes a row from its sums to the epilogue.
//
// The main loops are right only while everything stays finite: they add values before dividing by the
// total, and weigh a hidden value by 0. Any such trouble leaves a sum or a total that is not finite, and
// the row is then done again, slowly and by the definition.

#pragma once
#include "attention/softmax.cuh"

namespace attention {

// The greatest score has a weight of about 1, unless it is so large that its shift was rounded far off.
INLINE bool is_sound(f32 top, f32 total) { return top == -INFINITE ? total == 0 : total >= 0.5f && total <= 0x1p30f; }

// The factor that turns a sound row's sums into its result.
template <class Problem> INLINE f32 normalizer(const Problem& problem, f32 total) {
  if (Problem::WEIGHTING != SOFTMAX) return 1;
  if (total > 0) return __fdividef(1, total);
  return Problem::ZERO_HIDDEN_ROWS || problem.keys == 0 ? 0 : NOT_A_NUMBER;
}

// A row's sums across a whole warp, in runs of adjacent columns.
template <int WIDTH> struct WarpSums {
  static constexpr int GAP = 32 * STORED_RUN, RUNS = padded(WIDTH, GAP) / GAP;
  f32 runs[RUNS][STORED_RUN] = {};

  static INLINE int column(int run) { return run * GAP + threadIdx.x % 32 * STORED_RUN; }

  template <class Problem> INLINE void store(const Problem& problem, u32 head, u32 row, f32 factor) {
    UNROLL for (int run = 0; run < RUNS; run++) {
      UNROLL for (int e = 0; e < STORED_RUN; e++) runs[run][e] *= factor;
      if (column(run) < WIDTH) problem.store(head, row, column(run), runs[run]);
    }
  }
};

template <class Combine> INLINE f32 across_warp(f32 x, Combine combine) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) x = combine(x, exchange(WHOLE_WARP, x, distance));
  return x;
}

// The scores of a run of keys, of which none outside `seen` is read.
template <class Problem, int RUN>
INLINE void score_run(const Problem& problem, u32 head, u32 row, Range seen, int key, f32 (&scores)[RUN]) {
  const auto query = problem.query_of(head, row);
  const auto keys = problem.keys_of(head);
  UNROLL for (int e = 0; e < RUN; e++) scores[e] = 0;
  _Pragma("unroll 1") for (int at = 0; at < Problem::DEPTH; at++) {
    UNROLL for (int e = 0; e < RUN; e++) {
      if (seen.contains(key + e)) scores[e] = fmaf(feature(query, at), feature(keys[key + e], at), scores[e]);
    }
  }
  UNROLL for (int e = 0; e < RUN; e++) scores[e] *= problem.scale;
  if (key < seen.end) problem.score.finish(head, row, key, scores, problem.score.load(head, row, key));
  UNROLL for (int e = 0; e < RUN; e++) scores[e] = seen.contains(key + e) ? scores[e] : -INFINITE;
}

// The factor on one weight.
template <class Problem> INLINE f32 gate_of(const Problem& problem, u32 head, u32 row, int key) {
  if constexpr (Problem::GATE_DEPTH > 0) {
    f32 product = 0;
    _Pragma("unroll 1") for (int at = 0; at < Problem::GATE_DEPTH; at++) {
      product = fmaf(feature(problem.gate.query_of(head, row), at), feature(problem.gate.keys_of(head)[key], at), product);
    }
    return product - problem.gate.offset_of(head, row, key);
  } else {
    return 1;
  }
}

// One row by a whole warp: a pass for the softmax's maximum and total, and one with the final weights.
template <class Problem> INLINE void redo_row(const Problem& problem, u32 head, u32 row) {
  constexpr int RUN = Problem::SCORED_RUN;
  const Range seen = problem.seen(head, row);
  const int start = seen.first / RUN * RUN;
  const int mine = threadIdx.x % 32 * RUN;
  constexpr bool HAS_TOTAL = Problem::WEIGHTING != EXPONENTIAL;
  f32 top = HAS_TOTAL ? -INFINITE : 0, total = 0;
  _Pragma("unroll 1") for (int first = start; HAS_TOTAL && first < seen.end && top < INFINITE; first += 32 * RUN) {
    f32 scores[RUN];
    score_run(problem, head, row, seen, first + mine, scores);
    const f32 old_top = top;
    UNROLL for (int e = 0; e < RUN; e++) top = maximum(top, scores[e]);
    top = across_warp(top, [](f32 a, f32 b) { return maximum(a, b); });
    if (top == -INFINITE) continue;
    total *= expf(old_top - top);
    UNROLL for (int e = 0; e < RUN; e++) total += expf(scores[e] - top);
  }
  total = HAS_TOTAL ? across_warp(total, [](f32 a, f32 b) { return a + b; }) : 1;
  const bool is_nan = !(fabsf(top) < INFINITE);
  if constexpr (Problem::WEIGHTING == LOG_TOTAL) {
    const f32 result[STORED_RUN] = {is_nan ? top : top + logf(total)};
    if (threadIdx.x % 32 == 0) problem.store(head, row, 0, result);
    return;
  }
  const bool gives_nan = is_nan && !(top == -INFINITE ? Problem::ZERO_HIDDEN_ROWS : Problem::ZERO_NAN_ROWS);

  const auto values = problem.values_of(head);
  WarpSums<Problem::WIDTH> sums;
  _Pragma("unroll 1") for (int first = start; first < seen.end && !gives_nan; first += 32 * RUN) {
    f32 weights[RUN] = {};
    if (!is_nan) {
      score_run(problem, head, row, seen, first + mine, weights);
      UNROLL for (int e = 0; e < RUN; e++) {
        weights[e] = expf(weights[e] - top) * __fdividef(1, total);
        if (seen.contains(first + mine + e)) weights[e] *= gate_of(problem, head, row, first + mine + e);
      }
    }
    _Pragma("unroll 1") for (int key = first; key < minimum(first + 32 * RUN, seen.end); key++) {
      // Registers cannot be indexed, so the weights rotate past the first place.
      const f32 next = weights[0];
      UNROLL for (int e = 0; e < RUN; e++) weights[e] = e + 1 < RUN ? weights[e + 1] : next;
      const f32 weight = __shfl_sync(WHOLE_WARP, next, (key - first) / RUN);
      if (key < seen.first) continue;
      UNROLL for (int e = 0; e < sums.RUNS * STORED_RUN; e++) {
        const int column = sums.column(e / STORED_RUN) + e % STORED_RUN;
        f32& sum = sums.runs[e / STORED_RUN][e % STORED_RUN];
        if (column < Problem::WIDTH) sum = fmaf(weight, feature(values[key], column), sum);
      }
    }
  }
  sums.store(problem, head, row, gives_nan ? NOT_A_NUMBER : 1);
}

// `spoiled` has a bit for each row from `first_row` on.
template <class Problem> INLINE void redo_rows(const Problem& problem, u32 head, u32 first_row, u32 spoiled) {
  _Pragma("unroll 1") for (; spoiled != 0; spoiled &= spoiled - 1) redo_row(problem, head, first_row + __ffs(spoiled) - 1);
}

// Stores the sound rows of a band, and gives a bit for each of the others.
template <class Problem, int FRAGMENTS>
INLINE u32 store_band(const Problem& problem, u32 head, u32 first_row, const Row (&rows)[2], const f32 (&sums)[FRAGMENTS][4]) {
  const int lane = threadIdx.x % 32;
  const bool is_odd = lane % 2;
  u32 spoiled = 0;
  UNROLL for (int half = 0; half < 2; half++) {
    const int line = lane / 4 + 8 * half;
    const bool exists = first_row + line < problem.rows;
    const f32 total = sum_of_quad(rows[half].total);
    f32 zero = 0;
    UNROLL for (int e = 0; e < 2 * FRAGMENTS; e++) zero = fmaf(sums[e / 2][2 * half + e % 2], 0, zero);
    const bool are_sums_sound = Problem::WEIGHTING == LOG_TOTAL || zero == 0;
    const bool is_total_sound = Problem::WEIGHTING == EXPONENTIAL || is_sound(rows[half].top, total);
    spoiled |= __reduce_or_sync(WHOLE_WARP, u32(exists && !(are_sums_sound && is_total_sound)) << line);
    if constexpr (Problem::WEIGHTING == LOG_TOTAL) {
      const f32 result[STORED_RUN] = {problem.log_total(rows[half].top, total)};
      if (exists && !(spoiled >> line & 1) && lane % 4 == 0) problem.store(head, first_row + line, 0, result);
      continue;
    }

    // Neighbouring threads swap halves of two fragments, so that each has four adjacent columns.
    const f32 factor = normalizer(problem, total);
    UNROLL for (int fragment = 0; fragment < (Problem::WIDTH + 7) / 8; fragment += 2) {
      f32 run[STORED_RUN];
      UNROLL for (int e = 0; e < 2; e++) {
        const f32 left = sums[fragment][2 * half + e] * factor;
        const f32 right = sums[fragment + 1][2 * half + e] * factor;
        const f32 taken = exchange(WHOLE_WARP, is_odd ? left : right, 1);
        run[e] = is_odd ? taken : left;
        run[2 + e] = is_odd ? right : taken;
      }
      const int column = (fragment + is_odd) * 8 + (lane & 2) * 2;
      if (exists && !(spoiled >> line & 1) && column < Problem::WIDTH) problem.store(head, first_row + line, column, run);
    }
  }
  return spoiled;
}

}  // namespace attention
