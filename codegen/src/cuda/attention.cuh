// Attention without the matrix of scores. A block of four warps takes some queries of one head
// through the keys, a tile at a time, and rescales its sums whenever a greater score turns up.

#pragma once
#include "narrow.cuh"

#define INFINITE __uint_as_float(0x7f800000)

// The running softmax of one query. Threads that share a query have the same `top`.
struct Softmax {
  f32 top = -INFINITE, sum = 0;
  bool is_nan = false;

  INLINE f32 weight(f32 score) const { return quick_exp2((score - (top == -INFINITE ? 0 : top)) * 1.44269504f); }

  // Takes in the greatest score of a tile, and gives the factor on all that was summed before.
  template <int THREADS> INLINE f32 raise(f32 greatest) {
    UNROLL for (int distance = THREADS / 2; distance > 0; distance /= 2) greatest = fmaxf(greatest, exchange(~0u, greatest, distance));
    const f32 old = top;
    top = fmaxf(top, greatest);
    sum *= weight(old);
    return weight(old);
  }
};

template <class T, class Key, class Value, int DEPTH, int WIDTH, bool MASKED, bool CAUSAL, bool ZERO_NAN_ROWS, bool FILLS> struct Head {
  i64 queries, keys;
  f32 scale;
  Matrix<T> out;
  Matrix<const T> q;
  Matrix<const Key> k;
  Matrix<const Value> v;
  Matrix<const T> mask;

  // How many keys, from the first on, a query sees.
  INLINE i64 seen(i64 query) const { return CAUSAL ? minimum(keys, query + 1 + keys - queries) : keys; }

  // How many of the next keys a query sees, up to a tile.
  INLINE int visible(i64 query, i64 first_key) const {
    return query < queries ? maximum(minimum(seen(query) - first_key, i64(64)), i64(0)) : 0;
  }

  INLINE f32 added(i64 query, i64 key, bool is_visible) const {
    return MASKED && is_visible ? widen(mask.data[query * mask.row_stride + key * mask.col_stride]) : 0;
  }

  // A NaN or an infinite score spoils the sums by itself. Where that must give zeros, it is kept out of them.
  INLINE f32 score(f32 product, f32 added, bool is_visible, Softmax& row) const {
    const f32 sum = !is_visible ? -INFINITE : FILLS && added != 0 ? added : MASKED ? fmaf(product, scale, added) : product * scale;
    if (!ZERO_NAN_ROWS) return sum;
    row.is_nan |= !(sum < INFINITE);
    return sum < INFINITE ? sum : -INFINITE;
  }

  // The factor that turns a query's sums into its result.
  template <int THREADS> INLINE f32 normaliser(const Softmax& row) const {
    f32 sum = row.is_nan ? INFINITE : row.sum;
    UNROLL for (int distance = THREADS / 2; distance > 0; distance /= 2) sum += exchange(~0u, sum, distance);
    return sum > 0 && sum < INFINITE ? 1 / sum : ZERO_NAN_ROWS || keys == 0 ? 0 : __uint_as_float(0x7fc00000);
  }
};

// Copies 32 rows to `tile`, as zeros past the matrix's edges.
template <int COLS, int PADDED, int ROW_PITCH, int COL_PITCH, class T>
INLINE void stage_widened(f32* tile, Matrix<const T> from, i64 first, i64 rows) {
  for (int at = threadIdx.x; at < 32 * PADDED; at += 128) {
    const int row = at / maximum(PADDED, 1), col = at % maximum(PADDED, 1);
    tile[row * ROW_PITCH + col * COL_PITCH] = first + row < rows && col < COLS ? expanded(from.data + (first + row) * from.row_stride, col, 1) : 0;
  }
}

