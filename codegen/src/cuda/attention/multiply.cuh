// The three ways in which a warp multiplies: by the keys for its scores, and by the values for its sums.
// All of them leave fragments as `mma.sync` does, so they share the softmax.

#pragma once
#include "attention/staging.cuh"

namespace attention {

using ampere::load_matrices;
using ampere::mma;

// Half floats on the tensor cores. The weights are rounded to that dtype.
template <class Half> struct HalfProducts {
  using Element = Half;

  template <class Queries, class Keys, int BANDS, int FRAGMENTS>
  static INLINE void score(Queries queries, Keys keys, f32 (&scores)[BANDS][FRAGMENTS][4]) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int chunk = 0; chunk < Keys::COLUMNS / 8; chunk += 2) {
      u32 left[BANDS][4], right[4];
      UNROLL for (int band = 0; band < BANDS; band++) {
        load_matrices<false>(left[band], queries.chunk(band * BAND_ROWS + lane % 16, chunk + lane / 16));
      }
      UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
        load_matrices<false>(right, keys.chunk(fragment * 8 + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
        UNROLL for (int band = 0; band < BANDS; band++) {
          mma(Half(), scores[band][fragment], left[band], right[0], right[1]);
          mma(Half(), scores[band][fragment + 1], left[band], right[2], right[3]);
        }
      }
    }
  }

  template <class Values, int BANDS, int FRAGMENTS, int SUMS>
  static INLINE void add(const f32 (&weights)[BANDS][FRAGMENTS][4], Values values, f32 (&sums)[BANDS][SUMS][4]) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
      u32 left[BANDS][4], right[4];
      UNROLL for (int band = 0; band < BANDS; band++) round_weights<Half>(left[band], weights[band] + fragment);
      UNROLL for (int sum = 0; sum < SUMS; sum += 2) {
        load_matrices<true>(right, values.chunk(fragment * 8 + lane % 16, sum + lane / 16));
        UNROLL for (int band = 0; band < BANDS; band++) {
          mma(Half(), sums[band][sum], left[band], right[0], right[1]);
          mma(Half(), sums[band][sum + 1], left[band], right[2], right[3]);
        }
      }
    }
  }
};

// `f32` on the tensor cores, at its own precision: each number is the sum of two TF32 numbers, and three
// of the four products of the parts are kept (3xTF32). The tensor cores round their sums toward zero, so
// the small products are summed apart, and no sum stays in them for longer than a tile.
struct SplitProducts {
  using Element = f32;

  template <int COUNT> struct Parts {
    u32 high[COUNT], low[COUNT];

    // The tensor cores ignore the 13 lowest bits, which truncates the low part. The high part is rounded.
    INLINE void set(int at, f32 number) {
      constexpr u32 IGNORED = (1 << 13) - 1, HALF = 1 << 12;
      high[at] = (__float_as_uint(number) + HALF) & ~IGNORED;
      const f32 rest = number - __uint_as_float(high[at]);
      low[at] = __float_as_uint(rest);
    }
  };

  template <int COUNT>
  static INLINE void multiply(f32 (&large)[4], f32 (&small)[4], const Parts<4>& left, const Parts<COUNT>& right, int at) {
    mma(f32(), small, left.low, right.high[at], right.high[at + 1]);
    mma(f32(), large, left.high, right.high[at], right.high[at + 1]);
    mma(f32(), small, left.high, right.low[at], right.low[at + 1]);
  }

  static INLINE Parts<4> load(const u8* line) {
    u32 words[4];
    load_matrices<false>(words, line);
    Parts<4> parts;
    UNROLL for (int e = 0; e < 4; e++) parts.set(e, __uint_as_float(words[e]));
    return parts;
  }

