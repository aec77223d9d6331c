//! Says which token each element of a tensor belongs to, and carries that through views.
//!
//! The index of a sequence and that of a token in it are two digits of an element's row-major position. So a
//! reshape changes nothing, and `[batch, length, n]` and `[batch * length, n]` have the same [`Rows`].

use tensmith_ir::{Dim, Expr, Layer, View, contiguous_strides};

/// No view of a row's features has more axes than this.
const MOST_AXES: usize = 12;

/// One digit of a position: `position / stride % size`. With a size of 1 the stride is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Digit {
    pub size: Dim,
    stride: Dim,
}

/// How the elements of a tensor divide into one row for each token of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rows {
    /// Which batch of sequences it is. A model may have several, as for questions and for passages.
    pub batch: usize,
    pub sequence: Digit,
    pub token: Digit,
}

impl Digit {
    fn new(size: Dim, stride: Dim) -> Digit {
        Digit { size, stride: if size == Dim::ONE { Dim::ZERO } else { stride } }
    }

    /// The axis that the digit is a part of, and the size of what lies inside it on that axis.
    fn within(self, shape: &[Dim], strides: &[Dim]) -> Option<(usize, Dim)> {
        (0..shape.len()).find_map(|axis| {
            let inner = self.stride.exact_div(strides[axis]).filter(|inner| inner.range().1 > 0)?;
            shape[axis].exact_div(inner * self.size).map(|_| (axis, inner))
        })
    }

    fn place(self, shape: &[Dim]) -> Option<(usize, Dim)> {
        self.within(shape, &contiguous_strides(shape))
    }
}

impl Rows {
    /// The rows of a tensor whose outermost digit counts the sequences, and whose `axis` counts the tokens.
    pub fn along(batch: usize, sequences: Dim, shape: &[Dim], axis: usize) -> Option<Rows> {
        let sequence = Digit::new(sequences, Dim::product(shape).exact_div(sequences)?);
        let token = Digit::new(shape[axis], contiguous_strides(shape)[axis]);
        let rows = Rows { batch, sequence, token };
        (token.size != Dim::ONE && Frame::new(shape, rows).is_some()).then_some(rows)
    }

    /// The number of rows, padded ones included.
    pub fn count(self) -> Dim {
        self.sequence.size * self.token.size
    }

    /// The axis that counts the tokens, if it does nothing else.
    pub fn token_axis(self, shape: &[Dim]) -> Option<usize> {
        self.token.place(shape).map(|(axis, _)| axis).filter(|&axis| shape[axis] == self.token.size)
    }

    /// The same rows in a tensor of the shape `to`, given the axis that each one of `from` is there, if any.
    pub fn moved(
        self,
        from: &[Dim],
        to: &[Dim],
        axis_there: impl Fn(usize) -> Option<usize>,
    ) -> Option<Rows> {
        let strides = contiguous_strides(to);
        self.with_strides(|digit| {
            let (axis, inner) = digit.place(from)?;
            let there = axis_there(axis).filter(|&there| to[there] == from[axis])?;
            Some(inner * strides[there])
        })
    }

    /// The rows of a view of a tensor with these rows, if each one reads only the same row of its source.
    pub fn through(self, view: &View, source: &[Dim]) -> Option<Rows> {
        let up = |stride: Dim, size: Dim, layer: &Layer| {
            let Layer { shape, strides, .. } = layer.coalesced();
            let (axis, inner) = Digit { size, stride }.within(&shape, &strides)?;
            Some(inner * contiguous_strides(&shape)[axis])
        };
        let seen = self.with_strides(|digit| {
            view.layers().iter().try_fold(digit.stride, |stride, layer| up(stride, digit.size, layer))
        })?;
        view_of_a_row(view, source, self, seen).map(|_| seen)
    }

    /// The inverse of [`Rows::through`].
    pub fn under(self, view: &View, source: &[Dim]) -> Option<Rows> {
        let down = |stride: Dim, size: Dim, layer: &Layer| {
            let Layer { shape, strides, .. } = layer.coalesced();
            let (axis, inner) = Digit { size, stride }.place(&shape)?;
            Some(inner * strides[axis])
        };
        let own = self.with_strides(|digit| {
            view.layers().iter().try_rfold(digit.stride, |stride, layer| down(stride, digit.size, layer))
        })?;
        view_of_a_row(view, source, own, self).map(|_| own)
    }

