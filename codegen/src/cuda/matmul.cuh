// activation(alpha * a @ b + beta * bias) in one pass, on half floats and on Hopper alone.
//
// A block stays on its multiprocessor and takes one tile of 128 by 256 after another. One warp has
// the copy engine fetch the factors, eight multiply them and leave the rounded sums in shared memory,
// and three apply the activation and store, while the next tile is being multiplied.

#pragma once
#include "elements.cuh"

// A factor as [batch, outer, inner], in boxes of 64 by 64 that are swizzled over 128 bytes.
struct alignas(128) TensorMap { u64 words[16]; };

// `out` is row-major, and `n` is a multiple of 8. A step is 0 for what all products share, and otherwise
// 1 for a factor and the stride for the bias, which is null if there is none.
template <class T> struct Product {
  T* out;
  const T* bias;
  i64 count, m, n, k, a_step, b_step, bias_step;
};

constexpr int STAGES = 3, BOX_BYTES = 64 * 64 * 2, STAGE_BYTES = 6 * BOX_BYTES;
// The padding spreads the rows of a column over the banks.
constexpr int SUMS_PITCH = 256 + 8;

struct Barrier {
  u64 state;

  INLINE void expect(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_with_bytes(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Waits for the end of a round, counted from 0. Round -1 is over from the start.
  INLINE void wait(u32 round) {
    for (u32 is_over = 0; !is_over;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(is_over) : "r"(shared_address(this)), "r"(round & 1) : "memory");
    }
  }
};

// Two boxes of `a` and four of `b` make a stage.
struct Shared {
  u8 stages[STAGES][STAGE_BYTES];
  u16 sums[128][SUMS_PITCH];
  float2 biases[2][2][128];
  Barrier fetched[STAGES], multiplied[STAGES], summed, stored;
};

// The stage that is next, and how often it was used before.
struct Turn {
  u32 stage = 0, round = 0;
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, round++;
  }
};

// Tiles that run at the same time share rows and columns, so that the cache serves most fetches.
struct Tile {
  int batch, row, col;

  INLINE Tile(u32 number, u32 rows, u32 cols) {
    batch = number / (rows * cols), number %= rows * cols;
    const u32 band = number / (16 * cols) * 16, height = minimum(rows - band, 16u);
    number %= 16 * cols;
    row = (band + number % height) * 128, col = number / height * 256;
  }
};

template <bool DEPTH_IS_INNER> INLINE void fetch_box(u8* to, const TensorMap& map, int depth, int across, int batch, Barrier& done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(shared_address(to)), "l"(&map), "r"(DEPTH_IS_INNER ? depth : across), "r"(DEPTH_IS_INNER ? across : depth),
                 "r"(batch), "r"(shared_address(&done)) : "memory");
}

// Describes 16 of the depth of the boxes at `address` to the matrix units.
template <bool DEPTH_IS_INNER> INLINE u64 describe(u32 address, int part) {
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_LINES = u64(1024 >> 4) << 32, NEXT_BOX = (DEPTH_IS_INNER ? 1 : BOX_BYTES >> 4) << 16;
  return SWIZZLED | EIGHT_LINES | u32(NEXT_BOX + (address >> 4 & 0x3fff) + part * (DEPTH_IS_INNER ? 32 : 16 * 128) / 16);
}

