// The main loop for any GPU and any operand. A block of four warps computes one tile. They fetch the operands
// into a ring of stages in shared memory, some steps ahead of the one that they multiply.

#pragma once
#include "operands.cuh"
#include "tensor_cores.cuh"
#include "tiles.cuh"

namespace products {

constexpr int STAGED_THREADS = 128;

// One stage of one operand. The padding spreads neighbouring rows over the banks.
template <class T, int LINES, int DEPTH, Fetch FETCH> struct alignas(16) Panel {
  static constexpr bool IS_BY_TERM = FETCH == COPY_LINES;
  static constexpr int PITCH = IS_BY_TERM ? LINES + 8 : DEPTH + 16 / sizeof(T);

  T elements[IS_BY_TERM ? DEPTH : LINES][PITCH];

  INLINE T& at(int line, int term) { return IS_BY_TERM ? elements[term][line] : elements[line][term]; }
};

// Fills panels in vectors of 16 bytes. Terms past the depth become 0. Lines past the end hold anything, since
// their sums are dropped.
template <class T, int LINES, int DEPTH, Fetch FETCH, class Operand> struct Fetcher {
  static constexpr int VECTOR = 16 / sizeof(T);
  static constexpr bool GATHERS = FETCH == GATHER_TERMS || FETCH == GATHER_LINES;
  // A thread has one place in a row of the panel, in every GAPth row.
  static constexpr int ACROSS = (FETCH == COPY_LINES ? LINES : DEPTH) / VECTOR;
  static constexpr int DOWN = FETCH == COPY_LINES ? DEPTH : LINES;
  static constexpr int GAP = STAGED_THREADS / ACROSS;
  static constexpr int VECTORS = (DOWN + GAP - 1) / GAP;

  const Operand& operand;
  const Problem& problem;
  const int place = (FETCH == GATHER_LINES ? threadIdx.x / GAP : threadIdx.x % ACROSS) * VECTOR;
  const int first_row = FETCH == GATHER_LINES ? threadIdx.x % GAP : threadIdx.x / ACROSS;
  typename Operand::Line lines[VECTORS];
  int line_bytes;
  T gathered[VECTORS][VECTOR];

  INLINE Fetcher(const Problem& problem, const Operand& operand, u32 product, i64 first_line, i64 line_count)
      : operand(operand), problem(problem) {
    if constexpr (FETCH == COPY_LINES) {
      line_bytes = bytes_of(minimum(line_count - first_line, i64(LINES)) - place);
      lines[0] = operand.line(product, line_bytes > 0 ? first_line + place : 0);
    } else {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        lines[v] = operand.line(product, minimum(first_line + first_row + v * GAP, line_count - 1));
      }
    }
  }

  static INLINE int bytes_of(int elements_left) { return minimum(maximum(elements_left, 0), VECTOR) * sizeof(T); }
  INLINE bool is_idle() const { return GAP > DOWN && first_row >= DOWN; }

  INLINE void start(Panel<T, LINES, DEPTH, FETCH>& panel, i64 first_term) {
    if (is_idle()) return;
    const bool is_whole = problem.k % (DEPTH * problem.splits) == 0;
    const int terms = is_whole ? DEPTH : minimum(problem.k - first_term, i64(DEPTH));
    if constexpr (FETCH == COPY_LINES) {
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const int row = first_row + v * GAP;
        ampere::copy_async(&panel.at(place, row), operand.address(lines[0], first_term + row), is_whole || row < terms ? line_bytes : 0);
      }
    } else if constexpr (FETCH == COPY_TERMS) {
      const auto term = operand.term(first_term + place);
      const int term_bytes = is_whole ? 16 : bytes_of(terms - place);
      UNROLL for (int v = 0; v < VECTORS; v++) {
        T* const to = &panel.at(first_row + v * GAP, place);
        const int bytes = operand.has(lines[v], term) ? term_bytes : 0;
        if (Operand::IS_REREAD) ampere::copy_async_cached(to, operand.address(lines[v], term), bytes);
        else ampere::copy_async(to, operand.address(lines[v], term), bytes);
      }
    } else {
      UNROLL for (int e = 0; e < VECTOR; e++) {
        const auto term = operand.term(first_term + place + e);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          gathered[v][e] = T();
          if ((is_whole || place + e < terms) && operand.has(lines[v], term)) {
            if constexpr (sizeof(T) == 4) gathered[v][e] = operand.value(lines[v], term);
            else gathered[v][e] = *operand.address(lines[v], term);
          }
        }
      }
    }
  }

  // Stores what was gathered. A step of multiplying lies between the two, and hides the latency of the loads.
  INLINE void finish(Panel<T, LINES, DEPTH, FETCH>& panel) {
    if constexpr (GATHERS) {
      if (is_idle()) return;
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Spread<VECTOR, 1, 1>::template store<ALIGNED>(gathered[v], &panel.at(first_row + v * GAP, place), ALL);
      }
    }
  }
};

