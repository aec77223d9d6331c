//! Launches the generated matmul, which has Hopper's copy engine fetch its factors.

use std::ptr::{from_mut, without_provenance_mut};

use cudarc::driver::sys;
use tensmith_codegen::cuda::TILE;

use super::blas::{Addend, Layout, Problem};
use super::compiler::Module;
use super::driver::Gpu;
use super::queue::Launcher;
use crate::device::DeviceError;

const ELEMENT_BYTES: u64 = 2;
/// Under this, a tile is multiplied sooner than three warps can activate the one before.
const MIN_DEPTH: usize = 192;

fn tiles([count, m, n, _]: [usize; 4]) -> usize {
    count.saturating_mul(m.div_ceil(TILE[0])).saturating_mul(n.div_ceil(TILE[1]))
}

/// Whether the tiles keep most of the GPU busy, so that saving a pass beats the library's choice of tile.
pub(super) fn pays(gpu: &Gpu, sizes @ [count, m, n, k]: [usize; 4]) -> bool {
    let places = tiles(sizes).div_ceil(gpu.multiprocessors as usize) as f64 * f64::from(gpu.multiprocessors);
    gpu.is_hopper()
        && k >= MIN_DEPTH
        && count as f64 * m as f64 * n as f64 >= 0.7 * places * (TILE[0] * TILE[1]) as f64
}

/// Whether the problem is within the limits of the copy engine and of the function's counters.
pub(super) fn takes(problem: &Problem) -> bool {
    let is_aligned = |layout: &Layout| {
        layout.alignment == 16 && layout.pitch % 8 == 0 && layout.pitch.max(layout.stride) < 1 << 39
    };
    [problem.a, problem.b, problem.out].iter().all(is_aligned)
        && problem.sizes.iter().chain([&tiles(problem.sizes)]).all(|&size| size < 1 << 30)
}

/// # Safety
/// As for [`Problem::start`]. The module is the fused function for this problem, which [`takes`] accepts.
pub(super) unsafe fn start(
    module: &Module,
    problem: &Problem,
    [a, b, bias, out]: [u64; 4],
    launcher: &Launcher,
) -> Result<(), DeviceError> {
    let (gpu, [count, m, n, k]) = (launcher.gpu, problem.sizes.map(|size| size as u64));
    let steps = |layout: Layout| u64::from(layout.stride != 0);
    let map = |address: u64, layout: Layout, rows: u64, cols: u64| {
        let (length, lines) = if layout.is_column_major { (rows, cols) } else { (cols, rows) };
        let shape = [length, lines, if layout.stride == 0 { 1 } else { count }];
        let strides = [layout.pitch, if layout.stride == 0 { layout.pitch } else { layout.stride }]
            .map(|stride| stride as u64 * ELEMENT_BYTES);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has the length that a rank of 3 asks for.
        let encoded = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                without_provenance_mut(address as usize),
                shape.as_ptr(),
                strides.as_ptr(),
                [64, 64, 1].as_ptr(),
                [1, 1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        gpu.check("describing a matrix", encoded).map(|()| map)
    };
    let (mut a, mut b) = (map(a, problem.a, m, k)?, map(b, problem.b, k, n)?);
    let bias_step = if let Addend::Matrices(rows) = problem.addend { rows.stride as u64 } else { 0 };
    let mut product = [out, bias, count, m, n, k, steps(problem.a), steps(problem.b), bias_step];
    let mut arguments = [from_mut(&mut a).cast(), from_mut(&mut b).cast(), from_mut(&mut product).cast()];
    let blocks = tiles(problem.sizes).min(gpu.multiprocessors as usize) as u64;
    // SAFETY: these are the parameters in `matmul.cuh`, and the caller vouches for the memory.
    unsafe { module.launch(blocks, &mut arguments, launcher.stream.0) }
}
