// The main loop on Hopper whose consumers run the epilogue themselves.
//
// Cooperative consumers each take half of the rows of a tile. Ping-pong consumers take whole tiles in turns,
// so that the epilogue of one runs under the main loop of the other.

#pragma once
#include "ring.cuh"

namespace products {

template <int N> struct Constant { static constexpr int VALUE = N; };

// Calls `use` with `value`, which is under END, as a constant.
template <int END, class Use> INLINE void as_constant(int value, Use use) {
  if (END == 1 || value == END - 1) use(Constant<END - 1>());
  else if constexpr (END > 1) as_constant<END - 1>(value, use);
}

enum Consumers { COOPERATIVE, PING_PONG };

template <class T, int ROWS, int COLUMNS, Consumers CONSUMERS, Multicast MULTICAST, int STAGES, int SHARED_BYTES, class Left, class Right, class Epilogue>
INLINE void multiply_specialized(const Problem& problem, const Left& left, const Right& right, const Epilogue& epilogue, bool is_right_ready) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace hopper;
  constexpr int OWN_ROWS = CONSUMERS == PING_PONG ? ROWS : ROWS / 2;
  constexpr int BLOCKS = OWN_ROWS / BLOCK_LINES;
  // The epilogue takes the sums in chunks, since there is no room for them all beside the stages.
  constexpr int CHUNK_COLUMNS = COLUMNS < 64 ? COLUMNS : 64;
  constexpr int CHUNK_BLOCKS = COLUMNS < 64 && BLOCKS > 1 ? 2 : 1;
  constexpr int CHUNKS_ACROSS = COLUMNS / CHUNK_COLUMNS;
  constexpr int CHUNKS = BLOCKS / CHUNK_BLOCKS * CHUNKS_ACROSS;
  // The 65,536 registers of a multiprocessor are shared out as 128 * (40 + 2 * 232).
  constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

  using Stages = Ring<T, ROWS, COLUMNS, MULTICAST, STAGES, Left, Right>;
  struct Shared {
    Stages ring;
    Exchange<CHUNK_BLOCKS * BLOCK_LINES, CHUNK_COLUMNS, Epilogue> exchanges[2];
    Barrier may_multiply[2];
  };
  Shared& shared = aligned_for_swizzle<Shared, SHARED_BYTES>();
  Stages& ring = shared.ring;
  const u32 clusters = ring.clusters(), tiles = ring.count(problem);
  const int steps = problem.steps(STEP_DEPTH);
  // The shuffle tells the compiler that a warp agrees on this.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int lane = threadIdx.x % 32;
  const bool is_producer = threadIdx.x == 2 * 128;

  if (threadIdx.x == 0) {
    shared.may_multiply[0].init(4);
    shared.may_multiply[1].init(4);
  }
  const int started = ring.open(problem, left, right, CONSUMERS == PING_PONG ? 4 : 8, is_producer, is_right_ready);

  if (warpgroup == 2) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (is_producer) ring.fill(problem, left, right, started);
  } else {
    take_registers<CONSUMER_REGISTERS>();
    constexpr int TAKERS = CONSUMERS == PING_PONG ? 2 : 1;
    const int waits_first = CONSUMERS == PING_PONG ? warpgroup : 0;
    const int first_row = CONSUMERS == PING_PONG ? 0 : warpgroup * OWN_ROWS;
    auto& exchange = shared.exchanges[warpgroup];
    Turn<STAGES> turn;
    turn.skip(waits_first * steps);
    u32 round = 0;

    NO_UNROLL for (u32 number = ring.first() + waits_first * clusters; number < tiles; number += TAKERS * clusters, round++) {
      f32 sums[BLOCKS][COLUMNS / 2] = {};
      // Besides taking turns at the tensor cores, this keeps a consumer from waiting for a stage a phase too early.
      if (CONSUMERS == PING_PONG) shared.may_multiply[warpgroup].wait(round + warpgroup - 1);
      ring.multiply(turn, steps, first_row, sums, [&] {
        if (CONSUMERS == PING_PONG && lane == 0) shared.may_multiply[1 - warpgroup].arrive();
      });
      turn.skip((TAKERS - 1) * steps);

      const Tile tile = ring.tile_of(problem, number);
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
