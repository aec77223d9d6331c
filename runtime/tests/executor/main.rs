//! Runs lowered graphs on the host and on soft devices, against the interpreter.

mod control;
mod memory;
mod signature;
mod soft;
mod steps;

use std::sync::{Arc, LazyLock};

use tensmith_ir::interpret::{self, Tolerance, Values, compare_tensors, sample_inputs, sample_tensor};
use tensmith_ir::{Builder, DType, Expr, GpuKind, Graph, Tensor, TensorRef};
use tensmith_passes::lower::{LowerOptions, lower};
use tensmith_passes::{PlacementOptions, insert_transfers, place, plan_memory};
use tensmith_runtime::pool::Pool;
use tensmith_runtime::{CpuDevice, Device, Executable, Limits, RunError, RunOptions, SoftDevice, library};
use tensmith_schedule::{Schedule, Target};

type Program = for<'g> fn(&'g Builder) -> Vec<Expr<'g>>;

static HOST: LazyLock<CpuDevice> =
    LazyLock::new(|| CpuDevice::new(library::host_isa().unwrap(), Arc::new(Pool::new(3).unwrap())).unwrap());

/// The graph of `program`, whose outputs are `y0`, `y1` and so on.
fn graph(program: impl for<'g> FnOnce(&'g Builder) -> Vec<Expr<'g>>) -> Graph {
    let g = Builder::new();
    program(&g)
        .into_iter()
        .enumerate()
        .for_each(|(position, value)| g.output(&format!("y{position}"), value));
    g.finish().unwrap()
}

fn weight<'g>(g: &'g Builder, dtype: DType, shape: &[usize]) -> Expr<'g> {
    g.weight("w", sample_tensor(dtype, shape, shape.iter().sum::<usize>() as u64, Values::Plain).unwrap())
}

fn soft(capacity_bytes: u64, lacks: &[&str]) -> SoftDevice {
    let target = Target {
        lacks_ops: lacks.iter().map(ToString::to_string).collect(),
        ..tensmith_codegen::backends::soft(GpuKind::Cuda)
    };
    SoftDevice::new(target, capacity_bytes, &HOST)
}

fn devices(others: &[SoftDevice]) -> Vec<Arc<dyn Device>> {
    let others = others.iter().map(|device| Arc::new(device.clone()) as Arc<dyn Device>);
    [Arc::new(HOST.clone()) as Arc<dyn Device>].into_iter().chain(others).collect()
}

fn schedule(graph: &Graph, devices: &[Arc<dyn Device>]) -> Schedule {
    let targets: Vec<Target> = devices.iter().map(|device| device.target().clone()).collect();
    let placement = place(graph, &targets, &PlacementOptions { min_batch: 0, ..PlacementOptions::default() });
    let options = LowerOptions::new(targets);
    let mut schedule = lower(graph, &placement.devices, &options).unwrap();
    insert_transfers(&mut schedule);
    schedule
}

fn load_within(graph: &Graph, devices: &[Arc<dyn Device>], limits: &Limits) -> Result<Executable, RunError> {
    let schedule = schedule(graph, devices);
    let plan = plan_memory(&schedule, &graph.typical_sizes(&[]));
    // SAFETY: the schedule is lowered from a graph that a builder verified.
    unsafe { Executable::load(Arc::new(schedule), plan, devices, limits) }
}

fn load(graph: &Graph, others: &[SoftDevice]) -> Executable {
    load_within(graph, &devices(others), &Limits::default()).unwrap()
}

fn named<'a>(graph: &'a Graph, inputs: &'a [Tensor]) -> Vec<(&'a str, TensorRef<'a>)> {
    graph.signature().zip(inputs).map(|(input, tensor)| (input.name.as_str(), tensor.as_ref())).collect()
}

fn run(executable: &Executable, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
    executable.run(&named(graph, inputs), &mut [], &RunOptions::default())
}

/// Random inputs, with the symbol `n` at this size.
fn inputs(graph: &Graph, n: i64) -> Vec<Tensor> {
    sample_inputs(graph, &graph.typical_sizes(&[("n".into(), n)]), n as u64, Values::Plain).unwrap()
}

#[track_caller]
fn assert_agrees(executable: &Executable, graph: &Graph, inputs: &[Tensor]) {
    let (actual, expected) =
        (run(executable, graph, inputs).unwrap(), interpret::run(graph, inputs).unwrap().outputs);
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(&expected) {
        let comparison = compare_tensors(actual, expected, Tolerance::of(expected.dtype()));
        assert!(comparison.agrees(), "{comparison}\n{}", executable.schedule());
    }
}

/// The host alone, a soft device, and two that each lack some ops; and a real GPU if there is one.
fn machines() -> Vec<Vec<Arc<dyn Device>>> {
    let split = [soft(1 << 30, &["tanh", "matmul", "add"]), soft(1 << 30, &["tanh"])];
    vec![devices(&[]), devices(&[soft(1 << 30, &[])]), devices(&split)]
}

/// Compares with the interpreter on each machine, for each of `cases` in turn.
#[track_caller]
fn check_on(graph: &Graph, cases: &[Vec<Tensor>]) {
    for devices in machines() {
        let executable = load_within(graph, &devices, &Limits::default()).unwrap();
        cases.iter().for_each(|inputs| assert_agrees(&executable, graph, inputs));
    }
}

/// [`check_on`] random inputs, with `n` growing, shrinking and empty.
#[track_caller]
fn check(program: impl for<'g> FnOnce(&'g Builder) -> Vec<Expr<'g>>) {
    let graph = graph(program);
    check_on(&graph, &[5, 67, 0, 1, 5].map(|n| inputs(&graph, n)));
}
