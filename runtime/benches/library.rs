//! Times the CPU library on the shapes of real models, as a share of this machine's ceilings.
//!
//! `cargo bench -p tensmith-runtime --bench library -- [FILTER] [THREADS]`
//!
//! Weights are cold, as in a model: each call takes the next of more copies than any cache holds.

use std::sync::Arc;
use std::time::Instant;

use memmap2::MmapMut;
use tensmith_ir::DType;
use tensmith_runtime::library::*;
use tensmith_runtime::pool::Pool;

const COLD_BYTES: usize = 64 << 20;

/// What weights are stored as.
#[derive(Clone, Copy, Debug)]
enum Stored {
    Plain(DType),
    Blocks(BlockFormat),
    /// Row-major f32 that is not packed beforehand.
    Unpacked,
}

const F32: Stored = Stored::Plain(DType::F32);

/// `[m, k, n]`.
const MATMULS: &[(&str, Stored, [usize; 3])] = &[
    ("bert", F32, [128, 768, 2304]),
    ("bert", F32, [128, 768, 768]),
    ("bert", F32, [128, 3072, 768]),
    ("minilm", F32, [16, 384, 1536]),
    ("minilm", F32, [16, 384, 384]),
    ("minilm", F32, [16, 1536, 384]),
    ("minilm", F32, [1024, 384, 1536]),
    ("minilm", F32, [1024, 1536, 384]),
    ("minilm", Stored::Plain(DType::I8), [1024, 384, 1536]),
    ("smollm2", F32, [64, 576, 3072]),
    ("vit", F32, [197, 768, 3072]),
    ("square", Stored::Unpacked, [1024, 1024, 1024]),
    ("bert", Stored::Unpacked, [128, 768, 2304]),
    ("small", Stored::Unpacked, [160, 64, 512]),
    ("decode", F32, [1, 576, 3072]),
    ("decode", Stored::Plain(DType::F16), [1, 576, 3072]),
    ("decode", Stored::Blocks(BlockFormat::Q8_0), [1, 576, 3072]),
    ("decode", Stored::Blocks(BlockFormat::Q4_0), [1, 576, 3072]),
    ("prefill", Stored::Plain(DType::F16), [128, 576, 3072]),
    ("prefill", Stored::Blocks(BlockFormat::Q4_0), [128, 576, 3072]),
];

/// `[heads, lq, lk, d]`.
const ATTENTIONS: &[(&str, [usize; 4])] = &[
    ("bert", [12, 128, 128, 64]),
    ("minilm", [12, 16, 16, 32]),
    ("minilm", [96, 128, 128, 32]),
    ("vit", [12, 197, 197, 64]),
    ("whisper", [6, 1500, 1500, 64]),
    ("decode", [9, 1, 512, 64]),
];

/// `[side, channels, out_channels, taps, stride, groups]`.
const CONVOLUTIONS: &[(&str, [usize; 6])] = &[
    ("resnet", [224, 3, 64, 7, 2, 1]),
    ("resnet", [56, 64, 256, 1, 1, 1]),
    ("resnet", [56, 256, 64, 1, 1, 1]),
    ("resnet", [14, 256, 1024, 1, 1, 1]),
    ("resnet", [7, 2048, 512, 1, 1, 1]),
    ("resnet", [56, 256, 512, 1, 2, 1]),
    ("resnet", [56, 128, 128, 3, 2, 1]),
    ("resnet", [14, 512, 512, 3, 2, 1]),
    ("resnet", [56, 64, 64, 3, 1, 1]),
    ("resnet", [28, 128, 128, 3, 1, 1]),
    ("resnet", [14, 256, 256, 3, 1, 1]),
    ("resnet", [7, 512, 512, 3, 1, 1]),
    ("mobile", [112, 16, 96, 1, 1, 1]),
    ("mobile", [112, 32, 32, 3, 1, 32]),
    ("mobile", [14, 384, 384, 3, 1, 384]),
];

