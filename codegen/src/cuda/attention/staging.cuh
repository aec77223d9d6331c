// Copies tiles of queries, keys and values to shared memory, by 128 threads, with zeros past their edges.

#pragma once
#include "attention/softmax.cuh"
#include "tensor_cores.cuh"

namespace attention {

// The unit of copying, of `ldmatrix` and of swizzling.
constexpr int CHUNK_BYTES = 16;
// Eight threads copy 128 adjacent bytes of a line, so this many lines are copied at a time.
constexpr int LINES_AT_ONCE = 16;

// Lines that lie an odd number of chunks apart, so that the same chunk of eight lines meets every bank.
template <class Element_, int LINES_, int FEATURES> struct PaddedTile {
  using Element = Element_;
  static constexpr int LINES = LINES_, COLUMNS = padded(FEATURES, 16);
  static constexpr int PITCH = COLUMNS * sizeof(Element) + CHUNK_BYTES, BYTES = LINES * PITCH;
  u8* start;

  INLINE u8* chunk(int line, int index) const { return start + line * PITCH + index * CHUNK_BYTES; }
  INLINE const Element* operator[](int line) const { return (const Element*)chunk(line, 0); }
  INLINE PaddedTile from_line(int line) const { return {chunk(line, 0)}; }
};

template <class T> struct Line {
  const T* data;
  bool exists;
};

// A chunk that `cp.async` cannot copy: it is not aligned, or must be widened.
template <class Element, bool IS_ALIGNED, class T> INLINE uint4 gather_chunk(const T* line, int column, int count) {
  constexpr int LANES = CHUNK_BYTES / sizeof(Element);
  union { uint4 word; Element lanes[LANES]; } chunk = {};
  if constexpr (IS_SAME<T, Element>) {
    UNROLL for (int e = 0; e < LANES; e++) chunk.lanes[e] = e < count ? line[column + e] : T();
  } else if constexpr (IS_ALIGNED && sizeof(T) == 2) {
    if (count >= LANES) {
      const union { uint2 word; T lanes[LANES]; } halves = {*(const uint2*)(line + column)};
      UNROLL for (int e = 0; e < LANES; e++) chunk.lanes[e] = widen(halves.lanes[e]);
    } else {
      UNROLL for (int e = 0; e < LANES; e++) chunk.lanes[e] = e < count ? feature(line, column + e) : 0;
    }
  } else {
    UNROLL for (int e = 0; e < LANES; e++) chunk.lanes[e] = e < count ? feature(line, column | e) : 0;
  }
  return chunk.word;
}

// `line_of(mine, step)` gives the source of line `mine + step`, where `step` is a multiple of `LINES_AT_ONCE`.
template <int FEATURES, bool IS_ALIGNED, class Tile, class LineOf> INLINE void stage(Tile tile, LineOf line_of) {
  using Element = typename Tile::Element;
  constexpr int LANES = CHUNK_BYTES / sizeof(Element), CHUNKS = Tile::COLUMNS / LANES;
  constexpr bool IS_ASYNC = IS_ALIGNED && IS_SAME<decltype(line_of(0, 0)), Line<Element>>;
  const int mine = threadIdx.x % 128 / 8;
  #pragma unroll (IS_ASYNC ? Tile::LINES : 2)
  for (int step = 0; step < Tile::LINES; step += LINES_AT_ONCE) {
    const auto line = line_of(mine, step);
    UNROLL for (int first = 0; first < CHUNKS; first += 8) {
      const int index = first + threadIdx.x % 8;
      if (first + 8 > CHUNKS && index >= CHUNKS) break;
      const int column = index * LANES;
      const int in_line = (first + 8) * LANES <= FEATURES ? LANES : maximum(minimum(FEATURES - column, LANES), 0);
      const int count = line.exists ? in_line : 0;
      u8* const to = tile.chunk(mine, index) + (tile.chunk(step, 0) - tile.chunk(0, 0));
      if constexpr (IS_ASYNC) {
        ampere::copy_async(to, line.data + column, count * sizeof(Element));
      } else {
        *(uint4*)to = gather_chunk<Element, IS_ALIGNED>(line.data, column, FEATURES % LANES == 0 && count ? LANES : count);
      }
    }
  }
}

template <class T> INLINE Line<T> line_at(const T* data, bool exists) { return {data, exists}; }

// What `line_of` gives for the rows from `first_row` on.
template <int FEATURES, class Problem, class Tile, class LineOf>
INLINE void stage_by_row(const Problem& problem, Tile tile, LineOf line_of, u32 head, u32 first_row) {
  stage<FEATURES, Problem::IS_ALIGNED>(tile, [&](int mine, int step) {
    const u32 row = first_row + mine + step;
    return line_at(line_of(head, row), row < problem.rows);
  });
}

template <class Problem, class Tile> INLINE void stage_queries(const Problem& problem, Tile tile, u32 head, u32 first_row) {
  stage_by_row<Problem::DEPTH>(problem, tile, problem.query_of, head, first_row);
}

// Keys or values from `first_key` on, in the order of `key_at`. Those outside `wanted` are not read.
template <int FEATURES, class Problem, class Tile, class T>
INLINE void stage_by_key(const Problem&, Tile tile, Lines<T> lines, int first_key, Range wanted) {
  constexpr int RUN = Problem::SCORED_RUN;
  stage<FEATURES, Problem::IS_ALIGNED>(tile, [&](int mine, int step) {
    const int key = first_key + key_at<RUN>(mine);
    return line_at(lines[key] + key_at<RUN>(step) * lines.stride, wanted.contains(key + key_at<RUN>(step)));
  });
}

}  // namespace attention
