use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::interpret::{Tolerance, compare_tensors, run};
use crate::text::parse;
use crate::{Builder, DType, Dim, Expr, Graph, Op};

fn functions() -> impl Iterator<Item = &'static Function> {
    Function::all(Language::Programs)
}

#[test]
fn no_name_is_given_twice() {
    assert_eq!(entries::all().count(), Function::all(Language::Rules).count());
}

#[test]
fn expansions_give_their_worked_results() {
    for sample in functions().flat_map(|function| &function.samples) {
        let Sample::Worked { call, result } = sample else { continue };
        let graph =
            parse(&format!("fn main() {{ return {call}, {result} }}")).unwrap_or_else(|e| panic!("{e}"));
        let outputs = run(&graph, &[]).unwrap().outputs;
        assert_eq!(outputs[0].dtype(), outputs[1].dtype(), "{call}");
        let comparison = compare_tensors(&outputs[0], &outputs[1], Tolerance::Relative(1e-6));
        assert!(comparison.agrees(), "{call}: {comparison}");
    }
}

#[test]
fn what_a_node_is_read_back_as_builds_it_again() {
    let mut readings = 0;
    for function in functions() {
        for body in function.samples.iter().filter_map(|sample| sample.body(function.name, DType::F32)) {
            readings += rebuild_each_reading(&parse(&sample_program(&body, DType::F32)).unwrap());
        }
    }
    assert!(readings > 500, "{readings}");
}

/// Gives the number of readings.
fn rebuild_each_reading(graph: &Graph) -> usize {
    let mut count = 0;
    for (_, node) in graph.nodes() {
        let types = graph.types(&node.operands);
        // What `repeat` repeats is not the view's operand.
        for function in Function::all(Language::Rules).filter(|x| x.movement() != Some(Movement::Repeat)) {
            for attributes in function.read(&node.op, types.first().copied()) {
                let g = Builder::new();
                let inputs = types.iter().map(|ty| g.input(&g.unique_name("x"), ty.dtype, &ty.shape));
                let operands: Vec<Item<'_>> = inputs.map(Item::Tensor).collect();
                let built = function.build(&g, &operands, &attributes, "").unwrap();
                let (op, _) = built.definition().unwrap();
                // The builder leaves out a view that does nothing.
                let is_same = op == node.op || matches!((&op, &node.op), (Op::Input(_), Op::View(_)));
                assert!(is_same && built.ty() == node.ty, "{} of {attributes:?}: {op:?}", function.name);
                count += 1;
            }
        }
    }
    count
}

#[test]
fn odd_arguments_give_a_mistake_or_a_sound_graph() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for function in functions().filter(|function| function.is_expansion) {
        let mut built = 0;
        for _ in 0..300 {
            let g = Builder::new();
            g.input("sizes", DType::Bool, [Dim::named("n")]);
            let rank = random.random_range(0..5);
            let operands: Vec<Expr<'_>> =
                function.operands.iter().map(|name| odd_operand(&g, name, rank, &mut random)).collect();
            let attributes: Vec<Datum> =
                function.attributes.iter().map(|x| odd_value(x.kind, rank, &mut random)).collect();
            g.output("result", g.call(function.name, &operands, &attributes));
            if g.take_error().is_none() {
                built += 1;
                // A graph may still be refused as a whole, but not by a panic.
                let _ = g.finish();
            }
        }
        assert!(built < 300, "`{}` takes anything", function.name);
    }
}

fn odd_size(random: &mut ChaCha8Rng) -> Dim {
    *[0.into(), 1.into(), 2.into(), 2.into(), 2.into(), 3.into(), Dim::named("n")].choose(random).unwrap()
}

fn odd_operand<'g>(g: &'g Builder, name: &str, usual_rank: usize, random: &mut ChaCha8Rng) -> Expr<'g> {
    let rank = if random.random_ratio(1, 4) { random.random_range(0..4) } else { usual_rank };
    let shape: Vec<Dim> = (0..rank).map(|_| odd_size(random)).collect();
    let usual = if matches!(name, "indices" | "labels") { DType::I64 } else { DType::F32 };
    g.input(name, *[usual, usual, usual, DType::I8, DType::Bool].choose(random).unwrap(), shape)
}

fn odd_value(kind: AttributeKind, rank: usize, random: &mut ChaCha8Rng) -> Datum {
    let integers = [0, 1, 1, 1, 2, 2, 3, -1, -7, i64::MAX, i64::MIN];
    let len = *[rank, rank.saturating_sub(2), rank.saturating_sub(2), 1].choose(random).unwrap();
    match kind {
        _ if random.random_ratio(1, 4) => Datum::Absent,
        AttributeKind::Counts | AttributeKind::Sizes => {
            Datum::list((0..len).map(|_| Datum::Integer((*integers.choose(random).unwrap()).into())))
        }
        AttributeKind::Real => (*[0.0, -1.5, f64::NAN].choose(random).unwrap()).into(),
        AttributeKind::Flag => random.random_ratio(1, 2).into(),
        AttributeKind::DType => (*DType::ALL.choose(random).unwrap()).into(),
        AttributeKind::Name => (*["max", "sum", "q8_0"].choose(random).unwrap()).into(),
        _ => Datum::Integer((*integers.choose(random).unwrap()).into()),
    }
}

#[test]
fn a_wrong_call_by_name_says_what_is_wrong() {
    let cases: [(&str, usize, &[Datum], &str); 5] = [
        ("softplsu", 1, &[], "did you mean `softplus`"),
        ("viewed", 1, &[], "there is no function `viewed`"),
        ("softplus", 2, &[], "no place for 2 operands"),
        ("softplus", 1, &[Datum::Bool(true)], "no place for 1 attributes"),
        ("swish", 1, &[Datum::Bool(true)], "call it as `swish(x, alpha = 1.0)`"),
    ];
    for (name, operands, attributes, expected) in cases {
        let g = Builder::new();
        g.call(name, &vec![g.input("x", DType::F32, [2]); operands], attributes);
        let error = g.take_error().unwrap().to_string();
        assert!(error.contains(expected) && error.contains("tests.rs"), "{error}");
    }
}
