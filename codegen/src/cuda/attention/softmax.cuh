// The online softmax, on scores that lie as the tensor cores leave them.
//
// A warp has a *band* of 16 rows. Of each *fragment* of 16 by 8 results, a thread has two adjacent
// columns in row `lane / 4` and the same two in the row 8 below. The four threads of a row are a *quad*.

#pragma once
#include "attention/problem.cuh"

namespace attention {

constexpr int BAND_ROWS = 16;

// The key that is staged as this line of a tile. In this order a thread's scores are runs of `RUN`
// adjacent keys, so that the score kernel reads a mask or a bias in whole vectors.
// It only moves bits, so it distributes over a sum of lines that have no bit in common.
template <int RUN> INLINE constexpr int key_at(u32 line) {
  const u32 within = line % (4 * RUN);
  return line - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

// The running softmax of one row. Its quad agrees on `top`, and each thread has a part of `total`.
struct Row {
  u32 index;
  Range seen;
  f32 top, total;
};

template <class Problem> INLINE void start_band(const Problem& problem, u32 head, u32 first_row, Row (&rows)[2]) {
  UNROLL for (int half = 0; half < 2; half++) {
    const u32 index = first_row + threadIdx.x % 32 / 4 + 8 * half;
    rows[half] = {minimum(index, problem.rows - 1), problem.seen(head, index), -INFINITE, 0};
  }
}

// Runs the score kernel on a band's products with `8 * FRAGMENTS` keys. It is made before the products are
// waited for, so that its loads pass under them.
template <class Problem, int FRAGMENTS> struct Scoring {
  static constexpr int RUN = Problem::SCORED_RUN, RUNS = 2 * FRAGMENTS / RUN;
  using Loaded = decltype(((const Problem*)0)->score.load(0, 0, 0));
  // More than this would be spilled, and is loaded where it is used.
  static constexpr int MOST_EARLY_BYTES = 144;
  static constexpr bool LOADS_EARLY = sizeof(Loaded) * RUNS * 2 <= MOST_EARLY_BYTES;
  Loaded loaded[RUNS][2];

  // A run past the last key stands for the last run. Its scores are hidden afterwards.
  static INLINE int key_of(const Problem& problem, int first_key, int run) {
    const int key = first_key + (threadIdx.x % 4 + 4 * run) * RUN;
    return problem.keys % (8 * FRAGMENTS) == 0 ? key : minimum(key, (problem.keys - 1) & -RUN);
  }

  INLINE void load(const Problem& problem, u32 head, const Row (&rows)[2], int first_key) {
    if constexpr (LOADS_EARLY) {
      UNROLL for (int e = 0; e < 2 * RUNS; e++) {
        loaded[e / 2][e % 2] = problem.score.load(head, rows[e % 2].index, key_of(problem, first_key, e / 2));
      }
    }
  }

  INLINE void finish(const Problem& problem, u32 head, const Row (&rows)[2], int first_key, f32 (&scores)[FRAGMENTS][4]) const {
    UNROLL for (int run = 0; run < RUNS; run++) {
      const int key = key_of(problem, first_key, run);
      UNROLL for (int half = 0; half < 2; half++) {
        const u32 row = rows[half].index;
        f32 lanes[RUN];
        UNROLL for (int e = 0; e < RUN; e++) lanes[e] = scores[(run * RUN + e) / 2][2 * half + e % 2] * problem.scale;
        if constexpr (LOADS_EARLY) {
          problem.score.finish(head, row, key, lanes, loaded[run][half]);
        } else {
          problem.score.finish(head, row, key, lanes, problem.score.load(head, row, key));
        }
        UNROLL for (int e = 0; e < RUN; e++) scores[(run * RUN + e) / 2][2 * half + e % 2] = lanes[e];
      }
    }
  }
};

// Turns a band's products with the keys from `first_key` on into weights, and gives each row's factor on
// all that it has summed before.
template <class Problem, int FRAGMENTS>
INLINE void weigh_band(const Problem& problem, u32 head, Row (&rows)[2], int first_key, const Scoring<Problem, FRAGMENTS>& scoring,
                       f32 (&scores)[FRAGMENTS][4], f32 (&factors)[2]) {
  constexpr int RUN = Problem::SCORED_RUN, KEYS = 8 * FRAGMENTS;
  if constexpr (Problem::HAS_SCORE) scoring.finish(problem, head, rows, first_key, scores);

  const int key = first_key + threadIdx.x % 4 * RUN;
  const auto is_cut = [&](Range seen) { return first_key < seen.first || first_key + KEYS > seen.end; };
  if (__any_sync(WHOLE_WARP, is_cut(rows[0].seen) || is_cut(rows[1].seen))) {
    UNROLL for (int half = 0; half < 2; half++) {
      const Range seen = {rows[half].seen.first - key, rows[half].seen.end - key};
      UNROLL for (int e = 0; e < 2 * FRAGMENTS; e++) {
        if (!seen.contains(key_at<RUN>(e / 2 * 8 + e % 2))) scores[e / 2][2 * half + e % 2] = -INFINITE;
      }
    }
  }

  if constexpr (Problem::WEIGHTING == EXPONENTIAL) {
    UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) scores[e / 4][e % 4] = problem.weight(scores[e / 4][e % 4], 0);
    factors[0] = factors[1] = 1;
    return;
  }

  // A NaN passes the maximum by, and spoils the total.
  UNROLL for (int half = 0; half < 2; half++) {
    Row& row = rows[half];
    f32 top = row.top;
    UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      top = fmaxf(top, fmaxf(scores[fragment][2 * half], scores[fragment][2 * half + 1]));
    }
    top = fmaxf(top, exchange(WHOLE_WARP, top, 1));
    top = fmaxf(top, exchange(WHOLE_WARP, top, 2));
    const f32 shift = problem.shift_for(top);
    factors[half] = problem.rescaling(row.top, shift);
    f32 added = -0.0f;
    UNROLL for (int e = 0; e < 2 * FRAGMENTS; e++) {
      f32& score = scores[e / 2][2 * half + e % 2];
      score = problem.weight(score, shift);
      added += score;
    }
    row.top = top;
    row.total = fmaf(row.total, factors[half], added);
  }
}

