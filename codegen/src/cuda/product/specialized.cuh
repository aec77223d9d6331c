// The main loop for half floats on Hopper, with warps that specialize. A block stays on its multiprocessor and
// takes one tile after another. One thread, the producer, has TMA fill a ring of stages. Two warpgroups, the
// consumers, multiply them by `wgmma` and run the epilogue.
//
// Cooperative consumers each take half of the rows of a tile. Ping-pong consumers take whole tiles in turns,
// so that the epilogue of one runs under the main loop of the other.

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

template <int N> struct Constant { static constexpr int VALUE = N; };

// Calls `use` with `value`, which is under END, as a constant.
template <int END, class Use> INLINE void as_constant(int value, Use use) {
  if (END == 1 || value == END - 1) use(Constant<END - 1>());
  else if constexpr (END > 1) as_constant<END - 1>(value, use);
}

enum Consumers { COOPERATIVE, PING_PONG };
// Which operand the two blocks of a cluster have in common, if there are clusters.
enum Multicast { NO_MULTICAST, MULTICAST_LEFT, MULTICAST_RIGHT };

template <class T, int ROWS, int COLUMNS, Consumers CONSUMERS, Multicast MULTICAST, int STAGES, int SHARED_BYTES, class Left, class Right, class Epilogue>
INLINE void multiply_specialized(const Problem& problem, const Left& left, const Right& right, const Epilogue& epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace hopper;
  constexpr int CLUSTER = MULTICAST == NO_MULTICAST ? 1 : 2;
  constexpr int OWN_ROWS = CONSUMERS == PING_PONG ? ROWS : ROWS / 2;
  constexpr int BLOCKS = OWN_ROWS / BLOCK_LINES;
  // The epilogue takes the sums in chunks, since there is no room for them all beside the stages.
  constexpr int CHUNK_COLUMNS = COLUMNS < 64 ? COLUMNS : 64;
  constexpr int CHUNK_BLOCKS = COLUMNS < 64 && BLOCKS > 1 ? 2 : 1;
  constexpr int CHUNKS_ACROSS = COLUMNS / CHUNK_COLUMNS;
  constexpr int CHUNKS = BLOCKS / CHUNK_BLOCKS * CHUNKS_ACROSS;
  // The 65,536 registers of a multiprocessor are shared out as 128 * (40 + 2 * 232).
  constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
  // The swizzle repeats after this, and must start where it does.
  constexpr int ALIGNMENT = 1024;

  struct Stage { u8 left[ROWS * STEP_DEPTH * 2], right[COLUMNS * STEP_DEPTH * 2]; };
  struct Shared {
    Stage stages[STAGES];
    Exchange<CHUNK_BLOCKS * BLOCK_LINES, CHUNK_COLUMNS, Epilogue> exchanges[2];
    Barrier full[STAGES], empty[STAGES], may_multiply[2];
  };
  static_assert(sizeof(Shared) + ALIGNMENT <= SHARED_BYTES);
  Shared& shared = *(Shared*)((u8*)shared_words + (0 - shared_address(shared_words)) % ALIGNMENT);

  using Clusters = Tiling<MULTICAST == MULTICAST_RIGHT ? 2 * ROWS : ROWS, MULTICAST == MULTICAST_LEFT ? 2 * COLUMNS : COLUMNS>;
  const u32 half = blockIdx.x % CLUSTER;
  const u32 clusters = gridDim.x / CLUSTER;
  const u32 tiles = Clusters::count(problem);
  const auto tile_of = [&](u32 number) {
    Tile tile = Clusters::tile(problem, number);
    if (MULTICAST == MULTICAST_RIGHT) tile.row += half * ROWS;
    if (MULTICAST == MULTICAST_LEFT) tile.column += half * COLUMNS;
    return tile;
  };
  const int steps = problem.steps(STEP_DEPTH);
  // The shuffle tells the compiler that a warp agrees on this.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int lane = threadIdx.x % 32;

  if (threadIdx.x == 0) {
    prefetch(left.map);
    prefetch(right.map);
    for (int stage = 0; stage < STAGES; stage++) {
      shared.full[stage].init(1);
      shared.empty[stage].init((CONSUMERS == PING_PONG ? 4 : 8) * CLUSTER);
    }
    shared.may_multiply[0].init(4);
    shared.may_multiply[1].init(4);
    publish_barriers();
  }
  if (CLUSTER > 1) sync_cluster(); else __syncthreads();
  follow_last_launch();

  Turn<STAGES> turn;
  if (warpgroup == 2) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x % 128 == 0) {
      NO_UNROLL for (u32 number = blockIdx.x / CLUSTER; number < tiles; number += clusters) {
        const Tile tile = tile_of(number);
        const auto left_corner = left.corner(tile.product, tile.row);
        const auto right_corner = right.corner(tile.product, tile.column);
        NO_UNROLL for (int step = tile.split * steps; step < int(tile.split + 1) * steps; step++, turn.advance()) {
          Stage& stage = shared.stages[turn.stage];
          Barrier& full = shared.full[turn.stage];
          shared.empty[turn.stage].wait(turn.phase - 1);
          full.arrive_and_expect(sizeof(Stage));
          left.template fetch<ROWS, MULTICAST == MULTICAST_LEFT>(stage.left, left_corner, step, half, full);
          right.template fetch<COLUMNS, MULTICAST == MULTICAST_RIGHT>(stage.right, right_corner, step, half, full);
        }
      }
      // The block must outlive the other one's arrivals at its barriers.
      if (CLUSTER > 1) {
        NO_UNROLL for (int stage = 0; stage < STAGES; stage++, turn.advance()) shared.empty[turn.stage].wait(turn.phase - 1);
      }
    }
  } else {
    take_registers<CONSUMER_REGISTERS>();
    constexpr int TAKERS = CONSUMERS == PING_PONG ? 2 : 1;
    const int waits_first = CONSUMERS == PING_PONG ? warpgroup : 0;
    const int first_row = CONSUMERS == PING_PONG ? 0 : warpgroup * OWN_ROWS;
    const auto release = [&](u32 stage) {
      if (CLUSTER > 1 && lane < CLUSTER) shared.empty[stage].arrive_in_block(lane);
      if (CLUSTER == 1 && lane == 0) shared.empty[stage].arrive();
    };
    auto& exchange = shared.exchanges[warpgroup];
    turn.skip(waits_first * steps);
    u32 round = 0;

    NO_UNROLL for (u32 number = blockIdx.x / CLUSTER + waits_first * clusters; number < tiles; number += TAKERS * clusters, round++) {
      f32 sums[BLOCKS][COLUMNS / 2] = {};
      // Besides taking turns at the tensor cores, this keeps a consumer from waiting for a stage a phase too early.
      if (CONSUMERS == PING_PONG) shared.may_multiply[warpgroup].wait(round + warpgroup - 1);
      UNROLL for (int block = 0; block < BLOCKS; block++) pin(sums[block]);
      u32 last_stage = 0;
      NO_UNROLL for (int step = 0; step < steps; step++, turn.advance()) {
        const u32 left_address = shared_address(shared.stages[turn.stage].left) + first_row * Left::BOX_DEPTH * 2;
        const u32 right_address = shared_address(shared.stages[turn.stage].right);
        shared.full[turn.stage].wait(turn.phase);
        begin_wgmmas();
        UNROLL for (int term = 0; term < STEP_DEPTH; term += 16) {
          UNROLL for (int block = 0; block < BLOCKS; block++) {
            wgmma<Left::IS_BY_TERM, Right::IS_BY_TERM>(
                T(), sums[block], describe<Left, ROWS>(left_address, block * BLOCK_LINES, term), describe<Right, COLUMNS>(right_address, 0, term));
          }
        }
        commit_wgmmas();
        // One step stays in flight, so that the tensor cores never wait for this thread.
        wait_for_wgmmas<1>();
        if (step > 0) release(last_stage);
        last_stage = turn.stage;
      }
      if (CONSUMERS == PING_PONG && lane == 0) shared.may_multiply[1 - warpgroup].arrive();
      wait_for_wgmmas<0>();
      UNROLL for (int block = 0; block < BLOCKS; block++) pin(sums[block]);
      release(last_stage);
      turn.skip((TAKERS - 1) * steps);

      const Tile tile = tile_of(number);
      // The epilogue's code is there once. Only the copying, which names registers, is there for each chunk.
      NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        Tile part = tile;
        part.row += first_row + chunk / CHUNKS_ACROSS * CHUNK_BLOCKS * BLOCK_LINES;
        part.column += chunk % CHUNKS_ACROSS * CHUNK_COLUMNS;
        if (part.row >= problem.m || part.column >= problem.n) continue;
        exchange.template finish<128, BLOCKS * COLUMNS / 2>(problem, part, epilogue, [&] {
          sync_warpgroup(warpgroup);
          as_constant<CHUNKS>(chunk, [&](auto known) {
            constexpr int FIRST_BLOCK = decltype(known)::VALUE / CHUNKS_ACROSS * CHUNK_BLOCKS;
            constexpr int FIRST_COLUMN = decltype(known)::VALUE % CHUNKS_ACROSS * CHUNK_COLUMNS;
            UNROLL for (int block = 0; block < CHUNK_BLOCKS; block++) {
              UNROLL for (int column = 0; column < CHUNK_COLUMNS; column += 8) {
                const f32* const four = &sums[FIRST_BLOCK + block][(FIRST_COLUMN + column) / 2];
                exchange.put_fragment(block * BLOCK_LINES + threadIdx.x / 32 % 4 * 16, column, four[0], four[1], four[2], four[3]);
              }
            }
            // Without something to tell the cases apart, the compiler would merge them by indexing the registers.
            asm volatile("// chunk %0" ::"n"(FIRST_BLOCK * COLUMNS + FIRST_COLUMN) : "memory");
          });
          sync_warpgroup(warpgroup);
        });
      }
    }
  }
#else
  __trap();
#endif
}

}  // namespace products
