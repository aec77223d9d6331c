//! Attention is one step however it is spelled, skips what its masks hide, and gives the unfused answer.

use tensmith::{Device, Model, Options, Tensor, Tensors};

/// Inputs of `[2, 3, n, 8]`, and the indices of the queries and the keys.
const PREAMBLE: &str = "i = unsqueeze(iota(n), 1); j = iota(n); s = q @ transpose(k)";

fn spelled(inputs: &str, scores: &str) -> String {
    format!(
        "fn main(q: f32[2, 3, n, 8], k: f32[2, 3, n, 8], v: f32[2, 3, n, 8]{inputs}) {{
           {PREAMBLE}
           return y = softmax({scores}) @ v
         }}"
    )
}

fn devices() -> [Device; 3] {
    [Device::cpu(), Device::soft(), Device::soft_hopper()]
}

/// The line of the schedule for the program's one attention step, after checking its answers on each device.
#[track_caller]
fn check_with(text: &str, lengths: &[usize], change: &dyn Fn(&mut Tensors)) -> String {
    let mut lines = Vec::new();
    for device in devices() {
        for &length in lengths {
            let options = Options::new().device(device.clone()).typical_dim("n", length);
            let program = tensmith::compile(Model::parse(text).unwrap(), &options).unwrap();
            let explanation = program.explain().unwrap();
            let kinds: Vec<&str> = explanation.launches().iter().map(|launch| launch.kind).collect();
            let count = |kind: &str| kinds.iter().filter(|&&other| other == kind).count();
            assert_eq!((count("attention"), count("matmul")), (1, 0), "{explanation}");

            let mut inputs = program.sample_inputs(7).unwrap();
            change(&mut inputs);
            let verification = program.verify(&inputs.as_inputs()).unwrap();
            assert!(verification.matches(), "{device}, n = {length}: {verification}\n{text}");
            let schedule = explanation.listing(tensmith::Listing::Schedule).unwrap();
            lines.extend(schedule.lines().find(|line| line.contains("= attention(")).map(str::to_owned));
        }
    }
    lines.swap_remove(0)
}

/// Lengths for single queries, and for several blocks of them with a ragged end.
#[track_caller]
fn check(text: &str) -> String {
    check_with(text, &[3, 139], &|_| {})
}

#[test]
fn any_pointwise_work_on_the_scores_fuses() {
    let bias = ", bias: f32[3, n, n], keep: bool[2, 1, 1, n]";
    for (inputs, scores) in [
        ("", "30 * tanh(s / 240) - 0.01 * f32(i - j)"),
        (", slope: f32[3, 1, 1]", "s * 0.25 + slope * f32(j - i)"),
        (bias, "s + bias + select(keep, f32(0), -1e4)"),
        (", a: f32[n, n], b: f32[2, 1, n, n]", "maximum(s * a + b, s)"),
        (", mask: f32[n, n]", "s * 20 + mask"),
        ("", "select(i / 16 == j / 16, s, -1e9)"),
    ] {
        assert!(check(&spelled(inputs, scores)).contains("score = kernel"), "{scores}");
    }
}

#[test]
fn a_comparison_of_the_key_with_a_tensor_is_a_bound() {
    // Queries at both ends see nothing, and the limits of the others lie inside the keys and far outside.
    let limit = "select((i > 40) & (i < 100), i * i % 157 - 9 + shift * shift * shift * 1000000000, blind)";
    for (condition, blind) in
        [("j < x", -1), ("j <= x", -1), ("x < j", 200), ("not (j < x)", 200), ("not (x <= j)", 0)]
    {
        let limit = limit.replace("blind", &blind.to_string());
        let text = format!(
            "fn main(q: f32[2, 3, n, 8], k: f32[2, 3, n, 8], v: f32[2, 3, n, 8], shift: i64[2, 3, 1, 1]) {{
               {PREAMBLE}; x = {limit}
               return y = relu(safe_softmax(select({condition}, s, -inf)) @ v) }}"
        );
        let shifts = Tensor::new(&[2, 3, 1, 1], &[0i64, 0, 0, 0, 5, -5]).unwrap();
        let step = check_with(&text, &[139], &|inputs| drop(inputs.insert("shift", shifts.clone())));
        assert!(step.contains("_key = b") && !step.contains("score ="), "{step}");
    }
    // The greatest mask of a row may lie outside its bounds.
    check(&spelled(
        ", slope: f32[2, 1, 1, 1]",
        "select(j < 2 + i64(slope > 0.0), s + select(j > 70, f32(0), -1e35), -inf)",
    ));
}

#[test]
fn scales_need_no_kernel() {
    let text = "fn main(q: f32[2, n, 8], k: f32[2, n, 8], v: f32[2, n, 8]) {
        return y = softmax((q * 0.5) @ transpose(k / 4) * 3) @ v }";
    let step = check(text);
    assert!(step.contains("scale = 0.375") && !step.contains("score ="), "{step}");
}

