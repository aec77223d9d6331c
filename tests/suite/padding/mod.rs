//! Padded tokens are left out where the outputs ignore them, and for every mask the answer is the interpreter's.

mod encoder;

use tensmith::{Device, Model, Numerics, Options, Program, Tensors};

use self::encoder::{Encoder, FIRST, MASKS, MEAN, PLAIN, batch, batch_with};
use crate::harness::{compile, numbers};

/// The encoders are too small for it to pay.
fn forced() -> Options {
    Options::new().force_rule("drop_padding")
}

#[track_caller]
fn verify(program: &Program, inputs: &Tensors, context: &dyn std::fmt::Debug) {
    let verification = program.verify(&inputs.as_inputs()).unwrap();
    assert!(verification.matches() && verification.relative_error() < 1e-4, "{verification}\n{context:#?}");
}

fn output(program: &Program, inputs: &Tensors) -> Vec<f64> {
    numbers(program.run(&inputs.as_inputs()).unwrap().get("output").unwrap())
}

/// How many matmuls run on the kept tokens alone, and how many do not.
fn matmuls(program: &Program) -> [usize; 2] {
    let schedule = program.explain().unwrap().listing(tensmith::Listing::Schedule).unwrap();
    let lines = schedule.lines().filter(|line| line.contains("= matmul("));
    let (packed, others): (Vec<_>, Vec<_>) = lines.partition(|line| line.contains("padding"));
    [packed.len(), others.len()]
}

/// Checks the answers for every mask, and that attention is still one step.
#[track_caller]
fn check_answers(encoder: Encoder, options: &Options) -> Program {
    let program = compile(&encoder.text(), options);
    for mask in MASKS {
        verify(&program, &batch(mask), &(encoder, mask));
    }
    let launches = program.explain().unwrap().launches();
    assert_eq!(launches.iter().filter(|launch| launch.kind == "attention").count(), 2, "{encoder:#?}");
    program
}

/// Also checks that the padded tokens are left out: what they hold changes nothing.
#[track_caller]
fn check(encoder: Encoder) -> Program {
    let program = check_answers(encoder, &forced());
    let explanation = program.explain().unwrap();
    assert_eq!(explanation.kept().get("drop_padding"), Some(&1), "{encoder:#?}\n{explanation}");
    let poisoned = batch_with(MASKS[0], |mask, feature| if mask == 0.0 { f32::NAN } else { feature });
    assert_eq!(output(&program, &poisoned), output(&program, &batch(MASKS[0])), "{encoder:#?}");
    program
}

#[track_caller]
fn refusal(text: &str, options: &Options) -> (String, String) {
    let explanation = tensmith::explain(Model::parse(text).unwrap(), options).unwrap();
    assert!(!explanation.fired().contains_key("drop_padding"), "{explanation}");
    let refused = explanation.refused().into_iter().find(|refused| refused.rule == "drop_padding");
    refused.map(|refused| (refused.guard, refused.reason)).unwrap_or_default()
}

#[test]
fn every_spelling_of_the_mask() {
    let spellings = [
        PLAIN.attention,
        "y = softmax(q @ transpose(k) / 2.0 + (1.0 - m) * -10000.0) @ v",
        "y = softmax(q @ transpose(k) + select(m == 0.0, f32(-inf), 0.0)) @ v",
        "y = softmax(select(m != 0.0, q @ transpose(k), -1e9)) @ v",
        "p = softmax((q * 0.7) @ (transpose(k) * 0.7) + select(m > 0.0, f32(0), -inf))
         y = select(is_nan(p), 0.0, p) @ v",
        "y = safe_softmax(select(m == 0.0, -inf, q @ transpose(k))) @ v",
        "y = attention(q, k, v, select(m == 0.0, f32(-1e4), 0.0))",
        "y = attention(q, k, v, select(m == 0.0, f32(-inf), 0.0), zero_nan_rows = true)",
        "y = attention(q, k, v, (1.0 - m) * -1e30, mask_fills = true)",
        // A relative bias, and heads that are a part of the batch.
        "distance = minimum(abs(unsqueeze(iota(n), 1) - iota(n)), 3)
         bias = take(weight(f32[2, 4], seed = 3), distance, axis = 1)
         y = softmax(q @ transpose(k) + (bias + (1.0 - m) * -3.4028235e38)) @ v",
        "all = reshape(broadcast((1.0 - m) * -1e9, [b, 2, 1, n]), [2 * b, 1, n])
         s = baddbmm(all, reshape(q, [2 * b, n, 4]), transpose(reshape(k, [2 * b, n, 4])), alpha = 0.5)
         y = reshape(softmax(s) @ reshape(v, [2 * b, n, 4]), shape(q))",
        // Rotated features, and one head of keys for both of the queries.
        "angle = f32(unsqueeze(iota(n), 1)) * f32([1.0, 0.1]); k = rope(slice(k, 1, 0, 1), cos(angle), sin(angle))
         y = attention(rope(q, cos(angle), sin(angle)), k, slice(v, 1, 1, 1), (1.0 - m) * -1e9)",
    ];
    for (attention, pooling) in spellings.into_iter().zip([MEAN, FIRST].into_iter().cycle()) {
        check(Encoder { attention, pooling, ..PLAIN });
    }
}

