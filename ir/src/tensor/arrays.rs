//! Conversions between tensors and the arrays of `ndarray`.

use ndarray::{ArrayD, ArrayRef, ArrayViewD, Dimension};

use super::{Element, Tensor, TensorError, TensorRef};

const SHAPE_FITS: &str = "a tensor has one element for each position of its shape";

impl Tensor {
    /// A copy of an array of any layout.
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Tensor, TensorError> {
        if let Some(elements) = array.as_slice() {
            return Tensor::new(array.shape(), elements);
        }
        let mut tensor = Tensor::zeros(T::DTYPE, array.shape())?;
        for (place, element) in tensor.bytes_mut().chunks_exact_mut(size_of::<T>()).zip(array) {
            place.copy_from_slice(bytemuck::bytes_of(element));
        }
        Ok(tensor)
    }

    /// The elements as an array, without a copy.
    pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>, TensorError> {
        Ok(ArrayViewD::from_shape(self.shape(), self.as_slice()?).expect(SHAPE_FITS))
    }

    /// A copy of the elements as an array.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>, TensorError> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect(SHAPE_FITS))
    }
}

impl<'a> TensorRef<'a> {
    /// Borrows an array whose elements lie side by side, with its axes in any order.
    pub fn from_ndarray<T: Element, D: Dimension>(array: &'a ArrayRef<T, D>) -> Result<Self, TensorError> {
        if let Some(elements) = array.as_slice() {
            return TensorRef::new(array.shape(), elements);
        }
        let runs_forwards = array.strides().iter().all(|&stride| stride >= 0);
        let elements = array.as_slice_memory_order().filter(|_| runs_forwards);
        let bytes = bytemuck::cast_slice(elements.ok_or(TensorError::NotContiguous)?);
        TensorRef::strided(T::DTYPE, array.shape(), bytemuck::cast_slice(array.strides()), bytes)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Axis, Slice, array};

    use super::*;

    #[test]
    fn arrays_of_every_layout_keep_their_elements() {
        let array = array![[1i32, 2, 3], [4, 5, 6]];
        let cases = [
            (array.view(), true),
            (array.t(), true),
            (array.slice_axis(Axis(0), Slice::from(..0)), true),
            (array.slice_axis(Axis(1), Slice::from(..).step_by(2)), false),
            (array.slice_axis(Axis(0), Slice::from(..).step_by(-1)), false),
        ];
        for (view, can_be_borrowed) in cases {
            let tensor = Tensor::from_ndarray(&view).unwrap();
            assert_eq!(tensor.as_ndarray::<i32>().unwrap(), view.into_dyn());
            assert_eq!(tensor.to_ndarray::<i32>().unwrap(), view.into_dyn());
            let borrowed = TensorRef::from_ndarray(&view).and_then(|borrowed| borrowed.to_tensor());
            assert_eq!(borrowed, if can_be_borrowed { Ok(tensor) } else { Err(TensorError::NotContiguous) });
        }
    }

    #[test]
    fn another_dtype_is_an_error() {
        let tensor = Tensor::from_ndarray(&array![true, false]).unwrap();
        assert_eq!(tensor.as_ndarray::<u8>().unwrap_err().to_string(), "the tensor holds bool, not u8");
    }
}
