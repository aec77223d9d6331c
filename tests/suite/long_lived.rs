//! A process that runs out of memory, forks, or compiles without end.

use std::sync::atomic::{AtomicBool, Ordering};

use tensmith::{Device, ErrorKind, Options, Tensor};

use crate::harness::{compile, is_alone, numbers};

const DENSE: &str = "fn main(x: f32[n, 32]) { return y = tanh(x @ weight(f32[32, 8], seed = 1)) }";

fn ones(shape: &[usize]) -> Tensor {
    Tensor::new(shape, &vec![1f32; shape.iter().product()]).unwrap()
}

/// The writable address space of this process.
fn data_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

/// Calls `work` with only `bytes` more of it to be had.
fn with_room<T>(bytes: u64, work: impl FnOnce() -> T) -> T {
    let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes only to this valid `rlimit`.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_DATA, &mut before) }, 0);
    // SAFETY: the call only reads this valid `rlimit`.
    let set = |limit| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
    set(libc::rlimit { rlim_cur: data_bytes() + bytes, ..before });
    let result = work();
    set(before);
    result
}

#[test]
fn running_out_of_memory_is_an_error_of_that_kind() {
    if !is_alone() {
        return;
    }
    let stacking = "fn main(x: f32[n]) {
      last, all: f32[k, n] = loop(i64(100), true, x, carried = 1) (i: i64[], v: f32[n]) {
        return again = true, w = v + 1.0, v
      }
      return all
    }";
    let cases = [
        (stacking, 1 << 18),
        ("fn main(x: f32[n]) { return argsort(x) }", 3 << 20),
        ("fn main(x: f32[n]) { return argsort(reshape(x, [2, -1])) }", 15 << 18),
        ("fn main(x: f32[n]) { return unsqueeze(x, 0) + unsqueeze(x, 1) }", 1 << 13),
    ];
    for (text, len) in cases {
        let program = compile(text, &Options::new().threads(3));
        let large = ones(&[len]);
        let error = with_room(32 << 20, || program.run(&[("x", large.as_ref())])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{text}: {error}");
        assert!(program.verify(&[("x", ones(&[4]).as_ref())]).unwrap().matches(), "{text}");
    }

    let weight = Tensor::zeros(tensmith::DType::F32, &[4096, 4096]).unwrap();
    let model = tensmith::Model::build(|g| {
        g.output("y", g.input("x", tensmith::DType::F32, [2, 4096]).matmul(g.weight("w", weight)));
    });
    let error = with_room(32 << 20, || tensmith::compile(model.unwrap(), &Options::new().threads(1)));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn small_programs_reserve_little() {
    if !is_alone() {
        return;
    }
    let x = ones(&[2000, 32]);
    let start = || {
        let program = compile(DENSE, &Options::new().threads(1));
        program.run(&[("x", x.as_ref())]).unwrap();
        program
    };
    let _first = start();
    let before = data_bytes();
    let programs: Vec<_> = (0..8).map(|_| start()).collect();
    let each = data_bytes().saturating_sub(before) / programs.len() as u64;
    assert!(each < 1 << 20, "{each} bytes for each");
}

#[test]
fn a_child_that_is_forked_amid_runs_and_compilations_can_do_both() {
    if !is_alone() {
        return;
    }
    /// Far more than the child needs, so that only one that hangs is ended.
    const PATIENCE_SECONDS: u32 = 120;
    let x = ones(&[2, 32]);
    let programs =
        [Device::cpu(), Device::soft()].map(|device| compile(DENSE, &Options::new().device(device)));
    let expected = numbers(&programs[0].run(&[("x", x.as_ref())]).unwrap()["y"]);
    let work = || {
        let has_name = tensmith::Dim::named("n").as_symbol().is_some();
        has_name && programs.iter().all(|program| program.run(&[("x", x.as_ref())]).is_ok())
    };
    let is_right = || {
        let outputs = compile(DENSE, &Options::new()).run(&[("x", x.as_ref())]);
        outputs.is_ok_and(|outputs| numbers(&outputs["y"]) == expected)
    };
    let is_over = AtomicBool::new(false);
    let fork = |round: usize| {
        // SAFETY: the child uses only tensmith and the allocator, and leaves by `_exit`.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(PATIENCE_SECONDS);
                libc::_exit((!work() || (round.is_multiple_of(50) && !is_right())).into());
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        }
    };
    let failure = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    assert!(work());
                }
            });
        }
        let failure = (0..150).map(fork).find(|&status| status != 0);
        is_over.store(true, Ordering::Relaxed);
        failure
    });
    assert_eq!(failure, None);
}
