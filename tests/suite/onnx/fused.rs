//! The edges of ONNX Runtime's own ops. Queries and keys are 0, so attention gives the mean of what it sees.

use super::check;

#[test]
fn a_causal_query_counts_from_the_end_of_the_past() {
    check(
        "in q f32[1,3,1] 0; in k f32[1,5,1] 0; in v f32[1,5,1] 0 10 20 30 40
         y = com.microsoft.MultiHeadAttention q k v num_heads=1 unidirectional=1; out y f32[1,3,1] 0 5 20",
    );
}

#[test]
fn the_unused_slots_of_a_ragged_batch_are_not_read() {
    let attention =
        "y _ all = com.microsoft.GroupQueryAttention q k v old_k old_v last total num_heads=1 kv_num_heads=1";
    check(&format!(
        "in q f32[2,1,1] 0; in k f32[2,1,1] 0; in v f32[2,1,1] 9; in last i32[2] 3 1; in total i32[] 4
         in old_k f32[2,1,3,1] 0 0 0 0 nan nan; in old_v f32[2,1,3,1] 1 2 4 1 nan inf
         {attention}; out y f32[2,1,1] 4 5; out all f32[2,1,4,1] 1 2 4 9 1 9 0 0"
    ));
    check(&format!(
        "in q f32[2,2,1] 0; in k f32[2,2,1] 0 0 0 nan; in v f32[2,2,1] 2 4 6 nan; in last i32[2] 1 0
         in total i32[] 2; in old_k f32[2,1,0,1]; in old_v f32[2,1,0,1]; {attention}; out y f32[2,2,1] 2 3 6 6"
    ));
}

#[test]
fn grouped_attention_heeds_its_window_and_its_defaults() {
    let variants = [
        ("causal=1 k_quant_type=NONE v_quant_type=NONE sliding_window_cache=0 local_window_size=-1", "2 3"),
        ("local_window_size=0", "0 0"),
        ("local_window_size=1", "2 4"),
        ("causal=0", "3 3"),
    ];
    for (attributes, expected) in variants {
        check(&format!(
            "in q f32[1,2,1] 0; in v f32[1,2,1] 2 4; in last i32[1] 1; in total i32[] 2
             y = com.microsoft.GroupQueryAttention q q v _ _ last total num_heads=1 kv_num_heads=1 {attributes}
             out y f32[1,2,1] {expected}"
        ));
    }
}

#[test]
fn products_take_the_activations_that_optimisers_fuse() {
    check(
        "in x f32[2,1] -1 1.5; weight w f32[1,1] 1; weight filter f32[1,1,1] 1; in line f32[1,1,2] -1 1.5
         a = com.microsoft.FusedGemm x w activation=Selu activation_alpha=1.0 activation_gamma=2.0
         b = com.microsoft.FusedConv line filter activation=HardSwish
         out a f32[2,1] -1.2642411 3; out b f32[1,1,2] -0.3333333 1.125",
    );
}

#[test]
fn an_empty_sequence_ends_with_a_state_of_zeros() {
    check(
        "in x f32[1,2,1] 1; weight w f32[1,4,1] 0; in lengths i32[2] 0 1; in start f32[1,2,1] 2
         _ h c = LSTM x w w _ lengths start start hidden_size=1
         out h f32[1,2,1] 0 0.3807971; out c f32[1,2,1] 0 1",
    );
}