struct Bench {
    library: Library,
    ceilings: Ceilings,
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
    let bench = Bench { library, ceilings };
    let chosen = |name: String| Some(name).filter(|name| name.contains(&filter));
    chosen("pool, 1000 empty regions".to_owned()).inspect(|name| {
        let pool = bench.library.pool();
        bench.report(name, 0, 0, |_| (0..1000).for_each(|_| pool.for_each(threads, 0, |_, _| {})));
    });
    for &(model, stored, sizes) in MATMULS {
        chosen(format!("matmul {model} {sizes:?} {stored:?}"))
            .map_or(Ok(()), |name| bench.matmul(&name, stored, sizes))?;
    }
    for &(model, sizes) in ATTENTIONS {
        chosen(format!("attention {model} {sizes:?}")).inspect(|name| bench.attention(name, sizes));
    }
    for &(model, sizes) in CONVOLUTIONS {
        chosen(format!("convolution {model} {sizes:?}"))
            .map_or(Ok(()), |name| bench.convolution(&name, sizes))?;
    }
    Ok(())
}

/// More copies of some weights than any cache holds.
fn cold<T>(
    size_bytes: fn(&T) -> usize,
    pack: impl Fn() -> Result<T, LibraryError>,
) -> Result<Vec<T>, LibraryError> {
    let count = COLD_BYTES.div_ceil(size_bytes(&pack()?)).min(1000);
    (0..count).map(|_| pack()).collect()
}

/// Aligned words that are small, normal numbers in every float dtype, and narrow pairs as bytes.
fn filled(len: usize) -> MmapMut {
    let mut pages = MmapMut::map_anon(4 * len).expect("memory for an operand");
    for (word, i) in bytemuck::cast_slice_mut::<u8, u32>(&mut pages).iter_mut().zip(0u32..) {
        *word = 0x3c00_3c00 | i.wrapping_mul(0x9e37_79b9) & 0x801f_801f;
    }
    pages
}

