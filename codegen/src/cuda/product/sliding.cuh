// The main loop for depthwise convolutions with their channels last. A thread has one vector of channels in a *strip*
// of WINDOWS adjacent windows. It loads each element under a line of the filter once for all of them.

#pragma once
#include "direct.cuh"

namespace products {

// ACROSS threads lie along the channels. A filter has TERMS taps, in lines of TAPS along the axis LAST.
template <int ACROSS, int WINDOWS, int LAST, int TAPS, int STRIDE, int TERMS, class Input, class Filters, class Epilogue>
INLINE void convolve_sliding(const Problem& problem, const Input& input, const Filters& filters, const Epilogue& epilogue) {
  using Lanes = typename Epilogue::Lanes;
  constexpr int COLUMNS = ACROSS * Lanes::COUNT, SPAN = (WINDOWS - 1) * STRIDE + TAPS;
  // The padding spreads the taps of a channel over the banks.
  __shared__ __align__(16) f32 weights[TERMS][COLUMNS + 4];

  const Slide& slide = input.slides[LAST];
  const i64 line_strips = ceil_div(slide.windows, WINDOWS);
  const i64 strips = problem.m / slide.windows * line_strips;
  u32 block = blockIdx.x;
  const i64 first_column = peel(block, ceil_div(problem.batch, COLUMNS)) * COLUMNS;
  const int place = threadIdx.x % ACROSS * Lanes::COUNT;
  const i64 column = first_column + place;
  typename Input::Count strip = typename Input::Count(block) * (DIRECT_THREADS / ACROSS) + threadIdx.x / ACROSS;
  follow_last_launch();

  for (int at = threadIdx.x; at < TERMS * COLUMNS; at += DIRECT_THREADS) {
    const auto filter = filters.line(0, minimum(first_column + at / TERMS, problem.batch - 1));
    weights[at % TERMS][at / TERMS] = filters.value(filter, at % TERMS);
  }
  __syncthreads();
  if (strip >= strips || column >= problem.batch) return;

  const i64 first_window = peel(strip, line_strips) * WINDOWS;
  const i64 first_row = i64(strip) * slide.windows + first_window;
  const auto corner = input.line(column, first_row);
  f32 sums[WINDOWS][Lanes::COUNT] = {};
#pragma unroll TERMS <= 9 ? TERMS : 1
  for (int first_term = 0; first_term < TERMS; first_term += TAPS) {
    typename Input::Element elements[SPAN][Lanes::COUNT];
    UNROLL for (int at = 0; at < SPAN; at++) {
      auto term = input.term(first_term);
      term.at[LAST] = at;
      // The last strip may reach past the input, although no window does.
      const bool is_inside = input.has(corner, term) && (slide.windows % WINDOWS == 0 || corner.at[LAST] + at < slide.size);
      Lanes::template load<WHOLE>(elements[at], input.address(corner, term) + at * slide.pitch, is_inside ? ALL : 0);
    }
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      f32 weight[Lanes::COUNT];
      Lanes::template load<WHOLE>(weight, &weights[first_term + tap][place], ALL);
      UNROLL for (int w = 0; w < WINDOWS; w++) {
        EACH sums[w][l] = fmaf(widen(elements[w * STRIDE + tap][l]), weight[l], sums[w][l]);
      }
    }
  }

  const int windows = slide.windows % WINDOWS == 0 ? WINDOWS : minimum(slide.windows - first_window, i64(WINDOWS));
  typename Epilogue::Loaded loaded[WINDOWS];
  UNROLL for (int w = 0; w < WINDOWS; w++) loaded[w] = epilogue.load(first_row + (w < windows ? w : 0), column);
  UNROLL for (int w = 0; w < WINDOWS; w++) {
    if (w < windows) epilogue.finish(first_row + w, column, sums[w], loaded[w]);
  }
}

}  // namespace products
