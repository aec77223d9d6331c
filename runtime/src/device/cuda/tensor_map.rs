//! Encodes the descriptions that TMA reads tensors by, once their addresses and sizes are known.

use std::ptr::without_provenance_mut;

use tensmith_codegen::cuda::{Im2col, TensorMap};

use super::driver::Gpu;
use super::libraries::cuda as sys;
use crate::device::{DeviceError, Frame, SizeId, Sizes};

const MOST_AXES: usize = 5;

/// A [`TensorMap`] whose dims are looked up in a frame.
pub(super) struct Mapped {
    map: TensorMap,
    offset: SizeId,
    shape: Vec<SizeId>,
    strides: Vec<SizeId>,
}

impl Mapped {
    pub fn new(map: TensorMap, sizes: &mut Sizes) -> Mapped {
        assert!(map.shape.len() <= MOST_AXES && map.strides.len() + 1 == map.shape.len());
        Mapped {
            offset: sizes.id(map.offset),
            shape: sizes.ids(&map.shape),
            strides: sizes.ids(&map.strides),
            map,
        }
    }

    /// Every size that [`Mapped::encode`] reads.
    pub fn size_ids(&self) -> impl Iterator<Item = SizeId> {
        self.shape.iter().chain(&self.strides).copied().chain([self.offset])
    }

    pub fn encode(&self, gpu: &Gpu, frame: Frame<'_>) -> Result<sys::CUtensorMap, DeviceError> {
        let element_bytes = self.map.dtype.size_bytes() as u64;
        let value = |size: &SizeId| frame.sizes[size.0] as u64;
        let address = frame.buffers[self.map.buffer.0].address + value(&self.offset) * element_bytes;
        let address = without_provenance_mut(address as usize);
        let shape = padded(self.shape.iter().map(value));
        let strides = padded(self.strides.iter().map(|stride| value(stride) * element_bytes));
        let box_shape = padded(self.map.box_shape.iter().copied());
        let rank = self.shape.len() as u32;
        let data_type = match element_bytes {
            1 => sys::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => sys::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            _ => sys::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        };
        let swizzle = match u64::from(box_shape[0]) * element_bytes {
            32 => sys::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => sys::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => sys::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let interleave = sys::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let promotion = sys::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
        let fill = sys::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;

        let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array is as long as the greatest rank asks for, and the address is only recorded.
        #[rustfmt::skip]
        let result = unsafe {
            match &self.map.im2col {
                None => sys::cuTensorMapEncodeTiled(
                    &mut encoded, data_type, rank, address, shape.as_ptr(), strides.as_ptr(), box_shape.as_ptr(),
                    [1; MOST_AXES].as_ptr(), interleave, swizzle, promotion, fill,
                ),
                Some(Im2col { lower_corner, upper_corner, strides: window_strides }) => {
                    let lower = padded(lower_corner.iter().copied());
                    let upper = padded(upper_corner.iter().copied());
                    let steps = padded([1].into_iter().chain(window_strides.iter().copied()));
                    sys::cuTensorMapEncodeIm2col(
                        &mut encoded, data_type, rank, address, shape.as_ptr(), strides.as_ptr(), lower.as_ptr(),
                        upper.as_ptr(), box_shape[0], box_shape[1], steps.as_ptr(), interleave, swizzle, promotion, fill,
                    )
                }
            }
        };
        gpu.check("describing a tensor to TMA", result).map(|()| encoded)
    }
}

/// The values, and then ones.
fn padded<T: From<u8>>(mut values: impl Iterator<Item = T>) -> [T; MOST_AXES] {
    std::array::from_fn(|_| values.next().unwrap_or(T::from(1)))
}
