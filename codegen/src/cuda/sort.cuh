// A merge sort of each row's keys with their positions. No two such items are equal, so the sort is stable.
//
// The first launch sorts tiles in shared memory. Each later one merges `WAYS` sorted runs into one. Only the first
// `wanted` items of a run are kept, since no later one can be among the first of the row.

#pragma once
#include "lanes.cuh"

namespace sorting {

constexpr int BLOCK_THREADS = 512, THREAD_ITEMS = 8, TILE_ITEMS = BLOCK_THREADS * THREAD_ITEMS, WAYS = 4;

// Bits that are in the order of the keys, with NaN greatest and the zeros equal.
template <class Bits, class Float> INLINE Bits ordered_float(Float key) {
  constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);
  const Bits bits = key == 0 ? 0 : bitcast<Bits>(key);
  return key != key ? ~Bits(0) : bits & SIGN ? ~bits : bits | SIGN;
}
INLINE u32 ordered(f32 key) { return ordered_float<u32>(key); }
INLINE u64 ordered(f64 key) { return ordered_float<u64>(key); }
INLINE u32 ordered(f16 key) { return ordered(widen(key)); }
INLINE u32 ordered(bf16 key) { return ordered(widen(key)); }
INLINE u32 ordered(bool key) { return key; }
template <class Integer> INLINE auto ordered(Integer key) {
  const auto bits = wrapping(key);
  return IS_SIGNED<Integer> ? bits ^ decltype(bits)(1) << (8 * sizeof(bits) - 1) : bits;
}

template <class Bits> struct alignas(2 * sizeof(Bits)) Item {
  Bits position, key;

  INLINE bool operator<(Item other) const {
    if constexpr (sizeof(Bits) == 4) return (u64(key) << 32 | position) < (u64(other.key) << 32 | other.position);
    else return key < other.key || (key == other.key && position < other.position);
  }

  // Fills up a tile, after all of its items.
  static INLINE Item last() { return {~Bits(0), ~Bits(0)}; }
};

// Items in shared memory, with a gap after each thread's, so that threads meet in different banks.
template <class Item> struct Shared {
  int first;

  INLINE Item& operator[](int at) const { return ((Item*)shared_words)[u32(first + at) + u32(first + at) / THREAD_ITEMS]; }
};

// An odd-even transposition sort, whose indices are all constants.
template <class Item> INLINE void sort_in_registers(Item (&items)[THREAD_ITEMS]) {
  UNROLL for (int round = 0; round < THREAD_ITEMS; round++) {
    UNROLL for (int at = round % 2; at + 1 < THREAD_ITEMS; at += 2) {
      const Item left = items[at], right = items[at + 1];
      const bool swaps = right < left;
      items[at] = swaps ? right : left;
      items[at + 1] = swaps ? left : right;
    }
  }
}

// The items from `place` on of the merger of the sorted runs `start..middle` and `middle..end` (merge path).
template <class Item> INLINE void merge(Shared<Item> tile, int start, int middle, int end, int place, Item (&items)[THREAD_ITEMS]) {
  // The search is for the left run's first item that does not go before `place`.
  int left = maximum(start, place - (end - middle));
  for (int high = minimum(place, middle); left < high;) {
    const int probe = (left + high) / 2;
    if (tile[middle + place - 1 - probe] < tile[probe]) high = probe; else left = probe + 1;
  }
  int right = middle + place - left;
  const auto item = [&](int at, int limit) { return at < limit ? tile[at] : Item::last(); };
  Item from_left = item(left, middle), from_right = item(right, end);
  UNROLL for (int e = 0; e < THREAD_ITEMS; e++) {
    const bool takes_right = from_right < from_left;
    items[e] = takes_right ? from_right : from_left;
    left += !takes_right;
    right += takes_right;
    const Item next = takes_right ? item(right, end) : item(left, middle);
    if (takes_right) from_right = next; else from_left = next;
  }
}

