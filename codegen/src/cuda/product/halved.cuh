// Rounds the operands of a product to half floats, for the tensor cores. A block has one line.

#pragma once
#include "operands.cuh"
#include "pieces.cuh"

namespace products {

constexpr int HALVING_THREADS = 128;

// If there are `factors`, the line is scaled by the power of two that brings its greatest term just under 2^15,
// so that none overflows an `f16`. Its factor undoes that.
template <class Half, class T> INLINE void halve_line(const Matrices<T>& from, u32 depth, Half* to, f32* factors) {
  constexpr u32 BIAS = 127, TOP_EXPONENT = 14;
  const T* const line = from.line(0, blockIdx.x);
  const u32 pieces = depth / PIECE_TERMS;
  follow_last_launch();

  f32 scale = 1;
  if constexpr (sizeof(T) == sizeof(f32)) {
    if (factors) {
      f32 top = 0;
      _Pragma("unroll 4") for (u32 index = threadIdx.x; index < pieces; index += HALVING_THREADS) {
        const Piece<T> piece(line, index);
        UNROLL for (int e = 0; e < PIECE_TERMS; e++) top = fmaxf(top, fabsf(piece.terms[e]));
      }
      top = reduce_threads<HALVING_THREADS>(top, [](f32 a, f32 b) { return fmaxf(a, b); });
      // The factor must stay a normal number.
      const u32 exponent = maximum(__float_as_uint(top) >> 23, TOP_EXPONENT + 1) - TOP_EXPONENT;
      scale = __uint_as_float((2 * BIAS - exponent) << 23);
      if (threadIdx.x == 0) factors[blockIdx.x] = __uint_as_float(exponent << 23);
    }
  }

  using Run = Spread<4, 1, 1>;
  _Pragma("unroll 4") for (u32 index = threadIdx.x; index < pieces; index += HALVING_THREADS) {
    const Piece<T> piece(line, index);
    UNROLL for (int run = 0; run < 2; run++) {
      f32 values[4];
      Half halves[4];
      UNROLL for (int e = 0; e < 4; e++) values[e] = piece.terms[4 * run + e] * (piece.scale * scale);
      Run::narrow_all(halves, values);
      Run::store<WHOLE>(halves, to + (u64(blockIdx.x) * depth + piece.first_term(index) + run * piece.GAP), ALL);
    }
  }
}

}  // namespace products
