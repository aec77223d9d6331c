//! A warm run into the caller's memory allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use tensmith::{DType, Device, Options, Tensor, TensorRef};

use crate::harness::{compile, is_alone};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller keeps `alloc_zeroed`'s contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LAYER: &str = "fn main(ids: i64[batch, length]) {
  x = layer_norm(take(weight(f32[50, 64], seed = 1), ids))
  heads = permute(reshape(x, [batch, length, 4, 16]), [0, 2, 1, 3])
  mixed = matmul(softmax(matmul(heads, transpose(heads, 2, 3)) * 0.25), heads)
  merged = reshape(permute(mixed, [0, 2, 1, 3]), [batch, length, 64])
  y = gelu(matmul(merged, weight(f32[64, 256], seed = 2)) + weight(f32[256], seed = 3))
  return y, x
}";

fn allocations_of(run: &mut dyn FnMut()) -> usize {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    run();
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

/// So lie the parameters of a PyTorch model whose checkpoint is mapped.
#[test]
fn weights_at_odd_addresses_are_read_where_they_lie() {
    if !is_alone() {
        return;
    }
    for (dtype, rows) in ["f32", "f16", "bf16"].into_iter().flat_map(|dtype| [1, 7, 40].map(|n| (dtype, n))) {
        let text = "fn main(ids: i64[n], table: T[99, 70], w: T[70, 128], bias: T[128]) {
            x = take(table, ids)
            return y = x @ w + bias, logits = x @ transpose(table)
        }";
        let program = compile(&text.replace('T', dtype), &Options::new().threads(1).dim("n", rows));
        let aligned = program.sample_inputs(0).unwrap();
        let aligned = aligned.as_inputs();
        let mut shifted = Vec::new();
        for (_, tensor) in &aligned {
            let mut copy = Tensor::zeros(DType::U8, &[1 + tensor.bytes().len()]).unwrap();
            copy.bytes_mut()[1..].copy_from_slice(tensor.bytes());
            shifted.push(copy);
        }
        let mut inputs = Vec::new();
        for ((name, like), copy) in aligned.iter().zip(&shifted) {
            inputs.push((
                *name,
                TensorRef::from_bytes(like.dtype(), like.shape(), &copy.bytes()[1..]).unwrap(),
            ));
        }

        let (expected, mut actual) = (program.run(&aligned).unwrap(), program.run(&inputs).unwrap());
        assert!(["y", "logits"].iter().all(|&name| actual[name].bytes() == expected[name].bytes()));
        let mut outputs = actual.as_outputs();
        assert_eq!(allocations_of(&mut || program.run_into(&inputs, &mut outputs).unwrap()), 0);
    }
}

#[test]
fn a_warm_run_allocates_nothing() {
    if !is_alone() {
        return;
    }
    for device in [Device::cpu(), Device::soft()] {
        let program =
            compile(LAYER, &Options::new().device(device.clone()).threads(1).typical_dim("batch", 3));
        let tensors = program.sample_inputs(0).unwrap();
        let (inputs, mut instance) = (tensors.as_inputs(), program.instance().unwrap());
        assert!(allocations_of(&mut || drop(instance.run(&inputs).unwrap())) > 0);
        let mut places = program.run(&inputs).unwrap();
        let mut outputs = places.as_outputs();
        for _ in 0..3 {
            assert_eq!(
                allocations_of(&mut || program.run_into(&inputs, &mut outputs).unwrap()),
                0,
                "{device}"
            );
            assert_eq!(
                allocations_of(&mut || instance.run_into(&inputs, &mut outputs).unwrap()),
                0,
                "{device}"
            );
        }
    }
}