#[test]
fn a_query_that_is_hidden_from_its_keys_may_see_padding() {
    for attention in [
        "y = softmax(q @ transpose(k) + select(m * transpose(m) == 0.0, f32(-1e9), 0.0)) @ v",
        "y = softmax(select((m != 0.0) & (iota(n) <= unsqueeze(iota(n), 1)), q @ transpose(k), -1e9)) @ v",
        "near = abs(unsqueeze(iota(n), 1) - iota(n)) <= 1
         y = attention(q, k, v, select((m != 0.0) & near, f32(0), -3.4028235e38))",
    ] {
        for pooling in [MEAN, FIRST] {
            check(Encoder { attention, pooling, ..PLAIN });
        }
    }
    // The first token of this one depends on no other, so narrowing would leave no padding to drop.
    let attention = "y = attention(q, k, v, (1.0 - m) * -1e9, causal = true)";
    check(Encoder { attention, pooling: MEAN, ..PLAIN });
}

#[test]
fn every_way_to_pool() {
    for pooling in [
        "transpose(w) @ x",
        "sum(x * f32(broadcast(w > 0.0, shape(x))), [1])",
        "max(select(w == 0.0, -1e9, x), [1])",
        "max(x + (1.0 - w) * -1e9, [1])",
        "max(x * w, [1])",
        "gather(x, broadcast(maximum(sum(i64(w != 0.0), [1]) - 1, 0), [b, 1, 8]), axis = 1)",
        "take(reshape(x, [b * n, 8]), iota(b) * size(n))",
        "sum(softmax(x @ weight(f32[8, 1], seed = 4) + (1.0 - w) * -1e9, axis = 1) * x, [1])",
        // A row of zeros would give NaN here.
        "sum(x / sqrt(sum(x * x, [2])) * w, [1])",
        "sum(cumsum(x / sum(abs(x), [2]), axis = 2) * w, [1]) + slice(x, 1, 0, 1)",
    ] {
        check(Encoder { pooling, ..PLAIN });
    }
    // With padding on the right, this one is a padded token.
    check_answers(Encoder { pooling: "slice(x, 1, n - 1, 1)", ..PLAIN }, &forced());
}

#[test]
fn every_linear_layer_runs_on_the_kept_tokens() {
    for flattens in [false, true] {
        for sizes in [["b", "n"], ["4", "7"]] {
            assert_eq!(matmuls(&check(Encoder { flattens, sizes, ..PLAIN }))[1], 0);
            // All but the last layer's keys and values then have one row for each sequence.
            let sliced = check(Encoder { flattens, sizes, slices_last: true, pooling: "x", ..PLAIN });
            assert!(matmuls(&sliced)[1] <= 4, "{}", sliced.explain().unwrap());
        }
    }
}

#[test]
fn half_floats() {
    let attention = "y = safe_softmax(q @ transpose(k) + (1.0 - m) * -10000.0) @ v";
    let text = Encoder { attention, pooling: FIRST, ..PLAIN }.text().replace("f32", "f16");
    let program = compile(&text, &forced());
    assert!(matmuls(&program)[0] >= 4);
    for mask in &MASKS[..6] {
        let halves =
            batch(mask).into_iter().map(|(name, tensor)| (name, tensor.cast(tensmith::DType::F16).unwrap()));
        let verification = program.verify(&halves.collect::<Tensors>().as_inputs()).unwrap();
        assert!(verification.relative_error() < 0.02, "{mask}: {verification}");
    }
}

