//! The programs that the CUDA back end is tested on, with a GPU and without.

use tensmith::{Device, Options};

/// Each runs with `T` as every float dtype but `f64`, and with `n` at each of [`SIZES`].
#[rustfmt::skip]
pub const PROGRAMS: &[(&str, &str)] = &[
    ("swiglu", "x: T[n, 96], y: T[n, 96]) { return silu(x) * y"),
    ("softmax", "x: T[n, 4096]) { return softmax(x)"),
    ("layer_norm", "x: T[n, 768], y: T[n, 768], g: T[768]) { return layer_norm(x + y) * g"),
    ("ragged_rows", "x: T[5, n], y: T[n, 1001], z: T[2, 40000]) { return softmax(x), rms_norm(y), sum(y, [0]), softmax(y, 0), log_softmax(z), cumsum(x)"),
    ("embedding", "ids: i64[n], table: T[50, 24]) { return take(table, ids), argsort(table)"),
    ("integer_extremes", "x: T[n, 9], y: T[n, 9]) { a = cast(x * 64, i32) \n b = cast(y * 64, i32) \n return minimum(maximum(32 - a, 0), 8), relu(b - a), maximum(abs(a), abs(b)), select(b - a < 5, 5, b - a)"),
    ("attention", "q: T[2, 4, n, 64], k: T[2, 2, n, 64], v: T[2, 2, n, 64], mask: T[2, 1, 1, n]) { return attention(q, k, v, mask)"),
    ("causal", "q: T[3, n, 40], k: T[3, n + 70, 40], v: T[3, n + 70, 24]) { return attention(q, k, v, causal = true), attention(slice(k, 1, 0, 1), k, k)"),
    ("odd_masks", "q: T[2, n, 5], by_query: T[n, 1], full: T[2, n, n]) { return attention(q, q, q, by_query), attention(q, q, q, transpose(full), causal = true)"),
    ("transposes", "x: T[3, n, 37], y: T[3, 37, n], z: T[40, 2, n]) { return transpose(x) + y, x * transpose(y), permute(z, [2, 1, 0])"),
    ("column_bias", "c: T[2, n, 1], a: T[2, n, 8], b: T[2, 8, 24]) { return baddbmm(c, a, b), broadcast(c, [2, n, 21])"),
    ("wide_heads", "q: T[1, n, 192], k: T[1, 9, 192], w: T[1, n, 200]) { return attention(q, k, k), attention(w, w, w)"),
    ("baddbmm_gelu", "c: T[3, 1, 72], a: T[3, n, 40], b: T[3, 40, 72]) { return gelu(baddbmm(c, a, b))"),
    ("epilogues", "c: T[24], d: T[n, 1], a: T[n, 16], b: T[16, 24]) { return relu(addmm(c, a, b)), gelu_tanh(addmm(c, a, b, 0.5)), relu(addmm(c, a, b, 0.8, 0.2)), addmm(d, a, b), relu(a @ b), matmul(a, b, out = f16), matmul(a, b, out = f32)"),
    ("odd_products", "c: T[2, 1, 7], a: T[2, n, 5], b: T[2, 7, 5]) { return relu(baddbmm(c, a, transpose(b))), transpose(a) @ a, flip(a, 1) @ transpose(b), gelu(baddbmm(c, transpose(a) @ a, transpose(b), 2.0, 3.0))"),
    ("narrow_weights", "x: f32[2, n, 160], y: f32[37, n], w: T[21, 160], u: T[37, 5]) { return relu(x @ transpose(dequantize(quantize(w, q8_0), q8_0))), slice(x, 2, 1, 32) @ transpose(dequantize(quantize(slice(w, 1, 0, 32), q4_0), q4_0)), x @ transpose(cast(cast(w, bf16), f32)), transpose(y) @ cast(cast(u, f16), f32)"),
    ("narrow_keys", "q: f32[4, n, 64], k: T[2, 45, 64]) { wide = dequantize(quantize(k, q8_0), q8_0) \n return attention(q, wide, wide), attention(q, cast(cast(k, f16), f32), cast(cast(k, bf16), f32))"),
    ("many_products", "a: T[70000, 1, 2], b: T[70000, 2, 1], c: T[n]) { return a @ b, -c"),
    ("convolution", "x: T[n, 5, 9, 8], w: T[16, 3, 3, 8]) { return relu(conv(x, w, before = [1, 1], after = [1, 1]))"),
    ("ragged_operands", "a: T[n, 67], b: T[67, 40]) { y = exp(a * 0.1) \n return y @ b, transpose(y) @ a"),
    ("fresh_operands", "a: T[n, 72], b: T[72, 72], w: T[72, 72]) { y = tanh(b @ w) \n z = softmax(a @ y) \n return z @ w, z @ b, tanh(z @ softmax(y))"),
    ("no_terms", "a: T[5, n], b: T[n, 24], r: T[5, 24], x: T[2, 6, n], w: T[8, 3, n]) { return a @ b, sigmoid(a @ b) * r, conv(x, w) + 1"),
    ("rich_epilogues", "a: T[n, 24], b: T[24, 40], c: T[24, 40], at: i64[n], table: T[9, 40]) { y = a @ b \n return y + take(table, at), y < 0, cast(y, f64), transpose(tanh(a @ c))"),
    ("sliding", "x: T[2, n, 6], w: T[10, 3, 3], y: T[1, 3, 6, n], u: T[7, 2, 3, 3]) { return conv(x, w, strides = [2], dilations = [3], before = [4], after = [3], groups = 2), permute(conv(permute(y, [0, 2, 3, 1]), u, before = [0, 2], after = [1, 0]), [0, 3, 1, 2])"),
    ("depthwise", "x: T[2, n, 7, 24], w: T[24, 3, 3, 1], u: T[48, 2, 2, 1]) { return relu(conv(x, w, before = [1, 1], after = [1, 1], groups = 24) + x), conv(x, u, before = [1, 0], after = [1, 0], groups = 24)"),
];
pub const SIZES: [usize; 4] = [1, 0, 64, 131];

