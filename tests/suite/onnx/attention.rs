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