#[test]
fn any_rank_and_any_views_between_the_products() {
    for text in [
        "fn main(q: f32[n, 8], k: f32[n, 8], v: f32[n, 5]) { return softmax(q @ transpose(k)) @ v }",
        "fn main(q: f32[2, 2, 3, n, 8], k: f32[n, 8], v: f32[n, 5]) { return softmax(q @ transpose(k)) @ v }",
        // The scores are made and normalised with the keys first.
        "fn main(q: f32[2, n, 8], k: f32[2, n, 8], v: f32[2, n, 5]) {
           return transpose(softmax(k @ transpose(q), axis = 1)) @ v }",
        // Shifted windows: two masks, one of them added under another shape.
        "fn main(q: f32[4, 3, n, 8], k: f32[4, 3, n, 8], v: f32[4, 3, n, 8], bias: f32[3, n, n], mask: f32[2, 1, n, n]) {
           s = reshape(q @ transpose(k) + bias, [2, 2, 3, n, n]) + mask
           return softmax(reshape(s, [4, 3, n, n])) @ v }",
        "fn main(q: f32[6, n, 8], k: f32[6, 8, n], v: f32[6, n, 8], mask: f32[n, n]) {
           p = softmax(baddbmm(mask, q, k, alpha = 0.5))
           return relu(select(is_nan(p), 0, p) @ v) }",
    ] {
        check(text);
    }
}

#[test]
fn the_spellings_of_exporters() {
    for text in [
        "fn main(q: f32[2, 2, n, 8], k: f32[2, 2, n, 8], v: f32[2, 2, n, 8], mask: f32[2, 1, 1, n]) {
           s = q @ transpose(k) / sqrt(8.0) + mask
           e = exp(s - max(s, [-1]))
           return (e / sum(e, [-1])) @ v }",
        "fn main(q: f32[1, 4, n, 8], k: f32[1, 2, n, 8], v: f32[1, 2, n, 8], mask: f32[1, 1, n, n]) {
           k = reshape(broadcast(unsqueeze(k, 2), [1, 2, 2, n, 8]), shape(q))
           v = reshape(broadcast(unsqueeze(v, 2), [1, 2, 2, n, 8]), shape(q))
           p = softmax((q * 0.6) @ (transpose(k) * 0.6) + mask)
           return select(is_nan(p), 0.0, p) @ v }",
        "fn main(q: f32[2, 2, n, 8], k: f32[2, 2, n, 8], v: f32[2, 2, n, 8], keep: bool[2, 1, n, n]) {
           return softmax(select(keep, q @ transpose(k) * 0.35, -inf)) @ v }",
        "fn main(q: f32[2, 2, n, 8], k: f32[2, 2, n, 8], v: f32[2, 2, n, 8], drop: bool[2, 1, 1, n]) {
           return softmax(select(drop, -1e9, q @ transpose(k) / sqrt(8.0))) @ v }",
    ] {
        check(text);
    }
}

#[test]
fn heads_share_their_keys_with_no_copy() {
    let text = "fn main(q: f32[2, 6, n, 8], k: f32[2, 2, n, 8], v: f32[2, 2, n, 8]) {
        keys = reshape(broadcast(unsqueeze(k, 2), [2, 2, 3, n, 8]), [2, 6, n, 8])
        values = reshape(broadcast(unsqueeze(v, 2), [2, 2, 3, n, 8]), [2, 6, n, 8])
        return softmax(q @ transpose(keys)) @ values }";
    check(text);
    let explanation = tensmith::explain(Model::parse(text).unwrap(), &Options::new()).unwrap();
    assert_eq!(explanation.launches().len(), 1, "{explanation}");
}

#[test]
fn half_floats_with_a_wide_softmax() {
    check(
        "fn main(q: bf16[2, n, 16], k: bf16[2, n, 16], v: bf16[2, n, 16], mask: bf16[n, n]) {
           return bf16(softmax(f32(q @ transpose(k) * 0.25 + mask))) @ v }",
    );
}

#[test]
fn comparisons_of_the_indices_become_diagonals() {
    for (scores, bounds) in [
        ("select(j <= i, s, -inf)", "end_key = query + 1)"),
        ("s + select(j > i + 2, f32(-inf), 0)", "end_key = query + 3)"),
        ("select((i - j < 0) | (i - j >= 20), -inf, s)", "first_key = query + -19, end_key = query + 1)"),
    ] {
        let step = check(&spelled("", scores));
        assert!(step.contains(bounds) && !step.contains("score ="), "{step}");
    }
}

#[test]
fn other_masks_give_each_query_its_own_keys() {
    let documents = |inputs: &mut Tensors| {
        let length = inputs["document"].shape()[0];
        let ids: Vec<i32> = (0..length as i32).map(|position| position / 50).collect();
        inputs.insert("document", Tensor::new(&[length], &ids).unwrap());
    };
    let text =
        spelled(", document: i32[n]", "select((unsqueeze(document, 1) == document) & (j <= i), s, -inf)");
    assert!(check_with(&text, &[3, 139], &documents).contains("first_key = b"));
}