    fn with_strides(self, stride_of: impl Fn(Digit) -> Option<Dim>) -> Option<Rows> {
        let moved = |digit: Digit| match digit.size {
            Dim::ONE => Some(digit),
            size => Some(Digit { size, stride: stride_of(digit)? }),
        };
        Some(Rows { sequence: moved(self.sequence)?, token: moved(self.token)?, ..self })
    }
}

/// A tensor seen as `[sequences, tokens, features..]`.
pub(super) struct Frame {
    pub view: View,
    /// The view that leads back to the tensor's own shape.
    pub inverse: View,
    /// For each axis of the tensor that holds neither digit, its position among the features.
    pub feature_axes: Vec<Option<usize>>,
}

impl Frame {
    /// The frame, if each digit lies within one axis.
    pub fn new(shape: &[Dim], rows: Rows) -> Option<Frame> {
        if shape.contains(&Dim::ZERO) {
            return None;
        }
        let mut digits = Vec::new();
        for digit in [rows.sequence, rows.token].into_iter().filter(|digit| digit.size != Dim::ONE) {
            let (axis, inner) = digit.place(shape)?;
            digits.push((axis, inner, digit.size));
        }
        if rows.token.stride.exact_div(rows.sequence.stride).is_some() {
            digits.reverse();
        }

        let mut sizes = vec![rows.sequence.size, rows.token.size];
        let mut strides = vec![rows.sequence.stride, rows.token.stride];
        let mut feature_axes = Vec::with_capacity(shape.len());
        for (axis, unit) in contiguous_strides(shape).into_iter().enumerate() {
            let is_split = digits.iter().any(|digit| digit.0 == axis);
            feature_axes.push((!is_split).then_some(sizes.len() - 2));
            let mut add_feature = |size: Dim, stride: Dim| {
                if !is_split || size != Dim::ONE {
                    sizes.push(size);
                    strides.push(stride);
                }
            };
            let mut rest = shape[axis];
            for &(_, inner, size) in digits.iter().filter(|digit| digit.0 == axis) {
                add_feature(rest.exact_div(inner * size)?, unit * inner * size);
                rest = inner;
            }
            add_feature(rest, unit);
        }
        let view = View::strided(sizes, strides, Dim::ZERO);
        Some(Frame { inverse: view.inverse(shape)?, view, feature_axes })
    }

    pub fn features(&self) -> &[Dim] {
        &self.view.shape()[2..]
    }

    /// A tensor of `[sequences, tokens]`, where either may be 1, with its element for each row all over that row.
    pub fn spread<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let mut aligned = x.shape();
        aligned.resize(self.view.shape().len(), Dim::ONE);
        x.reshape(aligned).broadcast(self.view.shape()).view(self.inverse.clone())
    }
}

/// What a view reads of each row of its source, as a map into that row's features. There is none unless each
/// of the `seen` rows lies in the same one of the source's `own`.
pub(super) fn view_of_a_row(view: &View, source: &[Dim], own: Rows, seen: Rows) -> Option<Layer> {
    let (below, above) = (Frame::new(source, own)?, Frame::new(view.shape(), seen)?);
    let mut framed = below.inverse.then(&view.then(&above.view));
    while let Some((axis, inner)) = framed.axis_to_split() {
        let mut shape = framed.shape().to_vec();
        if axis < 2 || shape.len() >= MOST_AXES {
            return None;
        }
        let outer = shape[axis].exact_div(inner)?;
        shape.splice(axis..=axis, [outer, inner]);
        framed = framed.then(&View::contiguous(&shape));
    }
    let Layer { shape, strides, offset } = framed.as_strided()?;
    // The view stays inside its source in the first row and in the last, so it stays inside each row.
    let is_row_by_row = strides[..2] == View::contiguous(below.view.shape()).top().strides[..2];
    is_row_by_row.then(|| Layer {
        shape: shape[2..].to_vec(),
        strides: strides[2..].to_vec(),
        offset: *offset,
    })
}