// A warp has 8 queries. A thread has one key while they score, and some columns of the values afterwards.
template <class T, class Key, class Value, int DEPTH, int WIDTH, bool... FLAGS>
INLINE void attend_in_f32(const Head<T, Key, Value, DEPTH, WIDTH, FLAGS...>& head, i64 first_query) {
  constexpr int COLS = WIDTH ? (WIDTH + 31) / 32 : 1;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  f32 *const weights = (f32*)shared_words + warp * 256, *const q = (f32*)shared_words + 1024;
  f32 *const k = q + 32 * DEPTH, *const v = k + 32 * (DEPTH + 1);
  const i64 query = first_query + warp * 8, keys = head.seen(first_query + 31);
  stage_widened<DEPTH, DEPTH, 1, 32>(q, head.q, first_query, head.queries);
  Softmax rows[8];
  f32 sums[8][COLS] = {};
  for (i64 first_key = 0; first_key < keys; first_key += 32) {
    __syncthreads();
    stage_widened<DEPTH, DEPTH, DEPTH + 1, 1>(k, head.k, first_key, keys);
    stage_widened<WIDTH, 32 * COLS, 32 * COLS, 1>(v, head.v, first_key, keys);
    __syncthreads();
    if (query >= head.queries) continue;
    f32 products[8] = {};
    _Pragma("unroll 8") for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int r = 0; r < 8; r++) products[r] = fmaf(q[d * 32 + warp * 8 + r], k[lane * (DEPTH + 1) + d], products[r]);
    }
    UNROLL for (int r = 0; r < 8; r++) {
      const bool is_visible = lane < head.visible(query + r, first_key);
      const f32 score = head.score(products[r], head.added(query + r, first_key + lane, is_visible), is_visible, rows[r]);
      const f32 factor = rows[r].raise<32>(score);
      rows[r].sum += weights[lane * 8 + r] = rows[r].weight(score);
      UNROLL for (int c = 0; c < COLS; c++) sums[r][c] *= factor;
    }
    __syncwarp();
    _Pragma("unroll 4") for (int key = 0; key < 32; key++) {
      UNROLL for (int r = 0; r < 8; r++) {
        UNROLL for (int c = 0; c < COLS; c++) sums[r][c] = fmaf(weights[key * 8 + r], v[(key * COLS + c) * 32 + lane], sums[r][c]);
      }
    }
  }
  UNROLL for (int r = 0; r < 8; r++) {
    const f32 factor = head.template normaliser<32>(rows[r]);
    UNROLL for (int c = 0; c < COLS; c++) {
      if (query + r < head.queries && c * 32 + lane < WIDTH) head.out.data[(query + r) * head.out.row_stride + c * 32 + lane] = narrow<T>(sums[r][c] * factor);
    }
  }
}

// Starts to copy 64 rows of half floats to `tile`, as zeros past `rows` and `cols`.
template <int PADDED, class T> INLINE void stage_halves(T* tile, Matrix<const T> from, i64 first, i64 rows, int cols) {
  const T* const corner = from.data + first * from.row_stride;
  const int live = minimum(rows - first, i64(64));
  if (from.col_stride == 1 && cols % 8 == 0 && from.row_stride % 8 == 0 && u64(from.data) % 16 == 0) {
    UNROLL for (int piece = 0; piece < PADDED / 16; piece++) {
      const int at = (piece * 128 + threadIdx.x) * 8, row = at / PADDED, col = at % PADDED;
      const bool is_inside = row < live && col < cols;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(tile + row * (PADDED + 8) + col)),
                   "l"(corner + (is_inside ? row * from.row_stride + col : 0)), "r"(is_inside ? 16 : 0) : "memory");
    }
    return;
  }
  _Pragma("unroll 4") for (int at = threadIdx.x; at < 64 * PADDED; at += 128) {
    const int row = at / PADDED, col = at % PADDED;
    tile[row * (PADDED + 8) + col] = row < live && col < cols ? corner[row * from.row_stride + col * from.col_stride] : T();
  }
}

INLINE void finish_staging() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Four 8 by 8 matrices, each thread giving the address of one row.
#define LOAD_MATRICES(HOW, to, row)                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory")

