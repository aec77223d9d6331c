// Reads half floats and quantized blocks as `f32`, and multiplies by weights that are stored so.

#pragma once
#include "lanes.cuh"

template <class T> struct Matrix {
  T* data;
  i64 row_stride, col_stride;
};

// One byte of a run of blocks. A block is an `f16` scale and the integers of 32 values, at any address.
struct q8_0 { u8 byte; };
struct q4_0 { u8 byte; };

template <class Format> INLINE f32 scale_of(const Format* block) { return widen(f16{u16(block[0].byte | block[1].byte << 8)}); }

// The value at a position of a line. Blocks have no stride.
template <class T> INLINE f32 expanded(const T* line, u32 at, i64 stride) { return widen(line[at * stride]); }
INLINE f32 expanded(const q8_0* line, u32 at, i64) {
  const q8_0* const block = line + at / 32 * 34ull;
  return scale_of(block) * i8(block[2 + at % 32].byte);
}
INLINE f32 expanded(const q4_0* line, u32 at, i64) {
  const q4_0* const block = line + at / 32 * 18ull;
  return scale_of(block) * ((block[2 + at % 16].byte >> at % 32 / 16 * 4 & 15) - 8);
}

// out[count * m, n] = activate(a[count, m, k] @ b[k, n]). A warp has 8 rows and 4 columns, and splits the depth.
template <class T, class Activate>
INLINE void multiply_narrow(f32* out, Matrix<const f32> a, i64 a_step, Matrix<const T> b, i64 count, i64 m, i64 n, i64 k, Activate activate) {
  const u32 lane = threadIdx.x % 32, bands = (count * m + 7) / 8;
  const i64 row = i64(blockIdx.x % bands) * 8, col = i64(blockIdx.x / bands) * 16 + threadIdx.x / 32 * 4;
  if (col >= n) return;
  const int live = minimum(count * m - row, i64(8));
  const bool is_aligned = a.col_stride == 1 && (k | a.row_stride | a_step) % 4 == 0 && u64(a.data) % 16 == 0;
  const f32* lines[8];
  UNROLL for (int r = 0; r < 8; r++) {
    const i64 product = count == 1 ? 0 : (row + r) / m;
    lines[r] = a.data + product * a_step + (row + r - product * m) * a.row_stride;
  }
  f32 sums[32] = {};
  _Pragma("unroll 2") for (u32 at = lane * 4; at < k; at += 128) {
    const auto is_inside = [&](int e) { return k % 4 == 0 || at + e < k; };
    f32 weights[4][4];
    UNROLL for (int c = 0; c < 4; c++) {
      const T* const column = b.data + minimum(col + c, n - 1) * b.col_stride;
      UNROLL for (int e = 0; e < 4; e++) weights[c][e] = is_inside(e) ? expanded(column, (at & ~3u) | e, b.row_stride) : 0;
    }
    UNROLL for (int r = 0; r < 8; r++) {
      if (r >= live) break;
      union { float4 word; f32 lanes[4]; } x;
      if (is_aligned) {
        x.word = *(const float4*)(lines[r] + at);
      } else {
        UNROLL for (int e = 0; e < 4; e++) x.lanes[e] = is_inside(e) ? lines[r][(at + e) * a.col_stride] : 0;
      }
      UNROLL for (int e = 0; e < 16; e++) sums[r * 4 + e % 4] = fmaf(x.lanes[e / 4], weights[e % 4][e / 4], sums[r * 4 + e % 4]);
    }
  }
  // Each round halves the sums that a thread keeps, until it has the whole of the one with its number.
  UNROLL for (int half = 16; half > 0; half /= 2) {
    UNROLL for (int e = 0; e < 16; e++) {
      if (e >= half) break;
      const f32 low = sums[e], high = sums[e + half];
      sums[e] = (lane & half ? high : low) + exchange(~0u, lane & half ? low : high, half);
    }
  }
  if (lane / 4 < live && col + lane % 4 < n) out[(row + lane / 4) * n + col + lane % 4] = activate(sums[0]);
}