#[test]
fn one_sequence_and_empty_batches() {
    let single = compile(&Encoder { sizes: ["1", "n"], ..PLAIN }.text(), &forced());
    let any = compile(&PLAIN.text(), &forced());
    assert_eq!(matmuls(&single)[1], 0);
    for mask in ["1", "0", "11100", "00101", "", &"1".repeat(70), &("1".repeat(67) + &"0".repeat(80))] {
        verify(&single, &batch(mask), &mask);
        verify(&any, &batch(mask), &mask);
    }
    // The first query's own mask swallows those of its keys, so it sees them all.
    let attention = "y = softmax(q @ transpose(k) + (1.0 - m) * -1e4 + transpose(1.0 - m) * -1e30) @ v";
    let swallowed = Encoder { sizes: ["1", "n"], attention, pooling: FIRST, ..PLAIN };
    verify(&compile(&swallowed.text(), &forced()), &batch("01100"), &swallowed);

    let mut none = Tensors::new();
    none.insert("features", tensmith::Tensor::new::<f32>(&[0, 3, 8], &[]).unwrap());
    none.insert("mask", tensmith::Tensor::new::<f32>(&[0, 3], &[]).unwrap());
    verify(&any, &none, &"no sequence");
}

#[test]
fn a_sequence_does_not_get_the_nan_of_another() {
    let program = compile(&PLAIN.text(), &forced());
    let mask = "2200 1100 1000";
    let poisoned =
        output(&program, &batch_with(mask, |mask, feature| if mask == 2.0 { f32::NAN } else { feature }));
    assert!(poisoned[..8].iter().all(|x| x.is_nan()));
    assert_eq!(poisoned[8..], output(&program, &batch(mask))[8..]);
}

#[test]
fn masks_that_do_not_hide_are_applied_to_every_key() {
    let soft = "y = softmax(q @ transpose(k) + (1.0 - m) * -3.0) @ v";
    check_answers(Encoder { attention: soft, ..PLAIN }, &forced());

    // Without a norm, large features outweigh a mask of -10,000.
    let attention = "y = softmax(q @ transpose(k) + (1.0 - m) * -10000.0) @ v";
    let program = compile(&Encoder { attention, embedding: "features", ..PLAIN }.text(), &forced());
    let large = batch_with(MASKS[0], |mask, feature| if mask == 0.0 { feature * 1e5 } else { feature });
    verify(&program, &large, &"large features");
    assert_ne!(output(&program, &large), output(&program, &batch(MASKS[0])));
    assert!(matmuls(&program)[0] > 0);
}

#[test]
fn outputs_that_need_the_padded_rows_keep_them() {
    for pooling in [
        "mean(x, [1])",
        "sum(x * w, [1]) + max(x, [1])",
        "sum(cumsum(x, axis = 1) * w, [1])",
        "sum(flip(x, 1) * w, [1])",
        "sum((x - mean(x, [0])) * w, [1])",
        "sum(conv(x, weight(f32[8, 3, 8], seed = 5), before = [1], after = [1]) * w, [1])",
        "sum(x * unsqueeze(f32(iota(n)), 1), [1])",
    ] {
        let encoder = Encoder { pooling, ..PLAIN };
        assert_eq!(refusal(&encoder.text(), &Options::new()).0, "padding_is_ignored", "{pooling}");
        check_answers(encoder, &forced());
    }
    // The weights of hidden keys are small here, but not 0.
    let attention = "y = (softmax(q @ transpose(k) + (1.0 - m) * -1e9) + 0.01) @ v";
    let program = compile(&Encoder { attention, ..PLAIN }.text(), &forced());
    MASKS.iter().for_each(|mask| verify(&program, &batch(mask), mask));

    let unmasked = Encoder { attention: "y = attention(q, k, v)", ..PLAIN };
    assert_eq!(refusal(&unmasked.text(), &forced()), Default::default());
}

