//! Measures what this machine can do at best, so that a kernel's speed can be judged.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::simd::{Routine, Simd, unrolled};
use super::strip::{Format, Weight};
use super::{Library, LibraryError};
use crate::pool::Pages;

/// The best rates that the pool's threads reached together.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// f32 operations a second, a multiply-add counting as two.
    pub flops_per_second: f64,
    /// The same for 8-bit integers, with the fastest instructions that a matmul may use.
    pub byte_operations_per_second: f64,
    /// Bytes read from main memory a second.
    pub bytes_per_second: f64,
}

/// Long enough for the clock to rise, and for the threads to settle on cores of their own.
const TRIAL: Duration = Duration::from_millis(150);
/// Independent chains of multiply-adds: enough to hide their latency on four pipes.
const CHAINS: usize = 12;

impl Library {
    /// Measures the ceilings. It takes about 0.5 s and, for that time, 256 MiB.
    pub fn ceilings(&self) -> Result<Ceilings, LibraryError> {
        const TURNS: usize = 10_000;
        const CHUNK_BYTES: usize = 1 << 20;
        const CHUNKS: usize = 256;
        let tasks = 4 * self.pool.threads();
        let rate = |format: Format| {
            // SAFETY: the routine has no pointers, and the format is one that this machine multiplies.
            let seconds = self.best_seconds(tasks, &|_| unsafe { self.machine.run(&Spin(TURNS, format)) });
            (2 * tasks * TURNS * CHAINS * self.machine.lanes() * format.depth_per_step()) as f64 / seconds
        };
        let [flops_per_second, byte_operations_per_second] =
            [Format::F32, self.machine.fastest_byte_format()].map(rate);

        let bytes = CHUNKS * CHUNK_BYTES;
        let mut pages = Pages::zeroed(bytes).map_err(|source| LibraryError::Memory { bytes, source })?;
        // Untouched, they would all be one page of zeros, in cache.
        pages.bytes_mut().fill(0x3c);
        let reading = self.best_seconds(CHUNKS, &|chunk| {
            let data = pages.as_ptr().wrapping_add(chunk * CHUNK_BYTES).cast();
            // SAFETY: the chunk is within the pages.
            unsafe { self.machine.run(&Read { data, len: CHUNK_BYTES / 4 }) }
        });
        Ok(Ceilings {
            flops_per_second,
            byte_operations_per_second,
            bytes_per_second: bytes as f64 / reading,
        })
    }

    fn best_seconds(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> f64 {
        let start = Instant::now();
        let round = |_| {
            let start = Instant::now();
            self.pool.for_each(tasks, 0, |index, _| task(index));
            start.elapsed().as_secs_f64()
        };
        (0..)
            .take_while(|&round| round < 3 || start.elapsed() < TRIAL)
            .map(round)
            .fold(f64::INFINITY, f64::min)
    }
}

/// So many turns of multiply-adds on registers, as for weights of this format.
struct Spin(usize, Format);

impl Routine for Spin {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the caller names a format that the machine multiplies.
        unsafe {
            match self.1 {
                Format::Pairs => self.turns::<S, [i8; 2]>(),
                Format::Quads => self.turns::<S, [i8; 4]>(),
                Format::NarrowQuads => self.turns::<S, [[i8; 2]; 2]>(),
                _ => self.turns::<S, f32>(),
            }
        }
    }
}

impl Spin {
    #[inline(always)]
    unsafe fn turns<S: Simd, W: Weight>(&self) {
        // SAFETY: only registers are used.
        unsafe {
            let (small, mut chains) = (S::splat(black_box(1e-6)), black_box([S::splat(1.0); CHAINS]));
            for _ in 0..self.0 {
                // Each chain has the next as a factor, so that no product can be hoisted.
                unrolled!(long chain < CHAINS => { chains[chain] = W::mul_add::<S>(chains[(chain + 1) % CHAINS], small, chains[chain]) });
            }
            black_box(chains);
        }
    }
}

/// Reads `len` elements, as four streams at once.
struct Read {
    data: *const f32,
    len: usize,
}

impl Routine for Read {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: each stream stays within its quarter of the elements.
        unsafe {
            let (one, mut sums) = (S::splat(1.0), [S::splat(0.0); 4]);
            for vector in 0..self.len / 4 / S::LANES {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    *sum = S::mul_add(
                        S::load(self.data.add(stream * (self.len / 4) + vector * S::LANES)),
                        one,
                        *sum,
                    );
                }
            }
            black_box(sums);
        }
    }
}
