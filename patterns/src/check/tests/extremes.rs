//! Planted mistakes that small programs on ordinary values do not show, and right rules that are hard to reach.

use super::*;

/// Enough to stretch each number a few times.
const MODEST: Effort = Effort { programs: 120, work: 1 << 19, patience: 4000, inquires: false };

/// A right rule takes all that it is given.
const SLIGHT: Effort = Effort { programs: 32, work: 1 << 14, ..MODEST };

fn checked_all(cases: &[(&str, &str, &str)], effort: Effort) -> Vec<RuleCheck> {
    let text: String =
        cases.iter().map(|(name, class, body)| format!("rule {name}: {class} {{ {body} }}\n")).collect();
    check_with(RuleSet::empty().add_text("test.rules", &text).unwrap(), effort)
}

#[track_caller]
fn assert_caught(cases: &[(&str, &str, &str)]) {
    let checks = checked_all(cases, MODEST);
    let is_caught = |check: &RuleCheck| {
        let is_well_typed = check.to_string().contains("it is not");
        is_well_typed && check.counterexample().is_some_and(|program| text::parse(program).is_ok())
    };
    let missed: Vec<String> =
        checks.iter().filter(|check| !is_caught(check)).map(RuleCheck::to_string).collect();
    assert!(missed.is_empty(), "\n{}", missed.join("\n\n"));
}

#[track_caller]
fn assert_right(cases: &[(&str, &str, &str)]) -> Vec<RuleCheck> {
    let checks = checked_all(cases, SLIGHT);
    let failed: Vec<String> =
        checks.iter().filter(|check| !check.passed()).map(RuleCheck::to_string).collect();
    assert!(failed.is_empty(), "\n{}", failed.join("\n\n"));
    checks
}

#[test]
fn mistakes_at_long_axes_and_wide_windows_are_caught() {
    #[rustfmt::skip]
    assert_caught(&[
        ("index_in_a_byte", "exact", "match argsort(x, axis) rewrite i64(i8(argsort(x, axis)))"),
        ("first_block_only", "exact", "match max(x, [a]) rewrite max(slice(x, a, 0, min(dim(x, a), 96)), [a])"),
        ("total_in_half", "reassociate", "match mean(x, [a]) when dtype(x) == f16, dim(x, a) > 0, dim(x, a) < 1000 rewrite sum(x, [a]) / dim(x, a)"),
        ("tail_of_a_block", "reassociate", "match sum(x, [a]) when dtype(x) == bf16, dim(x, a) > 512, dim(x, a) % 8 == 1 rewrite sum(slice(x, a, 1, dim(x, a) - 1), [a])"),
        ("narrow_dilation", "exact", "match y = conv(x, w, [1], [d]) rewrite slice(conv(x, w, [1], [min(d, 4)]), 1, 0, dim(y, 1))"),
        ("one_tile", "exact", "match y = a @ b when rank(a) == 2, dtype(a) == i32 rewrite select((size(dim(a, 0)) > 16) & (size(dim(b, 1)) > 16), -y, y)"),
        ("always_forwards", "exact", "match slice(x, a, start, len, step) when step == 1 or step == -2 rewrite slice(x, a, min(start, start + (len - 1) * step), len, max(step, -step))"),
        ("short_step", "exact", "match y = slice(x, a, start, len, step) when step > 0 rewrite slice(x, a, start, len, min(step, 3))"),
    ]);
}

