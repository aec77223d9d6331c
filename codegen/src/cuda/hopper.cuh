// The instructions that Hopper adds: barriers that count bytes, TMA, clusters and `wgmma`.

#pragma once
#include "elements.cuh"

struct alignas(128) TensorMap { u64 words[16]; };

namespace hopper {

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  // Arrives at this barrier's twin in a block of the cluster.
  INLINE void arrive_in_block(u32 block) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 ::"r"(shared_address(this)), "r"(block) : "memory");
  }
  INLINE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Waits for the end of a phase, counted from 0. Phase -1 is over from the start.
  INLINE void wait(u32 phase) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// Lets TMA and the other blocks of the cluster see the barriers that this thread has set up.
INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
INLINE void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory"); }
template <int COUNT> INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Four matrices of 8 by 8 half floats. Each lane gives the place of one row: lanes 0 to 7 those of the first, and so on.
INLINE void store_matrices(void* row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// Copies aligned bytes that are read just once, and so should be the first to leave L2.
INLINE void copy_once(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define TMA(RANK, MODE) "cp.async.bulk.tensor." #RANK "d.shared::cluster.global" MODE ".mbarrier::complete_tx::bytes"
#define TMA_PLACES "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done))

// Copies a box of a tensor of rank 3. A multicast goes to the same place in both blocks of a cluster of two.
template <bool MULTICASTS> INLINE void copy_box(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  if constexpr (MULTICASTS) {
    asm volatile(TMA(3, "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::TMA_PLACES, "r"(x), "r"(y), "r"(z), "h"(u16(3)) : "memory");
  } else {
    asm volatile(TMA(3, "") " [%0], [%1, {%3, %4, %5}], [%2];" ::TMA_PLACES, "r"(x), "r"(y), "r"(z) : "memory");
  }
}

// Copies one tap of successive windows, in im2col mode. The first window starts at `corner` of `image`.
// Axes are listed from the outermost.
template <int AXES>
INLINE void copy_tap(void* to, const TensorMap& map, Barrier& done, int image, const int (&corner)[AXES], const u16 (&tap)[AXES], int channel) {
  if constexpr (AXES == 1) {
    asm volatile(TMA(3, ".im2col") " [%0], [%1, {%3, %4, %5}], [%2], {%6};"
                 ::TMA_PLACES, "r"(channel), "r"(corner[0]), "r"(image), "h"(tap[0]) : "memory");
  } else if constexpr (AXES == 2) {
    asm volatile(TMA(4, ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 ::TMA_PLACES, "r"(channel), "r"(corner[1]), "r"(corner[0]), "r"(image), "h"(tap[1]), "h"(tap[0]) : "memory");
  } else {
    asm volatile(TMA(5, ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                 ::TMA_PLACES, "r"(channel), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]), "r"(image),
                   "h"(tap[2]), "h"(tap[1]), "h"(tap[0]) : "memory");
  }
}
#undef TMA
#undef TMA_PLACES

// A matrix for `wgmma`, in rows that TMA swizzled over their SWIZZLE bytes. If those run across the depth,
// `next_box` is the distance in bytes to the next 64 lines.
template <int SWIZZLE> INLINE u64 descriptor(u32 address, u32 next_box) {
  constexpr u64 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  constexpr u64 EIGHT_ROWS = 8 * SWIZZLE / 16;
  return MODE << 62 | EIGHT_ROWS << 32 | (next_box / 16 << 16 | (address >> 4 & 0x3fff));
}

INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of the sums past this point.
template <int COUNT> INLINE void pin(f32 (&sums)[COUNT]) {
  UNROLL for (int e = 0; e < COUNT; e++) asm volatile("" : "+f"(sums[e])::"memory");
}

// c[64, N] += a[64, 16] * b[16, N], by one warpgroup. Each thread has N / 2 of the sums.
#define SUMS_8(at) "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3]), "+f"(c[at + 4]), "+f"(c[at + 5]), "+f"(c[at + 6]), "+f"(c[at + 7])
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_96(at) SUMS_64(at), SUMS_32(at + 64)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define NINETY SIXTY TEN(6) TEN(7) TEN(8)
#define DEFINE_WGMMA(T, N, SUMS, OPERANDS)                                                              \
  template <int TRANSPOSES_A, int TRANSPOSES_B> INLINE void wgmma(T, f32 (&c)[N / 2], u64 a, u64 b) {   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" OPERANDS ";"          \
                 : SUMS(0) : "l"(a), "l"(b), "n"(TRANSPOSES_A), "n"(TRANSPOSES_B) : "memory");          \
  }
#define DEFINE_WGMMAS(T)                                                                                \
  DEFINE_WGMMA(T, 16, SUMS_8, "%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, %10, %11")             \
  DEFINE_WGMMA(T, 32, SUMS_16, TEN() "%10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, %18, %19")      \
  DEFINE_WGMMA(T, 64, SUMS_32, THIRTY "%30, %31}, %32, %33, 1, 1, 1, %34, %35")                         \
  DEFINE_WGMMA(T, 128, SUMS_64, SIXTY "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %67")               \
  DEFINE_WGMMA(T, 192, SUMS_96, NINETY "%90, %91, %92, %93, %94, %95}, %96, %97, 1, 1, 1, %98, %99")    \
  DEFINE_WGMMA(T, 256, SUMS_128, NINETY TEN(9) TEN(10) TEN(11)                                          \
               "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, %130, %131")
DEFINE_WGMMAS(f16)
DEFINE_WGMMAS(bf16)
#undef SUMS_8
#undef SUMS_16
#undef SUMS_32
#undef SUMS_64
#undef SUMS_96
#undef SUMS_128
#undef TEN
#undef THIRTY
#undef SIXTY
#undef NINETY
#undef DEFINE_WGMMA
#undef DEFINE_WGMMAS

}  // namespace hopper
