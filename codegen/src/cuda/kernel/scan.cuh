// Scans the points that a team's lanes hold, and carries the total on to its next ones.

#pragma once
#include "lanes.cuh"

// A team's threads are adjacent. A team of more than a warp is a block.
template <int VECTOR, int CHUNKS, int TEAM> struct Scanner {
  static constexpr int MEMBERS = TEAM, IN_WARP = TEAM < 32 ? TEAM : 32, WARPS = TEAM / IN_WARP;

  static INLINE u32 threads() { return ~0u >> (32 - IN_WARP) << (threadIdx.x % 32 / IN_WARP * IN_WARP); }

  // The value of the member at this place in the team's warp.
  template <class T> static INLINE T from_member(T x, int member) {
    if constexpr (sizeof(T) < 4) return T(__shfl_sync(threads(), int(x), member, IN_WARP));
    else return __shfl_sync(threads(), x, member, IN_WARP);
  }

  template <int COUNT, class T, class Combine> static INLINE T scan_members(T x, Combine combine) {
    const int member = threadIdx.x % IN_WARP;
    UNROLL for (int distance = 1; distance < COUNT; distance *= 2) {
      const T earlier = from_member(x, member - distance);
      if (member >= distance) x = combine(earlier, x);
    }
    return x;
  }

  // Scans one vector of each member, and gives the total of them all. Each scan of a function has a
  // `Combine` of its own, and so its own shared memory.
  template <class T, class Combine> static INLINE T scan_vectors(T* lanes, T identity, Combine combine) {
    const int member = threadIdx.x % IN_WARP;
    UNROLL for (int l = 1; l < VECTOR; l++) lanes[l] = combine(lanes[l - 1], lanes[l]);
    const T through_mine = scan_members<IN_WARP>(lanes[VECTOR - 1], combine);
    T before = from_member(through_mine, member - 1);
    if (member == 0) before = identity;
    T total = from_member(through_mine, IN_WARP - 1);
    if constexpr (WARPS > 1) {
      __shared__ T totals[WARPS];
      const int warp = threadIdx.x / 32;
      __syncthreads();
      if (member == 0) totals[warp] = total;
      __syncthreads();
      const T through_warp = scan_members<WARPS>(totals[member % WARPS], combine);
      if (warp > 0) before = combine(from_member(through_warp, warp - 1), before);
      total = from_member(through_warp, WARPS - 1);
    }
    UNROLL for (int l = 0; l < VECTOR; l++) lanes[l] = combine(before, lanes[l]);
    return total;
  }

  // `carry` is the combination of all earlier points. That of a sum may be wider than they are.
  template <class T, class Carry, class Combine>
  static INLINE void scan(T (&lanes)[VECTOR * CHUNKS], Carry& carry, T identity, Combine combine) {
    UNROLL for (int first = 0; first < VECTOR * CHUNKS; first += VECTOR) {
      const T total = scan_vectors(lanes + first, identity, combine);
      UNROLL for (int l = first; l < first + VECTOR; l++) lanes[l] = combine(T(carry), lanes[l]);
      if constexpr (sizeof(Carry) > sizeof(T)) carry += total; else carry = combine(carry, total);
    }
  }

  // The same for a product of floats. A product of some later factors can leave the range of floats where
  // the running product does not. The members then take their turns in order.
  template <class T, class Combine> static INLINE void scan_product(T (&lanes)[VECTOR * CHUNKS], T& carry, T one, Combine multiply) {
    constexpr T LEAST = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
    UNROLL for (int first = 0; first < VECTOR * CHUNKS; first += VECTOR) {
      T partial[VECTOR];
      UNROLL for (int l = 0; l < VECTOR; l++) partial[l] = lanes[first + l];
      const T total = scan_vectors(partial, one, multiply);
      bool is_in_range = true;
      UNROLL for (int l = 0; l < VECTOR; l++) is_in_range &= partial[l] * 0 == 0 && (fabs(partial[l]) >= LEAST || carry == 0);
      is_in_range |= carry != carry;
      if (WARPS > 1 ? __syncthreads_and(is_in_range) : __all_sync(threads(), is_in_range)) {
        UNROLL for (int l = 0; l < VECTOR; l++) lanes[first + l] = carry * partial[l];
        carry *= total;
      } else {
        multiply_in_order(lanes + first, carry);
      }
    }
  }

  template <class T> static INLINE void multiply_in_order(T* lanes, T& carry) {
    _Pragma("unroll 1") for (int warp = 0; warp < WARPS; warp++) {
      const bool has_turn = WARPS == 1 || threadIdx.x / 32 == warp;
      _Pragma("unroll 1") for (int member = 0; has_turn && member < IN_WARP; member++) {
        if (threadIdx.x % IN_WARP == member) {
          UNROLL for (int l = 0; l < VECTOR; l++) lanes[l] = carry *= lanes[l];
        }
        carry = from_member(carry, member);
      }
      if constexpr (WARPS > 1) {
        __shared__ T passed;
        __syncthreads();
        if (threadIdx.x == 32 * warp) passed = carry;
        __syncthreads();
        carry = passed;
      }
    }
  }
};
