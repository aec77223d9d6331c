//! How a caller's tensors meet a program: names, shapes, layouts and state.

use tensmith_ir::DType::{F32, I64};
use tensmith_ir::{Dim, ReducedDim, TensorMut, dims};

use super::*;

#[test]
fn a_wrong_input_or_output_is_named() {
    let graph = graph(|g| {
        vec![
            g.input("a", F32, dims!["n", 2])
                + g.input("b", F32, dims!["n", 1]) * weight(g, F32, &[9, 2]).slice(0, 0, "n"),
        ]
    });
    let executable = load(&graph, &[]);
    type Given = (&'static str, DType, &'static [usize]);
    let (a, b): (Given, Given) = (("a", F32, &[3, 2]), ("b", F32, &[3, 1]));
    let cases: [(&[Given], &[Given], &str); 10] = [
        (&[a], &[], "input `b` is missing\nhelp: pass a tensor of f32[n, 1]"),
        (&[a, b, ("c", F32, &[])], &[], "the program has no input `c`\nhelp: it has `a`, `b`"),
        (&[a, b, a], &[], "input `a` is given twice"),
        (
            &[b, ("a", I64, &[3, 2])],
            &[],
            "input `a` must be f32[n, 2], but is i64[3, 2]\nhelp: convert it to f32",
        ),
        (&[("a", F32, &[6]), b], &[], "input `a` must be f32[n, 2], but is f32[6]"),
        (&[("a", F32, &[3, 4]), b], &[], "input `a` must be f32[n, 2] with n = 3, but is f32[3, 4]"),
        (&[a, ("b", F32, &[4, 1])], &[], "input `b` must be f32[n, 1] with n = 3, but is f32[4, 1]"),
        (&[("a", F32, &[10, 2]), ("b", F32, &[10, 1])], &[], "needs n <= 9, but n = 10"),
        (&[a, b], &[("y0", F32, &[2, 3])], "output `y0` must be f32[3, 2], but is f32[2, 3]"),
        (&[a, b], &[("z", F32, &[3, 2])], "the program has no output `z`"),
    ];
    for (given, places, expected) in cases {
        let zeros = |list: &[Given]| {
            list.iter()
                .map(|&(name, dtype, shape)| (name, Tensor::zeros(dtype, shape).unwrap()))
                .collect::<Vec<_>>()
        };
        let (given, mut places) = (zeros(given), zeros(places));
        let given: Vec<_> = given.iter().map(|(name, tensor)| (*name, tensor.as_ref())).collect();
        let mut places: Vec<_> = places.iter_mut().map(|(name, tensor)| (*name, tensor.as_mut())).collect();
        let error = executable.run(&given, &mut places, &RunOptions::default()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_agrees(&executable, &graph, &inputs(&graph, 3));
    }
}

#[test]
fn tensors_in_another_layout_or_misaligned_are_copied() {
    let graph = graph(|g| {
        vec![
            g.input("x", F32, [2, 3])
                .matmul(g.weight("w", Tensor::new(&[3, 1], &[1f32, 10., 100.]).unwrap())),
        ]
    });
    let executable = load(&graph, &[]);
    let columns = Tensor::new(&[3, 2], &[1f32, 4., 2., 5., 3., 6.]).unwrap();
    let mut shifted = Tensor::zeros(DType::U8, &[25]).unwrap();
    shifted.bytes_mut()[1..].copy_from_slice(bytemuck::cast_slice(&[1f32, 2., 3., 4., 5., 6.]));
    for x in [
        TensorRef::strided(F32, &[2, 3], &[1, 2], columns.bytes()),
        TensorRef::from_bytes(F32, &[2, 3], &shifted.bytes()[1..]),
    ] {
        let mut out = Tensor::zeros(DType::U8, &[9]).unwrap();
        let place = TensorMut::from_bytes(F32, &[2, 1], &mut out.bytes_mut()[1..]).unwrap();
        let returned =
            executable.run(&[("x", x.unwrap())], &mut [("y0", place)], &RunOptions::default()).unwrap();
        assert_eq!((returned.len(), &out.bytes()[1..]), (0, bytemuck::cast_slice(&[321f32, 654.])));
    }
}

#[test]
fn an_input_declared_with_stride_zero_must_repeat() {
    let graph = graph(|g| vec![g.strided_input("x", F32, &dims![2, 2], &dims![0, 1]) + 1.0]);
    let row = Tensor::new(&[2], &[1f32, 2.]).unwrap();
    let (repeating, differing) = (
        Tensor::new(&[2, 2], &[1f32, 2., 1., 2.]).unwrap(),
        Tensor::new(&[2, 2], &[1f32, 2., 3., 4.]).unwrap(),
    );
    for devices in machines() {
        let executable = load_within(&graph, &devices, &Limits::default()).unwrap();
        let run = |x: TensorRef<'_>| executable.run(&[("x", x)], &mut [], &RunOptions::default());
        for x in [TensorRef::strided(F32, &[2, 2], &[0, 1], row.bytes()).unwrap(), repeating.as_ref()] {
            assert_eq!(run(x).unwrap()[0].to_vec::<f32>().unwrap(), [2., 3., 2., 3.]);
        }
        assert!(run(differing.as_ref()).unwrap_err().to_string().contains("repeats an element"));
    }
}

#[test]
fn state_belongs_to_an_instance_and_starts_as_zeros() {
    let graph = graph(|g| {
        let (cache, x) = (g.input("cache", F32, dims!["context"]), g.input("x", F32, dims!["n"]));
        g.input("past", F32, dims!["at", 0]);
        let next = cache.update(0, Dim::named("at"), x);
        g.update_state(cache, next);
        vec![next.sum(&[0], ReducedDim::Drop)]
    });
    for devices in machines() {
        let executable = load_within(&graph, &devices, &Limits::default()).unwrap();
        assert_eq!(executable.run(&[], &mut [], &RunOptions::default()), Err(RunError::NeedsInstance));
        let append = |instance: &mut tensmith_runtime::Instance, at: usize, x: &[f32]| {
            let (x, past) = (Tensor::new(&[x.len()], x).unwrap(), Tensor::zeros(F32, &[at, 0]).unwrap());
            let outputs =
                instance.run(&[("x", x.as_ref()), ("past", past.as_ref())], &mut [], &RunOptions::default());
            outputs.map(|outputs| outputs[0].at(0).to_f64()).map_err(|error| error.to_string())
        };
        let (mut first, mut second) = (executable.instance().unwrap(), executable.instance().unwrap());
        assert!(append(&mut first, 0, &[1.]).unwrap_err().contains("the size `context` has no value"));
        first.set_dim("context", 4).unwrap();
        second.write_state("cache", Tensor::new(&[3], &[7f32, 8., 9.]).unwrap().as_ref()).unwrap();
        assert_eq!(
            [append(&mut first, 0, &[1., 2.]), append(&mut second, 1, &[1.]), append(&mut first, 2, &[4.])],
            [Ok(3.), Ok(17.), Ok(7.)]
        );
        assert!(append(&mut first, 3, &[5., 6.]).unwrap_err().contains("context = 4"));
        assert_eq!(first.read_state("cache").unwrap().to_vec::<f32>().unwrap(), [1., 2., 4., 0.]);

        first.set_dim("context", 8).unwrap();
        assert!(
            append(&mut first, 3, &[5., 6.])
                .unwrap_err()
                .contains("a state keeps its size until it is reset")
        );
        first.reset_state();
        assert_eq!(append(&mut first, 3, &[5., 6.]), Ok(11.));
    }
}