// Multiplies a band's weights of the keys from `first_key` on by its gate, whose products are given.
template <class Problem, int FRAGMENTS>
INLINE void gate_band(const Problem& problem, u32 head, const Row (&rows)[2], int first_key, const f32 (&products)[FRAGMENTS][4],
                      f32 (&weights)[FRAGMENTS][4]) {
  constexpr int RUN = Problem::SCORED_RUN;
  UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) {
    const int key = first_key + threadIdx.x % 4 * RUN + key_at<RUN>(e / 4 * 8 + e % 2);
    const int existing = problem.keys % (8 * FRAGMENTS) == 0 ? key : minimum(key, problem.keys - 1);
    weights[e / 4][e % 4] *= products[e / 4][e % 4] - problem.gate.offset_of(head, rows[e % 4 / 2].index, existing);
  }
}

template <int FRAGMENTS> INLINE void rescale_band(f32 (&sums)[FRAGMENTS][4], const f32 (&factors)[2]) {
  UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) sums[e / 4][e % 4] *= factors[e % 4 / 2];
}

// Two fragments of weights, rounded, as the left operand of a product over their 16 keys.
template <class Half> INLINE void round_weights(u32 (&operand)[4], const f32 (*weights)[4]) {
  UNROLL for (int e = 0; e < 4; e++) operand[e] = narrow_pair<Half>(weights[e / 2][e % 2 * 2], weights[e / 2][e % 2 * 2 + 1]);
}

INLINE f32 sum_of_quad(f32 part) {
  part += exchange(WHOLE_WARP, part, 1);
  return part + exchange(WHOLE_WARP, part, 2);
}

}  // namespace attention
