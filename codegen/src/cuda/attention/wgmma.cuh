// Hopper's asynchronous products, for attention: a warpgroup of four warps multiplies 64 rows at once, by
// operands that it reads straight from shared memory.

#pragma once
#include "attention/staging.cuh"
#include "hopper.cuh"

namespace attention {

constexpr int SWIZZLE_BYTES = 128;
// The swizzle repeats after eight lines, and a tile starts at a multiple of that.
constexpr int SWIZZLE_PERIOD_BYTES = 8 * SWIZZLE_BYTES;

// Half floats in slabs of 64 columns. The chunks of a slab's line are permuted by the line's number.
template <class Half, int LINES_, int COLUMNS_> struct SwizzledTile {
  using Element = Half;
  static constexpr int LINES = LINES_, COLUMNS = COLUMNS_;
  static constexpr int SLAB_BYTES = LINES * SWIZZLE_BYTES, BYTES = padded(COLUMNS, 64) / 64 * SLAB_BYTES;
  u8* start;

  INLINE u8* chunk(u32 line, u32 index) const {
    return start + index / 8 * SLAB_BYTES + line * SWIZZLE_BYTES + (index ^ line) % 8 * CHUNK_BYTES;
  }

  // The matrix descriptor of the part from a line, which is a multiple of 8, and a column on.
  INLINE u64 describe(int line, int column) const {
    const u32 offset = column / 64 * SLAB_BYTES + line * SWIZZLE_BYTES + column % 64 * sizeof(Half);
    const u64 first = hopper::descriptor<SWIZZLE_BYTES>(shared_address(start), SLAB_BYTES);
    // The address is in the low word, and never carries out of it.
    return first >> 32 << 32 | u32(u32(first) + offset / 16);
  }
};

#define ATTENTION_SUMS_4(at) "+f"(c[at][0]), "+f"(c[at][1]), "+f"(c[at][2]), "+f"(c[at][3])
#define ATTENTION_SUMS_16(at) ATTENTION_SUMS_4(at), ATTENTION_SUMS_4(at + 1), ATTENTION_SUMS_4(at + 2), ATTENTION_SUMS_4(at + 3)
#define ATTENTION_SUMS_32 ATTENTION_SUMS_16(0), ATTENTION_SUMS_16(4)
#define ATTENTION_SUMS_64 ATTENTION_SUMS_32, ATTENTION_SUMS_16(8), ATTENTION_SUMS_16(12)
#define ATTENTION_TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define ATTENTION_NAMES_32 "{" ATTENTION_TEN() ATTENTION_TEN(1) ATTENTION_TEN(2) "%30, %31}, "
#define ATTENTION_NAMES_64 \
  "{" ATTENTION_TEN() ATTENTION_TEN(1) ATTENTION_TEN(2) ATTENTION_TEN(3) ATTENTION_TEN(4) ATTENTION_TEN(5) "%60, %61, %62, %63}, "
#define ATTENTION_WGMMA(COLUMNS, T) "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." #T "." #T " "

// `start_scores`: c[64, COLUMNS] = a[64, 16] * b[COLUMNS, 16], plus c if `ADDS`.
// `start_sums`: c[64, COLUMNS] += a[64, 16] * b[16, COLUMNS], with `a` in registers.
#define ATTENTION_PRODUCTS(T)                                                                              \
  template <int COLUMNS, int ADDS> INLINE void start_scores(T, f32 (*c)[4], u64 a, u64 b) {                \
    if constexpr (COLUMNS == 128) {                                                                        \
      asm volatile(ATTENTION_WGMMA(128, T) ATTENTION_NAMES_64 "%64, %65, %66, 1, 1, 0, 0;"                 \
                   : ATTENTION_SUMS_64 : "l"(a), "l"(b), "n"(ADDS) : "memory");                            \
    } else {                                                                                               \
      asm volatile(ATTENTION_WGMMA(64, T) ATTENTION_NAMES_32 "%32, %33, %34, 1, 1, 0, 0;"                  \
                   : ATTENTION_SUMS_32 : "l"(a), "l"(b), "n"(ADDS) : "memory");                            \
    }                                                                                                      \
  }                                                                                                        \
  template <int COLUMNS> INLINE void start_sums(T, f32 (*c)[4], const u32 (&a)[4], u64 b) {                \
    if constexpr (COLUMNS == 128) {                                                                        \
      asm volatile(ATTENTION_WGMMA(128, T) ATTENTION_NAMES_64 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"     \
                   : ATTENTION_SUMS_64 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory");   \
    } else {                                                                                               \
      asm volatile(ATTENTION_WGMMA(64, T) ATTENTION_NAMES_32 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"      \
                   : ATTENTION_SUMS_32 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory");   \
    }                                                                                                      \
  }
ATTENTION_PRODUCTS(f16)
ATTENTION_PRODUCTS(bf16)

// Keeps the compiler from moving a use of these registers across the start or the end of a product.
template <int FRAGMENTS> INLINE void pin(f32 (&sums)[FRAGMENTS][4]) {
  UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) asm volatile("" : "+f"(sums[e / 4][e % 4])::"memory");
}
template <int FRAGMENTS> INLINE void pin(u32 (&operands)[FRAGMENTS][4]) {
  UNROLL for (int e = 0; e < 4 * FRAGMENTS; e++) asm volatile("" : "+r"(operands[e / 4][e % 4])::"memory");
}

template <class Queries, class Keys, int FRAGMENTS>
INLINE void start_scoring(Queries queries, int first_line, Keys keys, f32 (&scores)[FRAGMENTS][4]) {
  using Half = typename Keys::Element;
  pin(scores);
  hopper::begin_wgmmas();
  start_scores<Keys::LINES, 0>(Half(), scores, queries.describe(first_line, 0), keys.describe(0, 0));
  UNROLL for (int column = 16; column < Keys::COLUMNS; column += 16) {
    start_scores<Keys::LINES, 1>(Half(), scores, queries.describe(first_line, column), keys.describe(0, column));
  }
  hopper::commit_wgmmas();
}

template <class Values, int STEPS, int FRAGMENTS>
INLINE void start_adding(u32 (&weights)[STEPS][4], Values values, f32 (&sums)[FRAGMENTS][4]) {
  using Half = typename Values::Element;
  constexpr int WIDE_COLUMNS = Values::COLUMNS / 128 * 128;
  pin(weights);
  pin(sums);
  hopper::begin_wgmmas();
  UNROLL for (int step = 0; step < STEPS; step++) {
    UNROLL for (int column = 0; column < WIDE_COLUMNS; column += 128) {
      start_sums<128>(Half(), sums + column / 8, weights[step], values.describe(16 * step, column));
    }
    if constexpr (WIDE_COLUMNS < Values::COLUMNS) {
      start_sums<64>(Half(), sums + WIDE_COLUMNS / 8, weights[step], values.describe(16 * step, WIDE_COLUMNS));
    }
  }
  hopper::commit_wgmmas();
}

}  // namespace attention
