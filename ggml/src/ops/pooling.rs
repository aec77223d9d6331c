//! Pooling over the last axis or the last two.

use tensmith::ReducedDim::Drop;
use tensmith::{Dim, Expr};

use super::{Call, Op, Params, Refusal, Shapes, require, source_shape};
use crate::abi;
use crate::sizes::{Shape, Sizes};
use crate::tensor::Tensor;

pub const OPS: &[Op] = &[
    Op { check: check::<1>, relate: relate::<1>, ..Op::new("POOL_1D", 4, pool::<1>) },
    Op { check: check::<2>, relate: relate::<2>, ..Op::new("POOL_2D", 7, pool::<2>) },
];

struct Window {
    axis: usize,
    taps: usize,
    stride: usize,
    padding: usize,
}

/// After the kind of pooling come the sizes, the strides and the paddings, each innermost first.
fn windows<const RANK: usize>(params: &Params) -> [Window; RANK] {
    std::array::from_fn(|index| {
        let [taps, stride, padding] = [0, 1, 2].map(|group| params.count(1 + group * RANK + index));
        Window { axis: 3 - index, taps, stride, padding }
    })
}

fn check<const RANK: usize>(node: Tensor<'_>) -> Result<(), Refusal> {
    let (params, input) = (Params(node.params()), source_shape(node, 0));
    require(matches!(params.int(0), abi::OP_POOL_MAX | abi::OP_POOL_AVG), "the kind of pooling is unknown")?;
    let fits = |&Window { axis, taps, stride, padding }: &Window| {
        let steps = (input[axis] + 2 * padding).checked_sub(taps).and_then(|room| room.checked_div(stride));
        taps > 0 && steps.is_some_and(|steps| steps + 1 == node.shape()[axis])
    };
    require(
        params.0.iter().all(|&param| param >= 0) && windows::<RANK>(&params).iter().all(fits),
        "a window sticks out past the padding",
    )
}

fn relate<const RANK: usize>(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    sizes.fix(&of[0][4 - RANK..]);
    sizes.pair(&of[0], &result);
}

fn pool<'g, const RANK: usize>(c: &Call<'g>) -> Expr<'g> {
    let taps: [isize; RANK] = std::array::from_fn(|index| 4 + index as isize);
    let gather = |x: Expr<'g>, fill: f64| {
        let mut widths = [(Dim::ZERO, Dim::ZERO); 4];
        let windows = windows::<RANK>(&c.params);
        windows
            .iter()
            .for_each(|window| widths[window.axis] = (window.padding.into(), window.padding.into()));
        windows.iter().fold(x.pad(&widths, fill), |x, window| {
            x.windows(window.axis as isize, window.taps, window.stride, 1)
        })
    };
    let x = c.x(0);
    match (c.params.int(0), RANK) {
        (abi::OP_POOL_MAX, _) => gather(x, f32::MIN.into()).max(&taps, Drop),
        // ggml leaves the padding out of an average over one axis, and counts it over two.
        (_, 1) => {
            let ones = x.scalar_like(1.0).broadcast([Dim::ONE, Dim::ONE, Dim::ONE, x.dim(3)]);
            gather(x, 0.0).sum(&taps, Drop) / gather(ones, 0.0).sum(&taps, Drop).maximum(1.0)
        }
        _ => gather(x, 0.0).mean(&taps, Drop),
    }
}
