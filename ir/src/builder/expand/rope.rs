//! Rotary embeddings: each pair of features is turned by an angle.

use crate::{Dim, Expr, Op, Tensor};

/// Which features a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// Feature `i` of the first half with feature `i` of the second.
    Halves,
    /// Features `2i` and `2i + 1`.
    Neighbours,
}

impl RopePairs {
    /// The features of `count` pairs as two axes, and which of them tells the members of a pair apart.
    fn axes(self, count: Dim) -> ([Dim; 2], isize) {
        match self {
            RopePairs::Halves => ([2.into(), count], -2),
            RopePairs::Neighbours => ([count, 2.into()], -1),
        }
    }
}

impl<'g> Expr<'g> {
    /// Turns pairs of the leading features by angles whose cosines and sines, one a pair, are given.
    #[track_caller]
    pub fn rope(self, cos: Expr<'g>, sin: Expr<'g>, pairs: RopePairs) -> Expr<'g> {
        let _call = self.builder.enter();
        let count = cos.dim(-1);
        let (sizes, member_axis) = pairs.axes(count);
        let for_each_feature = |table: Expr<'g>| {
            let leading = table.rank().saturating_sub(2);
            table.broadcast([&table.shape()[..leading], &sizes].concat()).flatten_from(leading)
        };
        let turned = self.slice(-1, 0, count * 2).widely(|x| {
            let [cos, sin] = [cos, sin].map(|table| table.cast(x.dtype()).unsqueeze(member_axis));
            let signs = (self.builder.iota(2).aligned_with(sin, member_axis) * 2 - 1).cast(x.dtype());
            x.turn_pairs(for_each_feature(cos), for_each_feature(sin * signs), pairs)
        });
        self.builder.concat(-1, &[turned, self.slice(-1, count * 2, self.dim(-1) - count * 2)])
    }

    /// `self · cos + partner · sin`, where a feature's partner is the other of its pair. The tables have
    /// an element for each feature, so the first of a pair has its sine negated.
    #[track_caller]
    pub fn turn_pairs(self, cos: Expr<'g>, sin: Expr<'g>, pairs: RopePairs) -> Expr<'g> {
        let _call = self.builder.enter();
        let (sizes, member_axis) = pairs.axes(self.dim(-1).floor_div(2));
        let paired = [self, cos, sin].map(|x| x.unflatten(-1, &sizes));
        let width =
            self.dim(-1).as_const().filter(|&width| width > 0 && width <= MOST_SHIFTED && width % 2 == 0);
        let turned = match width {
            Some(width) if pairs == RopePairs::Neighbours && is_strided(cos) && is_strided(sin) => {
                turned_by_shifts([self, cos, sin], width as usize)
            }
            _ => turned(paired, paired[0].flip(member_axis)),
        };
        turned.reshape(self.shape())
    }
}

/// The longest row for which a table of signs is made.
const MOST_SHIFTED: i64 = 1 << 16;

fn turned<'g>([x, cos, sin]: [Expr<'g>; 3], partners: Expr<'g>) -> Expr<'g> {
    x * cos + partners * sin
}

/// Finds each partner by choosing between the row shifted each way. That reads only adjacent elements,
/// and so vectorises, as a flip of each pair does not.
fn turned_by_shifts<'g>(operands: [Expr<'g>; 3], width: usize) -> Expr<'g> {
    let x = operands[0];
    let g = x.builder();
    let signs: Vec<f32> = [-1.0, 1.0].repeat(width / 2);
    let signs = match Tensor::new(&[width], &signs) {
        Ok(signs) => g.weight("signs", signs),
        Err(error) => return g.fail(error),
    };
    let inner = width - 2;
    let is_second = signs.slice(0, 1, inner).gt(0.0);
    let inner_partners = is_second.select(x.slice(-1, 0, inner), x.slice(-1, 2, inner));
    let piece = |start: usize, len: usize, partners: Expr<'g>| {
        turned(operands.map(|operand| operand.slice(-1, start, len)), partners)
    };
    let first = piece(0, 1, x.slice(-1, 1, 1));
    let middle = piece(1, inner, inner_partners);
    let last = piece(width - 1, 1, x.slice(-1, inner, 1));
    g.concat(-1, &[first, middle, last])
}

/// Whether a table can be read from an odd feature on without a division.
fn is_strided(table: Expr<'_>) -> bool {
    match table.definition() {
        Some((Op::View(view), _)) => view.as_strided().is_some(),
        _ => true,
    }
}