// A warp's ROWS by COLUMNS sums, on the tensor cores. `f32` operands are rounded to TF32.
template <class T, int ROWS, int COLUMNS, int DEPTH> struct TensorCores {
  static constexpr int MMA_DEPTH = 32 / sizeof(T);

  f32 sums[ROWS / 16][COLUMNS / 8][4] = {};

  // 16 lines by MMA_DEPTH terms, in quarters: the first 8 lines and the last 8 of the early terms, and then of the late ones.
  template <class Panel> static INLINE void load(u32 (&quarters)[4], Panel& panel, int line, int term) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 4) {
      UNROLL for (int q = 0; q < 4; q++) quarters[q] = ampere::round_to_tf32(panel.at(line + q % 2 * 8 + lane / 4, term + q / 2 * 4 + lane % 4));
    } else if constexpr (Panel::IS_BY_TERM) {
      ampere::load_matrices<true>(quarters, &panel.at(line + lane / 8 % 2 * 8, term + lane / 16 * 8 + lane % 8));
    } else {
      ampere::load_matrices<false>(quarters, &panel.at(line + lane % 16, term + lane / 16 * 8));
    }
  }

  template <class Left, class Right> INLINE void multiply(Left& left, Right& right, int row, int column) {
    UNROLL for (int term = 0; term < DEPTH; term += MMA_DEPTH) {
      u32 a[ROWS / 16][4], b[COLUMNS / 16][4];
      UNROLL for (int i = 0; i < ROWS / 16; i++) load(a[i], left, row + 16 * i, term);
      UNROLL for (int j = 0; j < COLUMNS / 16; j++) load(b[j], right, column + 16 * j, term);
      UNROLL for (int i = 0; i < ROWS / 16; i++) {
        UNROLL for (int j = 0; j < COLUMNS / 8; j++) ampere::mma(T(), sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][2 + j % 2]);
      }
    }
  }

  template <class Left, class Right, class Exchange> INLINE void put(Exchange& exchange, int row, int column) const {
    UNROLL for (int i = 0; i < ROWS / 16; i++) {
      UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
        exchange.put_fragment(row + 16 * i, column + 8 * j, sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]);
      }
    }
  }
};

// The same in full `f32`, by FFMA. The warp's threads lie 4 down by 8 across.
template <class T, int ROWS, int COLUMNS, int DEPTH> struct Ffma {
  static constexpr int DOWN = 4, ACROSS = 8;
  static constexpr int OWN_ROWS = ROWS / DOWN, OWN_COLUMNS = COLUMNS / ACROSS;

  f32 sums[OWN_ROWS][OWN_COLUMNS] = {};

  // The `index`th of the OWN lines of the `thread`th of THREADS. They are adjacent where that makes a vector.
  template <class Panel, int THREADS, int OWN> static INLINE int own_line(int thread, int index) {
    constexpr int RUN = !Panel::IS_BY_TERM ? 1 : OWN < 4 ? OWN : 4;
    return (index / RUN * THREADS + thread) * RUN + index % RUN;
  }

  // Four terms of a thread's lines.
  template <int THREADS, int OWN, class Panel> static INLINE void load(f32 (&to)[OWN][4], Panel& panel, int thread, int line, int term) {
    constexpr int RUN = !Panel::IS_BY_TERM || OWN > 4 ? 4 : OWN;
    f32 run[RUN];
    UNROLL for (int i = 0; i < OWN; i += Panel::IS_BY_TERM ? RUN : 1) {
      UNROLL for (int t = 0; t < 4; t += Panel::IS_BY_TERM ? 1 : RUN) {
        Spread<RUN, 1, 1>::template load<ALIGNED>(run, &panel.at(line + own_line<Panel, THREADS, OWN>(thread, i), term + t), ALL);
        UNROLL for (int e = 0; e < RUN; e++) (Panel::IS_BY_TERM ? to[i + e][t] : to[i][t + e]) = run[e];
      }
    }
  }

  template <class Left, class Right> INLINE void multiply(Left& left, Right& right, int row, int column) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int term = 0; term < DEPTH; term += 4) {
      f32 a[OWN_ROWS][4], b[OWN_COLUMNS][4];
      load<DOWN>(a, left, lane / ACROSS, row, term);
      load<ACROSS>(b, right, lane % ACROSS, column, term);
      UNROLL for (int t = 0; t < 4; t++) {
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
          UNROLL for (int j = 0; j < OWN_COLUMNS; j++) sums[i][j] = fmaf(a[i][t], b[j][t], sums[i][j]);
        }
      }
    }
  }

  template <class Left, class Right, class Exchange> INLINE void put(Exchange& exchange, int row, int column) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
      UNROLL for (int j = 0; j < OWN_COLUMNS; j++) {
        exchange.put(row + own_line<Left, DOWN, OWN_ROWS>(lane / ACROSS, i), column + own_line<Right, ACROSS, OWN_COLUMNS>(lane % ACROSS, j), sums[i][j]);
      }
    }
  }
};

