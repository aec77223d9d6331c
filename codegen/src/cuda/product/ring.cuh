// What the main loops for half floats on Hopper share. A block stays on its multiprocessor and takes one tile after
// another. One thread, the producer, has TMA fill a ring of stages. Two warpgroups, the consumers, multiply them by `wgmma`.

#pragma once
#include "hopper.cuh"
#include "tiles.cuh"

namespace products {

// The terms of one step, and the lines of one `wgmma` or of one box whose lines are adjacent.
constexpr int STEP_DEPTH = 64, BLOCK_LINES = 64;

// Each operand below fetches the LINES lines of a stage, as boxes of BOX_DEPTH terms one after the other.
// If it is SHARED, the two blocks of a cluster need the same lines, and each fetches half of them for both.

// A batch of matrices, mapped as [batch, lines, terms] or, if IS_BY_TERM, as [batch, terms, lines].
template <bool BY_TERM> struct MappedMatrices {
  static constexpr bool IS_BY_TERM = BY_TERM;
  static constexpr int BOX_DEPTH = STEP_DEPTH;
  struct Corner { int line, matrix; };

  const TensorMap& map;
  bool is_one_matrix;

  INLINE Corner corner(u32 product, int line) const { return {line, is_one_matrix ? 0 : int(product)}; }

  template <int LINES, bool SHARED> INLINE void fetch(u8* to, Corner corner, int step, u32 half, hopper::Barrier& done) const {
    constexpr int OWN_LINES = SHARED ? LINES / 2 : LINES;
    const int term = step * STEP_DEPTH;
    UNROLL for (int box = 0; box < OWN_LINES; box += IS_BY_TERM ? BLOCK_LINES : OWN_LINES) {
      const int skipped = SHARED ? half * OWN_LINES + box : box;
      const int line = corner.line + skipped;
      hopper::copy_box<SHARED>(to + skipped * STEP_DEPTH * 2, map, done, IS_BY_TERM ? line : term, IS_BY_TERM ? term : line, corner.matrix);
    }
  }
};

// The filters of a convolution, mapped as [outputs, taps, channels]. A box has channels of one tap.
template <int CHANNELS> struct MappedFilters {
  static constexpr bool IS_BY_TERM = false;
  static constexpr int BOX_DEPTH = CHANNELS;
  typedef int Corner;

  const TensorMap& map;
  i64 group_outputs, tap_boxes;

  INLINE Corner corner(u32 group, int line) const { return group * group_outputs + line; }

  template <int LINES, bool SHARED> INLINE void fetch(u8* to, Corner corner, int step, u32 half, hopper::Barrier& done) const {
    const int skipped = SHARED ? half * LINES / 2 : 0;
    UNROLL for (int box = 0; box < STEP_DEPTH / BOX_DEPTH; box++) {
      u32 tap = step * (STEP_DEPTH / BOX_DEPTH) + box;
      const int channel = peel(tap, tap_boxes) * BOX_DEPTH;
      hopper::copy_box<SHARED>(to + (box * LINES + skipped) * BOX_DEPTH * 2, map, done, channel, tap, corner + skipped);
    }
  }
};

// The patches of a convolution, from its input in im2col mode. They are never shared.
template <int CHANNELS, int AXES> struct MappedPatches {
  static constexpr bool IS_BY_TERM = false;
  static constexpr int BOX_DEPTH = CHANNELS;
  struct Corner { int image, at[AXES], channel; };

  const TensorMap& map;
  i64 images, group_channels, tap_boxes;
  struct { i64 windows, taps, stride, dilation, padding; } slides[AXES];

  INLINE Corner corner(u32 group, u32 line) const {
    Corner corner;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
      corner.at[axis] = peel(line, slides[axis].windows) * slides[axis].stride - slides[axis].padding;
    }
    corner.image = line;
    corner.channel = group * group_channels;
    return corner;
  }