// c[64, 256] += a[64, 16] * b[16, 256], by four warps.
#define EIGHT(at) "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3]), "+f"(c[at + 4]), "+f"(c[at + 5]), "+f"(c[at + 6]), "+f"(c[at + 7])
#define THIRTY_TWO(at) EIGHT(at), EIGHT(at + 8), EIGHT(at + 16), EIGHT(at + 24)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define START_PRODUCT(T)                                                                                          \
  template <int TURN_A, int TURN_B> INLINE void start_product(T, f32 (&c)[128], u64 a, u64 b) {                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." #T "." #T " {"                                    \
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)             \
                 "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, %130, %131;"              \
                 : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)                                  \
                 : "l"(a), "l"(b), "n"(TURN_A), "n"(TURN_B) : "memory");                                          \
  }
START_PRODUCT(f16)
START_PRODUCT(bf16)

// Activates and stores a warp's share of the rows in `shared.sums`.
template <class T, class Activate>
INLINE void store_rows(const Shared& shared, const Product<T>& product, Tile tile, int warp, int warps, Activate activate) {
  const int col = threadIdx.x % 32 * 8, rows = minimum(product.m - tile.row, i64(128));
  if (tile.col + col >= product.n) return;
  T* const corner = product.out + (tile.batch * product.m + tile.row) * product.n + tile.col + col;
  _Pragma("unroll 2") for (int row = warp; row < rows; row += warps) {
    union { uint4 word; T lanes[8]; u32 pairs[4]; } from = {*(const uint4*)&shared.sums[row][col]}, to;
    UNROLL for (int e = 0; e < 4; e++) to.pairs[e] = narrow_pair<T>(activate(widen(from.lanes[2 * e])), activate(widen(from.lanes[2 * e + 1])));
    *(uint4*)(corner + row * product.n) = to.word;
  }
}

template <bool A_DEPTH_IS_INNER, bool B_DEPTH_IS_INNER, class T, class Activate>
INLINE void multiply_in_tiles(const TensorMap& a, const TensorMap& b, const Product<T>& product, f32 alpha, f32 beta, Activate activate) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static_assert(sizeof(Shared) + 1024 <= 216 << 10);
  Shared& shared = *(Shared*)((u8*)shared_words + (0 - shared_address(shared_words)) % 1024);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 rows = (product.m + 127) / 128, cols = (product.n + 255) / 256, tiles = rows * cols * product.count;
  const int depth = product.k;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) shared.fetched[stage].expect(1), shared.multiplied[stage].expect(8);
    shared.summed.expect(8), shared.stored.expect(3);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  follow_last_launch();

  Turn turn;
  u32 round = 0, number = blockIdx.x;
  if (warp == 11) {
    for (; lane == 0 && number < tiles; number += gridDim.x) {
      const Tile tile(number, rows, cols);
      for (int at = 0; at < depth; at += 64, turn.advance()) {
        u8* const stage = shared.stages[turn.stage];
        Barrier& fetched = shared.fetched[turn.stage];
        shared.multiplied[turn.stage].wait(turn.round - 1);
        fetched.arrive_with_bytes(STAGE_BYTES);
        UNROLL for (int box = 0; box < 2; box++) {
          fetch_box<A_DEPTH_IS_INNER>(stage + box * BOX_BYTES, a, at, tile.row + 64 * box, tile.batch * product.a_step, fetched);
        }
        UNROLL for (int box = 0; box < 4; box++) {
          fetch_box<B_DEPTH_IS_INNER>(stage + (2 + box) * BOX_BYTES, b, at, tile.col + 64 * box, tile.batch * product.b_step, fetched);
        }
      }
    }
    return;
  }

  if (warp < 8) {
    const int group = warp / 4, member = threadIdx.x % 128;
    for (;; number += gridDim.x, round++) {
      const Tile tile(number, rows, cols);
      T bias[2] = {};
      if (product.bias && tile.col + 2 * member < product.n) {
        UNROLL for (int e = 0; e < 2; e++) bias[e] = product.bias[tile.batch * product.bias_step + tile.col + 2 * member + e];
      }
      f32 sums[128] = {};
      for (int at = 0; at < depth; at += 64, turn.advance()) {
        const u32 stage = shared_address(shared.stages[turn.stage]);
        shared.fetched[turn.stage].wait(turn.round);
        UNROLL for (int e = 0; e < 128; e++) asm volatile("" : "+f"(sums[e]));
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int part = 0; part < 4; part++) {
          start_product<!A_DEPTH_IS_INNER, !B_DEPTH_IS_INNER>(
              T(), sums, describe<A_DEPTH_IS_INNER>(stage + group * BOX_BYTES, part), describe<B_DEPTH_IS_INNER>(stage + 2 * BOX_BYTES, part));
        }
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
        UNROLL for (int e = 0; e < 128; e++) asm volatile("" : "+f"(sums[e]));
        shared.multiplied[turn.stage].arrive_as_warp();
      }

      // The rounds take turns at two places, so that one meeting keeps a write from the last reads.
      float2* const biases = shared.biases[round % 2][group];
      biases[member] = make_float2(beta * widen(bias[0]), beta * widen(bias[1]));
      asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
      shared.stored.wait(round - 1);
      // Of each 8 columns, a thread has two adjacent ones in two rows, 8 apart.
      UNROLL for (int col = 0; col < 256; col += 16) {
        const float2 added[2] = {biases[col / 2 + lane % 4], biases[col / 2 + 4 + lane % 4]};
        u32 pairs[4];
        UNROLL for (int e = 0; e < 4; e++) {
          pairs[e] = narrow_pair<T>(fmaf(alpha, sums[col / 2 + 2 * e], added[e / 2].x), fmaf(alpha, sums[col / 2 + 2 * e + 1], added[e / 2].y));
        }
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(&shared.sums[warp * 16 + lane % 16][col + lane / 16 * 8])),
                       "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
      }
      shared.summed.arrive_as_warp();
      if (number + gridDim.x >= tiles) break;
    }
  }

  // The warps that multiply get here at the last tile, and help to store it.
  for (; number < tiles; number += gridDim.x, round++) {
    const bool is_last = number + gridDim.x >= tiles;
    shared.summed.wait(round);
    store_rows(shared, product, Tile(number, rows, cols), is_last ? warp : warp - 8, is_last ? 11 : 3, activate);
    if (!is_last) shared.stored.arrive_as_warp();
  }
#else
  __trap();
#endif
}