#[test]
fn an_option_gives_up_the_padded_rows() {
    let encoder = Encoder { pooling: "x", ..PLAIN };
    assert!(refusal(&encoder.text(), &Options::new()).1.contains("--zero-padding"));
    let mixed = Encoder { pooling: "x - mean(x, [1])", ..PLAIN };
    assert!(refusal(&mixed.text(), &Options::new()).1.contains("may reach an output"));

    let whole = compile(&encoder.text(), &Options::new());
    let zeroed = check_answers(encoder, &forced().zero_padding());
    assert_eq!(matmuls(&zeroed)[1], 0);
    let unpacked = compile(&encoder.text(), &Options::new().zero_padding().no_rewrite());
    for (mask, program) in MASKS[..4].iter().flat_map(|mask| [(mask, &zeroed), (mask, &unpacked)]) {
        let is_real = mask.replace(' ', "").into_bytes().into_iter().flat_map(|digit| [digit == b'1'; 8]);
        let pairs = output(program, &batch(mask)).into_iter().zip(output(&whole, &batch(mask)));
        for ((actual, expected), is_real) in pairs.zip(is_real) {
            assert!(if is_real { (actual - expected).abs() < 1e-4 } else { actual == 0.0 }, "{mask}");
        }
    }
    let pooled = compile(&PLAIN.text(), &Options::new().zero_padding());
    assert!(pooled.notes().concat().contains("none is zeroed"));
}

#[test]
fn it_is_steered_as_a_rule_is() {
    let text = PLAIN.text();
    assert_eq!(refusal(&text, &Options::new()).0, "pays");
    assert_eq!(refusal(&text, &forced().disable_rule("drop_padding")), Default::default());
    assert_eq!(refusal(&text, &forced().numerics(Numerics::Exact)).0, "numerics");
    assert_eq!(refusal(&text, &Options::new().device(Device::soft())).0, "on_cpu");
    check_answers(PLAIN, &forced().device(Device::soft()));
    for options in [forced().no_fuse(), forced().numerics(Numerics::Exact).allow_rule("drop_padding")] {
        let program = compile(&text, &options);
        assert!(matmuls(&program)[0] > 0);
        MASKS.iter().for_each(|mask| verify(&program, &batch(mask), mask));
    }
}

#[test]
fn two_batches_are_packed_apart_and_by_default() {
    let tower = |x: &str, mask: &str| {
        format!(
            "h = layer_norm({x}) @ wide; y = softmax(h @ transpose(h) * 0.1 + select({mask}, f32(0), -1e9)) @ h
             {x} = sum(select(transpose({mask}), relu(y @ narrow), 0.0), [1])"
        )
    };
    let text = format!(
        "fn main(a: f32[b, n, 256], c: f32[b, m, 256], in_a: bool[b, 1, n], in_c: bool[b, 1, m]) {{
           wide = weight(f32[256, 128], seed = 1, scale = 0.05); narrow = weight(f32[128, 256], seed = 2)
           {}\n{}\nreturn a * c }}",
        tower("a", "in_a"),
        tower("c", "in_c")
    );
    let program = compile(&text, &Options::new().typical_dim("b", 3).typical_dim("n", 5).typical_dim("m", 4));
    assert_eq!(program.explain().unwrap().kept()["drop_padding"], 2);
    for seed in 0..8 {
        verify(&program, &program.sample_inputs(seed).unwrap(), &seed);
    }
}

#[test]
fn a_mask_for_each_head_is_not_stored() {
    let attention =
        "bias = take(weight(f32[2, 4], seed = 3), minimum(abs(unsqueeze(iota(n), 1) - iota(n)), 3), 1)
        y = softmax(q @ transpose(k) + select(m != 0.0, bias, -1e9)) @ v";
    let model = Model::parse(&Encoder { attention, ..PLAIN }.text()).unwrap();
    let explanation = tensmith::explain(model, &forced()).unwrap();
    let workspace = explanation.planned_bytes(&[("b", 64), ("n", 4096)]).unwrap()[0].workspace;
    assert!(explanation.kept().contains_key("drop_padding") && workspace < 64 * 4096 * 4096, "{workspace}");
}

#[test]
fn planned_memory_is_that_of_a_batch_with_no_padding() {
    let workspace = |options: &Options| {
        let explanation = tensmith::explain(Model::parse(&PLAIN.text()).unwrap(), options).unwrap();
        explanation.planned_bytes(&[("b", 1000), ("n", 16)]).unwrap()[0].workspace
    };
    assert!(workspace(&forced()) >= workspace(&Options::new()));
}
