// Reads half floats and quantized blocks as `f32`.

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
template <class T> INLINE f32 expanded(const T* line, i64 at, i64 stride) { return widen(line[at * stride]); }
INLINE f32 expanded(const q8_0* line, i64 position, i64) {
  const u32 at = position;
  const q8_0* const block = line + at / 32 * 34ull;
  return scale_of(block) * i8(block[2 + at % 32].byte);
}
INLINE f32 expanded(const q4_0* line, i64 position, i64) {
  const u32 at = position;
  const q4_0* const block = line + at / 32 * 18ull;
  return scale_of(block) * ((block[2 + at % 16].byte >> at % 32 / 16 * 4 & 15) - 8);
}
