//! Reads images between their pixels: grid sampling, and the filters and edges that resizing shares.

use crate::{DType, Dim, Expr};

/// What lies beyond the ends of an axis `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// `0 0 | a b c | 0 0`
    Zero,
    /// `a a | a b c | c c`
    Repeat,
    /// `c b | a b c | b a`
    Reflect,
    /// `b a | a b c | c b`
    Mirror,
    /// `b c | a b c | a b`
    Wrap,
}

/// How neighbouring pixels are weighted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    /// The nearest alone.
    Nearest,
    /// Two along each axis.
    Linear,
    /// Four along each axis, by Keys' kernel with this coefficient.
    Cubic(f64),
}

impl Edge {
    /// The index inside `0..size` that stands for each of `indices`. For `Zero` it is the nearest.
    pub(super) fn fold(self, indices: Expr<'_>, size: Dim) -> Expr<'_> {
        match self {
            Edge::Zero | Edge::Repeat => indices.clamp(0, size - 1),
            Edge::Wrap => indices.floor_mod(size),
            Edge::Reflect | Edge::Mirror => {
                let (period, last) = if self == Edge::Mirror {
                    (size * 2, size * 2 - 1)
                } else {
                    (size * 2 - 2, size * 2 - 2)
                };
                let phase = indices.floor_mod(period.maximum(1));
                phase.minimum(-phase + last)
            }
        }
    }
}

impl Filter {
    /// How many pixels on each side have a weight.
    pub(super) fn radius(self) -> i64 {
        if matches!(self, Filter::Cubic(_)) { 2 } else { 1 }
    }

    pub(super) fn weight(self, distance: Expr<'_>) -> Expr<'_> {
        let d = distance.abs();
        let Filter::Cubic(a) = self else { return (1.0 - d).relu() };
        let (near, far) = ((d * (a + 2.0) - (a + 3.0)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a);
        d.le(1).select(near, d.lt(2).select(far, 0))
    }
}

impl<'g> Expr<'g> {
    /// Reads `[n, c, spatial..]` at points given in pixels, as one `[n, points]` for each spatial axis.
    /// The result is `[n, c, points]`. `Nearest` rounds ties to even.
    #[track_caller]
    pub fn sample(self, coordinates: &[Expr<'g>], filter: Filter, edge: Edge) -> Expr<'g> {
        let _call = self.builder.enter();
        if self.rank() != coordinates.len() + 2 || !(1..=3).contains(&coordinates.len()) {
            return self
                .fail(format!("{} must have 1 to 3 spatial axes, and a coordinate for each", self.ty()));
        }
        let (g, pixels) = (self.builder, self.widen().flatten_from(2));
        // Each corner has a position in the flat image, a weight, and whether it is inside.
        let mut corners = vec![(g.size(0), pixels.scalar_like(1.0), g.scalar(DType::Bool, 1.0))];
        for (axis, coordinate) in (2..).zip(coordinates) {
            let (size, coordinate) = (self.dim(axis), coordinate.cast(pixels.dtype()).unsqueeze(1));
            let taps: Vec<(Expr<'g>, Expr<'g>)> = if filter == Filter::Nearest {
                vec![(coordinate.round(), pixels.scalar_like(1.0))]
            } else {
                let pixels =
                    (1 - filter.radius()..=filter.radius()).map(|offset| coordinate.floor() + offset);
                pixels.map(|pixel| (pixel, filter.weight(coordinate - pixel))).collect()
            };
            let extend = |(position, weight, inside): (Expr<'g>, Expr<'g>, Expr<'g>)| {
                taps.iter().map(move |&(pixel, share)| {
                    let index = pixel.cast(DType::I64);
                    (
                        position * size + edge.fold(index, size),
                        weight * share,
                        inside & index.ge(0) & index.lt(size),
                    )
                })
            };
            corners = corners.into_iter().flat_map(extend).collect();
        }
        let terms = corners.into_iter().map(|(position, weight, inside)| {
            let term =
                pixels.gather(2, position.broadcast([self.dim(0), self.dim(1), position.dim(2)])) * weight;
            if edge == Edge::Zero { inside.select(term, 0) } else { term }
        });
        terms.reduce(|sum, term| sum + term).unwrap_or(pixels).cast(self.dtype())
    }

    /// PyTorch's `grid_sample`: `grid[n, out.., rank]` holds points from -1 to 1, last axis first.
    /// The ends are the centres of the outer pixels for `Coordinates::AlignCorners`, and else their rims.
    #[track_caller]
    pub fn grid_sample(
        self,
        grid: Expr<'g>,
        filter: Filter,
        edge: Edge,
        ends: super::Coordinates,
    ) -> Expr<'g> {
        let _call = self.builder.enter();
        let rank = self.rank().saturating_sub(2);
        if grid.rank() != rank + 2 || grid.dim(-1) != rank.into() {
            return self.fail(format!("{} is not a grid for {}", grid.ty(), self.ty()));
        }
        let coordinate = |axis: usize| {
            let (unit, size) =
                (grid.at(-1, rank - 1 - axis).flatten_from(1).widen() + 1, self.dim(axis as isize + 2));
            if ends == super::Coordinates::AlignCorners {
                unit / 2 * (size - 1)
            } else {
                (unit * size - 1) / 2
            }
        };
        let coordinates: Vec<Expr<'g>> = (0..rank).map(coordinate).collect();
        self.sample(&coordinates, filter, edge).unflatten(2, &grid.shape()[1..=rank])
    }
}
