//! Times the CPU library on the shapes of real models, as a share of this machine's ceilings.
//!
//! `cargo bench -p tensmith-runtime --bench library -- [FILTER] [THREADS]`
//!
//! Weights are cold, as in a model: each call takes the next of more copies than any cache holds.

use std::sync::Arc;
use std::time::Instant;

use tensmith_ir::DType;
use tensmith_runtime::library::*;
use tensmith_runtime::pool::Pool;

const COLD_BYTES: usize = 96 << 20;

const MATMULS: &[(&str, DType, [usize; 3])] = &[
    ("bert qkv", DType::F32, [128, 768, 2304]),
    ("bert out", DType::F32, [128, 768, 768]),
    ("bert down", DType::F32, [128, 3072, 768]),
    ("minilm 16 up", DType::F32, [16, 384, 1536]),
    ("minilm 16 out", DType::F32, [16, 384, 384]),
    ("minilm 1024 up", DType::F32, [1024, 384, 1536]),
    ("minilm 1024 down", DType::F32, [1024, 1536, 384]),
    ("smollm2 up", DType::F32, [64, 576, 3072]),
    ("vit up", DType::F32, [197, 768, 3072]),
    ("resnet expand", DType::F32, [3136, 64, 256]),
    ("resnet reduce", DType::F32, [49, 2048, 512]),
    ("decode", DType::F32, [1, 576, 3072]),
    ("decode", DType::F16, [1, 576, 3072]),
];

struct Bench {
    library: Library,
    ceilings: Ceilings,
    filter: String,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let filter = args.next().unwrap_or_default();
    let threads = args.next().map_or(Ok(Pool::default_threads()), |arg| arg.parse())?;
    let (isa, pool) = (host_isa()?, Arc::new(Pool::new(threads)?));
    let library = Library::new(isa, pool)?;
    let ceilings = library.ceilings()?;
    let (gflops, gbytes) = (ceilings.flops_per_second / 1e9, ceilings.bytes_per_second / 1e9);
    println!("{isa:?} on {threads} threads: {gflops:.0} GFLOP/s, {gbytes:.1} GB/s");
    let bench = Bench { library, ceilings, filter };
    for &(name, dtype, mkn) in MATMULS {
        bench.matmul(&format!("matmul {name} {dtype} {mkn:?}"), dtype, mkn)?;
    }
    Ok(())
}

/// Words that are small, normal numbers in every float dtype.
fn filled(len: usize) -> Vec<u32> {
    (0..len as u32).map(|i| 0x3c00_3c00 | i.wrapping_mul(0x9e37_79b9) & 0x80ff_80ff).collect()
}

/// Runs `call` with an epilogue that adds to a `[rows, cols]` result, as a residual would.
fn with_epilogue(rows: usize, cols: usize, call: impl FnOnce(Destination<'_>)) {
    let mut result = vec![0f32; rows * cols];
    let address = result.as_mut_ptr().expose_provenance();
    let run = |block: &Block, _: &mut [u8]| {
        for (index, row) in block.rows.clone().enumerate() {
            let to = std::ptr::with_exposed_provenance_mut::<f32>(address);
            // SAFETY: the block is within the tile and the result, and no other thread has it.
            let (from, to) = unsafe {
                let from = block.tile.cast::<f32>().add(index * block.tile_row_stride);
                let (to, len) = (to.add(row * cols + block.cols.start), block.cols.len());
                (std::slice::from_raw_parts(from, len), std::slice::from_raw_parts_mut(to, len))
            };
            to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
        }
    };
    call(Destination::Epilogue { scratch_bytes: 0, run: &run });
}

impl Bench {
    fn matmul(&self, name: &str, dtype: DType, [m, k, n]: [usize; 3]) -> Result<(), LibraryError> {
        if !name.contains(&self.filter) {
            return Ok(());
        }
        let (a, b) = (filled(m * k), filled(k * n));
        let a = Matrix::row_major(a.as_ptr().cast(), DType::F32, k);
        let b = Matrix::row_major(b.as_ptr().cast(), dtype, k).transposed();
        let bytes = k * n * dtype.size_bytes();
        // SAFETY: `b` has `k * n` elements.
        let copies = (0..COLD_BYTES.div_ceil(bytes)).map(|_| unsafe { self.library.pack(b, &[], k, n) });
        let copies = copies.collect::<Result<Vec<_>, _>>()?;
        with_epilogue(m, n, |out| {
            self.report(name, m * k * n, bytes, |run| {
                let b = Rhs::Packed(&copies[run % copies.len()]);
                // SAFETY: `a` has `m * k` elements.
                unsafe { self.library.matmul(&Matmul { batch: &[], m, k, n, a, b, out }) }
            })
        });
        Ok(())
    }

    /// Prints the median time of `call`, and its share of both ceilings.
    fn report(&self, name: &str, multiply_adds: usize, weight_bytes: usize, call: impl Fn(usize)) {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 5 || start.elapsed().as_secs_f64() < 0.1 {
            let start = Instant::now();
            call(times.len());
            times.push(start.elapsed().as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 2];
        let arithmetic = 200.0 * multiply_adds as f64 / seconds / self.ceilings.flops_per_second;
        let memory = 100.0 * weight_bytes as f64 / seconds / self.ceilings.bytes_per_second;
        println!(
            "{name:56} {:9.1} us {arithmetic:6.1}% of FMA peak {memory:4.0}% of bandwidth",
            seconds * 1e6
        );
    }
}
