//! The steps that random programs are made of, as expressions of the text form.
//!
//! `x` is a value of the program so far. Every other name is drawn to suit it: see `Draft::provide`.

/// Groups of steps, each with how often it is drawn. A step that does not fit `x` is drawn again.
pub(super) type Steps = &'static [(u32, &'static [&'static str])];

/// Steps that read earlier values again, through views and reductions.
#[rustfmt::skip]
pub(super) const TANGLES: Steps = &[
    (8, &["x + earlier", "x - earlier", "maximum(x, smaller)", "x - smaller", "permute(x, order) - earlier", "select(x < earlier, x, smaller)"]),
    (2, &["tanh(x)", "x * 0.5 + y", "abs(x) + cast(iota(dim(x, -1)), dtype(x))", "cast(cast(x, to), dtype(x))"]),
    (5, &[
        "permute(x, order)", "reshape(x, regrouped)", "reshape(permute(x, order), shape(x))", "flip(x, axis)",
        "slice(x, axis, start, len)", "slice(x, axis, 1, dim(x, axis) - 1)", "broadcast(unsqueeze(x, -1), widened)",
        "windows(x, axis, 2, stride = step)", "reshape(x, heads)",
    ]),
    (5, &["sum(x, axes, keep)", "max(x, axes)", "min(x, [axis], keep)", "x - max(x, axes)", "cummax(x, axis)", "softmax(x, axis)"]),
    (3, &[
        "concat(x, earlier, axis = axis)", "concat(-x, piece, axis = axis)", "pad(x, number, before, after)",
        "update(x, slice(earlier, axis, start, len), axis, 0)", "take(x, picks, axis)", "scatter(x, indices, piece, axis)",
    ]),
    (2, &["x @ wq", "x @ wq + earlier", "x @ transpose(earlier)"]),
];

/// Steps of every kind.
#[rustfmt::skip]
pub(super) const STEPS: Steps = &[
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
        "concat(concat(-x, x * y, axis = axis), abs(x), axis = -1)", "pad(concat(-x, piece, axis = axis), number, before, after)",
        "update(-x, slice(x * y, axis, start, len), axis, 0)", "update(update(x, slice(same, axis, 0, len), axis, 0), slice(x, axis, 0, len), axis, start)",
        "scatter(x, indices, piece, axis)", "scatter(x, indices, piece, axis, combine)",
    ]),
    (6, &[
        "x @ w", "x @ batch", "x @ transpose(x)", "UNARY(x @ w + bias)", "x @ w * number + bias", "x @ w @ transpose(w)",
        "matmul(i8(x * 8), i8(w), out = i32)", "f32(matmul(u8(x * 8), i8(up), out = i32)) * 0.25",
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
        "softmax(select(mask < 0, -10000, x @ transpose(keys))) @ values",
    ]),
    (2, &[
        "exp(x - max(x, [axis])) / sum(exp(x - max(x, [axis])), [axis])",
        "(x - mean(x, [-1])) / sqrt(mean(pow(x - mean(x, [-1]), 2), [-1]) + 0.001)",
        "x * rsqrt(mean(x * x, [-1]) + 0.001)",
        "x * 0.5 * (1 + erf(x / sqrt(2)))",
        "0.5 * x * (1 + tanh(sqrt(2 / 3.141592653589793) * (x + 0.044715 * pow(x, 3))))",
        "x * sigmoid(x)",
    ]),
    // Parts of transformers, as exporters write them.
    (5, &[
        "transpose(reshape(x @ wq + bq, heads), -2, -3)",
        "reshape(transpose(attention(transpose(reshape(x @ wq + bq, heads), -2, -3), transpose(reshape(x @ wk + bk, heads), -2, -3), \
         transpose(reshape(x @ wv + bv, heads), -2, -3), scale = 0.125, causal = keep), -2, -3), shape(x))",
        "softmax(x @ wq @ transpose(x @ wk) / 3 + square) @ (x @ wv)",
        "select(is_nan(softmax(x * 0.5 @ transpose(same) + square)), 0, softmax(x * 0.5 @ transpose(same) + square)) @ x",
        "attention(x, update(cache, x, -2, 0), flip(cache, -2), scale = 0.25, causal = true)",
        "attention(x, concat(cache, x, axis = -2), concat(cache, same, axis = -2), scale = 0.25, causal = keep)",
        "attention(x, cast(keys, to), cast(values, to), scale = 0.25)",
        "x * y + concat(-slice(x, -1, dim(x, -1) / 2, dim(x, -1) / 2), slice(x, -1, 0, dim(x, -1) / 2), axis = -1) * z",
        "layer_norm(x + x @ wq + bq) * bk + bv", "x + silu(x @ gate) * (x @ up) @ transpose(up)",
        "slice(rms_norm(x) @ up, -2, dim(x, -2) - 1, 1)", "take(x @ up, picks, -2) + number", "take(wq, picks, 0) + bq",
        "addmm(bq, x, wq) * addmm(bk, x, wk) + addmm(bv, x, wv)", "concat(x @ up, relu(x @ w), x, axis = -1)",
        "cast(rms_norm(cast(x, f32)), dtype(x)) * bq", "x @ transpose(dequantize(quantize(blocks, q8_0), q8_0)) + bias",
        "x @ transpose(dequantize(quantize(blocks, q4_0), q4_0))", "x @ to_block @ transpose(dequantize(quantize(block_rows, q8_0), q8_0))",
        "attention(x @ to_block, dequantize(quantize(block_keys, q8_0), q8_0), dequantize(quantize(-block_keys, q8_0), q8_0), causal = keep)",
    ]),
    // Parts of convolutional networks, with channels first.
    (4, &[
        "relu(permute(conv(permute(x, to_last), kernels, before = ones, after = ones), to_first) * gain + shift) + x",
        "permute(conv(permute(pad(x, 0, border, border), to_last), kernels, slides), to_first) + shift",
        "UNARY(permute(conv(permute(x, to_last), depthwise, slides, ones, ones, ones, dim(x, 1)), to_first) + shift)",
        "permute(conv(permute(x, to_last), patches, twos), to_first)",
        "concat(x, relu(permute(conv(permute(x, to_last), kernels, before = ones, after = ones), to_first)), axis = 1)",
        "max(windows(windows(pad(x, number, border, border), -2, 3, stride = 2), -2, 3, stride = 2), [-1, -2], keep = false)",
        "x * sigmoid(mean(x, [-1, -2]) * gain)",
    ]),
    (3, &["IF", "LOOP", "BIND", "BITCAST"]),
];
