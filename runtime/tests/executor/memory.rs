//! What runs allocate, what they keep, and what they refuse.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensmith_ir::DType::F32;
use tensmith_ir::{AttentionSpec, ReducedDim, dims};

use super::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it is the system's allocator, with a counter that itself allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub(super) fn layer() -> Graph {
    graph(|g| {
        let x = g.input("x", F32, dims![1, "n", 32]);
        let q = (x.matmul(weight(g, F32, &[32, 32]) * 0.1) + weight(g, F32, &[32])).gelu();
        let spec = AttentionSpec::new(0.1).causal(true);
        vec![(q.attention(x, x, None, spec) + x).layer_norm(-1, 1e-5).matmul(weight(g, F32, &[32, 8]))]
    })
}

#[test]
fn a_warm_run_into_the_callers_buffers_allocates_nothing_even_with_new_dims() {
    let graph = layer();
    let executable = load(&graph, &[]);
    let counts = [200, 200, 7, 100].map(|n| {
        let (x, mut y) = (inputs(&graph, n).remove(0), Tensor::zeros(F32, &[1, n as usize, 8]).unwrap());
        let before = ALLOCATIONS.get();
        executable.run(&[("x", x.as_ref())], &mut [("y0", y.as_mut())], &RunOptions::default()).unwrap();
        ALLOCATIONS.get() - before
    });
    assert!(counts[0] > 0 && counts[1..] == [0; 3], "{counts:?}");
}

#[test]
fn many_threads_get_right_answers_and_leave_no_more_than_the_cap() {
    let (graph, device) = (layer(), soft(1 << 30, &[]));
    for others in [&[][..], std::slice::from_ref(&device)] {
        let executable =
            load_within(&graph, &devices(others), &Limits { idle_bytes: 20_000, ..Limits::default() })
                .unwrap();
        let weights = device.used_bytes();
        std::thread::scope(|scope| {
            for thread in 0..32 {
                let (executable, graph) = (&executable, &graph);
                scope.spawn(move || {
                    (0..3).for_each(|run| {
                        assert_agrees(executable, graph, &inputs(graph, (thread * 7 + run * 11) % 23))
                    })
                });
            }
        });
        assert!((1..=20_000).contains(&executable.idle_bytes()));
        assert!(device.used_bytes() - weights <= 20_000);
        executable.release_idle();
        assert_eq!(device.used_bytes(), weights);
    }
    assert_eq!(device.used_bytes(), 0);
}

#[test]
fn a_size_that_overflows_or_passes_the_limit_is_refused() {
    let graph = graph(|g| {
        let n = g.input("x", F32, dims!["n", 0]).dim(0);
        let square = (g.iota(n).unsqueeze(1) + g.iota(n)).cast(F32);
        vec![square.matmul(square).max(&[0, 1], ReducedDim::Drop)]
    });
    let limits = Limits { memory_bytes: vec![Some(1 << 20)], ..Limits::default() };
    let (limited, unlimited) = (load_within(&graph, &devices(&[]), &limits).unwrap(), load(&graph, &[]));
    let cases = [
        (&limited, 512, "bytes on cpu, and the limit is 1048576"),
        (&unlimited, 1 << 24, "the limit is"),
        (&unlimited, 1 << 40, "overflows"),
    ];
    for (executable, n, expected) in cases {
        let error = run(executable, &graph, &[Tensor::zeros(F32, &[n, 0]).unwrap()]).unwrap_err().to_string();
        assert!(error.contains(expected) && executable.idle_bytes() == 0, "{error}");
    }
    assert_agrees(&limited, &graph, &inputs(&graph, 9));

    let limits = Limits { memory_bytes: vec![Some(1000)], ..Limits::default() };
    assert!(matches!(
        load_within(&layer(), &devices(&[]), &limits),
        Err(RunError::OverLimit { limit: 1000, .. })
    ));
}
