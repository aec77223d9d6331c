//! What `supports_op` answers.

use super::mock::Node;
use crate::batch::Threshold;
use crate::ops::{Refusal, claim};
use crate::report::Report;

fn zeros(shape: &[usize]) -> Node {
    Node::input(shape, |_| 0.0)
}

#[test]
fn small_batches_are_declined_whatever_the_op() {
    for (tokens, expected) in [(1, Err(Refusal::Batch(32))), (31, Err(Refusal::Batch(32))), (32, Ok(()))] {
        let projected = zeros(&[tokens, 8]).times(zeros(&[256, 8]));
        // It has 64 rows for each token, but its batch is still the count of tokens.
        let heads = projected.view(&[tokens, 64, 4], 0, [1, 4, 256, 256 * tokens]);
        for node in [projected, Node::op("RELU", &[projected]), Node::op("RMS_NORM", &[heads])] {
            assert_eq!(claim(node.tensor(), &Threshold::new(32)), expected);
            assert_eq!(claim(node.tensor(), &Threshold::new(0)), Ok(()));
        }
    }
}

#[test]
fn what_is_unknown_is_declined_with_its_reason() {
    let (x, report) = (zeros(&[4, 256]), Report::new(true));
    let cases = [
        (Node::op("SSM_SCAN", &[x]), Refusal::Op),
        (x.times(zeros(&[4, 256]).typed("iq2_xxs")), Refusal::Type("iq2_xxs")),
        (Node::op("RELU", &[x, x]), Refusal::Operands),
        (Node::op("ADD", &[x]), Refusal::Operands),
        (Node::op("RMS_NORM", &[x]).with(|raw| raw.op_params[1] = 1), Refusal::Params),
        (Node::op("RELU", &[zeros(&[4, 8]).with(|raw| raw.nb[1] = 33)]), Refusal::Strides),
    ];
    for (node, refusal) in cases {
        assert_eq!(claim(node.tensor(), &Threshold::new(0)), Err(refusal));
        report.declined(node.tensor(), refusal);
    }
    let text = report.counts().unwrap().to_string();
    assert!(text.contains("declined MUL_MAT: the type iq2_xxs is not supported there"), "{text}");
    assert!(text.contains("declined ADD, RELU: an operand is missing"), "{text}");
}

#[test]
fn the_rows_of_a_cache_are_no_batch() {
    let copy = |whole: Node| Node::op("CONT", &[whole.view(&[256, 8], 0, [1, 8, 2048, 2048])]).tensor();
    assert_eq!(claim(copy(Node::cache(&[512, 8])), &Threshold::new(32)), Err(Refusal::Batch(32)));
    assert_eq!(claim(copy(zeros(&[512, 8])), &Threshold::new(32)), Ok(()));
}

#[test]
fn attention_for_one_token_is_claimed_only_in_the_first_graph_of_a_device_with_layers() {
    let (one, keys) = (zeros(&[1, 8]), Node::cache(&[512, 8]).view(&[256, 8], 0, [1, 8, 2048, 2048]));
    for has_layers in [true, false] {
        let threshold = Threshold::new(32);
        let is_claimed =
            |op: &str, sources: &[Node]| claim(Node::op(op, sources).tensor(), &threshold).is_ok();
        if has_layers {
            assert!(is_claimed("RELU", &[zeros(&[512, 8])]));
        }
        threshold.backend_made();
        assert_eq!(is_claimed("FLASH_ATTN_EXT", &[one, keys, keys]), has_layers);
        assert!(!is_claimed("FLASH_ATTN_EXT", &[one, one, one]) && !is_claimed("RELU", &[one]));
        threshold.graph_placed();
        assert!(!is_claimed("FLASH_ATTN_EXT", &[one, keys, keys]));
    }
}