/// Runs `call` with an epilogue that adds to a `[rows, cols]` result, as a residual would.
fn with_epilogue(rows: usize, cols: usize, call: impl FnOnce(Destination<'_>)) {
    let mut result = filled(rows * cols);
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
    call(Destination::Epilogue { scratch_bytes: 0, target: None, run: &run });
}

impl Bench {
    fn matmul(&self, name: &str, stored: Stored, [m, k, n]: [usize; 3]) -> Result<(), LibraryError> {
        let (a, b) = (filled(m * k), filled(k * n));
        let a_dtype = if let Stored::Plain(DType::I8) = stored { DType::U8 } else { DType::F32 };
        let a = Matrix::row_major(a.as_ptr(), a_dtype, k);
        let copies = match stored {
            Stored::Plain(dtype) => {
                let b = Matrix::row_major(b.as_ptr(), dtype, k).transposed();
                // SAFETY: `b` has `k * n` elements.
                cold(PackedWeights::size_bytes, || unsafe {
                    self.library.pack(b, &[], k, n, Precision::Full)
                })?
            }
            Stored::Blocks(format) => {
                let blocks = &b[..k * n / 32 * format.block_bytes()];
                cold(PackedWeights::size_bytes, || self.library.pack_quantized(blocks, format, k, n))?
            }
            Stored::Unpacked => Vec::new(),
        };
        let unpacked = Rhs::Strided(Matrix::row_major(b.as_ptr(), DType::F32, n));
        with_epilogue(m, n, |out| {
            self.report(name, m * k * n, copies.first().map_or(0, PackedWeights::size_bytes), |run| {
                let b = copies.get(run % copies.len().max(1)).map_or(unpacked, Rhs::Packed);
                // SAFETY: `a` has `m * k` elements, and `b` has `k * n`.
                unsafe { self.library.matmul(&Matmul { batch: &[], m, k, n, a, b, out }) }
            })
        });
        Ok(())
    }

    fn attention(&self, name: &str, [heads, lq, lk, d]: [usize; 4]) {
        let [q, k, v] = [heads * lq * d, heads * lk * d, heads * lk * d].map(filled);
        let mut out = filled(heads * lq * d);
        let [q, k, v] = [&q, &k, &v].map(|data| Matrix::row_major(data.as_ptr(), DType::F32, heads * d));
        let head = d as isize;
        let call = Attention {
            batch: &[BatchAxis { size: heads, strides: [head, head, head, 0, 0, head] }],
            lq,
            lk,
            d,
            dv: d,
            q,
            k,
            v,
            scale: 0.125,
            score: None,
            first_key: KeyBound::Open,
            end_key: KeyBound::Open,
            nan_rows: NanRows::Zero,
            out: Destination::Memory {
                data: out.as_mut_ptr(),
                row_stride: (heads * d) as isize,
                col_stride: 1,
            },
        };
        let attend = if lq == 1 { Library::attend_by_query } else { Library::attend_in_blocks };
        // SAFETY: the operands were made with these sizes and strides.
        self.report(name, 2 * heads * lq * lk * d, 0, |_| unsafe { attend(&self.library, &call) });
    }

    /// Counts the arithmetic of direct convolution, so Winograd's method can pass the peak.
    fn convolution(&self, name: &str, sizes: [usize; 6]) -> Result<(), LibraryError> {
        let [input, channels, out_channels, taps, stride, groups] = sizes;
        let (output, depth) = (input / stride, taps * taps * channels / groups);
        let axes = [ConvAxis { input, output, taps, stride, dilation: 1, pad_before: taps / 2 }; 2];
        let shape = ConvShape { images: 1, axes: &axes, channels, out_channels, groups };
        let (x, w) = (filled(input * input * channels), filled(out_channels * depth));
        let first_tap =
            Matrix { col_stride: (taps * taps) as isize, ..Matrix::row_major(w.as_ptr(), DType::F32, depth) };
        let source = FilterSource { first_tap, tap_strides: [taps as isize, 1, 0] };
        let method = match (groups, taps, stride) {
            (2.., ..) => ConvMethod::Depthwise,
            // Small images have too few large tiles.
            (_, 3, 1) => ConvMethod::Winograd { tile: if input < 14 { 2 } else { 4 } },
            _ => ConvMethod::Direct(Precision::Full),
        };
        // SAFETY: `w` has these sizes and strides.
        let copies =
            cold(PackedFilter::size_bytes, || unsafe { self.library.pack_filter(&shape, source, method) })?;
        let (rows, name) = (output * output, format!("{name} {}", copies[0].method()));
        with_epilogue(rows, out_channels, |out| {
            self.report(&name, rows * depth * out_channels, copies[0].size_bytes(), |run| {
                let (x, filter) = (x.as_ptr(), Filter::Packed(&copies[run % copies.len()]));
                // SAFETY: `x` has these sizes.
                unsafe {
                    self.library.convolution(&Convolution { shape, x, x_dtype: DType::F32, filter, out })
                }
            })
        });
        Ok(())
    }

    /// Prints the lower quartile of the times of `call`, and its share of both ceilings.
    fn report(&self, name: &str, multiply_adds: usize, weight_bytes: usize, call: impl Fn(usize)) {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 5 || start.elapsed().as_secs_f64() < 0.06 {
            let start = Instant::now();
            call(times.len());
            times.push(start.elapsed().as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        let seconds = times[times.len() / 4];
        let arithmetic = 200.0 * multiply_adds as f64 / seconds / self.ceilings.flops_per_second;
        let memory = 100.0 * weight_bytes as f64 / seconds / self.ceilings.bytes_per_second;
        println!(
            "{name:60} {:9.1} us {arithmetic:6.1}% of FMA peak {memory:4.0}% of bandwidth",
            seconds * 1e6
        );
    }
}
