//! How a compiled kernel is called.
//!
//! A call runs a *box* of points: a range of *rows* (the parallel loops but the last, flattened in
//! row-major order) by a range of *columns* (the last parallel loop). Each point runs all the serial
//! loops. Invariant: boxes that do not overlap may run at the same time.

use tensmith_ir::Dim;
use tensmith_schedule::Kernel;

/// The arguments of one call. Generated code reads the fields by their offsets.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KernelArgs {
    /// The address of element 0 of each of [`Kernel::buffers`].
    pub buffers: *const *mut u8,
    /// The value of each of [`Kernel::size_arguments`].
    pub sizes: *const i64,
    /// The first row. A kernel with one parallel loop has the single row 0.
    pub row_start: usize,
    /// One past the last row.
    pub row_end: usize,
    /// The first column.
    pub col_start: usize,
    /// One past the last column.
    pub col_end: usize,
    /// For an epilogue, the library's result at `(row_start, col_start)`. Its columns are adjacent.
    pub tile: *const u8,
    /// The distance between rows of `tile`, in elements.
    pub tile_row_stride: usize,
    /// [`CompiledKernel::scratch_bytes`] bytes for this call alone, best aligned to 64.
    pub scratch: *mut u8,
}

/// An index that was outside `-size..size`, or a divisor of 0, for which both of those are 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct FailedCheck {
    /// The check's position in [`Kernel::body`].
    pub instr: usize,
    pub index: i64,
    pub size: i64,
}

/// A number of rows and of columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct BoxShape {
    pub rows: usize,
    pub cols: usize,
}

/// Generated code gives 0, or fills in the [`FailedCheck`] and gives 1.
pub(crate) type Entry = unsafe extern "C" fn(*const KernelArgs, *mut FailedCheck) -> u32;

/// The machine code of one kernel. It lives as long as its [`crate::Module`].
#[derive(Debug)]
pub struct CompiledKernel {
    entry: Entry,
    serial: Vec<Extent>,
    needs: Needs,
}

/// Rows in scratch memory are padded to a multiple of this many elements, which keeps them aligned.
pub(crate) const SCRATCH_STEP_MULTIPLE: u64 = 64;

/// What a caller has to know of the way in which a kernel was compiled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    /// Scratch memory is this much, and `scratch_bytes_per_step` for each point of the serial loops.
    pub scratch_bytes: usize,
    pub scratch_bytes_per_step: usize,
    pub work: u64,
    pub grain: BoxShape,
}

#[derive(Clone, Copy, Debug)]
enum Extent {
    Known(i64),
    Argument(usize),
}

impl CompiledKernel {
    pub(crate) fn new(entry: Entry, kernel: &Kernel, needs: Needs) -> CompiledKernel {
        let sizes = kernel.size_arguments();
        let extent = |dim: &Dim| match sizes.iter().position(|size| size == dim) {
            Some(position) => Extent::Argument(position),
            None => Extent::Known(dim.as_const().unwrap_or(0)),
        };
        CompiledKernel { entry, serial: kernel.serial.iter().map(extent).collect(), needs }
    }

    /// Runs a box, which may be empty. After an error, part of the box may have been written.
    ///
    /// # Safety
    ///
    /// The box lies inside the parallel loops, and the fields of `args` are what they say they are.
    /// Every element that the kernel addresses for the box is valid, and no other thread touches
    /// one that it stores to. `sizes`, `tile` and `scratch` may dangle if the kernel needs none.
    #[inline]
    pub unsafe fn call(&self, args: &KernelArgs) -> Result<(), FailedCheck> {
        let mut fault = FailedCheck::default();
        // SAFETY: `entry` was compiled with this signature, and the module that lends out `self` keeps
        // it mapped. It touches only the memory for which the caller vouches.
        let status = unsafe { (self.entry)(args, &raw mut fault) };
        if status == 0 { Ok(()) } else { Err(fault) }
    }

    /// How much scratch memory one call needs, whatever its box. It is often 0.
    pub fn scratch_bytes(&self, sizes: &[i64]) -> usize {
        let steps =
            self.serial_steps(sizes).saturating_add(SCRATCH_STEP_MULTIPLE - 1) & !(SCRATCH_STEP_MULTIPLE - 1);
        (steps as usize)
            .saturating_mul(self.needs.scratch_bytes_per_step)
            .saturating_add(self.needs.scratch_bytes)
    }

    /// The rough cost of one point with its serial loops, in simple operations on one element.
    /// A core does some tens of those in a nanosecond.
    pub fn work_per_point(&self, sizes: &[i64]) -> u64 {
        self.serial_steps(sizes).max(1).saturating_mul(self.needs.work)
    }

    fn serial_steps(&self, sizes: &[i64]) -> u64 {
        let extent = |extent: &Extent| match *extent {
            Extent::Known(value) => value as u64,
            Extent::Argument(position) => sizes[position] as u64,
        };
        self.serial.iter().map(extent).fold(1, u64::saturating_mul)
    }

    /// Boxes run fastest if their sides are multiples of these.
    pub fn grain(&self) -> BoxShape {
        self.needs.grain
    }
}
