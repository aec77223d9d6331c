//! Random ops draw anew in each run and each step, and a seed makes the sequence repeat.

use std::collections::HashSet;

use tensmith::{DType, Device, Options, Program, Tensors};

use super::compile;
use super::notation::Written;
use crate::harness::numbers;

/// Each op, with a place for its attributes. They read `x`, which is all halves.
const OPS: &[&str] = &[
    "y = RandomUniform shape=1,64 SEED",
    "y = RandomUniformLike x SEED",
    "y = RandomNormal shape=1,64 SEED",
    "y = RandomNormalLike x SEED",
    "y = Bernoulli x SEED",
    "y = Multinomial x sample_size=64 SEED",
    "weight ratio f32[] 0.5; weight training bool[] 1; y = Dropout x ratio training WHOLE",
];
const INPUT: &str = "in x f32[1,64] 0.5";
const OUTPUT: &str = "out y f32[] 0";

fn unseeded(op: &str) -> String {
    op.replace("SEED", "").replace("WHOLE", "")
}

fn inputs() -> Tensors {
    Written::new(INPUT).inputs
}

fn program(nodes: &str, options: &Options) -> Program {
    compile(&format!("{INPUT}; {nodes}; {OUTPUT}"), options).unwrap()
}

fn draw(program: &Program) -> Vec<u8> {
    program.run(&inputs().as_inputs()).unwrap()["y"].bytes().to_vec()
}

/// The first three runs of a new program, which must all differ.
fn sequence(nodes: &str, options: &Options) -> Vec<Vec<u8>> {
    let program = program(nodes, options);
    let draws: Vec<Vec<u8>> = (0..3).map(|_| draw(&program)).collect();
    assert_eq!(draws.iter().collect::<HashSet<_>>().len(), 3, "{nodes}");
    draws
}

#[test]
fn a_sequence_repeats_only_with_a_seed() {
    for op in OPS {
        let free = unseeded(op);
        assert_ne!(sequence(&free, &Options::new()), sequence(&free, &Options::new()), "{op}");
        let seeded = sequence(&free, &Options::new().seed(1));
        assert_eq!(seeded, sequence(&free, &Options::new().seed(1)), "{op}");
        assert!(sequence(&free, &Options::new().seed(2)).iter().all(|draw| !seeded.contains(draw)), "{op}");

        let stated = op.replace("SEED", "seed=7.0").replace("WHOLE", "seed=7");
        assert_eq!(sequence(&stated, &Options::new()), sequence(&stated, &Options::new().seed(2)), "{op}");
    }
}

#[test]
fn steps_calls_and_nodes_draw_apart() {
    let counts = "weight three i64[] 3; weight yes bool[] 1";
    let step = "graph step i go -> on r; on = Identity go; r = RandomNormalLike x SEED; end";
    let programs = [
        (format!("{step}; y = Loop three _ body=@step"), 3),
        (format!("{step}; a = Loop three _ body=@step; b = Loop three _ body=@step; y = Concat a b axis=0"), 6),
        (
            format!(
                "{step}; graph outer j more -> again rows; again = Identity more; rows = Loop three _ body=@step; end
                 y = Loop three _ body=@outer"
            ),
            9,
        ),
        (
            "graph row v -> r; r = RandomNormalLike x SEED; end
             weight rows f32[3] 0; y = Scan rows body=@row num_scan_inputs=1"
                .into(),
            3,
        ),
        (
            "graph add i go old -> on new; on = Identity go; r = RandomNormalLike x SEED; new = SequenceInsert old r; end
             none = SequenceEmpty; all = Loop three yes none body=@add; y = ConcatFromSequence all axis=0"
                .into(),
            3,
        ),
        (
            "function Noise v -> r; r = RandomNormalLike v SEED; end
             a = local.Noise x; b = local.Noise x; c = RandomNormalLike x; d = RandomNormalLike x
             y = Concat a b c d axis=0"
                .into(),
            4,
        ),
    ];
    for (nodes, rows) in programs {
        for seed in ["", "seed=1.0"] {
            let program =
                program(&format!("{counts}; {}", nodes.replace("SEED", seed)), &Options::new().seed(0));
            let draws = [draw(&program), draw(&program)].concat();
            assert_eq!(draws.chunks(64 * 4).collect::<HashSet<_>>().len(), 2 * rows, "{nodes}");
        }
    }
}

#[test]
fn runs_at_the_same_time_draw_apart() {
    let program = program(&unseeded(OPS[0]), &Options::new().seed(0));
    let draws: HashSet<Vec<u8>> = std::thread::scope(|scope| {
        let run = || (0..20).map(|_| draw(&program.clone())).collect::<Vec<_>>();
        let threads: Vec<_> = (0..4).map(|_| scope.spawn(run)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(draws.len(), 80);
}

#[test]
fn the_keys_are_no_input_of_the_callers() {
    let nodes = unseeded(OPS[3]);
    let on_host = program(&nodes, &Options::new().seed(5));
    let first = draw(&on_host);
    assert_eq!(format!("{:?}", on_host.inputs()), "[x: f32[1, 64]]");
    assert!(on_host.verify(&on_host.sample_inputs(0).unwrap().as_inputs()).unwrap().matches());

    let resident = program(&nodes, &Options::new().seed(5).device(Device::soft()).tensors_on_device());
    let x = resident.upload(inputs()["x"].as_ref()).unwrap();
    let mut y = resident.allocate(DType::F32, &[1, 64]).unwrap();
    let mut instance = resident.instance().unwrap();
    instance.run_on_device(&[("x", &x)], &mut [("y", &mut y)], &Default::default()).unwrap();
    assert_eq!(resident.download(&y).unwrap().bytes(), first);
}

#[test]
fn draws_have_their_distribution_and_stay_below_high() {
    let values = |nodes: &str| {
        numbers(&program(nodes, &Options::new().seed(0)).run(&inputs().as_inputs()).unwrap()["y"])
    };
    let mean =
        |values: &[f64], power: i32| values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;

    let halves = values("y = RandomUniform shape=50000, dtype=10 low=1.0 high=2.0");
    assert!(halves.iter().all(|x| (1.0..2.0).contains(x)));
    assert!((mean(&halves, 1) - 1.5).abs() < 0.01);

    let normals = values("y = RandomNormal shape=50000,");
    assert!(mean(&normals, 1).abs() < 0.02 && (mean(&normals, 2) - 1.0).abs() < 0.03);
}