// c[16, 8] += a[16, 16] * b[16, 8].
#define MULTIPLY_ADD(T)                                                                                            \
  INLINE void multiply_add(T, f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
MULTIPLY_ADD(f16)
MULTIPLY_ADD(bf16)

// A warp has 16 queries. Of each 16 by 8 result, a thread has two adjacent columns in two rows, 8 apart.
template <class T, int DEPTH, int WIDTH, bool MASKED, bool... FLAGS>
INLINE void attend_in_matrix_units(const Head<T, T, T, DEPTH, WIDTH, MASKED, FLAGS...>& head, i64 first_query) {
  constexpr int D = DEPTH ? (DEPTH + 15) / 16 * 16 : 16, W = WIDTH ? (WIDTH + 15) / 16 * 16 : 16;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, col = lane % 4 * 2;
  T *const q = (T*)shared_words, *const k = q + 64 * (D + 8), *const v = k + 64 * (D + 8), *const mask = v + 64 * (W + 8);
  const i64 query = first_query + warp * 16 + lane / 4, keys = head.seen(first_query + 63);
  const auto stage_keys = [&](i64 first_key) {
    if (first_key >= keys) return;
    stage_halves<D>(k, head.k, first_key, keys, DEPTH);
    if constexpr (MASKED) {
      const Matrix<const T> columns = {head.mask.data + first_key * head.mask.col_stride, head.mask.row_stride, head.mask.col_stride};
      stage_halves<64>(mask, columns, first_query, head.queries, minimum(keys - first_key, i64(64)));
    }
  };
  if (keys > 0) stage_halves<D>(q, head.q, first_query, head.queries, DEPTH);
  stage_keys(0);
  Softmax rows[2];
  f32 sums[W / 8][4] = {};
  _Pragma("unroll 1") for (i64 first_key = 0; first_key < keys; first_key += 64) {
    // The values arrive while the keys are used, and the next keys while the values are.
    finish_staging();
    stage_halves<W>(v, head.v, first_key, keys, WIDTH);
    f32 scores[8][4] = {};
    u32 a[4], b[4];
    UNROLL for (int d = 0; d < D; d += 16) {
      LOAD_MATRICES("", a, q + (warp * 16 + lane % 16) * (D + 8) + d + lane / 16 * 8);
      UNROLL for (int n = 0; n < 8; n += 2) {
        LOAD_MATRICES("", b, k + (n * 8 + lane / 16 * 8 + lane % 8) * (D + 8) + d + lane / 8 % 2 * 8);
        multiply_add(T(), scores[n], a, b[0], b[1]);
        multiply_add(T(), scores[n + 1], a, b[2], b[3]);
      }
    }
    UNROLL for (int r = 0; r < 2; r++) {
      const int visible = head.visible(query + 8 * r, first_key) - col;
      f32 greatest = -INFINITE;
      UNROLL for (int n = 0; n < 8; n++) {
        union { u32 pair; T lanes[2]; } added = {MASKED ? *(const u32*)(mask + (warp * 16 + lane / 4 + 8 * r) * 72 + n * 8 + col) : 0};
        UNROLL for (int e = 0; e < 2; e++) {
          f32& score = scores[n][2 * r + e];
          score = head.score(score, widen(added.lanes[e]), n * 8 + e < visible, rows[r]);
          greatest = fmaxf(greatest, score);
        }
      }
      const f32 factor = rows[r].raise<4>(greatest);
      UNROLL for (int e = 0; e < 16; e++) rows[r].sum += scores[e / 2][2 * r + e % 2] = rows[r].weight(scores[e / 2][2 * r + e % 2]);
      UNROLL for (int e = 0; e < W / 4; e++) sums[e / 2][2 * r + e % 2] *= factor;
    }
    finish_staging();
    stage_keys(first_key + 64);
    UNROLL for (int n = 0; n < 8; n += 2) {
      UNROLL for (int e = 0; e < 4; e++) a[e] = narrow_pair<T>(scores[n + e / 2][e % 2 * 2], scores[n + e / 2][e % 2 * 2 + 1]);
      UNROLL for (int w = 0; w < W / 8; w += 2) {
        LOAD_MATRICES(".trans", b, v + (n * 8 + lane % 16) * (W + 8) + w * 8 + lane / 16 * 8);
        multiply_add(T(), sums[w], a, b[0], b[1]);
        multiply_add(T(), sums[w + 1], a, b[2], b[3]);
      }
    }
  }

  // A warp's results go through its own rows of the values' tile, so that they leave as whole rows.
  __syncthreads();
  T* const results = v + warp * 16 * (W + 8);
  UNROLL for (int r = 0; r < 2; r++) {
    const f32 factor = head.template normaliser<4>(rows[r]);
    UNROLL for (int w = 0; w < W / 8; w++) {
      *(u32*)(results + (lane / 4 + 8 * r) * (W + 8) + w * 8 + col) = narrow_pair<T>(sums[w][2 * r] * factor, sums[w][2 * r + 1] * factor);
    }
  }
  __syncwarp();
  T* const corner = head.out.data + (first_query + warp * 16) * head.out.row_stride;
  const int live = minimum(head.queries - first_query - warp * 16, i64(16));
  if (WIDTH % 8 == 0 && head.out.row_stride % 8 == 0 && u64(corner) % 16 == 0) {
    UNROLL for (int piece = 0; piece < W / 16; piece++) {
      const int at = (piece * 32 + lane) * 8, row = at / W, col = at % W;
      if (row < live && col < WIDTH) *(uint4*)(corner + row * head.out.row_stride + col) = *(const uint4*)(results + row * (W + 8) + col);
    }
  } else {
    _Pragma("unroll 1") for (int at = lane; at < live * W; at += 32) {
      if (at % W < WIDTH) corner[at / W * head.out.row_stride + at % W] = results[at / W * (W + 8) + at % W];
    }
  }
}
