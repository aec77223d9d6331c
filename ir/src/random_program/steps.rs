//! The steps that random programs are made of, as expressions of the text form.
//!
//! `x` is a value of the program so far. Every other name is drawn to suit it: see `Draft::provide`.

/// Groups of steps, each with how often it is drawn. A step that does not fit `x` is drawn again.
#[rustfmt::skip]
pub(super) const STEPS: &[(u32, &[&str])] = &[
    (5, &["UNARY(x)"]),
    (8, &["BINARY(x, y)", "BINARY(y, x)", "BINARY(x, number)", "BINARY(x, x)"]),
    (6, &["x + y", "x * y", "x - y", "x * number", "x + number", "x / number", "number - x", "x * y + z", "relu(x)"]),
    (3, &["x < y", "x <= number", "x == y", "x != x", "select(flags, x, y)", "select(x < y, x, number)", "select(x, y, z)"]),
    (3, &["cast(x, to)", "cast(cast(x, to), dtype(x))", "x + cast(iota(dim(x, -1)), dtype(x))", "x * dim(x, axis)"]),
    (7, &[
        "permute(x, order)", "transpose(x)", "reshape(x, regrouped)", "reshape(permute(x, order), [-1])",
        "slice(x, axis, start, len)", "slice(x, axis, 0, (dim(x, axis) + 1) / 2, step = 2)", "flip(x, axis)",
        "unsqueeze(x, axis)", "broadcast(unsqueeze(x, -1), widened)", "windows(x, axis, 2, stride = step)",
        "slice(x, axis, dim(x, axis) - 1, 1)",
    ]),
    (5, &[
        "sum(x, axes, keep)", "sum(x, [-1], keep)", "max(x, axes, keep)", "min(x, axes, keep)", "prod(x, [axis])",
        "mean(x, axes, keep)", "x - max(x, [axis])", "x * sum(x * y, [-1])", "sum(x)",
    ]),
    (1, &["cumsum(x, axis)", "cumprod(x, axis)", "cummax(x, axis)", "cummin(x, axis)"]),
    (1, &["argsort(x, axis, descending = keep)", "gather(x, argsort(x, axis), axis)"]),
    (4, &[
        "concat(x, piece, axis = axis)", "concat(piece, x, x, axis = axis)", "pad(x, number, before, after)",
        "update(x, slice(same, axis, 0, len), axis, start)", "gather(x, indices, axis)", "take(x, picks, axis)",
        "scatter(x, indices, piece, axis)", "scatter(x, indices, piece, axis, combine)",
    ]),
    (6, &[
        "x @ w", "x @ batch", "x @ transpose(x)", "UNARY(x @ w + bias)", "x @ w * number + bias", "x @ w @ transpose(w)",
        "matmul(x, w, out = to)", "addmm(bias, x, w, alpha, beta)", "UNARY(addmm(bias, x, w, alpha, beta))",
        "UNARY(baddbmm(bias, x, batch, alpha, beta))", "silu(x @ w) * (x @ other_w)", "transpose(x * number @ w)",
    ]),
    (2, &[
        "conv(x, filters, slides, dilations, margins, margins, groups)",
        "relu(conv(x, filters, slides, groups = groups) * number + number)",
        "conv(pad(x, 0, before, after), filters, before = margins)",
    ]),
    (3, &["softmax(x, axis)", "log_softmax(x, axis)", "layer_norm(x, axis) * y + z", "rms_norm(x + y)"]),
    (2, &[
        "attention(x, keys, values, scale = alpha, causal = keep)",
        "attention(x, keys, values, mask, scale = 0.5, zero_nan_rows = keep)",
        "softmax(x @ transpose(keys) * 0.25 + mask) @ values",
    ]),
    (2, &[
        "exp(x - max(x, [axis])) / sum(exp(x - max(x, [axis])), [axis])",
        "(x - mean(x, [-1])) / sqrt(mean(pow(x - mean(x, [-1]), 2), [-1]) + 0.001)",
        "x * rsqrt(mean(x * x, [-1]) + 0.001)",
        "x * 0.5 * (1 + erf(x / sqrt(2)))",
        "0.5 * x * (1 + tanh(sqrt(2 / 3.141592653589793) * (x + 0.044715 * pow(x, 3))))",
        "x * sigmoid(x)",
    ]),
    (1, &["IF", "LOOP", "BITCAST"]),
];
