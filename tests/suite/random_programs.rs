//! Random programs give the interpreter's answer, however they are compiled.
//!
//! `TENSMITH_TEST_SEEDS=5000..9000` tries other programs than the usual ones.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensmith::{DType, Device, Instance, Numerics, Options, Program, Tensor, TensorRef, ThreadPool};
use tensmith_ir::interpret::{Reference, Tolerance, Values, compare_tensors, lay_out, sample_inputs};
use tensmith_ir::{Bindings, Case, Graph, Op};
use tensmith_patterns::check::Leeway;
use tensmith_random::{large_case, resized_inputs, small_case, tangled_case};

/// One way to compile and run a case.
#[derive(Clone)]
struct Mode {
    options: Options,
    /// New devices for each case, so that their high-water marks are its own.
    devices: fn() -> Vec<Device>,
    /// Whether outputs that have the type of an input become its next state.
    has_state: bool,
    is_exact: bool,
}

impl Mode {
    fn on(devices: fn() -> Vec<Device>, options: Options) -> Mode {
        Mode { options: options.threads(1), devices, has_state: false, is_exact: false }
    }

    fn with_state(self) -> Mode {
        Mode { has_state: true, ..self }
    }

    fn exact(self) -> Mode {
        Mode { options: self.options.numerics(Numerics::Exact), is_exact: true, ..self }
    }
}

fn cpu() -> Vec<Device> {
    vec![Device::cpu()]
}

fn soft() -> Vec<Device> {
    vec![Device::soft()]
}

/// Two devices with gaps, so that most programs are spread over both and the host.
fn patchwork() -> Vec<Device> {
    let without = |ops: &[&str]| ops.iter().fold(Device::soft(), |device, op| device.without_op(op));
    vec![
        without(&["add", "matmul", "concat", "max", "cast", "update"]).without_dtype(DType::BF16),
        without(&["add", "conv", "max", "gather"]).without_expanding_loads(),
    ]
}

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(asked) = std::env::var("TENSMITH_TEST_SEEDS") else { return usual };
    let (first, end) = asked.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

/// A case's graph after compiling.
struct Compiled<'a> {
    graph: &'a Graph,
    program: Program,
    instance: Instance,
    /// For each output of the graph, the input whose state it has become.
    states: Vec<Option<&'a str>>,
    /// Whether it was compiled under exact numerics.
    is_exact: bool,
}

