//! The functions with which rules match and move windows: those of reductions, and those of convolutions.

use super::images::{conv_attributes, convolution, slides};
use super::*;
use crate::builder::expand::{Direction, Reduction};
use crate::registry::reading::Readings;
use crate::registry::{Language, Movement};
use crate::{ConvSpec, Span, View, Window, WindowAxis};

pub(super) fn entries() -> Vec<Function> {
    let op = || among(needs("op", Kind::Name), Reduction::names());
    let window = || needs("window", Kind::Window);
    let factors = || needs("factors", Kind::Counts);
    let pooled = [op(), window()];
    let pooled_conv = [&pooled[..], &conv_attributes()].concat();
    let of_other = [
        may("other_dilations", Kind::Counts),
        may("other_before", Kind::Sizes),
        may("other_after", Kind::Sizes),
    ];
    let is_reduction = |op: &Op| Reduction::axes_of(op).is_some();
    let entries = [
        Function::new("reduce", &["x"], &[op(), needs("axes", Kind::Axes)], |c| {
            reduction(c, |reduction| c.x[0].reduce_as(reduction, &c.integers("axes")))
        })
        .covering(is_reduction, Fit::Elementwise, |op, _| {
            let axes = Reduction::axes_of(op).map(|axes| Datum::list(axes.iter().copied()));
            axes.map(|axes| vec![op.name().into(), axes]).into_iter().collect()
        }),
        Function::new("pool", &["x"], &pooled, pool).covering(is_reduction, Fit::Elementwise, |op, first| {
            let (Some(axes), Some(first)) = (Reduction::axes_of(op), first) else { return Vec::new() };
            let window = Window::of(&View::contiguous(&first.shape), &first.shape, axes);
            window.map(|window| vec![op.name().into(), window.into()]).into_iter().collect()
        }),
        Function::new("corners", &["x"], &[window()], |c| {
            let corner = |axis: &WindowAxis| WindowAxis { taps: Dim::ONE, ..*axis };
            let corners: Vec<WindowAxis> = c.window().axes.iter().map(corner).collect();
            over_source(c, || c.x[0].pool(Reduction::SUM, &corners))
        }),
        Function::new(
            "pooled_matmul",
            &["a", "b"],
            &[op(), window(), may("out", Kind::DType)],
            pooled_matmul,
        ),
        Function::new("pooled_conv", &["x", "w"], &pooled_conv, |c| {
            pooled_convolution(c, Direction::Forward)
        }),
        Function::new("pooled_conv_transposed", &["x", "w"], &pooled_conv, |c| {
            pooled_convolution(c, Direction::Transposed)
        }),
        Function::new("upsampled", &["x"], &[factors()], |c| {
            (1..).zip(c.sizes("factors")).fold(c.x[0], |x, (axis, factor)| x.repeat_each(axis, factor))
        })
        .view(Movement::Repeat, upsampling_factors),
        Function::new("downsampled", &["x"], &[factors()], |c| {
            (1..).zip(c.integers("factors")).fold(c.x[0], |x, (axis, factor)| {
                let len = x.dim(axis).ceil_div(factor.unsigned_abs());
                x.slice_span(axis, Span { start: Dim::ZERO, len, step: factor as i64 })
            })
        }),
        Function::new("upsampled_conv", &["x", "w"], &[&[factors()], &conv_attributes()[..]].concat(), |c| {
            let factors: Vec<usize> = c.integers("factors").into_iter().map(isize::unsigned_abs).collect();
            convolution(c, |spec| match spec.slides.iter().all(|slide| slide.stride * slide.dilation == 1) {
                true => c.x[0].upsampled_conv(c.x[1], &factors, &spec),
                false => c.g.decline("the convolution has a stride or a dilation"),
            })
        }),
        Function::new("conv_sum", &["x", "u", "v"], &[&conv_attributes()[..], &of_other].concat(), conv_sum),
        Function::new("identity_filter", &["w"], &[], |c| c.x[0].identity_filter()),
        Function::new("scaled_filters", &["w", "scales"], &[], |c| c.x[0] * c.x[1].aligned_with(c.x[0], 0)),
    ];
    let mut entries = Vec::from(entries);
    entries.iter_mut().for_each(|entry| entry.language = Language::Rules);
    entries
}

fn reduction<'g>(c: &Call<'_, 'g>, build: impl FnOnce(Reduction) -> Expr<'g>) -> Expr<'g> {
    match c.name("op").and_then(Reduction::from_name) {
        Some(reduction) => build(reduction),
        None => c.g.fail("`op` must be `sum`, `mean`, `prod`, `max` or `min`"),
    }
}

