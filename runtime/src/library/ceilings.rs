//! Measures what this machine can do at best, so that a kernel's speed can be judged.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::simd::{Routine, Simd};
use super::{Library, LibraryError};
use crate::pool::Pages;

/// The best rates that the pool's threads reached together.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// f32 operations a second, a multiply-add counting as two.
    pub flops_per_second: f64,
    /// Bytes read from main memory a second.
    pub bytes_per_second: f64,
}

/// Long enough for the clock to rise, and for the threads to settle on cores of their own.
const TRIAL: Duration = Duration::from_millis(150);
/// Independent chains of multiply-adds: enough to hide their latency on four pipes.
const CHAINS: usize = 12;

impl Library {
    /// Measures the ceilings. It takes about 0.4 s and, for that time, 256 MiB.
    pub fn ceilings(&self) -> Result<Ceilings, LibraryError> {
        const TURNS: usize = 10_000;
        const CHUNK_BYTES: usize = 1 << 20;
        const CHUNKS: usize = 256;
        let tasks = 4 * self.pool.threads();
        // SAFETY: the routine has no pointers.
        let arithmetic = self.best_seconds(tasks, &|_| unsafe { self.machine.run(&Spin(TURNS)) });

        let bytes = CHUNKS * CHUNK_BYTES;
        let mut pages = Pages::zeroed(bytes).map_err(|source| LibraryError::Memory { bytes, source })?;
        // Untouched, they would all be one page of zeros, in cache.
        pages.bytes_mut().fill(0x3c);
        let reading = self.best_seconds(CHUNKS, &|chunk| {
            let data = pages.as_ptr().wrapping_add(chunk * CHUNK_BYTES).cast();
            // SAFETY: the chunk is within the pages.
            unsafe { self.machine.run(&Read { data, len: CHUNK_BYTES / 4 }) }
        });
        let flops = 2 * tasks * TURNS * CHAINS * self.machine.lanes();
        Ok(Ceilings { flops_per_second: flops as f64 / arithmetic, bytes_per_second: bytes as f64 / reading })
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

/// So many turns of multiply-adds on registers.
struct Spin(usize);

impl Routine for Spin {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: only registers are used.
        unsafe {
            let (half, mut chains) = (S::splat(black_box(0.5)), black_box([S::splat(1.0); CHAINS]));
            for _ in 0..self.0 {
                for chain in &mut chains {
                    *chain = S::mul_add(*chain, half, half);
                }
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
