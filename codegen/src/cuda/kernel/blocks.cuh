// What the teams of a block do together, through its dynamic shared memory. Every thread of the block takes part.

#pragma once
#include "lanes.cuh"

// Gives each lane the combination of that lane's totals in SHARERS adjacent teams.
template <class Lanes, int SHARERS, class T, class Combine> INLINE void reduce_teams(T (&totals)[Lanes::COUNT], Combine combine) {
  constexpr int TEAM = Lanes::MEMBERS, THREADS = TEAM * SHARERS;
  // The last team's worth has the results, and also spreads the lanes over the banks.
  typedef T Parts[Lanes::COUNT][SHARERS + 1][TEAM];
  Parts& parts = ((Parts*)shared_words)[threadIdx.x / THREADS];
  const int thread = threadIdx.x % THREADS;

  __syncthreads();
  EACH parts[l][thread / TEAM][thread % TEAM] = totals[l];
  __syncthreads();
  for (int column = thread; column < Lanes::WIDTH; column += THREADS) {
    auto& part = parts[column / TEAM];
    T total = part[0][column % TEAM];
    _Pragma("unroll 8") for (int sharer = 1; sharer < SHARERS; sharer++) total = combine(total, part[sharer][column % TEAM]);
    part[SHARERS][column % TEAM] = total;
  }
  __syncthreads();
  EACH totals[l] = parts[l][SHARERS][thread % TEAM];
}

// Moves the lanes of a block's TEAMS teams to or from a buffer in which neighbouring *teams* are adjacent, and a
// team's points lie `stride` apart. RUN teams make one aligned access. `first` is where a thread's first lane is.
template <class Lanes, int TEAMS, int RUN, class T> struct Transposer {
  static constexpr int RUNS = TEAMS / RUN, GAP = Lanes::MEMBERS * RUN, TURNS = (Lanes::WIDTH + GAP - 1) / GAP;
  // A row is an odd number of words, so that a column lies in every bank.
  static constexpr int IN_WORD = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  static constexpr int PITCH = ((Lanes::WIDTH + IN_WORD - 1) / IN_WORD | 1) * IN_WORD;
  static constexpr int TOGETHER = Lanes::ADJACENT < IN_WORD ? Lanes::ADJACENT : IN_WORD;
  using Run = Spread<RUN, 1, 1>;
  using Packed = Spread<TOGETHER, 1, 1>;

  i64 firsts[TEAMS];
  int counts[TEAMS];
  T tile[TEAMS][PITCH];

  static INLINE T* own_lanes() { return &shared().tile[threadIdx.x / Lanes::MEMBERS][Lanes::first()]; }
  static INLINE Transposer& shared() { return *(Transposer*)shared_words; }

  static INLINE void announce(i64 first, i64 left) {
    __syncthreads();
    if (Lanes::first() > 0) return;
    shared().firsts[threadIdx.x / Lanes::MEMBERS] = first;
    shared().counts[threadIdx.x / Lanes::MEMBERS] = left < Lanes::WIDTH ? left : Lanes::WIDTH;
  }

  static INLINE void store(const T (&lanes)[Lanes::COUNT], T* buffer, i64 first, i64 stride, i64 left) {
    announce(first, left);
    UNROLL for (int l = 0; l < Lanes::COUNT; l += TOGETHER) {
      T word[TOGETHER];
      UNROLL for (int e = 0; e < TOGETHER; e++) word[e] = lanes[l + e];
      Packed::template store<WHOLE>(word, own_lanes() + Lanes::at(l), ALL);
    }
    __syncthreads();

    const int team = threadIdx.x % RUNS * RUN, point = threadIdx.x / RUNS;
    T* const start = buffer + (shared().firsts[team] + point * stride);
    const int count = shared().counts[team];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      if (point + turn * GAP >= count) continue;
      T run[RUN];
      UNROLL for (int r = 0; r < RUN; r++) run[r] = shared().tile[team + r][point + turn * GAP];
      Run::template store<WHOLE>(run, start + turn * GAP * stride, ALL);
    }
  }

  static INLINE void load(T (&lanes)[Lanes::COUNT], const T* buffer, i64 first, i64 stride, i64 left) {
    announce(first, left);
    __syncthreads();

    const int team = threadIdx.x % RUNS * RUN, point = threadIdx.x / RUNS;
    const T* const start = buffer + (shared().firsts[team] + point * stride);
    const int count = shared().counts[team];
    T runs[TURNS][RUN];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      Run::template load<WHOLE>(runs[turn], start + turn * GAP * stride, point + turn * GAP < count ? ALL : 0);
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      if (Lanes::WIDTH % GAP != 0 && point + turn * GAP >= Lanes::WIDTH) continue;
      UNROLL for (int r = 0; r < RUN; r++) shared().tile[team + r][point + turn * GAP] = runs[turn][r];
    }
    __syncthreads();

    UNROLL for (int l = 0; l < Lanes::COUNT; l += TOGETHER) {
      T word[TOGETHER];
      Packed::template load<WHOLE>(word, own_lanes() + Lanes::at(l), ALL);
      UNROLL for (int e = 0; e < TOGETHER; e++) lanes[l + e] = word[e];
    }
  }
};