  template <int LINES, bool SHARED> INLINE void fetch(u8* to, const Corner& corner, int step, u32, hopper::Barrier& done) const {
    static_assert(!SHARED);
    UNROLL for (int box = 0; box < STEP_DEPTH / BOX_DEPTH; box++) {
      u32 rest = step * (STEP_DEPTH / BOX_DEPTH) + box;
      const int channel = corner.channel + peel(rest, tap_boxes) * BOX_DEPTH;
      u16 tap[AXES];
      UNROLL for (int axis = AXES - 1; axis >= 0; axis--) tap[axis] = peel(rest, slides[axis].taps) * slides[axis].dilation;
      // Boxes after the last tap come from past the last image, and so are zeros.
      hopper::copy_tap(to + box * LINES * BOX_DEPTH * 2, map, done, rest == 0 ? corner.image : images, corner.at, tap, channel);
    }
  }
};

// 16 terms of a stage of LINES lines at `address`, from `line` on.
template <class Operand, int LINES> INLINE u64 describe(u32 address, int line, int term) {
  constexpr int BOX_DEPTH = Operand::BOX_DEPTH, ROW_BYTES = 2 * BOX_DEPTH;
  const int offset = Operand::IS_BY_TERM ? (line + term) * ROW_BYTES : (term / BOX_DEPTH * LINES + line) * ROW_BYTES + term % BOX_DEPTH * 2;
  return hopper::descriptor<ROW_BYTES>(address, Operand::IS_BY_TERM ? STEP_DEPTH * ROW_BYTES : 16) + offset / 16;
}

// The stage that is next, and how often it was used before.
template <int STAGES> struct Turn {
  u32 stage = 0, phase = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase++;
  }
  INLINE void skip(u32 steps) {
    phase += (stage + steps) / STAGES;
    stage = (stage + steps) % STAGES;
  }
};

// Which operand the two blocks of a cluster have in common, if there are clusters.
enum Multicast { NO_MULTICAST, MULTICAST_LEFT, MULTICAST_RIGHT };

// The block's shared memory as a `Shared`, which starts with a ring. The swizzle repeats after 1,024 bytes, and must start where it does.
template <class Shared, int SHARED_BYTES> INLINE Shared& aligned_for_swizzle() {
  constexpr int ALIGNMENT = 1024;
  static_assert(sizeof(Shared) + ALIGNMENT <= SHARED_BYTES);
  return *(Shared*)((u8*)shared_words + (0 - shared_address(shared_words)) % ALIGNMENT);
}