  template <class Queries, class Keys, int FRAGMENTS>
  static INLINE void score(Queries queries, Keys keys, f32 (&scores)[1][FRAGMENTS][4]) {
    const int lane = threadIdx.x % 32;
    f32 small[FRAGMENTS][4] = {};
    _Pragma("unroll 4") for (int chunk = 0; chunk < Keys::COLUMNS / 4; chunk += 4) {
      const Parts<4> first = load(queries.chunk(lane % 16, chunk + lane / 16));
      const Parts<4> second = load(queries.chunk(lane % 16, chunk + 2 + lane / 16));
      UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        const Parts<4> right = load(keys.chunk(fragment * 8 + lane % 8, chunk + lane / 8));
        multiply(scores[0][fragment], small[fragment], first, right, 0);
        multiply(scores[0][fragment], small[fragment], second, right, 2);
      }
    }
    UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) scores[0][e / 4][e % 4] += small[e / 4][e % 4];
  }

  // A thread's two columns of a fragment serve as its two terms of the left operand, and it reads the
  // values of the same two lines.
  template <class Values, int FRAGMENTS, int SUMS>
  static INLINE void add(const f32 (&weights)[1][FRAGMENTS][4], Values values, f32 (&sums)[1][SUMS][4]) {
    const int lane = threadIdx.x % 32;
    Parts<4> left[FRAGMENTS];
    UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) left[e / 4].set(e % 4, weights[0][e / 4][e % 2 * 2 + e % 4 / 2]);
    UNROLL for (int sum = 0; sum < SUMS; sum++) {
      f32 large[4] = {}, small[4] = {};
      UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        Parts<2> right;
        UNROLL for (int e = 0; e < 2; e++) right.set(e, values[fragment * 8 + lane % 4 * 2 + e][sum * 8 + lane / 4]);
        multiply(large, small, left[fragment], right, 0);
      }
      UNROLL for (int e = 0; e < 4; e++) sums[0][sum][e] += large[e] + small[e];
    }
  }
};

// Plain multiply-adds in `f32`.
struct PlainProducts {
  using Element = f32;

  template <class Queries, class Keys, int FRAGMENTS>
  static INLINE void score(Queries queries, Keys keys, f32 (&scores)[1][FRAGMENTS][4]) {
    const int lane = threadIdx.x % 32;
    _Pragma("unroll 2") for (int chunk = 0; chunk < Keys::COLUMNS / 4; chunk++) {
      UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) {
        const float4 query = *(const float4*)queries.chunk(lane / 4 + e % 4 / 2 * 8, chunk);
        const float4 key = *(const float4*)keys.chunk(e / 4 * 8 + lane % 4 * 2 + e % 2, chunk);
        f32& score = scores[0][e / 4][e % 4];
        score = fmaf(query.x, key.x, score);
        score = fmaf(query.y, key.y, score);
        score = fmaf(query.z, key.z, score);
        score = fmaf(query.w, key.w, score);
      }
    }
  }

  template <class Values, int FRAGMENTS, int SUMS>
  static INLINE void add(const f32 (&weights)[1][FRAGMENTS][4], Values values, f32 (&sums)[1][SUMS][4]) {
    _Pragma("unroll 1") for (int owner = 0; owner < 4; owner++) {
      UNROLL for (int e = 0; e < 2 * FRAGMENTS; e++) {
        const f32* const line = values[e / 2 * 8 + owner * 2 + e % 2] + threadIdx.x % 4 * 2;
        UNROLL for (int half = 0; half < 2; half++) {
          const f32 weight = __shfl_sync(WHOLE_WARP, weights[0][e / 2][2 * half + e % 2], owner, 4);
          UNROLL for (int sum = 0; sum < SUMS; sum++) {
            const float2 pair = *(const float2*)(line + sum * 8);
            sums[0][sum][2 * half] = fmaf(weight, pair.x, sums[0][sum][2 * half]);
            sums[0][sum][2 * half + 1] = fmaf(weight, pair.y, sums[0][sum][2 * half + 1]);
          }
        }
      }
    }
  }
};

}  // namespace attention