/// Products with their dtype, and the words of the method that an H100 uses for each. Together they reach
/// every main loop, with each way to fetch an operand and to store a result.
#[rustfmt::skip]
pub const PRODUCTS: &[(&str, &str, &str)] = &[
    ("bf16", "cuBLASLt", "c: T[2056], a: T[3000, 520], b: T[520, 2056]) { return relu(addmm(c, a, b, 0.5))"),
    ("f16", "cuBLASLt", "c: T[2056], a: T[3000, 520], b: T[520, 2056]) { return gelu_tanh(addmm(c, a, b))"),
    ("f16", "cuBLASLt", "c: T[3, 1500, 1064], a: T[3, 1500, 520], b: T[3, 1064, 520]) { return baddbmm(c, a, transpose(b), 0.5, 3.0)"),
    ("f32", "cuBLASLt", "c: T[3, 1, 664], a: T[3, 272, 652], b: T[3, 272, 664]) { return relu(baddbmm(c, transpose(a), b))"),
    ("bf16", "ping-pong", "c: T[5, 2000, 1], a: T[5, 2000, 200], b: T[5, 200, 760]) { return gelu(baddbmm(c, a, b, 0.1))"),
    ("bf16", "128x256 relayed", "c: T[7, 1, 1272], a: T[7, 1400, 776], b: T[7, 776, 1272]) { return gelu(baddbmm(c, a, b, 0.1, 2.0))"),
    ("f16", "relayed", "c: T[1020], a: T[1032, 8064], b: T[1020, 1032], r: T[8064, 1020]) { y = addmm(c, transpose(a), transpose(b), 0.1) \n return y, tanh(y) * r"),
    ("bf16", "256x128 relayed", "x: T[21, 56, 56, 128], w: T[120, 3, 3, 128]) { y = conv(x, w, before = [1, 1], after = [1, 1]) \n return y, abs(y)"),
    ("f16", "wgmma", "c: T[2040], a: T[264, 2040], b: T[2040, 264]) { return relu(addmm(c, transpose(a), transpose(b), 0.8, 0.2))"),
    ("bf16", "wgmma", "a: T[6143, 192], b: T[1024, 192], r: T[6143, 1024]) { return sigmoid(a @ transpose(b)) * r"),
    ("bf16", "wgmma", "a: T[2, 1500, 520], b: T[2, 520, 1000]) { return transpose(a @ b) + 1"),
    ("bf16", "wgmma 64x64", "a: T[128, 768], w: T[768, 768]) { y = softmax(a) \n return y @ w, tanh(y @ softmax(w, 0))"),
    ("bf16", "cooperative", "a: T[2040, 2056], b: T[2056, 2040], c: T[2040, 1]) { return abs(a @ b) * c"),
    ("f16", "after copies of both", "a: T[1501, 1003], b: T[1003, 1499]) { return a @ b"),
    ("bf16", "split-K", "a: T[200, 30000], b: T[30000, 248]) { return abs(a @ b)"),
    ("f32", "split-K", "a: T[3, 9000], b: T[9000, 501]) { return abs(a @ b)"),
    ("f16", "mma.sync", "a: T[9, 70, 40], b: T[9, 40, 24]) { return tanh(a @ b)"),
    ("bf16", "gathering", "a: T[35, 301], b: T[35, 77]) { return tanh(transpose(a) @ b)"),
    ("f32", "FFMA", "a: T[1500, 200], b: T[200, 1000], r: T[1500, 1000]) { return sigmoid(a @ b) * r"),
    ("f32", "FFMA", "a: T[200, 700], b: T[333, 200]) { return abs(transpose(a) @ transpose(b))"),
    ("f32", "streaming", "a: T[3, 256], b: f16[2001, 256]) { return silu(a @ transpose(cast(b, T)))"),
    ("f32", "few rows", "a: T[3, 260], b: f16[2001, 260]) { return silu(a @ transpose(cast(b, T)))"),
    ("f32", "gathering", "a: T[1000, 256], b: T[1500, 256]) { return silu(a @ transpose(dequantize(quantize(b, q4_0), q4_0)))"),
    ("bf16", "wgmma", "x: T[9, 28, 27, 128], w: T[136, 3, 3, 128], r: T[9, 28, 27, 136]) { return relu(conv(x, w, before = [1, 1], after = [1, 1]) + r)"),
    ("f16", "wgmma", "x: T[5, 40001, 32], w: T[128, 5, 32]) { return conv(x, w, strides = [2], dilations = [3], before = [4], after = [1])"),
    ("bf16", "wgmma", "x: T[4, 16, 19, 24, 48], w: T[128, 3, 2, 3, 48]) { return permute(conv(x, w, strides = [1, 2, 1], before = [1, 0, 2], after = [1, 1, 0]), [0, 4, 1, 2, 3])"),
    ("bf16", "wgmma", "x: T[8, 40, 41, 128], w: T[256, 3, 3, 64]) { return conv(x, w, strides = [2, 1], dilations = [1, 2], groups = 2)"),
    ("bf16", "wgmma", "x: T[4, 14, 14, 1001], w: T[250, 3, 3, 1001]) { return conv(x, w, before = [1, 1], after = [1, 1])"),
    ("bf16", "mma.sync", "x: T[4, 3, 65, 64], w: T[64, 7, 7, 3]) { return permute(conv(permute(x, [0, 2, 3, 1]), w, strides = [2, 2], before = [3, 3], after = [3, 3]), [0, 3, 1, 2])"),
    ("bf16", "gathering", "x: T[2, 8, 6, 64, 64], w: T[16, 8, 3, 3, 3]) { return conv(permute(x, [0, 2, 3, 4, 1]), permute(w, [0, 2, 3, 4, 1]))"),
    ("bf16", "gathering", "x: T[4, 32, 64, 256], w: T[64, 3, 1, 8]) { return conv(permute(x, [0, 2, 3, 1]), w, before = [2, 0], after = [2, 1], groups = 4)"),
    ("f16", "mma.sync", "x: T[6, 30, 30, 32], w: T[96, 3, 3, 8]) { return conv(x, w, before = [1, 1], after = [1, 1], groups = 4)"),
    ("f32", "FFMA", "x: T[4, 28, 28, 64], w: T[72, 3, 3, 64], r: T[4, 28, 28, 72]) { return relu(conv(x, w, before = [1, 1], after = [1, 1]) + r)"),
    ("f32", "sliding", "x: T[5, 30, 45, 36], w: T[36, 5, 7, 1]) { return conv(x, w, strides = [1, 2], before = [2, 0], after = [2, 0], groups = 36)"),
    ("f16", "direct", "x: T[8, 56, 56, 144], w: T[144, 3, 3, 1]) { return conv(x, w, dilations = [2, 2], groups = 144)"),
    ("bf16", "sliding", "x: T[8, 56, 56, 144], w: T[144, 3, 3, 1]) { return silu(conv(x, w, before = [1, 1], after = [1, 1], groups = 144))"),
    ("f32", "direct", "x: T[4, 24, 61, 64], w: T[24, 9, 9, 1]) { return permute(conv(permute(x, [0, 2, 3, 1]), w, before = [4, 4], after = [4, 4], groups = 24), [0, 3, 1, 2])"),
    ("f16", "direct", "x: T[4, 28, 28, 128], w: T[128, 3, 3, 4]) { return conv(x, w, strides = [2, 2], groups = 32)"),
];

pub fn on_gpu() -> Options {
    Options::new().device(Device::cuda(0)).strict_device().min_batch(0)
}

pub fn text(program: &str, dtype: &str) -> String {
    format!("fn main({} }}", program.replace('T', dtype))
}
