// The operands of a product, as main loops that work out their own addresses see them.
//
// An operand is a batch of matrices. A *line* is a row of the left one or a column of the right one, and a
// *term* is a position along the depth. Each is worked out once, and any pair of them gives an element.

#pragma once
#include "encodings.cuh"

namespace products {

// How a tile of an operand gets into shared memory.
enum Fetch {
  // `cp.async`, in aligned vectors of adjacent terms.
  COPY_TERMS,
  // The same, in vectors of adjacent lines.
  COPY_LINES,
  // One element at a time, through registers, with neighbouring threads on neighbouring terms.
  GATHER_TERMS,
  // The same, with neighbouring threads on neighbouring lines.
  GATHER_LINES,
};

// Hides how a pointer was worked out. Otherwise the compiler adds the buffer's address last, for each element anew.
template <class T> INLINE const T* settled(const T* pointer) {
  u64 address = __cvta_generic_to_global(pointer);
  asm("" : "+l"(address));
  return (const T*)__cvta_global_to_generic(address);
}

template <class T> struct Matrices {
  typedef T Element;
  typedef const T* Line;
  typedef i64 Term;
  enum { IS_REREAD = false };

  const T* data;
  i64 batch_stride, line_stride, term_stride;

  INLINE Line line(u32 batch, i64 index) const { return settled(data + batch * batch_stride + index * line_stride); }
  INLINE Term term(i64 index) const { return index; }
  INLINE bool has(Line, Term) const { return true; }
  INLINE const T* address(Line line, Term term) const { return line + term * term_stride; }
  INLINE f32 value(Line line, Term term) const { return expanded(line, term, term_stride); }
};

// One spatial axis of a convolution's input.
struct Slide {
  i64 size, pitch, windows, taps, stride, dilation, padding;
  bool is_padded;
};

// The patches of a convolution, which are never stored. The batch is the groups, a line is a window, and a term
// is a tap and a channel. `Counter` holds the number of windows, and `Position` any distance within an image.
template <class T, int AXES, class Counter, class Position> struct Patches {
  typedef T Element;
  typedef Counter Count;
  struct Line { const T* corner; Position at[AXES]; };
  struct Term { Position offset, at[AXES]; };
  enum { IS_REREAD = true };

  const T* data;
  i64 image_stride, channel_stride, group_channels;
  Slide slides[AXES];

  INLINE Line line(u32 group, i64 index) const {
    Line line;
    Counter rest = index;
    i64 offset = group * group_channels * channel_stride;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
      line.at[axis] = Position(peel(rest, slides[axis].windows)) * Position(slides[axis].stride) - Position(slides[axis].padding);
      offset += line.at[axis] * slides[axis].pitch;
    }
    line.corner = settled(data + (offset + i64(rest) * image_stride));
    return line;
  }

  INLINE Term term(i64 index) const {
    Term term;
    u32 rest = index;
    term.offset = Position(peel(rest, group_channels)) * Position(channel_stride);
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
      term.at[axis] = Position(axis > 0 ? peel(rest, slides[axis].taps) : rest) * Position(slides[axis].dilation);
      term.offset += term.at[axis] * Position(slides[axis].pitch);
    }
    return term;
  }

  // Whether the element is in the input, and not in its padding.
  INLINE bool has(const Line& line, const Term& term) const {
    bool is_inside = true;
    UNROLL for (int axis = 0; axis < AXES; axis++) {
      if (slides[axis].is_padded) is_inside &= wrapping(line.at[axis] + term.at[axis]) < wrapping(Position(slides[axis].size));
    }
    return is_inside;
  }

  INLINE const T* address(const Line& line, const Term& term) const { return line.corner + term.offset; }
  INLINE f32 value(const Line& line, const Term& term) const { return widen(*address(line, term)); }
};

}  // namespace products
