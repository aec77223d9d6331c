//! Each kind of step gives the interpreter's answer.

use tensmith_ir::DType::{BF16, F16, F32, I8, I32, U8};
use tensmith_ir::{AttentionSpec, ConvSpec, ReducedDim, SharedBytes, Slide, SortOrder, dims};

use super::*;

#[test]
fn kernels_agree_however_they_are_split_between_threads() {
    for shape in [dims![3, "n", 1], dims![1, "n", 701], dims!["n", 301, 3]] {
        check(|g| {
            let x = g.input("x", F32, shape);
            vec![x.exp().tanh() + x, x.softmax(-1), x.exp().sum(&[1], ReducedDim::Drop), x.transpose(0, 2)]
        });
    }
}

#[test]
fn matmuls_agree_with_weights_packed_or_not() {
    let programs: [Program; 5] = [
        |g| {
            vec![
                (g.input("x", F32, dims![2, "n", 40]).matmul(weight(g, F32, &[40, 50]))
                    + weight(g, F32, &[50]))
                .tanh(),
            ]
        },
        |g| vec![g.input("x", F32, dims!["n", 3, 4, 9]).matmul(weight(g, F32, &[3, 20, 9]).transpose(1, 2))],
        |g| vec![g.input("x", F32, dims![7, "n"]).matmul(weight(g, F32, &[67, 5]).slice(0, 0, "n"))],
        |g| {
            let w = weight(g, F32, &[24, 24]).exp();
            vec![g.input("x", F32, dims!["n", 24]).matmul(w).tanh().matmul(w), w + g.input("z", F32, [24])]
        },
        |g| vec![g.input("x", U8, dims!["n", 33]).matmul_to(weight(g, I8, &[33, 17]), I32)],
    ];
    programs.into_iter().for_each(check);
    for dtype in [F32, F16, BF16] {
        check(|g| {
            let (a, b) = (g.input("a", dtype, dims![2, "n", 8]), g.input("b", dtype, [2, 8, 19]));
            vec![g.input("bias", dtype, [2, 1, 19]).baddbmm(a, b, 0.8, 0.2), a.matmul(b)]
        });
    }
}

#[test]
fn attention_agrees_in_each_float_type() {
    for (dtype, causal) in [(F32, false), (F32, true), (F16, true), (BF16, false)] {
        check(|g| {
            let [q, k, v] = [("q", 4), ("k", 2), ("v", 2)]
                .map(|(name, heads)| g.input(name, dtype, dims![2, "n", heads, 16]).transpose(1, 2));
            let spec = AttentionSpec::new(0.25).causal(causal);
            vec![q.attention(k, v, Some(g.input("mask", dtype, dims![2, 1, 1, "n"])), spec).transpose(1, 2)]
        });
    }
}

#[test]
fn convolutions_agree() {
    for (groups, stride) in [(1, 1), (1, 2), (2, 1), (8, 1)] {
        check(|g| {
            let slide = Slide { stride, dilation: 1, pad: (1.into(), 1.into()) };
            let spec = ConvSpec { slides: vec![slide; 2], groups, out: F32 };
            let x = g.input("x", F32, dims![2, 5, 6, 8]);
            let weights = [
                weight(g, F32, &[8, 8 / groups, 3, 3]).permute(&[0, 2, 3, 1]),
                g.input("f", F32, [8, 3, 3, 8 / groups]),
            ];
            vec![
                x.conv_channels_last(weights[0], spec.clone()).relu(),
                x.conv_channels_last(weights[1], spec),
            ]
        });
    }
}

#[test]
fn every_dtype_sorts_stably_with_its_extremes() {
    for &dtype in DType::ALL {
        let graph = graph(|g| {
            let x = g.input("x", dtype, [40, 70]);
            vec![x.argsort(1, SortOrder::Ascending), x.argsort(0, SortOrder::Descending)]
        });
        check_on(&graph, &[vec![sample_tensor(dtype, &[40, 70], 1, Values::Hostile).unwrap()]]);
    }
}

#[test]
fn weights_may_be_misaligned_in_their_file() {
    check(|g| {
        let aligned = sample_tensor(F32, &[20, 20], 3, Values::Plain).unwrap();
        let file: Arc<dyn SharedBytes> = Arc::new([&[0], aligned.bytes()].concat());
        let [a, b, c] = ["a", "b", "c"]
            .map(|name| g.weight(name, Tensor::shared(F32, &[20, 20], file.clone(), 1..1601).unwrap()));
        let x = g.input("x", F32, dims![20, "n"]);
        vec![
            a.matmul(x),
            x.transpose(0, 1).matmul(b),
            c.matmul(c).matmul(x),
            c + x.sum(&[1], ReducedDim::Keep),
        ]
    });
}

#[test]
fn a_bad_index_names_its_node_and_leaves_the_program_usable() {
    let graph = graph(|g| {
        let (table, ids) = (weight(g, F32, &[10, 4]), g.input("ids", DType::I64, [3]));
        g.set_origin("embedding");
        vec![table.take(0, ids)]
    });
    for devices in machines() {
        let executable = load_within(&graph, &devices, &Limits::default()).unwrap();
        let error = run(&executable, &graph, &[Tensor::new(&[3], &[1i64, 10, 2]).unwrap()]).unwrap_err();
        assert_eq!(error, RunError::IndexOutOfRange { node: "embedding".into(), index: 10, size: 10 });
        assert_agrees(&executable, &graph, &[Tensor::new(&[3], &[1i64, -10, 9]).unwrap()]);
    }
}

#[test]
fn a_profile_counts_each_steps_work() {
    let graph = graph(|g| vec![g.input("x", F32, dims!["n", 8]).matmul(weight(g, F32, &[8, 3]))]);
    let (mut instance, inputs) = (load(&graph, &[]).instance().unwrap(), inputs(&graph, 5));
    let profile = instance.profile(&named(&graph, &inputs), &mut [], &RunOptions::default()).unwrap();
    let work: Vec<_> = profile.iter().map(|step| (step.flops, step.bytes)).collect();
    assert_eq!(work, [(2 * 5 * 8 * 3, 4 * (5 * 8 + 8 * 3 + 5 * 3))]);
}
