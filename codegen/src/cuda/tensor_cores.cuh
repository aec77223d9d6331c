// The instructions that main loops are made of from Ampere on: `cp.async`, `ldmatrix` and `mma.sync`.

#pragma once
#include "elements.cuh"

namespace ampere {

// Starts to copy 16 aligned bytes to shared memory. Those after the first `bytes` are not read, and become 0.
INLINE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
// The same through the L1 cache, for bytes that the block will read again.
INLINE void copy_async_cached(void* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four matrices of 8 by 8 half floats. Each lane gives one row: lanes 0 to 7 those of the first, and so on.
template <bool TRANSPOSES> INLINE void load_matrices(u32 (&to)[4], const void* row) {
  if constexpr (TRANSPOSES) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  }
}

INLINE u32 round_to_tf32(f32 x) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// c[16, 8] += a[16, 32 bytes] * b[32 bytes, 8], by one warp. The first argument only names the type.
#define DEFINE_MMA(T, SHAPE, NAME)                                                                      \
  INLINE void mma(T, f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                  \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." NAME "." NAME ".f32 "                                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                \
  }
DEFINE_MMA(f16, "m16n8k16", "f16")
DEFINE_MMA(bf16, "m16n8k16", "bf16")
DEFINE_MMA(f32, "m16n8k8", "tf32")
#undef DEFINE_MMA

}  // namespace ampere
