//! The soft device is as strict as a GPU, and its memory is what the plan says.

use tensmith_ir::DType::F32;
use tensmith_runtime::DeviceError;
use tensmith_runtime::device::{Contents, DeviceSlice, Direction};
use tensmith_schedule::Action;

use super::memory::layer;
use super::*;

#[test]
fn the_high_water_mark_is_the_planned_size_and_one_byte_less_does_not_fit() {
    let graph = layer();
    for n in [1, 33] {
        let pair = [soft(1 << 20, &["attention"]), soft(1 << 30, &[])];
        let executable = load(&graph, &pair);
        assert_agrees(&executable, &graph, &inputs(&graph, n));
        let planned = executable.plan().footprint(&graph.typical_sizes(&[("n".into(), n)])).unwrap();
        let planned = [planned[1].total(), planned[2].total()];
        assert_eq!(pair.each_ref().map(SoftDevice::high_water_bytes), planned);

        let exact = load(&graph, &[soft(planned[0], &["attention"]), soft(planned[1], &[])]);
        assert_agrees(&exact, &graph, &inputs(&graph, n));
        let short = load(&graph, &[soft(planned[0], &["attention"]), soft(planned[1] - 1, &[])]);
        let (needed, limit) = (planned[1], planned[1] - 1);
        let free = limit - short.plan().residents[2].weights_bytes;
        let expected = RunError::OverLimit { device: "soft".into(), needed, limit, free };
        assert_eq!(run(&short, &graph, &inputs(&graph, n)), Err(expected));
    }
}

#[test]
fn weights_are_uploaded_once_and_what_they_were_made_from_is_freed() {
    let graph = graph(|g| vec![g.input("x", F32, [1, 64]).matmul(weight(g, F32, &[64, 64]).exp())]);
    let device = soft(1 << 20, &[]);
    let executable = load(&graph, std::slice::from_ref(&device));
    assert_eq!([device.used_bytes(), device.high_water_bytes()], [16384, 32768]);
    assert_eq!(executable.plan().residents[1].preparation_bytes, 32768);
    let expected = "\
prepare:
  soft: b4 = copy(b1)
  soft: b2 = kernel0(b4) over [4096]  # exp
steps:
  soft: b5 = copy(b0)
  soft: b6 = matmul(b5[1, 64], b2[64, 64]) by library  # matmul
  soft: b3 = copy(b6)
";
    assert!(executable.schedule().to_string().ends_with(expected), "{}", executable.schedule());
}

#[test]
fn memory_is_bounded_aligned_poisoned_and_checked() {
    let device = soft(1024, &[]);
    let (first, second) = (
        device.allocate(300, Contents::Unspecified).unwrap(),
        device.allocate(300, Contents::Zeros).unwrap(),
    );
    assert_eq!([first.slice().address % 256, second.slice().address % 256], [0, 0]);
    let full = DeviceError::OutOfMemory { device: "soft".into(), needed: 256, free: 0 };
    assert_eq!(device.allocate(1, Contents::Zeros).err(), Some(full));

    let (mut queue, mut bytes) = (device.queue().unwrap(), [1, 2, 3, 4u8]);
    let (host, a, b) = (DeviceSlice::of_host_mut(&mut bytes), first.slice(), second.slice());
    // SAFETY: `bytes` outlives the copies, and the device checks its own side.
    let mut copy = |from, to, direction| unsafe { queue.copy(from, to, direction) };
    copy(host.part(0, 1), a.part(299, 1), Direction::HostToDevice).unwrap();
    copy(a.part(298, 2), b.part(1, 2), Direction::WithinDevice).unwrap();
    copy(b.part(0, 4), host, Direction::DeviceToHost).unwrap();
    drop(second);
    for stray in [a.part(297, 4), b.part(0, 4), host] {
        assert!(matches!(copy(stray, host, Direction::DeviceToHost), Err(DeviceError::OutOfBounds { .. })));
    }
    assert_eq!(bytes, [0, 0xff, 1, 0]);
    assert!(device.allocate(512, Contents::Zeros).is_ok());
}

#[test]
fn a_planted_overrun_and_an_unwritten_output_both_show() {
    let graph = graph(|g| vec![g.input("x", F32, [10]).exp()]);
    let run_damaged = |damage: fn(&mut Schedule)| {
        let devices = devices(&[soft(1 << 20, &[])]);
        let mut schedule = schedule(&graph, &devices);
        damage(&mut schedule);
        let plan = plan_memory(&schedule, &graph.typical_sizes(&[]));
        // SAFETY: the damage is on a soft device, which checks each step's accesses before it runs the step.
        let executable = unsafe { Executable::load(Arc::new(schedule), plan, &devices, &Limits::default()) }?;
        run(&executable, &graph, &inputs(&graph, 1))
    };
    let overrun =
        run_damaged(|schedule| schedule.kernels[0].parallel[0] = 11.into()).unwrap_err().to_string();
    assert!(overrun.contains("out of bounds: step 1 reaches byte 43"), "{overrun}");
    let short = run_damaged(|schedule| schedule.kernels[0].parallel[0] = 9.into()).unwrap();
    assert_eq!([8, 9].map(|at| short[0].at(at).to_f64().is_nan()), [false, true]);
    let uncopied = run_damaged(|schedule| {
        let Action::Kernel(launch) = &mut schedule.steps[1].action else {
            panic!("the kernel follows the upload")
        };
        launch.buffers[0] = schedule.inputs[0].1;
    });
    assert!(uncopied.unwrap_err().to_string().contains("is not on the device"));
}