/// A decoder's export hides keys by the lowest finite number. A row that is all padding then sees them all.
#[test]
fn a_row_that_a_finite_mask_hides_entirely_sees_every_key() {
    let left_padding = |inputs: &mut Tensors| {
        let length = inputs["keep"].shape()[3];
        let keep: Vec<bool> = (0..2 * length).map(|position| position >= length / 2).collect();
        inputs.insert("keep", Tensor::new(&[2, 1, 1, length], &keep).unwrap());
    };
    for scores in [
        "s + select((j <= i) & keep, f32(0), -3.4028235e38)",
        "select(j <= i, s, -3.4028235e38) + select(keep, f32(0), -3.4028235e38)",
    ] {
        let step = check_with(&spelled(", keep: bool[2, 1, 1, n]", scores), &[4, 139], &left_padding);
        assert!(step.contains("end_key = b"), "{step}");
    }
}

#[test]
fn a_score_can_outweigh_a_mild_mask() {
    let long_keys = |inputs: &mut Tensors| {
        let keys: Vec<f32> =
            inputs["k"].as_slice::<f32>().unwrap().iter().map(|x| x.signum() * 4096.0).collect();
        let queries: Vec<f32> = inputs["q"].as_slice::<f32>().unwrap().iter().map(|x| x.signum()).collect();
        let shape = inputs["k"].shape().to_vec();
        inputs.insert("k", Tensor::new(&shape, &keys).unwrap());
        inputs.insert("q", Tensor::new(&shape, &queries).unwrap());
    };
    check_with(&spelled("", "s + select(j <= i, f32(0), -1e4)"), &[139], &long_keys);
}

#[test]
fn memory_grows_with_the_length_and_not_with_its_square() {
    let masks = [
        "select((j <= i) & (i - j < 256), 30 * tanh(s / 240) - 0.01 * f32(i - j), -inf)",
        "s + select((j <= i) & keep, f32(0), -3.4028235e38)",
    ];
    for scores in masks {
        for device in [Device::cpu(), Device::cuda(0)] {
            let model = Model::parse(&spelled(", keep: bool[2, 1, 1, n]", scores)).unwrap();
            let plan = tensmith::explain(model, &Options::new().device(device)).unwrap();
            let used = plan.planned_bytes(&[("n", 8192)]).unwrap();
            // A single mask of bytes would take 64 MiB.
            assert!(used.iter().all(|used| used.total < 16 << 20), "{plan}");
        }
    }
}

#[test]
fn it_stays_unfused_where_the_weights_are_read_or_it_is_turned_off() {
    let kinds = |text: &str, options: &Options| {
        let explanation = tensmith::explain(Model::parse(text).unwrap(), options).unwrap();
        let kinds: Vec<&str> = explanation.launches().iter().map(|launch| launch.kind).collect();
        (kinds.join(" "), explanation.kept().contains_key("fuse_attention"))
    };
    let plain = spelled("", "s");
    let unfused = ("matmul kernel matmul".to_owned(), false);
    assert_eq!(kinds(&plain, &Options::new()), ("attention".into(), true));
    assert_eq!(kinds(&plain, &Options::new().disable_rule("fuse_attention")), unfused);
    assert_eq!(kinds(&plain, &Options::new().numerics(tensmith::Numerics::Exact)), unfused);
    assert_eq!(kinds(&plain.replace("return y =", "return p = softmax(s), y ="), &Options::new()), unfused);
}

/// Query 0 sees no key, and query 1 has a score of NaN.
fn with_odd_rows(dtype: &str, result: &str) -> String {
    format!(
        "fn main(q: {dtype}[2, 4, n, 8], k: {dtype}[2, 2, n, 8], v: {dtype}[2, 2, n, 8]) {{
           i = unsqueeze(iota(n), 1); j = iota(n)
           s = select(j < i, attention_scores(q, k) + select(i == 1, f32(nan), 0), -inf)
           return y = {result}
         }}"
    )
}

#[test]
fn a_guard_for_hidden_rows_fuses_and_keeps_other_nans() {
    for (dtype, result) in [
        ("f32", "attention_result(s, v)"),
        ("bf16", "attention_result(s, v)"),
        ("f32", "select(max(s, [-1]) == -inf, 0, softmax(s)) @ repeat_heads(v, 4)"),
    ] {
        let step = check(&with_odd_rows(dtype, result));
        assert!(step.contains("zero_hidden_rows"), "{step}");
    }
}

#[test]
fn a_guard_on_anything_else_is_not_dropped() {
    for condition in
        ["max(s, [-2]) == -inf", "min(s, [-1]) == -inf", "max(s, [-1]) != -inf", "max(s, [-1]) == 0"]
    {
        let text = with_odd_rows("f32", &format!("select({condition}, 0, softmax(s)) @ repeat_heads(v, 4)"));
        let explanation = tensmith::explain(Model::parse(&text).unwrap(), &Options::new()).unwrap();
        assert!(explanation.launches().iter().all(|launch| launch.kind != "attention"), "{condition}");
    }
}