// A tile of ROWS by COLUMNS, under WARPS_DOWN rows of warps. A step multiplies DEPTH terms as `T`.
template <template <class, int, int, int> class Units, class T, int ROWS, int COLUMNS, int DEPTH, int WARPS_DOWN, int STAGES,
          Fetch LEFT_FETCH, Fetch RIGHT_FETCH, int SHARED_BYTES, class Left, class Right, class Epilogue>
INLINE void multiply_in_stages(const Problem& problem, const Left& left, const Right& right, const Epilogue& epilogue, bool is_right_ready) {
  constexpr int WARP_ROWS = ROWS / WARPS_DOWN;
  constexpr int WARP_COLUMNS = COLUMNS / (STAGED_THREADS / 32 / WARPS_DOWN);
  using LeftPanel = Panel<T, ROWS, DEPTH, LEFT_FETCH>;
  using RightPanel = Panel<T, COLUMNS, DEPTH, RIGHT_FETCH>;
  struct Stage { LeftPanel left; RightPanel right; };
  // The sums take the place of the stages at the end.
  Stage* const stages = (Stage*)shared_words;
  auto& exchange = *(Exchange<ROWS, COLUMNS, Epilogue>*)shared_words;
  static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(exchange) <= SHARED_BYTES);

  const Tile tile = Tiling<ROWS, COLUMNS>::tile(problem, blockIdx.x);
  const int row = threadIdx.x / 32 % WARPS_DOWN * WARP_ROWS;
  const int column = threadIdx.x / 32 / WARPS_DOWN * WARP_COLUMNS;
  const int steps = problem.steps(DEPTH);
  Fetcher<T, ROWS, DEPTH, LEFT_FETCH, Left> left_fetcher(problem, left, tile.product, tile.row, problem.m);
  Fetcher<T, COLUMNS, DEPTH, RIGHT_FETCH, Right> right_fetcher(problem, right, tile.product, tile.column, problem.n);
  Units<T, WARP_ROWS, WARP_COLUMNS, DEPTH> units;
  const auto first_term = [&](int step) { return (i64(tile.split) * steps + step) * DEPTH; };

  // Weights arrive while the launch before still runs. They count among the first step's copies.
  const int started_stages = is_right_ready && !right_fetcher.GATHERS ? minimum(steps, STAGES - 1) : 0;
  NO_UNROLL for (int stage = 0; stage < started_stages; stage++) right_fetcher.start(stages[stage].right, first_term(stage));
  follow_last_launch();

  // The steps before 0 only fetch.
  NO_UNROLL for (int step = 1 - STAGES; step < steps; step++) {
    const int ahead = step + STAGES - 1;
    Stage& next = stages[u32(ahead) % STAGES];
    if (step >= 0) {
      // After this, the step's stage is full, and nobody still reads the one that is filled next.
      ampere::wait_for_copies<STAGES - 2>();
      __syncthreads();
    }
    if (ahead < steps) {
      left_fetcher.start(next.left, first_term(ahead));
      if (ahead >= started_stages) right_fetcher.start(next.right, first_term(ahead));
    }
    ampere::commit_copies();
    if (step >= 0) units.multiply(stages[u32(step) % STAGES].left, stages[u32(step) % STAGES].right, row, column);
    if (ahead < steps) {
      left_fetcher.finish(next.left);
      right_fetcher.finish(next.right);
    }
  }

  __syncthreads();
  units.template put<LeftPanel, RightPanel>(exchange, row, column);
  exchange.template finish<STAGED_THREADS>(problem, tile, epilogue, [] { __syncthreads(); });
}

}  // namespace products
