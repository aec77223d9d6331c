//! What a launch is given: where each buffer lies, and the value of each size.

use rustc_hash::FxHashMap;
use tensmith_ir::{DType, Dim};
use tensmith_schedule::{BufferId, Operand, Schedule};

/// Bytes in some device's address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DeviceSlice {
    pub address: u64,
    pub bytes: u64,
}

impl DeviceSlice {
    /// Host memory that will only be read.
    pub fn of_host(bytes: &[u8]) -> DeviceSlice {
        DeviceSlice { address: bytes.as_ptr().expose_provenance() as u64, bytes: bytes.len() as u64 }
    }

    /// Host memory that may be written.
    pub fn of_host_mut(bytes: &mut [u8]) -> DeviceSlice {
        DeviceSlice { address: bytes.as_mut_ptr().expose_provenance() as u64, bytes: bytes.len() as u64 }
    }

    /// `bytes` bytes from `offset` on.
    pub fn part(self, offset: u64, bytes: u64) -> DeviceSlice {
        DeviceSlice { address: self.address.wrapping_add(offset), bytes }
    }

    /// The address, if the slice is the host's.
    pub(crate) fn host_pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// # Safety
    /// The slice is live host memory, and nothing writes to it during `'a`.
    pub(crate) unsafe fn host_bytes<'a>(self) -> &'a [u8] {
        if self.bytes == 0 {
            return &[];
        }
        // SAFETY: the caller vouches for the memory, and a slice that is not empty is not null.
        unsafe { std::slice::from_raw_parts(self.host_pointer(), self.bytes as usize) }
    }

    pub(crate) fn is_aligned_for(self, dtype: DType) -> bool {
        self.bytes == 0 || self.address & (dtype.size_bytes() as u64 - 1) == 0
    }
}

/// An allocation on some device.
pub struct Memory {
    slice: DeviceSlice,
    _owner: Box<dyn Send + Sync>,
}

impl Memory {
    /// The memory at `slice`, which stays valid for as long as `owner` lives.
    pub fn new(slice: DeviceSlice, owner: impl Send + Sync + 'static) -> Memory {
        Memory { slice, _owner: Box::new(owner) }
    }

    /// All of it.
    pub fn slice(&self) -> DeviceSlice {
        self.slice
    }
}

/// A position in [`Frame::sizes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeId(pub usize);

/// The distinct dims of a schedule, so that each is evaluated once when dims bind.
#[derive(Debug, Default)]
pub struct Sizes {
    dims: Vec<Dim>,
    ids: FxHashMap<Dim, SizeId>,
}

impl Sizes {
    /// Where a frame will have the value of `dim`.
    // Loading calls this in many places, where inlining it only slows the build.
    #[inline(never)]
    pub fn id(&mut self, dim: Dim) -> SizeId {
        *self.ids.entry(dim).or_insert_with(|| {
            self.dims.push(dim);
            SizeId(self.dims.len() - 1)
        })
    }

    /// [`Sizes::id`] of each of `dims`.
    #[inline(never)]
    pub fn ids(&mut self, dims: &[Dim]) -> Vec<SizeId> {
        dims.iter().map(|&dim| self.id(dim)).collect()
    }

    /// The dims, by position.
    pub fn dims(&self) -> &[Dim] {
        &self.dims
    }
}

/// The state of one run, as a launch sees it.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// Each buffer of the schedule.
    pub buffers: &'a [DeviceSlice],
    /// The value of each of [`Sizes::dims`].
    pub sizes: &'a [i64],
}

impl Frame<'_> {
    /// The value of a dim that counts something.
    pub(crate) fn count(&self, id: SizeId) -> usize {
        self.sizes[id.0].max(0) as usize
    }

    /// The value of a dim that may be negative.
    pub(crate) fn stride(&self, id: SizeId) -> isize {
        self.sizes[id.0] as isize
    }
}

/// An [`Operand`] whose dims are looked up in a frame.
#[derive(Clone, Debug)]
pub(crate) struct Strided {
    pub buffer: BufferId,
    pub dtype: DType,
    pub shape: Vec<SizeId>,
    pub strides: Vec<SizeId>,
    offset: SizeId,
}

impl Strided {
    #[inline(never)]
    pub fn new(Operand { buffer, layout }: &Operand, schedule: &Schedule, sizes: &mut Sizes) -> Strided {
        let (shape, strides, offset) =
            (sizes.ids(&layout.shape), sizes.ids(&layout.strides), sizes.id(layout.offset));
        Strided { buffer: *buffer, dtype: schedule.buffers[buffer.0].dtype, shape, strides, offset }
    }

    /// A slice that starts at the first element.
    pub fn start(&self, frame: Frame<'_>) -> DeviceSlice {
        frame.buffers[self.buffer.0]
            .part(frame.sizes[self.offset.0].wrapping_mul(self.dtype.size_bytes() as i64) as u64, 0)
    }

    /// The sizes of the last `N` axes.
    pub fn last_sizes<const N: usize>(&self, frame: Frame<'_>) -> [usize; N] {
        std::array::from_fn(|axis| frame.count(self.shape[self.shape.len() - N + axis]))
    }

    /// The strides of the last `N` axes.
    pub fn last_strides<const N: usize>(&self, frame: Frame<'_>) -> [isize; N] {
        std::array::from_fn(|axis| frame.stride(self.strides[self.strides.len() - N + axis]))
    }

    /// The number of elements.
    pub fn count(&self, frame: Frame<'_>) -> usize {
        self.shape.iter().fold(1, |count, &size| frame.count(size).wrapping_mul(count))
    }

    /// How far the `index`th point of the first `axes` axes, in row-major order, lies from the start.
    pub fn offset_of(&self, mut index: usize, axes: usize, frame: Frame<'_>) -> isize {
        (0..axes).rev().fold(0, |offset, axis| {
            let size = frame.count(self.shape[axis]);
            let along = index % size;
            index /= size;
            offset + along as isize * frame.stride(self.strides[axis])
        })
    }
}
