//! Attention with work on its scores is still one step.

use tensmith::{Device, Options};

use super::{check, compile};

/// Checks the model, and that its only product is an attention step.
#[track_caller]
fn check_fused(text: &str) {
    check(text);
    for device in [Device::cpu(), Device::soft()] {
        let launches = compile(text, &Options::new().device(device)).unwrap().explain().unwrap().launches();
        let kinds = launches.iter().map(|launch| launch.kind);
        let products: Vec<&str> = kinds.filter(|kind| ["attention", "matmul"].contains(kind)).collect();
        assert_eq!(products, ["attention"]);
    }
}

/// Two heads share their keys. A cap of ln 3 makes the weights of the two keys 1 : 3, or 3 : 1.
const CAPPED: &str = "opset 23; in k f32[1,1,2,1] 0 1000; in v f32[1,1,2,1] 4 8";

#[test]
fn capped_scores() {
    check_fused(&format!(
        "{CAPPED}; in q f32[1,2,2,1] 1 -1 0 nan
         y = Attention q k v softcap=1.0986123; out y f32[1,2,2,1] 7 5 6 nan"
    ));
    check_fused(&format!(
        "{CAPPED}; in q f32[1,2,2,1] 1 1 -1 -1
         y = Attention q k v softcap=1.0986123 is_causal=1; out y f32[1,2,2,1] 4 7 4 5"
    ));
}

#[test]
fn a_capped_query_that_sees_no_key_gives_zeros_and_a_nan_is_kept() {
    check_fused(&format!(
        "{CAPPED}; in q f32[1,2,2,1] 1 1 1 nan; in mask bool[2,2] 0 0 1 1
         y = Attention q k v mask softcap=1.0986123; out y f32[1,2,2,1] 0 7 0 nan"
    ));
}

#[test]
fn flex_attention_with_a_function_of_the_scores() {
    check_fused(&format!(
        "{CAPPED}; in q f32[1,2,2,1] 1 -1 0 1; weight gain f32[] 1.0986123
         graph cap s -> c; t = Tanh s; c = Mul t gain; end
         y = ai.onnx.preview.FlexAttention q k v score_mod=@cap; out y f32[1,2,2,1] 7 5 6 7"
    ));
}

#[test]
fn a_carried_cache_of_grouped_attention_is_not_copied() {
    // All keys are equal, so the result is the mean of the values so far.
    let text = |past: usize, value: usize| {
        format!(
            "in q f32[1,1,32] 1; in k f32[1,1,16] 1; in v f32[1,1,16] {value}; in last i32[1] {past}
             in mask u8[total={}] 1; in past_k f32[1,1,past=0,size=16] 0; in past_v f32[1,1,past=0,size=16] 0
             shape = Shape mask; length = Cast shape to=6
             y present_k present_v = com.microsoft.GroupQueryAttention q k v past_k past_v last length num_heads=2 kv_num_heads=1
             out y f32[] 0; out present_k f32[] 0; out present_v f32[] 0",
            past + 1
        )
    };
    let options = tensmith::Options::new().carry("present_*", "past_*").capacity(4096);
    let program = super::compile(&text(0, 0), &options).unwrap();
    let mut instance = program.instance().unwrap();
    for (past, (value, mean)) in [(2, 2.0), (4, 3.0), (12, 6.0)].into_iter().enumerate() {
        let written = super::Written::new(&text(past, value));
        let mut inputs = written.inputs.as_inputs();
        inputs.retain(|(name, _)| !name.starts_with("past"));
        let y = crate::harness::numbers(&instance.run(&inputs).unwrap()["y"]);
        assert!(y.len() == 32 && y.iter().all(|y| (y - mean).abs() < 1e-5), "{y:?}");
    }
    let planned = program.explain().unwrap().planned_bytes(&[("past", 4000), ("total", 4001)]).unwrap();
    assert!(planned[0].workspace < 4000 * 16, "{planned:?}");
}
