// Reads a line of an operand in *pieces* of 8 terms, with a few instructions for each term in every encoding.
// A line of floats is aligned to 16 bytes, and one of blocks to 2.

#pragma once
#include "encodings.cuh"

namespace products {

constexpr int PIECE_TERMS = 8;

// The values of a piece are its terms times its scale. The terms are two runs of 4, which start GAP apart.
template <class T> struct Piece {
  static constexpr int GAP = 4;
  static constexpr bool IS_SCALED = false;
  f32 terms[PIECE_TERMS], scale = 1;

  static INLINE u32 first_term(u32 index) { return index * PIECE_TERMS; }

  INLINE Piece(const T* line, u32 index) {
    T stored[PIECE_TERMS];
    Spread<PIECE_TERMS, 1, 1>::template load<WHOLE>(stored, line + first_term(index), ALL);
    UNROLL for (int e = 0; e < PIECE_TERMS; e++) terms[e] = widen(stored[e]);
  }
};

// The BITS bits of `word` from SHIFT on, less ZERO. Converting an integer is slow, so they are put into the
// mantissa of a float in which the lowest of them counts 1.
template <int SHIFT, int BITS, int ZERO> INLINE f32 code_at(u32 word) {
  constexpr u32 MASK = ((1 << BITS) - 1) << SHIFT, EXPONENT = 127 + 23 - SHIFT;
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(word), "n"(MASK), "r"(EXPONENT << 23));
  return __uint_as_float(bits) - f32((1 << (23 - SHIFT)) + ZERO);
}

// A block has four pieces.
template <> struct Piece<q8_0> {
  static constexpr int GAP = 4;
  static constexpr bool IS_SCALED = true;
  f32 terms[PIECE_TERMS], scale;

  static INLINE u32 first_term(u32 index) { return index * PIECE_TERMS; }

  INLINE Piece(const q8_0* line, u32 index) {
    const u16* const block = (const u16*)line + index / 4 * 17;
    scale = widen(f16{block[0]});
    UNROLL for (int pair = 0; pair < 4; pair++) {
      const u32 unsigned_codes = block[1 + index % 4 * 4 + pair] ^ 0x8080;
      terms[2 * pair] = code_at<0, 8, 128>(unsigned_codes);
      terms[2 * pair + 1] = code_at<8, 8, 128>(unsigned_codes);
    }
  }
};

// A byte has a term of the block's first half, and above it one of the second.
template <> struct Piece<q4_0> {
  static constexpr int GAP = 16;
  static constexpr bool IS_SCALED = true;
  f32 terms[PIECE_TERMS], scale;

  static INLINE u32 first_term(u32 index) { return index / 4 * 32 + index % 4 * 4; }

  INLINE Piece(const q4_0* line, u32 index) {
    const u16* const block = (const u16*)line + index / 4 * 9;
    scale = widen(f16{block[0]});
    UNROLL for (int pair = 0; pair < 2; pair++) {
      const u32 codes = block[1 + index % 4 * 2 + pair];
      terms[2 * pair] = code_at<0, 4, 8>(codes);
      terms[2 * pair + 1] = code_at<8, 4, 8>(codes);
      terms[4 + 2 * pair] = code_at<4, 4, 8>(codes);
      terms[4 + 2 * pair + 1] = code_at<12, 4, 8>(codes);
    }
  }
};

// The floats of `line` at the terms that a piece of `Other` has.
template <class Other, class T> INLINE void load_beside(f32 (&terms)[PIECE_TERMS], const T* line, u32 index) {
  UNROLL for (int run = 0; run < 2; run++) {
    T stored[4];
    Spread<4, 1, 1>::template load<WHOLE>(stored, line + Piece<Other>::first_term(index) + run * Piece<Other>::GAP, ALL);
    UNROLL for (int e = 0; e < 4; e++) terms[4 * run + e] = widen(stored[e]);
  }
}

}  // namespace products
