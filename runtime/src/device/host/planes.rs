//! Prefetches for an epilogue that writes each column of its sums to a plane of its own.
//!
//! A block writes a line or two in each plane. That is more streams than a processor follows, so without this
//! each store waits for memory. Nothing is read or written here.

use tensmith_ir::Dim;
use tensmith_schedule::kernel::Address;
use tensmith_schedule::{BufferId, Kernel};

use crate::device::{Frame, SizeId, Sizes};
use crate::library::Block;

const LINE_BYTES: usize = 64;
/// A smaller result stays in the second-level cache.
const CACHED_BYTES: usize = 1 << 20;

/// An epilogue's first store, whose rows are adjacent: `[images.., pixels, planes]`.
pub(super) struct PlanarStore {
    buffer: BufferId,
    element_bytes: usize,
    /// The offset, and the strides of images and of planes.
    layout: [SizeId; 3],
    /// The numbers of images, pixels and planes.
    counts: [SizeId; 3],
}

/// The same for one run, in bytes.
pub(super) struct Planes {
    first: usize,
    element_bytes: usize,
    image_stride: isize,
    plane_stride: isize,
    pixels: usize,
}

impl PlanarStore {
    pub fn of(kernel: &Kernel, buffers: &[BufferId], sizes: &mut Sizes) -> Option<PlanarStore> {
        let Address { buffer, affine, indirect: None } = &kernel.stores.first()?.address else { return None };
        let (counts, image_stride, plane_stride) = match (&kernel.parallel[..], &affine.strides[..]) {
            (&[pixels, planes], &[Dim::ONE, plane]) => ([Dim::ONE, pixels, planes], Dim::ZERO, plane),
            (&[images, pixels, planes], &[image, Dim::ONE, plane]) => {
                ([images, pixels, planes], image, plane)
            }
            _ => return None,
        };
        let target = *buffers.get(*buffer)?;
        (kernel.is_epilogue() && plane_stride != Dim::ONE).then(|| PlanarStore {
            buffer: target,
            element_bytes: kernel.buffers[*buffer].size_bytes(),
            layout: [affine.offset, image_stride, plane_stride].map(|dim| sizes.id(dim)),
            counts: counts.map(|dim| sizes.id(dim)),
        })
    }

    /// There are none if the result is small.
    pub fn planes(&self, frame: Frame<'_>) -> Option<Planes> {
        let element_bytes = self.element_bytes;
        let counts = self.counts.map(|count| frame.count(count));
        let [offset, image_stride, plane_stride] =
            self.layout.map(|size| frame.stride(size).wrapping_mul(element_bytes as isize));
        let first = (frame.buffers[self.buffer.0].address as usize).wrapping_add_signed(offset);
        let is_large = counts.into_iter().fold(element_bytes, usize::saturating_mul) > CACHED_BYTES;
        is_large.then_some(Planes { first, element_bytes, image_stride, plane_stride, pixels: counts[1] })
    }
}

impl Planes {
    /// Starts to fetch the lines that begin in the rows after `block`, which the thread is likely to have next.
    pub fn prefetch_after(&self, block: &Block) {
        let (image, pixel) = (block.rows.end / self.pixels, block.rows.end % self.pixels);
        let rows =
            (self.first + pixel * self.element_bytes).wrapping_add_signed(image as isize * self.image_stride);
        for plane in block.cols.clone() {
            let start = rows.wrapping_add_signed(plane as isize * self.plane_stride);
            let end = start.wrapping_add(block.rows.len() * self.element_bytes);
            (start.next_multiple_of(LINE_BYTES)..end).step_by(LINE_BYTES).for_each(prefetch);
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: every x86-64 processor has the instruction, and any address will do.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: usize) {}
