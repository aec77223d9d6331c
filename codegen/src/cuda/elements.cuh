// The element types of tensmith, and those operations on them that C lacks or defines otherwise.

#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

extern __shared__ uint4 shared_words[];
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// From Hopper on, a launch starts while the one before it ends. It touches no buffer until this returns.
//
// A launch that needs nothing of those still running gets a second row of blocks, and does not wait. That row has no
// work. One of its blocks waits instead, so that the launch still ends after all earlier ones.
INLINE void follow_last_launch() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y == 1) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  if (blockIdx.y > 0) {
    if (blockIdx.x == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("exit;");
  }
#endif
}

// Lets the next launch start even before this one has waited.
INLINE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class To, class From> INLINE To bitcast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

INLINE f32 widen(f32 x) { return x; }
// As a shift, the upper half of a word would take two instructions.
INLINE f32 widen(bf16 x) {
  f32 wide;
  asm("mov.b32 %0, {%1, %2};" : "=f"(wide) : "h"(u16(0)), "h"(x.bits));
  return wide;
}
INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two half floats in one word, the first in the low bits.
template <class Half> INLINE u32 narrow_pair(f32 first, f32 second);
template <> INLINE u32 narrow_pair<f16>(f32 first, f32 second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
template <> INLINE u32 narrow_pair<bf16>(f32 first, f32 second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
template <class T> INLINE T narrow(f32 x) { return T{u16(narrow_pair<T>(x, 0))}; }
template <> INLINE f32 narrow<f32>(f32 x) { return x; }

template <class Float, class T> INLINE T saturate(Float x, T least, T greatest) {
  return x != x ? T(0) : x <= Float(least) ? least : x >= Float(greatest) ? greatest : T(x);
}

// An integer in a type whose arithmetic wraps.
template <class T> INLINE auto wrapping(T x) {
  if constexpr (sizeof(T) == 8) return u64(x); else return u32(x);
}
template <class T> constexpr bool IS_SIGNED = T(-1) < T(1);
template <class T> INLINE T quotient(T a, T b) {
  return b == 0 ? T(0) : IS_SIGNED<T> && b == T(-1) ? T(0 - wrapping(a)) : T(a / b);
}
template <class T> INLINE T rem(T a, T b) { return b == 0 || (IS_SIGNED<T> && b == T(-1)) ? T(0) : T(a % b); }
template <class T> INLINE T shl(T a, T count) { return wrapping(count) < 8 * sizeof(T) ? T(wrapping(a) << count) : T(0); }
template <class T> INLINE T shr(T a, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(a >> count) : T(IS_SIGNED<T> ? a >> (8 * sizeof(T) - 1) : 0);
}

// `condition ? a : b` on integers, in a form in which no compiler finds a 32-bit minimum or maximum. When ptxas (13.0
// to 13.5) fuses one of those with an addition, it can lose a negation: max(32 - x, 0) becomes max(x - 32, 0).
template <class T> INLINE T pick(bool condition, T a, T b) {
  if constexpr (sizeof(T) == 8) {
    return condition ? a : b;
  } else {
    u32 picked;
    asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(picked) : "r"(0u - condition), "r"(u32(a)), "r"(u32(b)));
    return T(picked);
  }
}
INLINE f32 pick(bool condition, f32 a, f32 b) { return condition ? a : b; }

// NaN if either is, and 0.0 above -0.0.
template <class T> INLINE T maximum(T a, T b) { return pick(a < b, b, a); }
template <class T> INLINE T minimum(T a, T b) { return pick(a < b, a, b); }
INLINE f64 maximum(f64 a, f64 b) { return a != a ? a : b != b ? b : fmax(a, b); }
INLINE f64 minimum(f64 a, f64 b) { return a != a ? a : b != b ? b : fmin(a, b); }
INLINE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// 2^x within 2 ULP, with subnormal results as 0.
INLINE f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T> INLINE T relu(T x) { return pick(x < 0, T(0), x); }
INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
// The exponential is at most 1, so it does not overflow where the result is subnormal.
INLINE f32 sigmoid(f32 x) {
  const f32 small = expf(-fabsf(x));
  return __fdividef(x < 0 ? small : 1, 1 + small);
}
template <class T> INLINE T silu(T x) { return x * sigmoid(x); }
INLINE f64 gelu_tanh(f64 x) { return x * sigmoid(x * fma(x * x, 0.07135481627260025, 1.5957691216057308)); }
// The same, with the factors in base 2.
INLINE f32 gelu_tanh(f32 x) {
  f32 share = 1 + quick_exp2(x * fmaf(x * x, -0.102943240f, -2.30220819f));
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return x * share;
}
INLINE f64 gelu(f64 x) { return x * (erfc(x * -0.7071067811865476) / 2); }

// The polynomial is a fit to the binary logarithm of the normal distribution's tail, which it gives
// within 1e-7 before rounding. It goes on falling for large |x|, so nothing needs clamping.
INLINE f32 gelu(f32 x) {
  const f32 t = fabsf(x);
  f32 p = fmaf(t, -9.48796185e-7f, 1.6508282e-5f);
  p = fmaf(p, t, -7.79718612e-5f);
  p = fmaf(p, t, -3.92133108e-4f);
  p = fmaf(p, t, 7.38062058e-3f);
  p = fmaf(p, t, -5.26975431e-2f);
  p = fmaf(p, t, -0.459150642f);
  p = fmaf(p, t, -1.15111041f);
  const f32 tail = quick_exp2(fmaf(p, t, -1));
  return x * (x < 0 ? tail : 1 - tail);
}

// The first check of a run that failed: its step, and its position in that step's kernel.
struct Fault { u64 is_set; i64 step, instr, index, size; };

INLINE void report(bool& ok, Fault* fault, i64 step, i64 instr, i64 index, i64 size) {
  if (ok && atomicExch(&fault->is_set, 1ull) == 0) {
    fault->step = step;
    fault->instr = instr;
    fault->index = index;
    fault->size = size;
  }
  ok = false;
}

INLINE i64 checked(i64 index, i64 size, bool& ok, Fault* fault, i64 step, i64 instr) {
  if (index >= -size && index < size) return index < 0 ? index + size : index;
  report(ok, fault, step, instr, index, size);
  return 0;
}

template <class T> INLINE T checked_divisor(T divisor, bool& ok, Fault* fault, i64 step, i64 instr) {
  if (divisor == 0) report(ok, fault, step, instr, 0, 0);
  return divisor;
}