/// Builds with a reduction that can go ahead of a product.
fn linear_reduction<'g>(c: &Call<'_, 'g>, build: impl FnOnce(Reduction) -> Expr<'g>) -> Expr<'g> {
    reduction(c, |reduction| match reduction {
        Reduction::Mean | Reduction::SUM => build(reduction),
        _ => c.g.decline("only a sum or a mean can go ahead of a product"),
    })
}

fn pool<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    reduction(c, |reduction| over_source(c, || c.x[0].pool(reduction, &c.window().axes)))
}

/// What `build` makes of the first operand, if the windows fit that.
fn over_source<'g>(c: &Call<'_, 'g>, build: impl FnOnce() -> Expr<'g>) -> Expr<'g> {
    if c.x[0].shape() != c.window().source {
        return c.g.fail(format!(
            "the {} were bound over another shape than that of {}",
            c.window(),
            c.x[0].ty()
        ));
    }
    arranged(c, build())
}

/// One result for each window, as the reduction that was matched has them.
fn arranged<'g>(c: &Call<'_, 'g>, results: Expr<'g>) -> Expr<'g> {
    results.coerce(&c.window().counts()).view(c.window().arrangement.clone())
}

fn pooled_matmul<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let [a, b] = [c.x[0], c.x[1]];
    let window = c.window();
    let fits = a.rank() == window.axes.len() && a.rank() >= 2 && b.rank() >= 2;
    let Some((&columns, rows)) = window.axes.split_last().filter(|_| fits) else {
        return c.g.fail(format!("the {window} are not over a product of {} and {}", a.ty(), b.ty()));
    };
    // Each matrix of a batch has its own right operand.
    let batch = &rows[..(b.rank() - 2).min(rows.len())];
    if batch.iter().any(|axis| axis.taps != Dim::ONE) {
        return c.g.decline("the windows span several products of a batch");
    }
    linear_reduction(c, |reduction| {
        let of_a: Vec<(usize, WindowAxis)> = rows.iter().copied().enumerate().collect();
        let of_b = [&of_a[..batch.len()], &[(b.rank() - 1, columns)]].concat();
        let [a, b] = [a.pool_along(reduction, &of_a), b.pool_along(reduction, &of_b)];
        arranged(c, a.product_in_parts(b, |a, b| a.matmul_to(b, c.dtype("out"))))
    })
}

fn pooled_convolution<'g>(c: &Call<'_, 'g>, direction: Direction) -> Expr<'g> {
    let axes = &c.window().axes;
    if c.x.iter().any(|operand| operand.rank() != axes.len()) {
        return c.g.fail(format!("the {} are not over a convolution of {}", c.window(), c.x[0].ty()));
    }
    linear_reduction(c, |reduction| {
        convolution(c, |spec| match c.x[0].pooled_conv(c.x[1], &spec, direction, (reduction, axes)) {
            Ok(sums) => arranged(c, sums),
            Err(reason) => c.g.decline(reason),
        })
    })
}

fn conv_sum<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    convolution(c, |spec| match slides(c, "other_") {
        Ok(slides) if c.x.iter().all(|operand| operand.rank() == slides.len() + 2) => {
            let sum = c.x[0].conv_sum((c.x[1], &spec), (c.x[2], &ConvSpec { slides, ..spec }));
            sum.unwrap_or_else(|| c.g.decline("each filter has taps that the other lacks"))
        }
        Ok(_) => c.g.fail("the image and both filters must have one rank"),
        Err(cause) => c.g.fail(cause),
    })
}

/// How many times in a row each pixel comes along each spatial axis, if that is more than once on some.
fn upsampling_factors(view: &View, _: &[Dim]) -> Readings {
    let Some((layer, part_of)) = view.repeats().then(|| view.split_until_affine()).flatten() else {
        return Vec::new();
    };
    let factor = |axis: usize| {
        let innermost = part_of.iter().rposition(|&whole| whole == axis)?;
        layer.shape[innermost].as_const().filter(|_| layer.strides[innermost] == Dim::ZERO)
    };
    let spatial = 1..view.shape().len().saturating_sub(1);
    let factors: Vec<Dim> = spatial.map(|axis| factor(axis).unwrap_or(1).into()).collect();
    if factors.iter().all(|&factor| factor == Dim::ONE) {
        Vec::new()
    } else {
        vec![vec![Datum::list(factors)]]
    }
}
