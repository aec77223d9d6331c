// Integer products of a row by quantized weights, which take a third of the instructions that expanding them does.
//
// Each 32 terms of the row are rounded to 16-bit integers with one scale. A thread takes a *pair* of blocks at a time,
// since that is a whole and odd number of words, and so a warp reads shared memory without conflicts.

#pragma once
#include "pieces.cuh"

namespace products {

constexpr int BLOCK_TERMS = 32, PAIR_TERMS = 2 * BLOCK_TERMS;

struct __align__(16) RoundedPair {
  // Two terms in each.
  u32 words[2][BLOCK_TERMS / 2];
  f32 scales[2];
  i32 sums[2];
};

// Adds the two terms of `terms` times two bytes of `codes`: its upper ones or its lower ones.
#define DEFINE_DOT(NAME, CODES)                                                                                  \
  INLINE i32 NAME(i32 sum, u32 terms, u32 codes, bool is_upper) {                                                \
    if (is_upper) asm("dp2a.hi.s32." CODES " %0, %1, %2, %0;" : "+r"(sum) : "r"(terms), "r"(codes));             \
    else asm("dp2a.lo.s32." CODES " %0, %1, %2, %0;" : "+r"(sum) : "r"(terms), "r"(codes));                      \
    return sum;                                                                                                  \
  }
DEFINE_DOT(add_signed_dot, "s32")
DEFINE_DOT(add_unsigned_dot, "u32")
#undef DEFINE_DOT

// Rounds one piece. The threads of its block's other three pieces must do the same.
INLINE void round_piece(RoundedPair* pairs, const f32 (&terms)[PIECE_TERMS], u32 index) {
  // The reciprocal of a lower scale would overflow.
  constexpr f32 GREATEST_CODE = 32767, LEAST_MAGNITUDE = 0x1p-110f;
  // A sum with this has the nearest integer in its lowest bits.
  constexpr f32 ROUNDER = 0x1.8p23f;
  const u32 quartet = 0xfu << (threadIdx.x & 28);
  // As bits, a NaN is the greatest.
  u32 greatest = __float_as_uint(LEAST_MAGNITUDE);
  UNROLL for (int e = 0; e < PIECE_TERMS; e++) greatest = maximum(greatest, __float_as_uint(terms[e]) & 0x7fffffff);
  UNROLL for (int distance = 1; distance < 4; distance *= 2) greatest = maximum(greatest, exchange(quartet, greatest, distance));
  const f32 scale = __uint_as_float(greatest) * (1 / GREATEST_CODE), factor = __fdividef(1, scale);

  RoundedPair& pair = pairs[index / 8];
  u32 words[4];
  i32 sum = 0;
  UNROLL for (int w = 0; w < 4; w++) {
    const f32 low = fmaf(terms[2 * w], factor, ROUNDER), high = fmaf(terms[2 * w + 1], factor, ROUNDER);
    words[w] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x5410);
    sum = add_signed_dot(sum, words[w], 0x0101, false);
  }
  ((uint4*)pair.words)[index % 8] = {words[0], words[1], words[2], words[3]};
  UNROLL for (int distance = 1; distance < 4; distance *= 2) sum += exchange(quartet, sum, distance);
  if (index % 4 == 0) {
    // An infinity leaves no codes that mean anything, so it becomes NaN.
    pair.scales[index / 4 % 2] = fmaf(scale, 0, scale);
    pair.sums[index / 4 % 2] = sum;
  }
}

// Rounds a row, with all THREADS of a block.
template <int DEPTH, int THREADS, class Left> INLINE void round_row(RoundedPair* pairs, const Left* row) {
  constexpr u32 PIECES = DEPTH / PIECE_TERMS, AT_ONCE = 4;
  NO_UNROLL for (u32 first = 0; first < PIECES; first += AT_ONCE * THREADS) {
    f32 terms[AT_ONCE][PIECE_TERMS];
    const auto index = [&](int turn) { return first + turn * THREADS + threadIdx.x % THREADS; };
    UNROLL for (int turn = 0; turn < AT_ONCE; turn++) {
      if (index(turn) < PIECES) load_beside<f32>(terms[turn], row, index(turn));
    }
    UNROLL for (int turn = 0; turn < AT_ONCE; turn++) {
      if (index(turn) < PIECES) round_piece(pairs, terms[turn], index(turn));
    }
  }
}

// The sum of products with a block whose codes start at the half-word `first` of `words`.
template <class T> struct Codes;

template <> struct Codes<q8_0> {
  static constexpr int PAIR_WORDS = 17;

  static INLINE i32 dot(const u32* words, int first, const u32 (&terms)[BLOCK_TERMS / 2], i32) {
    i32 sum = 0;
    UNROLL for (int h = 0; h < 16; h++) sum = add_signed_dot(sum, terms[h], words[(first + h) / 2], (first + h) % 2);
    return sum;
  }
};

template <> struct Codes<q4_0> {
  static constexpr int PAIR_WORDS = 9, ZERO = 8;

  static INLINE i32 dot(const u32* words, int first, const u32 (&terms)[BLOCK_TERMS / 2], i32 sum_of_terms) {
    // The upper codes are left where they are, and so count 16 times.
    i32 lower = -ZERO * sum_of_terms, upper = 0;
    UNROLL for (int h = 0; h < 8; h++) {
      const u32 word = words[(first + h) / 2];
      lower = add_unsigned_dot(lower, terms[h], word & 0x0f0f0f0f, (first + h) % 2);
      upper = add_unsigned_dot(upper, terms[8 + h], word & 0xf0f0f0f0, (first + h) % 2);
    }
    return lower + (upper >> 4);
  }
};

// Adds one pair of each of a warp's columns.
template <int COLUMNS, int LINE_BYTES, class T> INLINE void add_pairs(f32 (&sums)[COLUMNS], const RoundedPair* pairs, const u8* columns, u32 index) {
  constexpr int PAIR_WORDS = Codes<T>::PAIR_WORDS;
  const RoundedPair x = pairs[index];
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    u32 words[PAIR_WORDS];
    UNROLL for (int w = 0; w < PAIR_WORDS; w++) words[w] = ((const u32*)(columns + c * LINE_BYTES))[index * PAIR_WORDS + w];
    UNROLL for (int block = 0; block < 2; block++) {
      const int start = block * PAIR_WORDS;
      const f32 scale = widen(f16{u16(words[start / 2] >> start % 2 * 16)});
      sums[c] = fmaf(Codes<T>::dot(words, start + 1, x.words[block], x.sums[block]) * scale, x.scales[block], sums[c]);
    }
  }
}

}  // namespace products
