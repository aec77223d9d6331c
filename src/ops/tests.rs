use tensmith_ir::registry::{Function, Language};
use tensmith_ir::{BinaryOp, DType};
use tensmith_schedule::Role;
use tensmith_schedule::kernel::InstrKind;

use super::*;

fn addition() -> OpCase {
    OpCase::all().into_iter().find(|case| case.op() == "add" && case.dtype() == DType::I16).unwrap()
}

fn subtracts(schedule: &mut Schedule) {
    for instruction in schedule.kernels.iter_mut().flat_map(|kernel| &mut kernel.body) {
        if let InstrKind::Binary(op, ..) = &mut instruction.kind {
            *op = BinaryOp::Sub;
        }
    }
}

/// Stores every element twice, the second time one place further on, so the last lands on a guard.
fn overruns(schedule: &mut Schedule) {
    for kernel in &mut schedule.kernels {
        let mut stray = kernel.stores[0].clone();
        stray.address.affine.offset = stray.address.affine.offset + 1;
        kernel.stores.insert(0, stray);
    }
}

type Fault = fn(&mut Schedule);

#[test]
fn planted_faults_are_caught() {
    let cases: [(Device, Fault, &str); 4] = [
        (Device::cpu(), subtracts, "but should be"),
        (Device::soft(), subtracts, "but should be"),
        (Device::cpu(), overruns, "it wrote beside the output"),
        (Device::soft(), overruns, "out of bounds"),
    ];
    for (device, fault, symptom) in cases {
        let verdict = addition().test_altered(&device, &fault).unwrap();
        assert!(matches!(&verdict, Verdict::Failed(seen) if seen.contains(symptom)), "{device}: {verdict:?}");
    }
}

#[test]
fn planted_faults_are_caught_on_cuda() {
    use std::io::Write;

    let cases: [(Fault, &str); 2] = [(subtracts, "but should be"), (overruns, "a step wrote byte")];
    for (fault, symptom) in cases {
        let Ok(verdict) = addition().test_altered(&Device::cuda(0), &fault) else {
            return writeln!(
                std::io::stderr(),
                "skipped planted_faults_are_caught_on_cuda, which needs cuda"
            )
            .unwrap();
        };
        assert!(matches!(&verdict, Verdict::Failed(seen) if seen.contains(symptom)), "{verdict:?}");
    }
}

#[test]
fn an_overrun_in_the_workspace_is_caught() {
    let padded = OpCase::all()
        .into_iter()
        .find(|case| case.to_string().ends_with("kernel 2, stride 1, padding 1"))
        .unwrap();
    let overruns_the_workspace = |schedule: &mut Schedule| {
        let launches = schedule.steps.iter().filter_map(|step| step.action.launch());
        let is_inner = |launch: &&tensmith_schedule::Launch| {
            let written = launch.buffers[schedule.kernels[launch.kernel.0].stores[0].address.buffer];
            schedule.buffers[written.0].role == Role::Workspace
        };
        let kernel = { launches }.find(is_inner).unwrap().kernel;
        let mut stray = schedule.kernels[kernel.0].stores[0].clone();
        stray.address.affine.offset = stray.address.affine.offset - 100;
        schedule.kernels[kernel.0].stores.insert(0, stray);
    };
    let verdict = padded.test_altered(&Device::cpu(), &overruns_the_workspace).unwrap();
    assert!(matches!(&verdict, Verdict::Failed(seen) if seen.contains("a step wrote byte -")), "{verdict:?}");
}

#[test]
fn every_op_has_a_case() {
    let cases = OpCase::all();
    let graphs: Vec<Graph> = cases
        .iter()
        .filter(|case| matches!(case.dtype(), DType::F32 | DType::U8))
        .map(OpCase::graph)
        .collect();
    let reached: Vec<&str> = graphs.iter().flat_map(Graph::nodes).map(|(_, node)| node.op.name()).collect();
    // These stand for other ops.
    let spellings = ["weight", "windows", "take", "bmm"];
    for function in Function::all(Language::Programs) {
        let is_another_op = function.is_expansion
            || function.spelling.is_some()
            || function.movement().is_some()
            || spellings.contains(&function.name);
        assert!(is_another_op || reached.contains(&function.name), "{}", function.name);
    }
    assert_eq!(cases.iter().filter(|case| case.op().ends_with("_pool")).count(), 216);
}

#[test]
fn what_a_device_lacks_shows_in_the_table() {
    let (device, mut support) = (Device::soft().without_op("exp").without_dtype(DType::F64), Support::new());
    for case in OpCase::all().iter().filter(|case| ["exp", "log", "shl"].contains(&case.op())) {
        support.record(case, &case.claim(&device).unwrap());
    }
    let table = Support::table(&[("small", &Support::from_csv(&support.to_csv()).unwrap())]);
    let rows: Vec<&str> = table.lines().skip(2).collect();
    assert_eq!(
        rows,
        ["| `exp` | floats | none |", "| `log` | floats | partial: not f64 |", "| `shl` | integers | full |"]
    );
}