template <class T, int ROWS, int COLUMNS, Multicast MULTICAST, int STAGES, class Left, class Right> struct alignas(128) Ring {
  static constexpr int CLUSTER = MULTICAST == NO_MULTICAST ? 1 : 2;
  using Clusters = Tiling<MULTICAST == MULTICAST_RIGHT ? 2 * ROWS : ROWS, MULTICAST == MULTICAST_LEFT ? 2 * COLUMNS : COLUMNS>;

  struct Stage { u8 left[ROWS * STEP_DEPTH * 2], right[COLUMNS * STEP_DEPTH * 2]; } stages[STAGES];
  hopper::Barrier full[STAGES], empty[STAGES];

  // The block has every `clusters()`th of the `count` tiles, from the `first()` on.
  static INLINE u32 first() { return blockIdx.x / CLUSTER; }
  static INLINE u32 clusters() { return gridDim.x / CLUSTER; }
  static INLINE u32 count(const Problem& problem) { return Clusters::count(problem); }
  static INLINE u32 half() { return blockIdx.x % CLUSTER; }

  static INLINE Tile tile_of(const Problem& problem, u32 number) {
    Tile tile = Clusters::tile(problem, number);
    if (MULTICAST == MULTICAST_RIGHT) tile.row += half() * ROWS;
    if (MULTICAST == MULTICAST_LEFT) tile.column += half() * COLUMNS;
    return tile;
  }

  // Every thread calls this, after thread 0 has set up the block's other barriers. `readers` warps use each stage.
  // It waits for the launch before, and gives the number of stages that the producer has started meanwhile.
  INLINE int open(const Problem& problem, const Left& left, const Right& right, int readers, bool is_producer, bool is_right_ready) {
    if (threadIdx.x == 0) {
      hopper::prefetch(left.map);
      hopper::prefetch(right.map);
      for (int stage = 0; stage < STAGES; stage++) {
        full[stage].init(1);
        empty[stage].init(readers * CLUSTER);
      }
      hopper::publish_barriers();
    }
    if (CLUSTER > 1) hopper::sync_cluster(); else __syncthreads();

    const int steps = problem.steps(STEP_DEPTH);
    const int started = is_right_ready ? minimum(steps, STAGES) : 0;
    if (is_producer) {
      const Tile tile = tile_of(problem, first());
      const auto corner = right.corner(tile.product, tile.column);
      NO_UNROLL for (int stage = 0; stage < started; stage++) start(stage, right, corner, tile.split * steps + stage);
    }
    follow_last_launch();
    return started;
  }

  INLINE void start(u32 stage, const Right& right, const typename Right::Corner& corner, int step) {
    full[stage].arrive_and_expect(sizeof(Stage));
    right.template fetch<COLUMNS, MULTICAST == MULTICAST_RIGHT>(stages[stage].right, corner, step, half(), full[stage]);
  }

  // All of the producer's work.
  INLINE void fill(const Problem& problem, const Left& left, const Right& right, int started) {
    const int steps = problem.steps(STEP_DEPTH);
    Turn<STAGES> turn;
    NO_UNROLL for (u32 number = first(); number < count(problem); number += clusters()) {
      const Tile tile = tile_of(problem, number);
      const auto left_corner = left.corner(tile.product, tile.row);
      const auto right_corner = right.corner(tile.product, tile.column);
      NO_UNROLL for (int step = tile.split * steps; step < int(tile.split + 1) * steps; step++, turn.advance()) {
        if (started > 0) {
          started--;
        } else {
          empty[turn.stage].wait(turn.phase - 1);
          start(turn.stage, right, right_corner, step);
        }
        left.template fetch<ROWS, MULTICAST == MULTICAST_LEFT>(stages[turn.stage].left, left_corner, step, half(), full[turn.stage]);
      }
    }
    // The block must outlive the other one's arrivals at its barriers.
    if (CLUSTER > 1) {
      NO_UNROLL for (int stage = 0; stage < STAGES; stage++, turn.advance()) empty[turn.stage].wait(turn.phase - 1);
    }
  }

  // Adds `steps` steps to a consumer's sums, which are of the tile's rows from `first_row` on.
  // They are in blocks, each for one `wgmma`, that fill the tile's width and then go on below.
  template <int BLOCKS, int SUMS, class Call>
  INLINE void multiply(Turn<STAGES>& turn, int steps, int first_row, f32 (&sums)[BLOCKS][SUMS], Call during_last_step) {
    UNROLL for (int block = 0; block < BLOCKS; block++) hopper::pin(sums[block]);
    u32 last_stage = 0;
    NO_UNROLL for (int step = 0; step < steps; step++, turn.advance()) {
      start_step(turn, first_row, sums);
      // One step stays in flight, so that the tensor cores never wait for this thread.
      hopper::wait_for_wgmmas<1>();
      if (step > 0) release(last_stage);
      last_stage = turn.stage;
    }
    during_last_step();
    hopper::wait_for_wgmmas<0>();
    UNROLL for (int block = 0; block < BLOCKS; block++) hopper::pin(sums[block]);
    release(last_stage);
  }

  template <int BLOCKS, int SUMS> INLINE void start_step(Turn<STAGES> turn, int first_row, f32 (&sums)[BLOCKS][SUMS]) {
    constexpr int WIDTH = 2 * SUMS, ACROSS = COLUMNS / WIDTH;
    const u32 left_address = shared_address(stages[turn.stage].left) + first_row * Left::BOX_DEPTH * 2;
    const u32 right_address = shared_address(stages[turn.stage].right);
    full[turn.stage].wait(turn.phase);
    hopper::begin_wgmmas();
    UNROLL for (int term = 0; term < STEP_DEPTH; term += 16) {
      UNROLL for (int block = 0; block < BLOCKS; block++) {
        const u64 left = describe<Left, ROWS>(left_address, block / ACROSS * BLOCK_LINES, term);
        const u64 right = describe<Right, COLUMNS>(right_address, block % ACROSS * WIDTH, term);
        hopper::wgmma<Left::IS_BY_TERM, Right::IS_BY_TERM>(T(), sums[block], left, right);
      }
    }
    hopper::commit_wgmmas();
  }

  // Says that this warp is done with a stage.
  INLINE void release(u32 stage) {
    const int lane = threadIdx.x % 32;
    if (CLUSTER > 1 && lane < CLUSTER) empty[stage].arrive_in_block(lane);
    if (CLUSTER == 1 && lane == 0) empty[stage].arrive();
  }
};

}  // namespace products