#[test]
fn mistakes_at_large_and_tiny_values_and_rare_constants_are_caught() {
    #[rustfmt::skip]
    assert_caught(&[
        ("softmax_unshifted", "finite", "match softmax(x, a) when not is_half(x) rewrite exp(x) / sum(exp(x), [a])"),
        ("exponent_split", "finite", "match exp(a + b) when dtype(a) == f32 rewrite exp(a) * exp(b)"),
        ("logs_joined", "finite", "match log(a) + log(b) when dtype(a) == f32 rewrite log(a * b)"),
        ("exponent_floored", "reassociate", "match exp(x) when dtype(x) == f32 rewrite exp(maximum(x, -40))"),
        ("one_added_first", "reassociate", "match log1p(x) rewrite log(x + 1)"),
        ("root_of_the_square", "reassociate", "match abs(x) when dtype(x) == f64 rewrite sqrt(x * x)"),
        ("variance_in_one_pass", "finite", "match d = x - mean(x, [a]), mean(d * d, [a]) when dtype(x) == f32 rewrite mean(x * x, [a]) - mean(x, [a]) * mean(x, [a])"),
        ("small_scale_last", "reassociate", "match (a * const(c)) @ b when dtype(a) == f16, c > 0, c < 1, is_normal(c, a) rewrite (a @ b) * c"),
        ("epsilon_floored", "reassociate", "match layer_norm(x, a, e) when e > 0, e < 1e-7 rewrite layer_norm(x, a, 1e-7)"),
        ("nearly_one", "reassociate", "match x * const(c) when dtype(x) == f32, c > 0.99, c < 1.01 rewrite x"),
        ("sum_before_widening", "reassociate", "match cast(a, i64) + cast(b, i64) when dtype(a) == i32, dtype(b) == i32 rewrite i64(a + b)"),
    ]);
}

#[test]
fn a_rewrite_may_round_away_what_is_negligible() {
    #[rustfmt::skip]
    assert_right(&[
        ("by_tanh", "reassociate", "match sigmoid(x) when dtype(x) == f32 rewrite tanh(x * 0.5) * 0.5 + 0.5"),
        ("sums_apart", "finite", "match sum(x - y, [1]) when dtype(x) == f16, rank(x) == 2, dim(x, 1) > 300 rewrite sum(x, [1]) - sum(y, [1])"),
    ]);
}

#[test]
fn every_arm_of_a_guard_is_reached() {
    #[rustfmt::skip]
    assert_caught(&[
        ("long_arm", "exact", "match abs(x) when dtype(x) == u16 or (rank(x) == 2 and dim(x, 0) * dim(x, 1) > 5000) rewrite x"),
        ("negated_arm", "exact", "match abs(x) when rank(x) == 1, not (dtype(x) != u32 and dim(x, 0) != 777) rewrite x"),
        ("constant_arm", "exact", "match x * const(c) when c == 1 or c * 4 == 37 rewrite x"),
        ("rare_alternative", "exact", "match either(x * 1, x / 1, maximum(x, -3000)) rewrite x"),
    ]);
    let checks = assert_right(&[(
        "unsigned",
        "exact",
        "match abs(x) when dtype(x) == u8 or counts_along(x, 0) rewrite x",
    )]);
    let arms: Vec<_> = checks[0].arms().filter(|&(_, count)| count > 4).map(|(arm, _)| arm).collect();
    assert_eq!(arms, ["dtype(x) == u8", "counts_along(x, 0)"]);
}

#[test]
fn an_arm_that_is_not_reached_fails_the_rule() {
    let checks = checked_all(
        &[("vast", "exact", "match -(-x) when rank(x) == 1, on_cpu or dim(x, 0) > 5000000000 rewrite x")],
        Effort { patience: 300, ..SLIGHT },
    );
    let report = checks[0].to_string();
    assert!(
        !checks[0].passed() && report.contains("never fired by the arm `dim(x, 0) > 5000000000`"),
        "{report}"
    );
}

#[test]
fn narrow_guards_and_patterns_are_solved_for() {
    #[rustfmt::skip]
    assert_right(&[
        ("related_sizes", "exact", "match -(-x) when rank(x) == 3, dim(x, 0) == 3 * dim(x, 2) + 5, dim(x, 1) % 11 == 7, dim(x, 2) > 8 rewrite x"),
        ("large_product", "exact", "match -(a @ b) * -1 when dtype(a) == i32, dim(a, -2) > 20, dim(b, -2) > 30, dim(b, -1) > 25 rewrite a @ b"),
        ("odd_epsilon", "exact", "match layer_norm(x, a, e) when e == 3e-11 rewrite layer_norm(x, a, 3e-11)"),
        ("wide_filter", "exact", "match conv(x, w, [4], [3]) when dim(w, 1) == 11, dim(w, 2) == 5 rewrite conv(x, w, [4], [3])"),
        ("grouped_heads", "exact", "match attention(q, k, v) when dim(q, -3) == 12, dim(k, -3) == 4 rewrite attention(q, k, v)"),
        ("pairs_summed", "reassociate", "match sum(view(x, [n, 2], [2, 1]), [1]) when shape(x) == [2 * n] rewrite unsqueeze(slice(x, 0, 0, n, 2) + slice(x, 0, 1, n, 2), 1)"),
        ("trace_of_negation", "exact", "match view(-x, [n], [s]) when rank(x) == 2, s == n + 1, n > 2 rewrite -view(x, [n], [s])"),
    ]);
}