// A `team` of threads has each tile, so a block takes many short rows at once. If a row is one tile, its
// positions go to `index_at(row, place)`. Otherwise the sorted tiles go to `scratch`.
template <class Bits, class KeyAt, class IndexAt>
INLINE void sort_tiles(i64 rows, i64 length, i64 wanted, u32 team, void* scratch, KeyAt key_at, IndexAt index_at) {
  using Item = Item<Bits>;
  // The positions have 32 bits. Failing the launch is better than wrapping them.
  if (length >> 32) __trap();
  const u32 teams = BLOCK_THREADS / team, member = threadIdx.x % team;
  const i64 tiles_per_row = maximum((length + TILE_ITEMS - 1) / TILE_ITEMS, i64(1));
  u64 row = u64(blockIdx.x) * teams + threadIdx.x / team;
  const i64 first = peel(row, tiles_per_row) * TILE_ITEMS;
  const bool has_tile = threadIdx.x / team < teams && row < rows;
  const int count = has_tile ? minimum(length - first, i64(TILE_ITEMS)) : 0;

  Item items[THREAD_ITEMS];
  UNROLL for (int e = 0; e < THREAD_ITEMS; e++) {
    const int at = member + e * team;
    items[e] = at < count ? Item{Bits(first + at), key_at(row, first + at)} : Item::last();
  }
  sort_in_registers(items);

  const Shared<Item> tile = {int(threadIdx.x - member) * THREAD_ITEMS};
  const int place = member * THREAD_ITEMS, places = team * THREAD_ITEMS;
  _Pragma("unroll 1") for (int run = THREAD_ITEMS;; run *= 2) {
    UNROLL for (int e = 0; e < THREAD_ITEMS; e++) tile[place + e] = items[e];
    __syncthreads();
    if (run >= places) break;
    const int start = place & -(2 * run);
    if (has_tile) merge(tile, start, minimum(start + run, places), minimum(start + 2 * run, places), place, items);
    __syncthreads();
  }
  for (int at = member; at < count && at < wanted; at += team) {
    if (tiles_per_row == 1) {
      index_at(row, at) = tile[at].position;
    } else {
      ((Item*)scratch)[row * length + first + at] = tile[at];
    }
  }
}

// Each thread has one item, and finds its place by counting those before it in the other runs.
// The passes go back and forth between the halves of `scratch`, and the last one stores the positions.
template <class Bits, class IndexAt> INLINE void merge_runs(i64 rows, i64 length, i64 wanted, u32 run, void* scratch, IndexAt index_at) {
  using Item = Item<Bits>;
  const u32 kept = maximum(minimum(wanted, i64(run)), i64(1));
  const i64 items = minimum((length + run - 1) / run * kept, length);
  const u32 blocks_per_row = maximum((items + BLOCK_THREADS - 1) / BLOCK_THREADS, i64(1));
  u32 row = blockIdx.x;
  const u32 number = peel(row, blocks_per_row) * BLOCK_THREADS + threadIdx.x;
  const i64 at = i64(number / kept) * run + number % kept;
  if (at >= length) return;
  int half = 0;
  for (u32 earlier = TILE_ITEMS; earlier < run; earlier *= WAYS) half = 1 - half;
  const i64 start = at & -(i64(run) * WAYS);
  const Item* const runs = (const Item*)scratch + (half * rows + row) * length + start;
  const Item item = runs[at - start];

  // The searches go in step, so that their loads overlap.
  const u32 own = u32(at - start) / run;
  u32 before[WAYS - 1] = {};
  _Pragma("unroll 1") for (u32 step = 1u << (31 - __clz(kept)); step > 0; step /= 2) {
    bool advances[WAYS - 1];
    UNROLL for (int other = 0; other < WAYS - 1; other++) {
      const i64 probe = i64(other + (other >= own)) * run + before[other] + step - 1;
      const bool exists = before[other] + step <= kept && start + probe < length;
      advances[other] = runs[exists ? probe : at - start] < item;
    }
    UNROLL for (int other = 0; other < WAYS - 1; other++) before[other] += advances[other] ? step : 0;
  }
  i64 place = at - i64(own) * run;
  UNROLL for (int other = 0; other < WAYS - 1; other++) place += before[other];
  if (place - start >= wanted) return;
  if (i64(run) * WAYS >= length) {
    index_at(row, place) = item.position;
  } else {
    ((Item*)scratch)[((1 - half) * rows + row) * length + place] = item;
  }
}

}  // namespace sorting