impl<'a> Compiled<'a> {
    fn new(graph: &'a Graph, options: &Options, has_state: bool) -> tensmith::Result<Compiled<'a>> {
        let (mut stateful, mut states) = (graph.clone(), Vec::new());
        stateful.outputs.retain(|output| {
            let state = graph.signature().zip(&graph.inputs).find(|(input, _)| {
                let is_free = has_state && !states.contains(&Some(&*input.name));
                is_free && input.strides.is_none() && input.ty == graph[output.value].ty
            });
            stateful.updates.extend(state.map(|(_, &value)| (value, output.value)));
            states.push(state.map(|(input, _)| &*input.name));
            state.is_none()
        });
        let program = tensmith::compile(stateful, options)?;
        Ok(Compiled { graph, instance: program.instance()?, program, states, is_exact: false })
    }

    fn run(&mut self, tensors: &[Tensor]) -> tensmith::Result<Vec<Tensor>> {
        let (sizes, mut stored) = (sizes_of(self.graph, tensors), Vec::new());
        for (input, tensor) in self.graph.signature().zip(tensors) {
            if self.states.contains(&Some(&input.name)) {
                self.instance.set_state(&input.name, tensor.as_ref())?;
            } else {
                let strides = input.strides.as_ref().map(|strides| sizes.eval_shape(strides).unwrap());
                stored.push((&*input.name, tensor, strides, lay_out(input, tensor, &sizes).unwrap()));
            }
        }
        let mut inputs = Vec::new();
        for (name, tensor, strides, memory) in &stored {
            inputs.push(match strides {
                Some(strides) => {
                    (*name, TensorRef::strided(tensor.dtype(), tensor.shape(), strides, memory.bytes())?)
                }
                None => (*name, tensor.as_ref()),
            });
        }
        let outputs = self.instance.run(&inputs)?;
        let results = self.graph.outputs.iter().zip(&self.states);
        results
            .map(|(output, state)| match state {
                Some(state) => self.instance.state(state),
                None => Ok(outputs[&*output.name].clone()),
            })
            .collect()
    }

    /// Fails unless the outputs are the interpreter's. What it refuses has only to end without a crash.
    fn agrees(&mut self, inputs: &[Tensor]) -> Result<(), Box<dyn std::error::Error>> {
        let outputs = self.run(inputs);
        let Ok(mut reference) = Reference::new(self.graph, inputs) else { return Ok(()) };
        let outputs = outputs?;
        match reference.first_wrong(&outputs, 0.0) {
            Some((output, comparison)) if !self.is_excused(inputs, &outputs)? => {
                Err(format!("`{}`: {comparison}", self.graph.outputs[output].name).into())
            }
            _ => Ok(()),
        }
    }

    /// Whether rules were kept, and the outputs differ only as those may make NaN and infinity differ.
    fn is_excused(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<bool, Box<dyn std::error::Error>> {
        if self.is_exact || self.program.explain()?.kept().is_empty() {
            return Ok(false);
        }
        let Some(leeway) = Leeway::new(self.graph, inputs) else { return Ok(false) };
        Ok(Reference::new(leeway.program(), inputs)?.first_wrong(&leeway.excused(outputs), 0.0).is_none())
    }
}

fn sizes_of(graph: &Graph, tensors: &[Tensor]) -> Bindings {
    let mut sizes = Bindings::new();
    for (input, tensor) in graph.signature().zip(tensors) {
        for (size, &value) in input.ty.shape.iter().zip(tensor.shape()) {
            size.as_symbol().into_iter().for_each(|symbol| sizes.bind(symbol, value as i64).unwrap());
        }
    }
    sizes
}

fn attempt(case: &Case, mode: &Mode) -> Result<(), Box<dyn std::error::Error>> {
    let devices = (mode.devices)();
    let (options, resized) = (mode.options.clone().devices(devices.clone()), resized_inputs(case));
    let mut compiled = Compiled::new(&case.graph, &options, mode.has_state)?;
    compiled.is_exact = mode.is_exact;
    compiled.agrees(&case.inputs)?;

    // With control flow, the plan is a bound that depends on the data.
    let is_control = |op: &Op| matches!(op, Op::If(_) | Op::Loop(_) | Op::BindDim(_));
    if !case.graph.nodes().any(|(_, node)| is_control(&node.op)) {
        let sizes = sizes_of(&case.graph, &case.inputs);
        let dims: Vec<(&str, usize)> =
            sizes.iter().map(|(symbol, size)| (symbol.name(), size as usize)).collect();
        let planned = compiled.program.explain()?.planned_bytes(&dims)?;
        for (planned, measured) in
            planned[1..].iter().zip(devices.iter().filter_map(Device::high_water_bytes))
        {
            if planned.total != measured {
                return Err(format!("{measured} bytes were used, and the plan is {planned:?}").into());
            }
        }
    }
    let Some(inputs) = resized else { return Ok(()) };
    compiled.agrees(&inputs).map_err(|fault| format!("at {}: {fault}", sizes_of(&case.graph, &inputs)).into())
}

fn fault(case: &Case, mode: &Mode) -> Option<String> {
    let attempted = catch_unwind(AssertUnwindSafe(|| attempt(case, mode).map_err(|fault| fault.to_string())));
    attempted.unwrap_or_else(|_| Err("it panics".into())).err()
}

fn check(mode: Mode, draw: fn(u64) -> Case, usual: Range<u64>) {
    const SHOWN: usize = 5;
    let failing =
        seeds(usual).map(|seed| (seed, draw(seed))).filter(|(_, case)| fault(case, &mode).is_some());
    let report = |(seed, case): (u64, Case)| {
        let small = case.shrunk(&mut |case| fault(case, &mode).is_some());
        println!(
            "seed {seed}: {}\n{small}",
            fault(&small, &mode).unwrap_or("it fails only now and then".into())
        );
        seed
    };
    let failures: Vec<u64> = failing.take(SHOWN).map(report).collect();
    assert!(failures.is_empty(), "these seeds fail: {failures:?}");
}

#[test]
fn on_the_cpu() {
    check(Mode::on(cpu, Options::new()), small_case, 0..100);
}

#[test]
fn on_the_soft_gpu() {
    check(Mode::on(soft, Options::new()), small_case, 100..160);
}

#[test]
fn as_planned_for_cuda() {
    let mode = || Mode::on(|| vec![Device::soft_hopper()], Options::new().min_batch(0).strict_device());
    check(mode(), small_case, 700..820);
    check(mode(), large_case, 6..9);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda() {
    let mode = Mode::on(|| vec![Device::cuda(0)], Options::new().min_batch(0).strict_device());
    check(mode.with_state(), small_case, 400..440);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_at_large_sizes() {
    check(Mode::on(|| vec![Device::cuda(0)], Options::new().min_batch(0)), large_case, 6..12);
}

#[test]
fn across_three_devices_with_state() {
    check(Mode::on(patchwork, Options::new()).with_state(), small_case, 160..200);
}

#[test]
fn without_rewriting_and_with_state() {
    check(Mode::on(cpu, Options::new().no_rewrite()).with_state(), small_case, 200..260);
}

#[test]
fn without_fusion() {
    check(Mode::on(cpu, Options::new().no_fuse()), small_case, 260..285);
}

#[test]
fn without_either_on_the_soft_gpu() {
    check(Mode::on(soft, Options::new().no_rewrite().no_fuse()), small_case, 300..325);
}

#[test]
fn under_exact_numerics() {
    check(Mode::on(cpu, Options::new()).exact(), small_case, 330..355);
}

#[test]
fn tangled_on_the_cpu_with_state() {
    check(Mode::on(cpu, Options::new().no_rewrite()).with_state(), tangled_case, 0..40);
}

#[test]
fn tangled_across_three_devices() {
    check(Mode::on(patchwork, Options::new()), tangled_case, 40..55);
}

#[test]
fn at_large_sizes() {
    check(
        Mode { options: Options::new().threads(2), devices: cpu, has_state: false, is_exact: false },
        large_case,
        0..6,
    );
}

/// Shapes of program that the usual seeds do not reach, each with its named sizes.
const RARE: &[(&str, &[(&str, i64)])] = &[
    // A reduction over a size whose sign cannot be proved.
    (
        "fn main(x: u8[a, b], y: f32[a + 2, (b + 1) / 2 - 1, 3, 3]) { return max(y, [2, 3]), sum(y, [0, 3]) }",
        &[("a", 3), ("b", 8)],
    ),
    // A convolution with no channels, whose padded input is empty.
    ("fn main(x: bf16[3, 5, 0], w: bf16[1, 1, 0]) { return conv(x, w, before = [1]) }", &[]),
    // Rows so long that they are reduced in parts.
    ("fn main(x: i8[2, 6, 22000]) { return sum(x, [1, 2]), sum(i32(transpose(x, 0, 2))) }", &[]),
    // Infinite weights over the padding of a depthwise convolution, as an input and as a constant.
    (
        "fn main(x: f32[1, 4, 16], w: f32[16, 2, 1]) {
           return conv(x, w / 0, before = [1], groups = 16),
             conv(x, weight(f32[16, 2, 1], seed = 1) / 0, before = [1], groups = 16)
         }",
        &[],
    ),
    // Merged products that turn out to be equal.
    (
        "fn main(x: f32[1, 0, 1], p: f32[1, 0, 1], q: f32[1, 0, 1]) {
           return attention(x @ f32([[0.3]]) + p, x @ f32([[0.2]]) + q, x)
         }",
        &[],
    ),
];

fn written(text: &str, sizes: &[(&str, i64)]) -> Case {
    let graph = tensmith_ir::text::parse(text).unwrap();
    let sizes: Vec<(String, i64)> = sizes.iter().map(|&(name, size)| (name.into(), size)).collect();
    Case { inputs: sample_inputs(&graph, &graph.typical_sizes(&sizes), 1, Values::Plain).unwrap(), graph }
}

#[test]
fn rare_programs() {
    for case in RARE.iter().map(|(text, sizes)| written(text, sizes)) {
        for devices in [cpu, soft] {
            assert_eq!(fault(&case, &Mode::on(devices, Options::new())), None, "{case}");
        }
    }
}

/// Each is large enough to be split between threads, at sizes that do not divide evenly.
const SPLIT_WORK: &[&str] = &[
    "fn main(x: f32[131, 1030], y: f32[1030, 131]) { return gelu(x) * transpose(y), softmax(x), layer_norm(y, 0) }",
    "fn main(x: f32[131, 1030]) { return sum(x), sum(x, [0]), cumsum(x, 0), cumsum(x, 1), argsort(x, 1) }",
    "fn main(x: f32[1, 1030], y: f32[5, 1030], w: f32[1030, 131]) { return x @ w, tanh(y @ w), transpose(w) @ w }",
    "fn main(x: f32[67, 300], y: f32[1, 300]) { w = weight(f32[300, 211], seed = 1); return silu(x @ w), y @ w }",
    "fn main(x: f32[3, 256]) { return x @ transpose(dequantize(quantize(weight(f32[211, 256], seed = 1), q8_0), q8_0)) }",
    "fn main(q: f32[4, 131, 16], k: f32[2, 700, 16]) {
       return attention(q, k, k, causal = true), attention(slice(q, 1, 0, 1), k, k)
     }",
    "fn main(x: f32[1, 29, 31, 32]) {
       return conv(x, weight(f32[48, 3, 3, 32], seed = 1), before = [1, 1], after = [1, 1]),
         conv(x, weight(f32[19, 2, 2, 32], seed = 2), [2, 1]), conv(x, weight(f32[32, 3, 3, 1], seed = 3), groups = 32)
     }",
];

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let pools = [1, 2, 5].map(|threads| ThreadPool::new(threads).unwrap());
    for case in SPLIT_WORK.iter().map(|text| written(text, &[])).chain(seeds(6..9).map(large_case)) {
        let [alone, others @ ..] = pools.each_ref().map(|pool| {
            let options = Options::new().thread_pool(pool);
            Compiled::new(&case.graph, &options, false).unwrap().run(&case.inputs).unwrap()
        });
        for (actual, expected) in others.iter().flat_map(|outputs| outputs.iter().zip(&alone)) {
            let comparison = compare_tensors(actual, expected, Tolerance::Exact);
            assert!(comparison.agrees(), "{comparison}\n{case}");
        }
    }
}