#[test]
fn structural_zeros_may_be_left_out_and_not_brought_in() {
    let square = "counts_along(i, -1), counts_along(j, -2), rank(a) == 2, shape(i) == [dim(a, 1), dim(a, 1)]";
    let picked = "counts_along(j, -1), varies_only_along(i, 0), rank(i) == 2, rank(w) == 2, dim(w, 0) > 0, is_float(w)";
    let gathered = "let k = line(i, 0) let inside = (k >= 0) & (k < dim(w, 0))
                    rewrite select(unsqueeze(inside, 1), take(w, select(inside, k, 0)), 0)";
    #[rustfmt::skip]
    assert_right(&[
        ("times_identity", "reassociate", &format!("match a @ cast(i == j, _) when {square}, is_float(a) rewrite a")),
        ("scaled_columns", "reassociate", "match a @ select(i == j, v, 0) when counts_along(i, -2), counts_along(j, -1), rank(v) == 2, dim(v, 0) == dim(v, 1), varies_only_along(v, 0) rewrite a * line(v, 0)"),
        ("one_hot", "reassociate", &format!("match cast(i == j, _) @ w when {picked} {gathered}")),
        ("padded_terms", "reassociate", "match pad(x, 0, [0, 0], [0, r]) @ w when rank(w) == 2 rewrite x @ slice(w, 0, 0, dim(x, 1))"),
    ]);
    #[rustfmt::skip]
    assert_caught(&[
        ("any_index", "reassociate", &format!("match cast(i == j, _) @ w when {picked} rewrite take(w, line(i, 0))")),
        ("gather_as_product", "reassociate", "match y = slice(x, 0, 0, 1) when rank(x) == 2, dtype(x) == f32 rewrite unsqueeze(f32(iota(dim(x, 0)) == 0), 0) @ x"),
    ]);
}

#[test]
fn the_field_decides_sums_and_products_and_says_what_it_cannot() {
    #[rustfmt::skip]
    let checks = assert_right(&[
        ("low_rank", "reassociate", "match x @ w + (x @ a) @ b when is_float(x), rank(w) == 2, rank(a) == 2, rank(b) == 2, dim(w, 1) == dim(b, 1), dim(a, 0) > 0, dim(a, 1) > 0 rewrite x @ (w + a @ b)"),
        ("two_filters", "reassociate", "match conv(x, u, s, d, b, a, g) + conv(x, v, s, d, b, a, g) when shape(u) == shape(v) rewrite conv(x, u + v, s, d, b, a, g)"),
        ("inside_a_function", "reassociate", "match tanh(x) * a + tanh(x) * b when dtype(x) == f32, is_constant(a), is_constant(b), is_moderate(a), is_moderate(b) rewrite tanh(x) * b + a * tanh(x)"),
        ("by_a_third", "reassociate", "match x / 3 when dtype(x) == f32 rewrite x * (1 / 3)"),
        ("shifted", "finite", "match softmax(x + 1) rewrite softmax(x)"),
    ]);
    let identities: Vec<&str> =
        checks.iter().filter(|check| check.is_identity()).map(RuleCheck::rule).collect();
    assert_eq!(identities, ["low_rank", "two_filters", "inside_a_function"]);
    assert!(
        checks[4].to_string().contains("not decided in a finite field: `softmax` is no sum"),
        "{}",
        checks[4]
    );

    // The term is far below the rounding of the other, at any size of `x`.
    let body = "match x + x / 4096 / 4096 / 4096 when dtype(x) == f32 rewrite x";
    let report = checked_all(&[("tiny_term", "reassociate", body)], SLIGHT)[0].to_string();
    assert!(report.contains("as exact arithmetic in a finite field shows"), "{report}");
}
