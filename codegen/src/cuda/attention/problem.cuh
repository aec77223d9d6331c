// What a generated function tells attention's main loops: sizes, places, and its two generated kernels.
//
// A *head* is one matrix of keys with its values, and its *rows* are all the queries that use it. Queries
// of different heads of the model that share keys are interleaved as rows, so the keys are read once.

#pragma once
#include "encodings.cuh"

namespace attention {

#define INFINITE __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)
constexpr f32 LOG2_E = 1.44269504f;
constexpr u32 WHOLE_WARP = ~0u;
// The epilogue takes this many adjacent columns at a time.
constexpr int STORED_RUN = 4;

constexpr int padded(int size, int multiple) { return size == 0 ? multiple : (size + multiple - 1) / multiple * multiple; }

// The keys from `first` up to `end`.
struct Range {
  int first, end;

  INLINE bool is_empty() const { return end <= first; }
  INLINE bool contains(int key) const { return key >= first && key < end; }
};

struct Bounds { i64 first, end; };

template <class T> struct Lines {
  const T* data;
  i64 stride;

  INLINE const T* operator[](i64 line) const { return data + line * stride; }
};

template <class T> INLINE f32 feature(const T* line, int at) { return expanded(line, at, 1); }

enum Weighting { SOFTMAX, EXPONENTIAL, LOG_TOTAL };

// `IS_ALIGNED` says that every line of every operand starts at a multiple of 16 bytes.
// The score kernel takes `SCORED_RUN` adjacent keys at a time.
// The last two say whether weights are 0 in a row whose scores are all -inf, and in one with a NaN or +inf.
template <Weighting WEIGHTING_, int DEPTH_, int WIDTH_, int GATE_DEPTH_, int SCORED_RUN_, bool IS_ALIGNED_, bool ZERO_HIDDEN_ROWS_, bool ZERO_NAN_ROWS_>
struct Constants {
  static constexpr Weighting WEIGHTING = WEIGHTING_;
  static constexpr int DEPTH = DEPTH_, WIDTH = WIDTH_, GATE_DEPTH = GATE_DEPTH_, SCORED_RUN = SCORED_RUN_;
  static constexpr bool IS_ALIGNED = IS_ALIGNED_, ZERO_HIDDEN_ROWS = ZERO_HIDDEN_ROWS_, ZERO_NAN_ROWS = ZERO_NAN_ROWS_;
};

// The two halves of a score kernel.
template <class Load, class Finish> struct ScoreKernel {
  Load load;      // (head, row, key): what it reads for a run of keys
  Finish finish;  // (head, row, key, scores[SCORED_RUN], loaded): replaces the scores

  INLINE ScoreKernel(Load load, Finish finish) : load(load), finish(finish) {}
};

// Leaves the scaled products as they are.
struct PlainScore {
  struct Nothing {};

  INLINE Nothing load(u32, u32, int) const { return {}; }
  INLINE void finish(u32, u32, int, f32*, Nothing) const {}
};

// The same for a scale that is positive, and so keeps the products in order.
struct NoScore : PlainScore {};

// A factor on each weight: a product of GATE_DEPTH terms, less an offset.
template <class QueryOf, class KeysOf, class OffsetOf> struct Gate {
  QueryOf query_of;    // (head, row): its first feature
  KeysOf keys_of;      // (head): Lines
  OffsetOf offset_of;  // (head, row, key)

  INLINE Gate(QueryOf query_of, KeysOf keys_of, OffsetOf offset_of) : query_of(query_of), keys_of(keys_of), offset_of(offset_of) {}
};
struct NoGate {};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

template <class Fixed, class QueryOf, class KeysOf, class ValuesOf, class BoundsOf, class Score, class AnyGate, class Store>
struct Problem : Fixed {
  // Without a score kernel the scores stay unscaled, and the scale joins the exponential's own factor.
  static constexpr bool HAS_SCORE = !IS_SAME<Score, NoScore>;

  u32 heads, rows;
  int keys;
  f32 scale;
  QueryOf query_of;    // (head, row): its first feature
  KeysOf keys_of;      // (head): Lines
  ValuesOf values_of;  // (head): Lines
  BoundsOf bounds_of;  // (head, row): Bounds
  Score score;         // a ScoreKernel, or one of its stand-ins
  AnyGate gate;
  Store store;         // (head, row, column, results[STORED_RUN])

  INLINE Problem(Fixed, i64 heads, i64 rows, i64 keys, f32 scale, QueryOf query_of, KeysOf keys_of, ValuesOf values_of,
                 BoundsOf bounds_of, Score score, AnyGate gate, Store store)
      : heads(heads), rows(rows), keys(keys), scale(scale), query_of(query_of), keys_of(keys_of), values_of(values_of),
        bounds_of(bounds_of), score(score), gate(gate), store(store) {
    // The counters have 32 bits. Failing the launch is better than wrapping them.
    if ((keys | rows | heads * (rows / 16 + 1)) >> 30) __trap();
  }

  // The keys that a row sees. A row past the last stands for the last.
  INLINE Range seen(u32 head, u32 row) const {
    const Bounds bounds = bounds_of(head, minimum(row, rows - 1));
    const auto clamped = [&](i64 key) { return int(maximum(minimum(key, i64(keys)), i64(0))); };
    return {clamped(bounds.first), clamped(bounds.end)};
  }

  // The least range that holds all that `COUNT` rows see. A whole warp calls it.
  template <int COUNT> INLINE Range seen_by_any(u32 head, u32 first_row) const {
    Range all = {keys, 0};
    UNROLL for (int row = 0; row < COUNT; row += 32) {
      const Range one = seen(head, first_row + row + threadIdx.x % minimum(COUNT, 32));
      if (!one.is_empty()) all = {minimum(all.first, one.first), maximum(all.end, one.end)};
    }
    return {__reduce_min_sync(WHOLE_WARP, all.first), __reduce_max_sync(WHOLE_WARP, all.end)};
  }

  // What is taken from each score of a row before the exponential, given the greatest so far.
  INLINE f32 shift_for(f32 top) const { return top == -INFINITE ? 0 : HAS_SCORE ? top : top * (scale * LOG2_E); }

  INLINE f32 weight(f32 score, f32 shift) const {
    return quick_exp2(HAS_SCORE ? (score - shift) * LOG2_E : fmaf(score, scale * LOG2_E, -shift));
  }

  // The logarithm of the sum of a row's exponentials, from the total of its weights.
  INLINE f32 log_total(f32 top, f32 total) const { return shift_for(top) * (HAS_SCORE ? 1 : 1 / LOG2_E) + logf(total); }

  // The factor that takes weights under `old_top` to `shift`. It rounds the old shift as `shift_for` did.
  INLINE f32 rescaling(f32 old_top, f32 shift) const {
    return quick_exp2(HAS_SCORE ? (old_top - shift) * LOG2_E : old_top * (scale * LOG2_E) - shift);
  }
};

// The tiles of `TILE_KEYS` keys that meet a range. Tiles start at multiples of their size.
template <int TILE_KEYS> INLINE Range tiles_of(Range keys) {
  if (keys.is_empty()) return {0, 0};
  return {int(u32(keys.first) / TILE_KEYS), int((u32(keys.end) + TILE_KEYS - 1) / TILE_KEYS)};
}

}  // namespace attention
