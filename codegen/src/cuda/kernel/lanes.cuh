// How the threads of a team share one loop: each holds CHUNKS vectors of VECTOR adjacent points.
// `left` counts the points from a thread's first lane to the end of the loop.

#pragma once
#include "elements.cuh"

#define EACH UNROLL for (int l = 0; l < Lanes::COUNT; l++)
#define EACH_LIVE EACH if (Lanes::at(l) < left)
constexpr i64 ALL = 1ll << 62;
// WHOLE vectors are aligned, and the loop ends where one of them does.
enum Alignment { WHOLE, ALIGNED, ANYWHERE };

// Takes the last digit off `rest`, in a base of `count`.
template <class Counter> INLINE i64 peel(Counter& rest, i64 count) {
  const Counter digit = rest % Counter(count);
  rest /= Counter(count);
  return digit;
}

template <int BYTES> struct Word;
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };

template <class T> INLINE void store_word(T* to, T word) { *to = word; }
// The compiler takes a vector apart, and does not always put it together again.
INLINE void store_word(uint4* to, uint4 word) {
  if (__isGlobal(to)) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(__cvta_generic_to_global(to)), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
  } else {
    *to = word;
  }
}

template <class T> INLINE T exchange(u32 threads, T x, int distance) {
  if constexpr (sizeof(T) < 4) return T(__shfl_xor_sync(threads, int(x), distance));
  else return __shfl_xor_sync(threads, x, distance);
}

template <int VECTOR, int CHUNKS, int TEAM> struct Spread {
  static constexpr int ADJACENT = VECTOR, MEMBERS = TEAM, COUNT = VECTOR * CHUNKS, GAP = VECTOR * TEAM;
  // The points that the team holds at a time.
  static constexpr int WIDTH = COUNT * TEAM;

  static INLINE int first() { return threadIdx.x % TEAM * VECTOR; }
  static INLINE int at(int lane) { return lane / VECTOR * GAP + lane % VECTOR; }

  // The lanes that one access moves.
  template <class T> struct Piece {
    static constexpr int LANES = VECTOR * sizeof(T) < 16 ? VECTOR : 16 / sizeof(T);
    typedef typename Word<LANES * sizeof(T)>::Type Type;
    union { Type word; T lanes[LANES]; };

    template <Alignment ALIGNMENT> static INLINE bool is_whole(const T* start, i64 left) {
      return left >= LANES && (ALIGNMENT != ANYWHERE || u64(start) % sizeof(Type) == 0);
    }
  };

  template <Alignment ALIGNMENT, class T> static INLINE void load(T (&lanes)[COUNT], const T* from, i64 left) {
    typedef Piece<T> P;
    UNROLL for (int l = 0; l < COUNT; l += P::LANES) {
      P piece;
      if (P::template is_whole<ALIGNMENT>(from + at(l), left - at(l))) {
        piece.word = *(const typename P::Type*)(from + at(l));
      } else if (ALIGNMENT == WHOLE) {
        piece.word = {};
      } else {
        UNROLL for (int e = 0; e < P::LANES; e++) piece.lanes[e] = at(l) + e < left ? from[at(l) + e] : T();
      }
      UNROLL for (int e = 0; e < P::LANES; e++) lanes[l + e] = piece.lanes[e];
    }
  }

  template <Alignment ALIGNMENT, class T> static INLINE void store(const T (&lanes)[COUNT], T* to, i64 left) {
    typedef Piece<T> P;
    UNROLL for (int l = 0; l < COUNT; l += P::LANES) {
      if (P::template is_whole<ALIGNMENT>(to + at(l), left - at(l))) {
        P piece;
        UNROLL for (int e = 0; e < P::LANES; e++) piece.lanes[e] = lanes[l + e];
        store_word((typename P::Type*)(to + at(l)), piece.word);
      } else if (ALIGNMENT != WHOLE) {
        UNROLL for (int e = 0; e < P::LANES; e++) if (at(l) + e < left) to[at(l) + e] = lanes[l + e];
      }
    }
  }

  template <Alignment ALIGNMENT, class T> static INLINE void store(T value, T* to, i64 left) {
    T lanes[COUNT];
    UNROLL for (int l = 0; l < COUNT; l++) lanes[l] = value;
    store<ALIGNMENT>(lanes, to, left);
  }

  // The hardware rounds two at a time.
  template <class Half> static INLINE void narrow_all(Half (&to)[COUNT], const f32 (&from)[COUNT]) {
    UNROLL for (int l = 0; l + 1 < COUNT; l += 2) {
      const u32 pair = narrow_pair<Half>(from[l], from[l + 1]);
      // Unlike a shift, this cancels against a store's putting the two together again.
      asm("mov.b32 {%0, %1}, %2;" : "=h"(to[l].bits), "=h"(to[l + 1].bits) : "r"(pair));
    }
    if (COUNT % 2) to[COUNT - 1] = narrow<Half>(from[COUNT - 1]);
  }
};

// Gives each of THREADS adjacent threads the combination of all their values. More than a warp of them are a block.
// Each reduction of a function has a `Combine` of its own, and so its own shared memory.
template <int THREADS, class T, class Combine> INLINE T reduce_threads(T x, Combine combine) {
  constexpr int IN_WARP = THREADS < 32 ? THREADS : 32, WARPS = THREADS / IN_WARP;
  const u32 threads = ~0u >> (32 - IN_WARP) << (threadIdx.x % 32 / IN_WARP * IN_WARP);
  UNROLL for (int distance = IN_WARP / 2; distance > 0; distance /= 2) x = combine(x, exchange(threads, x, distance));
  if constexpr (WARPS > 1) {
    __shared__ T parts[WARPS];
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
    __syncthreads();
    x = parts[threadIdx.x % WARPS];
    UNROLL for (int distance = WARPS / 2; distance > 0; distance /= 2) x = combine(x, exchange(threads, x, distance));
  }
  return x;
}
